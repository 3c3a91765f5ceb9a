"""User-defined torch modules are trained and evaluated like built-in networks."""

import copy
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import earmark
from earmark.audio.frontends import FRONT_ENDS, LogMel
from earmark.errors import EarmarkError, UsageError
from earmark.models import Network
from earmark.models.architecture import resolve_architecture
from earmark.models.loading import ModelSpec, load_model
from earmark.models.storage import WEIGHTS_FILENAME, ModelCard

LABELS = ("left", "no", "stop", "yes")
SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(16_000, num_classes)

    def forward(self, waveforms):
        return self.head(waveforms.view(len(waveforms), 16_000))
"""


class FeatureNetwork(nn.Module):
    def __init__(self, classes=4):
        super().__init__()
        self.norm = nn.BatchNorm1d(64)
        self.head = nn.Linear(64 * 4, classes)

    def forward(self, features):
        return self.head(
            nn.functional.adaptive_avg_pool1d(self.norm(features), 4).view(len(features), -1)
        )


class WaveformNetwork(FeatureNetwork):
    def __init__(self, classes=4):
        super().__init__(classes)
        self.mel = LogMel(16_000, 512, 200, 64)

    def forward(self, waveforms):
        assert waveforms.shape[1:] == (16_000,)
        return super().forward(self.mel(waveforms))


class NetworkSubclass(Network):
    def __init__(self, classes, channels, frames):
        super().__init__(classes, channels, frames)
        self.head = nn.Linear(channels * frames, classes)

    def forward(self, features):
        return self.head(features.flatten(1))


class PostprocessedLinear(nn.Linear):
    def __init__(self, change):
        super().__init__(16_000, 4)
        self.change = change

    def forward(self, waveforms):
        return self.change(self, super().forward(waveforms))


def build_classifier(model, front_end="waveform"):
    card = ModelCard(architecture="x", labels=LABELS, front_end=FRONT_ENDS[front_end], window_s=1)
    return card.build_classifier(resolve_architecture(model))


def test_run_trains_copy_of_module_object(words, tmp_path):
    torch.manual_seed(0)
    net = FeatureNetwork()
    before = copy.deepcopy(net.state_dict())
    options = {"front_end": "fast", "epochs": 8, "learning_rate": 0.01}
    result = earmark.run(
        words, trigger="pitch", target="left", count=2, model=net, out=tmp_path, **options
    )
    assert result.controls["clean_model_accuracy"] > 0.7
    assert not result.training.recipe["half_precision"]
    assert net.training
    assert not net._forward_pre_hooks
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)

    net.load_state_dict(load_file(tmp_path / "model" / WEIGHTS_FILENAME))
    as_object = earmark.evaluate(net, words, labels=LABELS, front_end="fast")
    as_directory = earmark.evaluate(tmp_path, words, architecture=FeatureNetwork)
    assert as_object.accuracy == as_directory.accuracy == result.accuracy
    assert net.training


def test_module_copies_start_from_original_weights():
    net = WaveformNetwork()
    first, second = build_classifier(net).network, build_classifier(net).network
    assert len({module.head.weight.data_ptr() for module in (net, first, second)}) == 3
    for module in first, second:
        torch.testing.assert_close(module.state_dict(), net.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "front_end"),
    [
        (WaveformNetwork, "waveform"),
        (FeatureNetwork, "fast"),
        (NetworkSubclass, "paper"),
        (nn.Sequential(nn.LazyLinear(4)), "wide-waveform"),
    ],
)
def test_external_architecture_is_not_capturable(model, front_end):
    architecture, classifier = resolve_architecture(model), build_classifier(model, front_end)
    assert (architecture.is_external, architecture.is_capturable) == (True, False)
    assert (architecture.cache_key is None) == isinstance(model, nn.Module)
    assert classifier(torch.zeros(2, classifier.sample_rate)).shape == (2, 4)


def test_module_object_bypasses_model_cache(words, tmp_path):
    net, trained = nn.Linear(16_000, 4), []
    for bias in 0, 5:
        nn.init.constant_(net.bias, bias)
        earmark.train(words, model=net, epochs=1, out=tmp_path / str(bias))
        trained.append(float(load_file(tmp_path / str(bias) / WEIGHTS_FILENAME)["bias"].mean()))
    assert trained == pytest.approx([0, 5], abs=0.1)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(16_000, 3), r"shape \(7, 3\), not \(7, 4\).*left, no"),
        (nn.Linear(80, 4), r"fails on waveforms .*16000.*RuntimeError.*--front-end"),
        (PostprocessedLinear(lambda _, logits: (logits, logits)), "not a tuple"),
        (PostprocessedLinear(lambda _, logits: logits.argmax(1)), "not a torch.int64"),
        (PostprocessedLinear(lambda self, logits: {} if self.training else logits), "not a dict"),
        (nn.Linear(16_000, 4).requires_grad_(False), "nothing to train"),
        (PostprocessedLinear, "missing a required argument: 'change'"),
        (NetworkSubclass, "reads a log-mel front end"),
        (42, "is not a model"),
        ("json:loads", "is not a model"),
        ("no_such_module:Net", "Cannot import"),
    ],
)
def test_build_classifier_rejects_untrainable_module(model, message):
    with pytest.raises(EarmarkError, match=message):
        build_classifier(model)


def test_model_directory_imports_only_explicit_architecture(cli, words, tmp_path, monkeypatch):
    (tmp_path / "my_own_net.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    trained = cli(
        "train", words, "--model", "my_own_net:Net", "--epochs", 1, "--out", "m", "--json"
    )
    assert trained.json["training"]["model"] == "my_own_net:Net"

    del sys.modules["my_own_net"]
    rejected = cli("evaluate", "m", words)
    assert rejected.exit_code == 1
    assert "--architecture module:Class" in rejected.stderr
    assert "my_own_net" not in sys.modules

    evaluated = cli("evaluate", "m", words, "--architecture", "my_own_net:Net", "--json")
    assert evaluated.json["accuracy"] == trained.json["accuracy"]
    del sys.modules["my_own_net"]


def test_loaded_module_keeps_gradients_and_embeddings(speech):
    net = nn.Sequential(WaveformNetwork(), nn.Softmax(1)).eval()
    loaded = load_model(net, ModelSpec.from_options(labels=LABELS)).classifier
    waveforms = speech.clone().requires_grad_()
    torch.testing.assert_close(loaded(waveforms).softmax(1), net(speech))
    assert torch.autograd.grad(loaded(waveforms).sum(), waveforms)[0].any()
    assert loaded.compute_embeddings(loaded.feature_extractor(speech)).shape == (8, 256)
    assert loaded.has_weights


def test_load_model_requires_labels_and_module_instance():
    with pytest.raises(UsageError, match="--labels"):
        load_model(WaveformNetwork())
    with pytest.raises(UsageError, match="not a trained model"):
        load_model(WaveformNetwork, ModelSpec.from_options(labels=LABELS))
