from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import torch

from earmark.api.options import build_trainer
from earmark.training import graphs
from earmark.training.graphs import StreamContext, capture_step, find_mismatched_group

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def messages(monkeypatch):
    monkeypatch.setattr(graphs, "log_info", (logged := []).append)
    return logged


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_captured_step_runs_once_per_call(device, messages):
    total, amount = torch.zeros(2, device=device)
    step = capture_step(lambda: total.add_(amount), {"total": [total]}, total.device)
    for value in range(10):
        amount.fill_(value)
        step()
    assert (total.item(), messages) == (45, [])


def test_stream_context_seeds_cpu_generator_on_mocked_cuda(monkeypatch):
    monkeypatch.setattr(torch, "cuda", MagicMock(stream=nullcontext))
    monkeypatch.setattr(torch, "Generator", MagicMock())
    context, samples = StreamContext(torch.device("cuda")), []
    for seed in 1, 2, 1:
        with context.activate(seed):
            samples.append(torch.rand(4).tolist())
    assert samples[0] == samples[2] != samples[1]


@pytest.mark.parametrize(
    ("actual", "expected_name"),
    [(101.0, None), (101.05, None), (100.0, "weights"), (float("nan"), "weights")],
)
def test_mismatch_is_relative_to_the_update(actual, expected_name):
    states = ({"buffers": [], "weights": [torch.tensor([value])]} for value in (100, 101, actual))
    assert find_mismatched_group(*states) == expected_name


@NEEDS_GPU
@pytest.mark.parametrize("model", ["tcresnet", "lstm", "resnet18", "kwt", "eat"])
@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_training_keeps_its_graph(words, model, recipe, messages):
    trained = build_trainer(words, model, "cuda", {"recipe": recipe, "epochs": 3}).train(11)
    assert (trained.reused, messages) == (False, [])


@NEEDS_GPU
def test_captured_step_falls_back_when_an_input_is_frozen(messages):
    total, amounts = torch.zeros((), device="cuda"), [0]
    step = capture_step(lambda: total.add_(amounts[0]), {"total": [total]}, total.device)
    for value in range(10):
        amounts[0] = value
        step()
    assert (total.item(), step.is_captured) == (45, False)
    assert "updated the total differently" in messages[0]


@NEEDS_GPU
def test_captured_step_falls_back_when_capture_fails(messages):
    total = torch.zeros((), device="cuda")

    def add_with_synchronization():
        total.add_(torch.rand(1, device="cuda").lt(2).item())

    step = capture_step(add_with_synchronization, {"total": [total]}, total.device)
    stream = StreamContext(total.device)
    for seed in range(10):
        with stream.activate(seed):
            step()
    torch.cuda.synchronize()
    assert (total.item(), step.is_captured) == (10, False)
    assert "capture failed" in messages[0]

    later_step = capture_step(lambda: total.add_(1), {"total": [total]}, total.device)
    for _ in range(10):
        later_step()
    assert (total.item(), later_step.is_captured) == (20, True)
