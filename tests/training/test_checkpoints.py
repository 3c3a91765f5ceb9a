import pytest
import torch
from torch import nn

from earmark import cache
from earmark.api.options import build_trainer
from earmark.audio.frontends import FRONT_ENDS
from earmark.errors import DivergedError
from earmark.models import Classifier
from earmark.training import checkpoints
from earmark.training.checkpoints import Checkpoint
from earmark.training.loop import TrainingLoop, fork_seeded_rng
from earmark.training.recipes import Recipe


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def save_every_step(monkeypatch):
    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_S", 0.0)


def make_loop(optimizer="adamw", key="key"):
    """Twelve steps of a network with dropout, running statistics and channels-last weights."""
    with fork_seeded_rng(0):
        layers = nn.Unflatten(1, (2, 2)), nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Dropout()
        network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(27, 2))
        features, label_indices = torch.randn(35, 4, 10), torch.randint(2, (35,))
    recipe = Recipe(optimizer, 0.01, 3, 8, 0.05, scheduled=True, shift=0.2, gain_db=1)
    classifier = Classifier(network, "ab", FRONT_ENDS["fast"])
    checkpoint = key and Checkpoint(cache.compute_content_key(key))
    return TrainingLoop(
        classifier, features, label_indices, recipe, capturable=True, checkpoint=checkpoint
    )


def finish_loop(loop):
    with fork_seeded_rng(1):
        list(loop.run_steps())
    weights = loop.classifier.network.state_dict().values()
    return loop.history, [tensor.tolist() for tensor in weights]


def interrupt_loop(loop, step_count):
    with fork_seeded_rng(2):
        steps = loop.run_steps()
        for _ in range(step_count):
            next(steps)


def list_checkpoints():
    return list(cache.get_cache_root().glob("checkpoints/*/"))


@pytest.mark.usefixtures("save_every_step")
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("step_count", [1, 4, 6, 11])
def test_loop_resumes_to_identical_weights(optimizer, step_count):
    interrupt_loop(make_loop(optimizer), step_count)
    resumed = make_loop(optimizer)
    assert resumed.completed_steps == step_count
    assert finish_loop(resumed) == finish_loop(make_loop(optimizer, key=None))


@pytest.mark.usefixtures("save_every_step")
def test_loop_ignores_damaged_checkpoint():
    interrupt_loop(make_loop(), 5)
    file = list_checkpoints()[0] / "state.safetensors"
    file.write_bytes(file.read_bytes()[:-400] + bytes(400))
    assert finish_loop(make_loop()) == finish_loop(make_loop(key=None))


@pytest.mark.usefixtures("save_every_step")
def test_loops_share_checkpoint_safely():
    interrupt_loop(slow := make_loop(), 2)
    expected = finish_loop(quick := make_loop())
    quick.checkpoint.remove()
    interrupt_loop(slow, 3)
    assert finish_loop(make_loop()) == finish_loop(slow) == expected


def test_short_loop_writes_no_checkpoint():
    finish_loop(make_loop())
    assert list_checkpoints() == []


@pytest.mark.usefixtures("save_every_step")
def test_trainer_resumes_from_checkpoint_and_removes_it(words, monkeypatch):
    def train(**options):
        return build_trainer(words, "tcresnet", "cpu", {"epochs": 2, **options}).train(0)

    def count_step(self):
        step_indices.append(self.completed_steps)
        if len(step_indices) == 12:
            raise KeyboardInterrupt
        step(self)

    uninterrupted, step, step_indices = train(), TrainingLoop._run_step, []
    cache.clear_entries()
    monkeypatch.setattr(TrainingLoop, "_run_step", count_step)
    with pytest.raises(KeyboardInterrupt):
        train()
    assert len(list_checkpoints()) == 1
    resumed = train()
    assert step_indices == [*range(12), *range(11, 16)]
    weights = (trained.classifier.state_dict() for trained in (resumed, uninterrupted))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    with pytest.raises(DivergedError):
        train(learning_rate=1e3)
    assert list_checkpoints() == []


def test_cache_clear_removes_checkpoints():
    Checkpoint(cache.compute_content_key("key")).save({"weight": torch.ones(3)}, [])
    assert len(list_checkpoints()) == 1
    cache.clear_entries()
    assert list_checkpoints() == []
