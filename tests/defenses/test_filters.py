import numpy as np
import pytest

from earmark.defenses import DEFENSES, Filter, SuspectDataset
from earmark.defenses.activation_clustering import cluster_activations
from earmark.defenses.robust_covariance import trim_outliers
from earmark.defenses.spectral_signatures import compute_spectral_signatures
from earmark.defenses.spectre import SPECTRE, spectre
from earmark.errors import EarmarkError, UsageError
from earmark.metrics.detection import detection, measure_within_targets

METHODS = [compute_spectral_signatures, spectre, cluster_activations]


def make_features(shift, poison=30):
    """Three classes of 1,000 clips. The first `poison` are shifted along a low-variance axis."""
    rng = np.random.default_rng(0)
    classes = np.repeat(np.arange(3), 1000)
    features = rng.normal(size=(3000, 24)) * np.where(np.arange(24) < 6, 5, 1)
    features += 20 * rng.normal(size=(3, 24))[classes]
    features[:poison, -1] += shift
    rotation, _ = np.linalg.qr(rng.normal(size=(24, 24)))
    return features @ rotation, classes, np.arange(3000) < poison


def test_spectral_signatures_detect_shift_along_top_component():
    features, classes, poisoned = make_features(50)
    scores, flags = compute_spectral_signatures(features, classes)
    assert scores[poisoned].min() > scores[~poisoned].max()
    assert flags[poisoned].all()
    assert np.bincount(classes[flags]).tolist() == [45, 45, 45]
    centered = features[:1000] - features[:1000].mean(0)
    top = np.linalg.svd(centered, full_matrices=False).Vh[0]
    assert scores[:1000] == pytest.approx((centered @ top) ** 2, abs=0.01)


def test_spectre_detects_low_variance_shift():
    features, classes, poisoned = make_features(8)
    assert detection(*compute_spectral_signatures(features, classes), poisoned).recall.value < 0.2
    scores, flags = spectre(features, classes)
    assert detection(scores, flags, poisoned).found_at_tenth_percent.value == 1
    assert flags[poisoned].all()
    assert classes[flags].tolist() == [0] * 45
    assert scores[classes > 0].mean() == pytest.approx(1, abs=0.4)


def test_activation_clustering_flags_only_small_clusters():
    features, classes, poisoned = make_features(40, poison=100)
    scores, flags = cluster_activations(features, classes)
    assert (flags == poisoned).all()
    assert (scores[:1000] > 0).tolist() == poisoned[:1000].tolist()
    assert not cluster_activations(features, classes, max_share=0.05).flags.any()


@pytest.mark.parametrize("method", METHODS)
def test_degenerate_classes_give_finite_scores(method):
    features = np.zeros((60, 8), np.float32)
    features[:, :3] = np.random.default_rng(0).normal(size=(60, 3))
    features[3:20], features[22:40] = 0.1, 0.7
    classes = np.repeat([0, 1, 2, 4, 5], [1, 2, 17, 20, 20])
    scores, flags = method(features, classes, 0.3)
    assert np.isfinite(scores).all()
    assert not flags[classes == 2].any()
    assert not method(np.zeros((9, 4)), np.arange(9) % 2).flags.any()


def test_filter_settings_are_parsed_and_validated():
    assert DEFENSES.parse_instance("spectre,expected_rate=0.02") == SPECTRE(expected_rate=0.02)
    with pytest.raises(UsageError, match=r"expected_rate must be from 0 to 0\.5"):
        DEFENSES.parse_instance("spectre,expected_rate=5")


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (np.zeros(3), r"must return \(scores, flags\), not ndarray"),
        (([1, 2], [True] * 3), r"one score for each clip, in the shape \(3,\), not \(2,\)"),
        (([1, 2, 3], [[True]] * 3), r"one flag for each clip"),
        (([1, np.nan, 3], [True] * 3), "gave 1 of 3 clips a NaN"),
        (([1, 2, 3], [0, 2, 1]), "boolean flags"),
        ((["a", "b", "c"], [True] * 3), "arrays of numbers"),
    ],
)
def test_invalid_filter_output_is_rejected(output, message):
    class InvalidFilter(Filter):
        def screen(self, suspects):
            return output

    with pytest.raises(EarmarkError, match=f"InvalidFilter.screen.*{message}"):
        InvalidFilter()(SuspectDataset([], np.arange(3), np.arange(3), None, task="keyword"))


@pytest.mark.parametrize("seed", range(3))
def test_trim_outliers_keeps_gaussian_points(seed):
    points = np.random.default_rng(seed).normal(size=(1000, 9))
    assert len(trim_outliers(points, poison_count=50)) == 1000


@pytest.mark.parametrize(("poison_count", "min_count"), [(0, 1000), (5, 990), (30, 960)])
def test_trim_outliers_removes_poison_within_limit(poison_count, min_count):
    points = np.random.default_rng(0).normal(size=(1000, 9))
    points[:30, 0] += 20
    inliers = trim_outliers(points - points.mean(0), poison_count)
    assert len(inliers) >= min_count
    assert (inliers[:, 0] > 10).sum() == max(0, 30 - 2 * poison_count)


@pytest.mark.parametrize(("max_fraction", "expected_class"), [(None, 0), (0.33, 3)])
def test_spectre_small_class_limit_keeps_true_target(max_fraction, expected_class, monkeypatch):
    if max_fraction:  # the control: small classes get the same limit as large ones
        monkeypatch.setattr("earmark.defenses.spectre._SMALL_CLASS_POISON_FRACTION", max_fraction)
    features, classes, _ = make_features(8, poison=60)
    features = np.vstack([features, np.random.default_rng(1).normal(size=(160, 24))])
    classes = np.append(classes, [3] * 160)
    assert set(classes[spectre(features, classes, 60 / len(classes)).flags]) == {expected_class}


def test_spectre_flags_all_poison_in_small_target_class():
    features = np.random.default_rng(0).normal(size=(900, 8))
    features[:60, 0] += 12
    assert spectre(features, np.arange(900) // 300, expected_rate=60 / 900).flags[:60].all()


def test_within_target_ranking_ignores_score_scale_of_each_class():
    classes, poisoned = np.arange(600) // 200, np.isin(np.arange(600), [199, 399])
    scores = np.arange(600.0)  # each poisoned clip leads its class, and the last class leads all
    assert detection(scores, poisoned, poisoned).found_at_one_percent.value == 0
    result = measure_within_targets(scores, poisoned, poisoned, classes)
    assert result.auroc.value == result.found_at_one_percent.value == 1
    assert result.false_alarms.total == 398


@pytest.mark.parametrize("seed", range(3))
def test_within_target_ranking_equals_detection_on_single_target(seed):
    rng = np.random.default_rng(seed)
    classes, poisoned = np.arange(600) // 300, np.arange(600) < 40
    scores = rng.integers(20, size=600) + 5 * poisoned  # has ties
    expected = detection(scores[:300], scores[:300] > 18, poisoned[:300])
    assert measure_within_targets(scores, scores > 18, poisoned, classes) == expected


def test_within_target_ranking_is_none_without_clean_clips_in_target():
    poisoned = np.arange(4) < 2
    assert measure_within_targets(np.arange(4), poisoned, poisoned, poisoned) is None
