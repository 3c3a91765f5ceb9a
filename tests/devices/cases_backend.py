"""The simulated device enforces its rules, and device-level utilities honor them."""

import pytest
import torch
from simulated_device import DeviceError

from earmark.devices import describe_hardware, resolve_device, use_mixed_precision
from earmark.training.loop import fork_seeded_rng


def make_tensor(device="sim:1"):
    return torch.ones(3, device=device)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda: make_tensor() + make_tensor("cpu"), "on cpu and sim:1"),
        (lambda: make_tensor() + make_tensor("sim"), "on sim:0 and sim:1"),
        (lambda: torch.cat([make_tensor(), make_tensor("cpu")]), "on cpu and sim:1"),
        (lambda: make_tensor("cpu")[make_tensor().long()], "on cpu and sim:1"),
        (lambda: make_tensor().gather(0, make_tensor("cpu").long()), "on cpu and sim:1"),
        (lambda: make_tensor().double(), "does not support torch.float64"),
        (lambda: make_tensor("cpu").double().to("sim"), "does not support torch.float64"),
        (lambda: make_tensor().to(torch.complex128), "does not support torch.complex128"),
        (lambda: make_tensor().normal_(generator=torch.Generator()), "CPU generator"),
        (lambda: make_tensor().numpy(), "NumPy"),
    ],
)
def test_backend_rejects_what_an_accelerator_rejects(operation, message):
    with pytest.raises(DeviceError, match=message):
        operation()


def test_backend_accepts_cpu_scalars_and_cpu_indices():
    assert (make_tensor() * torch.tensor(2.0))[torch.tensor([0, 2])].tolist() == [2, 2]


@pytest.mark.parametrize(("name", "index"), [("sim", 0), ("sim:1", 1)])
def test_pick_device_keeps_the_index(name, index):
    assert resolve_device(name) == torch.device("sim", index)


def test_hardware_differs_from_the_cpus_so_that_cached_results_are_not_shared():
    assert describe_hardware(resolve_device("sim")) != describe_hardware(resolve_device("cpu"))


def test_mixed_precision_is_float32_without_bfloat16():
    with use_mixed_precision(resolve_device("sim:1")):
        assert (make_tensor()[None] @ make_tensor()[:, None]).dtype == torch.float32


def test_seeded_repeats_and_restores_the_device_generator():
    samples = []
    for outer_seed in (1, 2):
        torch.manual_seed(outer_seed)
        outer_state = torch.sim.get_rng_state()
        with fork_seeded_rng(0):
            samples.append(torch.rand(4, device="sim:1").tolist())
        assert torch.equal(torch.sim.get_rng_state(), outer_state)
    assert samples[0] == samples[1]
