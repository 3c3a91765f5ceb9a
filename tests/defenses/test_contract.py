"""The contract of defenses: each supports a model, or raises `NotApplicableError` with a reason."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import earmark
from earmark.audio.decoding import Audio
from earmark.audio.frontends import get_front_end
from earmark.defenses import DEFENSES, Detector, InputCheck, TrustedDataset
from earmark.errors import EarmarkError, NotApplicableError, UsageError
from earmark.models import MODELS
from earmark.models.architecture import resolve_architecture
from earmark.models.loading import load_model
from earmark.models.storage import ModelCard, load_classifier, save_classifier
from earmark.training.loop import fork_seeded_rng
from earmark.training.prediction import logits_of

# Each name's shortest settings, and the reason that it gives for each kind of model it declines.
ONNX = {"onnx": "ONNX file"}
FROZEN = {**ONNX, "frozen": "frozen"}
TWO = {**ONNX, "two classes": "The model has 2"}
HEADLESS = {"headless": "last linear layer"}
CASES = {
    "neural-cleanse": ("rounds=1,steps=2,batch=2", TWO),
    "mm-bd": ("starts=2,steps=2", TWO),
    "strip": ("overlays=2", {}),
    "fine-tuning": ("epochs=1,learning_rate=1e-4", FROZEN),
    "pruning": ("most=0.5", {**ONNX, **HEADLESS}),
    "fine-pruning": ("epochs=2,learning_rate=1e-4", {**FROZEN, **HEADLESS}),
    "anp": ("steps=1,threshold=1,max_loss=1", {**ONNX, "lstm": "no such", "headless": "no such"}),
    "ft-sam": ("epochs=1", FROZEN),
    "gn-ft": ("epochs=1", FROZEN),
}
LARGE = "vgg16", "wideresnet", "resnet18", "eat", "kwt", "onnx"
KINDS = [*MODELS.builtins, "onnx", "own", "frozen", "headless", "two classes"]


class UserNetwork(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(1, 8, 64, 64), nn.GroupNorm(2, 8), nn.ReLU())
        self.unused, self.out = nn.Linear(2, 2), nn.Linear(8, classes)

    def forward(self, waveforms):
        return self.out(self.layers(waveforms[:, None]).amax(2))


class HeadlessNetwork(nn.Conv1d):
    def __init__(self, classes):
        super().__init__(1, classes, 64, 64)

    def forward(self, waveforms):
        return super().forward(waveforms[:, None]).amax(2)


@pytest.fixture(scope="module")
def model_case(request, tmp_path_factory):
    """A kind of model, the model, its card and architecture, and a trusted clip of each class."""
    kind = request.param
    code = {
        "onnx": UserNetwork,
        "own": UserNetwork,
        "frozen": UserNetwork,
        "headless": HeadlessNetwork,
        "two classes": "tcresnet",
    }
    architecture = resolve_architecture(code.get(kind, kind))
    front_end_spec = get_front_end(architecture.traits.front_end or "fast")
    labels = tuple("ab" if kind == "two classes" else "abcde")
    card = ModelCard(
        architecture=architecture.name, labels=labels, front_end=front_end_spec, window_s=0.1
    )
    with fork_seeded_rng(0):
        model = card.build_classifier(architecture).eval().requires_grad_(kind != "frozen")
    if kind == "onnx":
        save_classifier(model, card, directory := tmp_path_factory.mktemp("onnx"))
        earmark.export(directory, directory.with_suffix(".onnx"), architecture=UserNetwork)
        model, _ = load_model(directory.with_suffix(".onnx"))
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, (len(labels), 1600)).astype(np.float32)
    trusted = TrustedDataset(
        [Audio(samples, 16_000) for samples in noise],
        np.arange(len(labels)),
        is_subsampled=True,
        task="keyword",
    )
    return kind, model, card, architecture, trusted


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "model_case",
    [pytest.param(kind, marks=[pytest.mark.slow] * (kind in LARGE)) for kind in KINDS],
    indirect=True,
)
def test_defense_supports_model_or_raises_not_applicable(name, model_case, tmp_path):
    (kind, original, card, architecture, trusted), (settings, refusals) = model_case, CASES[name]
    defense = DEFENSES.parse_instance(f"{name},{settings}")
    model = original if kind == "onnx" else copy.deepcopy(original)
    before, positions = logits_of(model, trusted.sounds), []

    def apply_defense():
        if name == "neural-cleanse":  # so short a search finds no patch, and so has no verdict
            with fork_seeded_rng(0):
                return defense.compute_mask_norms(model, trusted)
        if isinstance(defense, Detector):
            return defense(model, trusted).scores
        if isinstance(defense, InputCheck):
            return defense(model, trusted, trusted.sounds)
        with fork_seeded_rng(0):
            return defense.repair(model, trusted, positions.append)

    if kind in refusals:
        with pytest.raises(NotApplicableError, match=refusals[kind]):
            apply_defense()
    elif (scores := apply_defense()) is not None:
        assert scores.shape == (len(model.labels),)
        assert np.array_equal(scores, apply_defense())
        assert all(weight.grad is None for weight in model.parameters())
    else:
        assert defense.changes_weights
        assert positions == sorted(set(positions)) != []
        assert not any(layer.training for layer in model.modules())
        save_classifier(model, card, tmp_path)
        after = logits_of(load_classifier(tmp_path, architecture)[0], trusted.sounds)
        torch.testing.assert_close(after, logits_of(model, trusted.sounds))
        assert not torch.equal(after, before)
        return
    assert torch.equal(logits_of(model, trusted.sounds), before)


@pytest.mark.parametrize("model_case", ["two classes"], indirect=True)
@pytest.mark.parametrize(
    ("output", "message"),
    [
        ([1, 2], "must return .scores, labels."),
        (([1], []), "one score for each label"),
        (([1, np.nan], []), "1 of 2 labels a NaN"),
        ((["x", "y"], []), "arrays of numbers"),
        (([1, 2], "a"), "must accuse a list"),
        (([1, 2], [0]), "must accuse a list"),
        (([1, 2], ["a", "b", "a"]), None),
    ],
)
def test_detector_output_is_validated_and_ranked(model_case, output, message):
    detector = type("Mine", (Detector,), {"detect": lambda *_: output})()
    _, model, *_, trusted = model_case
    if message:
        with pytest.raises(EarmarkError, match=message):
            detector(model, trusted)
    else:
        assert detector(model, trusted).flagged_labels == ("b", "a")


@pytest.mark.parametrize("text", ["strip,false_alarms=1", "anp,steps=0", "gn-ft,blend=2"])
def test_out_of_range_setting_is_rejected(text):
    with pytest.raises(UsageError, match="must be from"):
        DEFENSES.parse_instance(text)


def test_preprocessing_does_not_change_weights():
    assert not any(
        DEFENSES.get_class(n).changes_weights for n in ("low-pass", "high-pass", "denoising")
    )


def test_subsampled_dataset_draws_every_clip():
    assert (
        len(
            TrustedDataset(list(range(40)), np.arange(40) % 2, is_subsampled=True, task="keyword")
            .draw(0.05)
            .sounds
        )
        == 40
    )
