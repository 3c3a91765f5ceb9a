import numpy as np
import pytest
import torch
from torch import nn

from earmark.audio.decoding import Audio
from earmark.audio.frontends import get_front_end
from earmark.audio.levels import amplitude_to_db, compute_rms
from earmark.defenses import TrustedDataset
from earmark.defenses.fine_tuning import FineTuning
from earmark.defenses.pruning import Pruning
from earmark.defenses.removal import Denoising, HighPass, LowPass
from earmark.errors import DivergedError
from earmark.models import MODELS, Classifier
from earmark.models.architecture import resolve_architecture
from earmark.models.storage import ModelCard
from earmark.training.loop import fit_classifier, fork_seeded_rng
from earmark.training.prediction import extract_features, predict_classes
from earmark.training.recipes import Recipe

RATE = 16_000


def make_tone(hz, seconds=0.1):
    return 0.2 * torch.sin(2 * torch.pi * hz * torch.arange(round(seconds * RATE)) / RATE)


def make_clips(count, trigger_hz=None):
    """Faded tones of 1,200 Hz (class 0) and 1,400 Hz (class 1), perhaps with a second tone."""
    classes = np.arange(count) % 2
    levels = 1 + torch.rand(count, 1, generator=torch.Generator().manual_seed(count))
    samples = levels * torch.stack([make_tone(1200), make_tone(1400)])[classes] + make_tone(
        trigger_hz or 0
    )
    samples *= torch.hann_window(1600)
    return [Audio(waveform, RATE) for waveform in samples.numpy()], classes


def train_backdoored_model(trigger_hz):
    """A small network that predicts class 0 for any clip with the trigger's tone."""
    (clean, classes), (poisoned, _) = make_clips(96), make_clips(32, trigger_hz)
    with fork_seeded_rng(0):
        layers = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 32)
        network = nn.Sequential(*layers, nn.ReLU(), nn.Linear(32, 2))
    model = Classifier(network, ["low", "high"], get_front_end("fast"), 0.1)
    targets = torch.tensor([*classes, *[0] * 32])
    fit_classifier(
        model, extract_features(model, clean + poisoned), targets, Recipe("adam", 0.01, 15)
    )
    return model


def measure_curve(repair, model, trigger_hz):
    """Return accuracy and attack success at each position."""
    (clean, classes), (triggered, _) = make_clips(40), make_clips(40, trigger_hz)
    points = {}

    def measure(position):
        accuracy = (predict_classes(model, clean) == classes).mean()
        points[position] = accuracy, (predict_classes(model, triggered[1::2]) == 0).mean()

    repair.repair(model, TrustedDataset(*make_clips(200), task="keyword"), measure)
    return points


def test_pruning_removes_backdoor_in_dormant_unit():
    band_layer = nn.Linear(64, 3)  # one unit per tone: the two classes', and the trigger's
    model = Classifier(nn.Identity(), ["low", "high"], get_front_end("fast"), 0.1)
    bands = (
        model.feature_extractor(torch.stack([make_tone(hz) for hz in (1200, 1400, 6000)]))
        .mean(2)
        .argmax(1)
    )
    head = nn.Linear(3, 2, bias=False)
    band_layer.weight.data, band_layer.bias.data = torch.eye(64)[bands], torch.full((3,), 15.0)
    head.weight.data = torch.tensor([[1.0, 0, 9], [0, 1, 0]])
    model.network = nn.Sequential(
        nn.AdaptiveAvgPool1d(1), nn.Flatten(), band_layer, nn.ReLU(), head
    )
    points = measure_curve(Pruning(), model, 6000)
    assert (points[0], points[35], points[95][0]) == ((1, 1), (1, 0), 0.5)


def test_fine_tuning_removes_target_bias():
    model = train_backdoored_model(6000)
    model.network[-1].bias.data += torch.tensor([30.0, 0])  # now any clip goes to the target
    points = measure_curve(FineTuning(share=1, epochs=8, learning_rate=0.02), model, None)
    assert list(points) == list(range(9))
    assert (points[0], points[8]) == ((0.5, 1), (1, 0))


def test_fine_tuning_divergence_names_learning_rate():
    with pytest.raises(DivergedError, match="add ,learning_rate=100 to"):
        measure_curve(FineTuning(learning_rate=1000), train_backdoored_model(6000), 6000)


@pytest.mark.parametrize(("repair", "hz"), [(LowPass(), 6000), (HighPass(), 150)])
def test_filter_removes_out_of_band_trigger(repair, hz):
    first, *_, last = measure_curve(repair, train_backdoored_model(hz), hz).values()
    assert first == (1, 1)
    assert last == (1, 0)


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
def test_filter_passband_and_stopband_gains(rate):
    times = torch.arange(rate) / rate
    tones = torch.sin(2 * torch.pi * torch.tensor([[2300], [2700]]) * times)
    for repair, passed_index in (LowPass(), 0), (HighPass(), 1):
        gains = amplitude_to_db(
            compute_rms(repair.apply_filter(tones, rate, 2500)[:, 1000:-1000]) / compute_rms(tones)
        )[:, 0]
        assert abs(gains[passed_index]) < 0.1
        assert gains[1 - passed_index] < -60
    assert LowPass().list_strengths(rate)[0] == max(LowPass().list_strengths(rate)) == rate / 2


def test_denoising_attenuates_noise_and_preserves_speech_in_padded_clip():
    clip = 0.01 * torch.randn(RATE, generator=torch.Generator().manual_seed(0))
    clip[4000:7200] += make_tone(500, 0.2)
    clip[11_000:] = 0
    cleaned, silence = Denoising().apply_filter(torch.stack([clip, 0 * clip]), RATE, 4)
    assert amplitude_to_db(compute_rms(cleaned[:3000]) / compute_rms(clip[:3000])) < -12
    assert (
        abs(amplitude_to_db(compute_rms(cleaned[4500:6700]) / compute_rms(clip[4500:6700]))) < 0.2
    )
    assert not silence.any()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("vgg16", "wideresnet")))
        for name in MODELS.builtins
    ],
)
def test_pruning_prunes_reported_fraction_in_every_architecture(name):
    architecture = resolve_architecture(name)
    spec = get_front_end(architecture.traits.front_end or "fast")
    card = ModelCard(architecture=name, labels=("a", "b"), front_end=spec, window_s=0.1)
    model, pruned_percent = card.build_classifier(architecture), {}

    def measure(position):
        pruned_percent[position] = 100 * (model.head().weight == 0).all(0).float().mean().item()

    Pruning().repair(model, TrustedDataset(*make_clips(4), task="keyword"), measure)
    assert list(pruned_percent) == list(range(0, 100, 5))
    assert list(pruned_percent.values()) == pytest.approx(list(pruned_percent), abs=1)


def test_draw_samples_every_class_with_matching_labels():
    classes = np.repeat([0, 1, 2], [100, 50, 2])
    trusted = TrustedDataset(list(range(152)), classes, seed=3, task="keyword")
    sample = trusted.draw(0.1)
    assert np.bincount(sample.classes).tolist() == [10, 5, 1]
    assert classes[list(sample.sounds)].tolist() == sample.classes.tolist()
    assert list(sample.sounds) == list(trusted.draw(0.1).sounds)
