import numpy as np
import pytest
import torch
from torch import nn

from earmark.audio.decoding import Audio
from earmark.audio.frontends import get_front_end
from earmark.defenses import SuspectDataset
from earmark.defenses.layers import list_layers, resolve_layer
from earmark.errors import NotApplicableError, UsageError
from earmark.models import MODELS, Classifier
from earmark.models.architecture import resolve_architecture
from earmark.models.storage import ModelCard
from earmark.training.loop import fork_seeded_rng
from earmark.training.prediction import extract_embeddings

LABELS = tuple("abc")
BLOCKS = {  # first block, second block, time axis
    "tcresnet": ("blocks.0", "blocks.1", 3),
    "lstm": ("lstm", "lstm", 1),
    "kwt": ("blocks.1", "blocks.2", 1),
    "resnet18": ("body.3", "body.4", 3),
    "eat": ("body.1", "body.2", 3),
    "wideresnet": ("body.1", "body.2", 3),
    "vgg16": ("body.13", "body.27", 3),
}


def make_suspects(model, clip_count=5):
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, (clip_count, 1600)).astype(np.float32)
    indices = np.arange(clip_count)
    return SuspectDataset(
        [Audio(samples, 16_000) for samples in noise], indices % 3, indices, model, task="keyword"
    )


def build_classifier(network):
    return Classifier(network, LABELS, get_front_end("waveform"), 0.1).eval()


class TimeFirstNetwork(nn.Module):
    """Has a time-first GRU, a shared in-place activation, and a submodule that never runs."""

    def __init__(self):
        super().__init__()
        self.unused, self.conv = nn.Linear(2, 2), nn.Conv1d(1, 4, 64, 64)
        self.activation, self.gru = nn.ReLU(inplace=True), nn.GRU(4, 6)
        self.dense, self.output = nn.Linear(6, 7), nn.Linear(7, 3)

    def forward(self, waveforms):
        states, _ = self.gru(self.activation(self.conv(waveforms)).permute(2, 0, 1))
        return self.output(self.activation(self.dense(states[-1])))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("vgg16", "wideresnet")))
        for name in MODELS.builtins
    ],
)
def test_blocks_resolve_on_every_architecture(name):
    architecture = resolve_architecture(name)
    features = get_front_end(architecture.traits.front_end or "fast")
    card = ModelCard(architecture=name, labels=LABELS, front_end=features, window_s=0.1)
    with fork_seeded_rng(0):
        model = card.build_classifier(architecture)
    first, second = (resolve_layer(model, layer) for layer in ("first-block", "second-block"))
    assert (first.name, second.name, first.time_axis) == BLOCKS[name]
    representation = make_suspects(model).get_representation("first-block")
    assert len(representation) == 5
    assert 1 < representation.shape[1] <= 4096
    assert representation.std(0).max() > 0


@torch.no_grad()
def test_representation_is_time_mean_of_user_module_output():
    model = build_classifier(network := TimeFirstNetwork())
    suspects = make_suspects(model, clip_count=70)  # more than one batch
    convolved = network.conv(model.feature_extractor(model.stack_windows(suspects.sounds)))
    states, _ = network.gru(convolved.relu().permute(2, 0, 1))
    expected = {
        "conv": convolved.mean(2),
        "activation": convolved.relu().mean(2),
        "gru": states.mean(0),
        "first-block": states.mean(0),
        "dense": network.dense(states[-1]),
        "hidden": extract_embeddings(model, suspects.sounds),
    }
    for layer, values in expected.items():
        assert suspects.get_representation(layer) == pytest.approx(values.numpy(), abs=1e-5)
    assert suspects.hidden is suspects.get_representation("hidden")
    assert not suspects.hidden.flags.writeable
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("name", ["gur", "unused", ""])
def test_unknown_layer_error_lists_layers(name):
    choices = "first-block, second-block, hidden, conv, activation, gru, dense, output"
    with pytest.raises(UsageError, match=f"no layer '{name}'.*{choices}"):
        resolve_layer(build_classifier(TimeFirstNetwork()), name)


def test_hidden_layer_is_not_applicable_without_linear_layer():
    layers = nn.Conv1d(1, 8, 64, 64), nn.ReLU(), nn.Conv1d(8, 3, 1), nn.AdaptiveMaxPool1d(1)
    model = build_classifier(nn.Sequential(*layers, nn.Flatten()))
    assert make_suspects(model).get_representation("first-block").shape == (5, 8)
    with pytest.raises(NotApplicableError, match="layer=first-block"):
        resolve_layer(model, "hidden")


def test_suspect_dataset_requires_task():
    with pytest.raises(TypeError, match="task"):
        SuspectDataset([], np.arange(0), np.arange(0), None)


def test_first_block_is_not_applicable_without_submodules():
    model = build_classifier(nn.Conv1d(1, 3, 1600))
    assert list_layers(model) == {}
    with pytest.raises(NotApplicableError, match="no submodule"):
        resolve_layer(model, "first-block")
