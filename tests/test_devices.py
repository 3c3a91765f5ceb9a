import pytest
import torch

import earmark
from earmark.devices import describe_hardware, map_parallel, resolve_device, use_cpu_threads
from earmark.errors import EarmarkError, UsageError
from earmark.threads import map_threaded


def test_map_threaded_keeps_order_and_bounds_read_ahead():
    consumed = []
    results = map_threaded(lambda n: n * n, (consumed.append(n) or n for n in range(50)), 2)
    assert (next(results), len(consumed)) == (0, 5)
    assert list(results) == [n * n for n in range(1, 50)]


def test_map_parallel_divides_threads_and_restores_count():
    cpu = torch.device("cpu")
    with use_cpu_threads(2):
        results = map_parallel(lambda n: (n, torch.get_num_threads()), range(9), cpu)
        assert list(results) == [(n, 1) for n in range(9)]
        with pytest.raises(ZeroDivisionError):
            list(map_parallel(lambda n: 1 / n, range(9), cpu))
        assert torch.get_num_threads() == 2


@pytest.mark.parametrize("gradients", [False, True])
def test_map_parallel_inherits_grad_mode(gradients):
    with use_cpu_threads(2), torch.set_grad_enabled(gradients):
        grad_modes = map_parallel(lambda _: torch.is_grad_enabled(), range(4), torch.device("cpu"))
        assert set(grad_modes) == {gradients}


@pytest.mark.parametrize(("count", "ending"), [(1, ", 1 thread"), (2, ", 2 threads")])
def test_describe_hardware_includes_thread_count(count, ending):
    with use_cpu_threads(count):
        assert describe_hardware(torch.device("cpu")).endswith(ending)


def test_resolve_device_accepts_torch_device_name():
    assert resolve_device("cpu:0").type == resolve_device(torch.device("cpu")).type == "cpu"


@pytest.mark.parametrize("name", ["tpu", "cuda:x", ""])
def test_resolve_device_rejects_unknown_name(name):
    with pytest.raises(UsageError, match="Unknown device"):
        resolve_device(name)


@pytest.mark.parametrize("name", ["cuda:99", "xpu:99", "hpu", "meta"])
def test_resolve_device_rejects_unusable_device(name):
    with pytest.raises(EarmarkError, match=f"cannot compute on the device {name}"):
        resolve_device(name)


@pytest.mark.parametrize("name", ["cuda:1", "mps", "tpu"])
def test_ray_engine_rejects_a_device_that_it_cannot_assign(name, tmp_path):
    with pytest.raises(UsageError, match=f"takes --device auto, cpu or cuda, not '{name}'"):
        earmark.study("smoke", engine="ray", device=name, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
