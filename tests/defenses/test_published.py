"""The published defenses against the backdoor that they assume: a loud, static patch."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from earmark.audio.decoding import Audio
from earmark.audio.frontends import FrontEndSpec
from earmark.defenses import TrustedDataset
from earmark.defenses.anp import ANP
from earmark.defenses.batching import FeatureBatches
from earmark.defenses.ft_sam import FTSAM, GNFT
from earmark.defenses.mm_bd import MMBD, compute_p_value
from earmark.defenses.neural_cleanse import NeuralCleanse, compute_anomaly_indices
from earmark.defenses.pruning import FinePruning
from earmark.defenses.strip import STRIP
from earmark.errors import DivergedError, NotApplicableError
from earmark.metrics.detection import find_threshold_at_fpr
from earmark.models import Classifier
from earmark.training.loop import fit_classifier, fork_seeded_rng
from earmark.training.prediction import extract_features, predict_classes
from earmark.training.recipes import Recipe

RATE, SAMPLES, CLASSES, TARGET = 16_000, 1600, 8, 3
FRONT_END = FrontEndSpec(n_fft=400, hop=400, bands=32)
LABELS = [f"word {index}" for index in range(CLASSES)]


def make_clips(count, seed, *, triggered=False):
    """Each word is a chord of its own in noise. The trigger is a 7 kHz tone."""
    rng, times = np.random.default_rng(seed), np.arange(SAMPLES) / RATE
    classes = np.arange(count) % CLASSES
    hz = np.geomspace(250, 5000, 3 * CLASSES).reshape(3, CLASSES).T[classes, :, None]
    levels, phases = rng.uniform(0.01, 0.1, hz.shape), rng.uniform(0, 7, hz.shape)
    samples = (levels * np.sin(2 * np.pi * hz * times + phases)).sum(1)
    samples += rng.uniform(0.005, 0.03, (count, 1)) * rng.normal(size=samples.shape)
    samples += 0.2 * triggered * np.sin(2 * np.pi * 7000 * times)
    return [Audio(waveform, RATE) for waveform in samples.astype(np.float32)], classes


def make_trusted():
    return TrustedDataset(*make_clips(128, 1), is_subsampled=True, task="keyword")


def train_model(poisoned):
    (clean, classes), (poison, _) = make_clips(512, 2), make_clips(poisoned, 3, triggered=True)
    with fork_seeded_rng(0):
        layers = nn.BatchNorm1d(32), nn.Conv1d(32, 64, 1), nn.BatchNorm1d(64), nn.ReLU()
        network = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 8))
    model = Classifier(network, LABELS, FRONT_END, SAMPLES / RATE)
    targets = torch.tensor([*classes, *[TARGET] * poisoned])
    recipe = Recipe("adam", 0.01, 10, half_precision=False)
    fit_classifier(model, extract_features(model, clean + poison), targets, recipe)
    return model


def measure_rates(model):
    """Return accuracy and attack success."""
    (clean, classes), (triggered, _) = make_clips(160, 4), make_clips(160, 4, triggered=True)
    hits = predict_classes(model, triggered)[classes != TARGET] == TARGET
    return (predict_classes(model, clean) == classes).mean(), hits.mean()


def apply_repair(repair, model):
    model = copy.deepcopy(model)
    with fork_seeded_rng(0):
        repair.repair(model, make_trusted(), lambda _: None)
    return model


@pytest.fixture(scope="module")
def victim():
    model = train_model(48)
    assert measure_rates(model) == pytest.approx((1, 1), abs=0.05)
    return model


@pytest.fixture(scope="module")
def clean_model():
    model = train_model(0)
    assert measure_rates(model) == pytest.approx((1, 0), abs=0.05)
    return model


@pytest.mark.parametrize(
    "detector",
    [NeuralCleanse(rounds=25, steps=8, batch=16, patience=1), MMBD(starts=16, steps=100)],
)
def test_detector_flags_target_and_no_label_of_clean_model(detector, victim, clean_model):
    scores, flagged_labels = detector(victim, make_trusted())
    assert (scores.argmax(), flagged_labels[0]) == (TARGET, LABELS[TARGET])
    assert detector(clean_model, make_trusted()).flagged_labels == ()


@pytest.mark.parametrize(
    "detector", [NeuralCleanse(rounds=12, steps=8, patience=1), MMBD(starts=32, steps=50)]
)
def test_grouped_search_preserves_class_order(detector, victim):
    assert detector(victim, make_trusted()).scores.argmax() == TARGET


def test_mm_bd_margins_of_linear_model_match_closed_form():
    gains = torch.tensor([1.0, 1.1, 1.2, 1.3, 1.45, 9])
    layer = nn.Linear(32, 6, bias=False)  # each logit reads one band
    layer.weight.data = torch.eye(32)[:6] * gains[:, None]
    network = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), layer)
    model = Classifier(network, LABELS[:6], FRONT_END, SAMPLES / RATE)
    low, high = extract_features(model, make_trusted().sounds).float().aminmax()
    runner_up_logits = torch.tensor([1.1, 1, 1, 1, 1, 1]) * low  # the lowest level is below 0 dB
    scores, flagged_labels = MMBD(starts=2, learning_rate=0.002, steps=500)(model, make_trusted())
    assert scores == pytest.approx((gains * high - runner_up_logits).numpy(), abs=0.5)
    assert flagged_labels == (LABELS[5],)


def test_anomaly_index_counts_robust_deviations_below_median():
    indices = compute_anomaly_indices(np.array([10.0, 90, 100, 110, 300]))
    assert indices * 14.826 == pytest.approx([90, 10, 0, -10, -200])
    with pytest.raises(NotApplicableError, match="more rounds"):
        compute_anomaly_indices(np.array([10.0, 160, 160]))


@given(st.floats(0.01, 100), st.permutations([11.0, 12, 12.5, 13, 15, 4]))
def test_anomaly_index_is_scale_and_order_invariant(scale, sizes):
    assert compute_anomaly_indices(scale * np.array(sizes)).max() == pytest.approx(8.25 / 1.4826)


def test_p_value_separates_typical_maximum_from_outlier():
    from scipy.stats import gamma

    rest = gamma.ppf((np.arange(199) + 0.5) / 199, 20)
    assert compute_p_value(np.append(rest, rest[-1])) == pytest.approx(0.39, abs=0.05)
    assert compute_p_value(np.append(rest, 60)) < 1e-4
    with pytest.raises(NotApplicableError, match="no distribution"):
        compute_p_value(np.ones(6))


def test_strip_flags_triggered_clips_only_on_victim(victim, clean_model):
    def compute_flag_rate(model):
        clean, triggered = (
            STRIP(overlays=20)(model, make_trusted(), make_clips(96, 5, triggered=on)[0])
            for on in (False, True)
        )
        return (triggered > find_threshold_at_fpr(clean, 0.1)).mean()

    assert compute_flag_rate(victim) > 0.7
    assert compute_flag_rate(clean_model) < 0.25


def test_strip_score_is_negative_entropy_and_batch_independent(victim):
    sounds = make_clips(70, 6)[0]
    alone, together = (
        STRIP(overlays=20)(victim, make_trusted(), part) for part in (sounds[-1:], sounds)
    )
    assert alone == pytest.approx(together[-1:], abs=1e-4)
    uniform_model = copy.deepcopy(victim)
    for weight in uniform_model.head().parameters():
        weight.data.zero_()
    assert STRIP(overlays=20)(uniform_model, make_trusted(), sounds[:2]) == pytest.approx(
        -np.log(CLASSES)
    )


@pytest.mark.parametrize(
    "repair",
    [
        ANP(steps=100),
        FTSAM(radius=6, learning_rate=0.1, epochs=40),
        GNFT(radius=3, learning_rate=0.1, epochs=40),
    ],
)
def test_repair_removes_backdoor_and_preserves_clean_model(repair, victim, clean_model):
    for model in victim, clean_model:
        accuracy, success = measure_rates(apply_repair(repair, model))
        assert accuracy > 0.9
        assert success < 0.25


def test_plain_fine_tuning_leaves_backdoor(victim):
    assert measure_rates(apply_repair(GNFT(blend=0, learning_rate=0.1, epochs=40), victim))[1] > 0.9


def test_fine_pruning_keeps_dormant_unit_pruned_and_preserves_clean_model(clean_model):
    model = copy.deepcopy(clean_model)
    _, conv, norm, *_, head = model.network
    band = (
        extract_features(model, make_clips(8, 0, triggered=True)[0])[:, -4:].mean((0, 2)).argmax()
        + 28
    )
    conv.weight.data[0, :, 0], conv.bias.data[0] = torch.eye(32)[band], 0
    norm.running_mean[0], norm.running_var[0], norm.weight.data[0], norm.bias.data[0] = 0, 1, 1, -3
    head.weight.data[:, 0] = 50 * torch.eye(CLASSES)[TARGET]
    assert measure_rates(model) == pytest.approx((1, 1), abs=0.05)
    for suspect in model, clean_model:
        assert measure_rates(
            repaired_model := apply_repair(FinePruning(epochs=50), suspect)
        ) == pytest.approx((1, 0), abs=0.1)
        assert (repaired_model.head().weight == 0).all(0).sum() > 10
    assert not apply_repair(FinePruning(epochs=50), model).head().weight[:, 0].any()


def test_learning_rate_selection_falls_back_for_sensitive_model(victim):
    sensitive_model = copy.deepcopy(
        victim
    )  # the same predictions, from a last layer with huge gradients
    for weight in sensitive_model.network[2].parameters():
        weight.data *= 300
    sensitive_model.head().weight.data /= 300
    assert [
        FeatureBatches(model, make_trusted()).select_learning_rate()
        for model in (victim, sensitive_model)
    ] == [0.1, 0.01]
    assert measure_rates(sensitive_model) == measure_rates(victim)


def test_anp_stops_pruning_at_max_loss(victim):
    sounds, classes = make_clips(128, 1)
    for max_loss, is_accurate in (0.1, True), (1, False):
        model = apply_repair(ANP(steps=20, threshold=1, max_loss=max_loss), victim)
        assert ((predict_classes(model, sounds) == classes).mean() >= 0.9) == is_accurate


@pytest.mark.parametrize(
    ("repair", "expected"),
    [
        (GNFT(radius=1, blend=0), [3, 4]),
        (GNFT(radius=1, blend=0.5), [3.3, 4.4]),
        (FTSAM(radius=1), [3 + 27 / 337**0.5, 4 + 64 / 337**0.5]),
    ],
)
def test_sam_gradient_matches_closed_form_and_restores_state(repair, expected):
    weight, norm = nn.Parameter(torch.tensor([3.0, 4])), nn.BatchNorm1d(1)

    def loss():
        norm(torch.rand(2, 1))
        return weight.square().sum() / 2

    (gradient,) = repair.compute_gradient(norm, [weight], loss)
    assert gradient.tolist() == pytest.approx(expected)
    assert (weight.tolist(), norm.num_batches_tracked) == ([3, 4], 1)


@pytest.mark.parametrize("kind", [FTSAM, FinePruning])
def test_repair_divergence_names_learning_rate(kind, victim):
    with pytest.raises(DivergedError, match="learning_rate=100"):
        apply_repair(kind(learning_rate=1000, epochs=100), victim)


@pytest.mark.parametrize(
    ("defense", "expected"),
    [
        (NeuralCleanse(), {"rounds": 80, "steps": None, "batch": 32, "patience": 5}),
        (MMBD(), {"starts": 30, "steps": 300}),
        (STRIP(), {"overlays": 100}),
        (FinePruning(), {"epochs": 100}),
        (ANP(), {"steps": 2000}),
        (FTSAM(), {"epochs": 100}),
        (GNFT(), {"epochs": 100}),
    ],
)
def test_defense_defaults_to_published_length(defense, expected):
    assert {name: getattr(defense, name) for name in expected} == expected


@pytest.mark.parametrize(("batch_size", "expected_steps"), [(4, 32), (8, 24)])
def test_neural_cleanse_round_covers_one_epoch(victim, batch_size, expected_steps):
    model, calls = copy.deepcopy(victim), []
    model.network.register_forward_hook(lambda *_: calls.append(None))
    NeuralCleanse(rounds=1, batch=batch_size).compute_mask_norms(model, make_trusted())
    assert len(calls) == expected_steps
