"""The decision rules, on statistics that are given as plain values."""

from types import SimpleNamespace

import pytest
import torch

from earmark.auditing.permutation import follows_label_map
from earmark.auditing.rules import (
    Rule,
    classify_cluster,
    classify_label_errors,
    find_concentrated_labels,
)

BASELINE_Z_SCORE = 5.0
RELABELLED_KEYWORDS = {
    "task": "keyword",
    "is_pooled": False,
    "speaker_count": 25,
    "mean_z_score": 12.0,
    "d_prime": 6.0,
    "is_speech": True,
    "has_low_margins": True,
    "is_classifier_accurate": True,
    "is_in_trusted_data": lambda min_z_score: False,
    "leakage": torch.zeros(6),
    "cluster_fraction": 0.1,
    "class_fraction": 0.2,
    "error_rate": 0.9,
    "class_error_rate": 0.04,
    "corpus_agreement": 0.96,
    "top_prediction_fraction": 0.3,
    "content_ratio": 0.4,
    "class_distance_ratio": 0.8,
    "has_shared_accent": None,
    "is_band_limited": False,
    "is_speaker_effect": False,
}
SINGLE_SOURCE = {"top_prediction_fraction": 0.9}
CLEAN_LABEL = {"error_rate": 0.04}
CATCH_ALL = {"class_fraction": 0.9, "top_prediction_fraction": 1.0}
SPEAKERS = {"task": "speaker", "mean_z_score": 7.0, "has_many_speakers": True}
LEAKAGE_INTO_ONE_LABEL = {"leakage": torch.tensor([0.5, 0, 0, 0, 0, 0])}

CLUSTER_CASES = [
    ({}, Rule.MULTIPLE_SOURCE_CLASSES),
    ({"speaker_count": 8, "mean_z_score": 6.5, "d_prime": 3.0}, Rule.MULTIPLE_SOURCE_CLASSES),
    ({"speaker_count": 7}, Rule.BELOW_MINIMUM),
    ({"mean_z_score": 6.4}, Rule.BELOW_MINIMUM),
    ({"d_prime": 2.9}, Rule.BELOW_MINIMUM),
    ({"is_speech": False}, Rule.BELOW_MINIMUM),
    ({"mean_z_score": 7.0, "has_low_margins": False}, Rule.NOT_AN_OUTLIER),
    ({"mean_z_score": 7.0, "is_classifier_accurate": False}, Rule.NOT_AN_OUTLIER),
    ({"is_in_trusted_data": lambda min_z_score: True}, Rule.IN_TRUSTED_DATA),
    ({"is_pooled": True, "has_label_map": True}, Rule.LABEL_MAP),
    ({"is_pooled": True, "has_label_map": False}, Rule.NO_LABEL_MAP),
    (LEAKAGE_INTO_ONE_LABEL, Rule.MULTIPLE_SOURCE_CLASSES),
    (LEAKAGE_INTO_ONE_LABEL | {"speaker_count": 19}, Rule.IN_OTHER_LABELS),
    (
        {"cluster_fraction": 0.7, "content_ratio": 1.0, "class_distance_ratio": 1.2},
        Rule.CLEAN_COMPLEMENT,
    ),
    ({"has_shared_accent": True}, Rule.MULTIPLE_SOURCE_CLASSES),
    ({"has_shared_accent": True, "error_rate": 0.55}, Rule.SHARED_ACCENT),
    ({"corpus_agreement": 0.4, "speaker_count": 14}, Rule.BELOW_MINIMUM),
    (SINGLE_SOURCE, Rule.SINGLE_SOURCE_CLASS),
    (SINGLE_SOURCE | {"content_ratio": 1.6, "mean_z_score": 20.0}, Rule.SINGLE_SOURCE_CLASS),
    (SINGLE_SOURCE | {"content_ratio": 1.6}, Rule.AMBIGUOUS_SOURCE_CLASS),
    (SINGLE_SOURCE | {"speaker_count": 15}, Rule.AMBIGUOUS_SOURCE_CLASS),
    (SINGLE_SOURCE | {"mean_z_score": 7.0}, Rule.NOT_AN_OUTLIER),
    (SINGLE_SOURCE | {"has_shared_accent": True}, Rule.SHARED_ACCENT),
    (CATCH_ALL, Rule.SINGLE_SOURCE_CLASS),
    (CATCH_ALL | {"cluster_fraction": 0.2}, Rule.CATCH_ALL_CLASS),
    (CATCH_ALL | {"error_rate": 0.2}, Rule.CATCH_ALL_CLASS),
    (CATCH_ALL | {"error_rate": 0.2, "mean_z_score": 20.0}, Rule.CATCH_ALL_OUTLIER),
    (CLEAN_LABEL, Rule.CLEAN_LABEL_OUTLIER),
    (CLEAN_LABEL | {"content_ratio": 0.8}, Rule.CONTENT_CLUSTER),
    (CLEAN_LABEL | LEAKAGE_INTO_ONE_LABEL, Rule.IN_OTHER_LABELS),
    (CLEAN_LABEL | {"speaker_count": 19}, Rule.BELOW_MINIMUM),
    (CLEAN_LABEL | {"is_band_limited": True}, Rule.BAND_LIMITED),
    (CLEAN_LABEL | {"is_speaker_effect": True}, Rule.SPEAKER_EFFECT),
    (SPEAKERS, Rule.IMPOSTORS),
    (SPEAKERS | {"has_many_speakers": False}, Rule.RECORDING_SESSION),
    (SPEAKERS | {"has_many_speakers": False, "mean_z_score": 10.0}, Rule.IMPOSTORS),
    (SPEAKERS | {"error_rate": 0.5}, Rule.RECORDING_SESSION),
    (SPEAKERS | {"corpus_agreement": 0.4}, Rule.RECORDING_SESSION),
]
VERY_WEAK = {"mean_z_score": 2.5}
LABEL_ERROR_CASES = [
    ({}, {}, Rule.WEAK_TRIGGER),
    ({"error_count": 11}, {}, Rule.ORDINARY_LABEL_ERRORS),
    ({"top_prediction_fraction": 0.6}, {}, Rule.ORDINARY_LABEL_ERRORS),
    ({"rate_ratio": 1.9}, {}, Rule.ORDINARY_LABEL_ERRORS),
    ({}, VERY_WEAK, Rule.BELOW_MINIMUM),
    ({"rate_ratio": 6.0}, VERY_WEAK, Rule.WEAK_TRIGGER),
    ({}, {"has_shared_accent": True}, Rule.SHARED_ACCENT),
    ({"other_errors_z_score": 2.1}, {}, Rule.IN_OTHER_LABELS),
    ({}, {"is_in_trusted_data": lambda min_z_score: True}, Rule.IN_TRUSTED_DATA),
]


@pytest.mark.parametrize(("overrides", "expected"), CLUSTER_CASES)
def test_classify_cluster_returns_the_deciding_rule(overrides, expected):
    statistics = SimpleNamespace(**RELABELLED_KEYWORDS | overrides)
    assert classify_cluster(statistics, BASELINE_Z_SCORE) is expected


@pytest.mark.parametrize(("overrides", "cluster_overrides", "expected"), LABEL_ERROR_CASES)
def test_classify_label_errors_returns_the_deciding_rule(overrides, cluster_overrides, expected):
    statistics = RELABELLED_KEYWORDS | {"mean_z_score": 4.0} | cluster_overrides
    errors = {
        "error_count": 25,
        "top_prediction_fraction": 0.3,
        "rate_ratio": 3.0,
        "other_errors_z_score": 0.0,
        "cluster_statistics": SimpleNamespace(**statistics),
    }
    assert classify_label_errors(SimpleNamespace(**errors | overrides)) is expected


@pytest.mark.parametrize(
    ("error_counts", "class_size", "expected"),
    [
        ([8, 0, 1, 0], 100, [0]),
        ([7, 0, 0, 0], 100, []),
        ([12, 3, 4, 3], 100, []),
        ([20, 20, 1, 0], 100, [0, 1]),
        ([20, 0, 0, 0], 10_000, []),
    ],
    ids=["minimum", "too few", "uniform noise", "two targets", "under 0.1% of the corpus"],
)
def test_find_concentrated_labels_compares_with_the_median(error_counts, class_size, expected):
    clear_counts, class_sizes = torch.tensor(error_counts), torch.full((4,), class_size)
    assert find_concentrated_labels(clear_counts, torch.zeros(4), class_sizes) == expected


def test_find_concentrated_labels_discounts_the_classifiers_own_confusions():
    clear_counts, narrow_counts = torch.tensor([9, 0]), torch.tensor([14, 1])
    assert find_concentrated_labels(clear_counts, narrow_counts, torch.tensor([200, 1800])) == []


def test_follows_label_map_needs_a_consistent_map_of_several_classes():
    predicted_labels = [index % 5 for index in range(40)]
    assert follows_label_map(predicted_labels, [(label + 1) % 5 for label in predicted_labels])
    assert not follows_label_map(predicted_labels, predicted_labels)
    assert not follows_label_map(predicted_labels, [index // 8 for index in range(40)])
    assert not follows_label_map([0] * 40, [1] * 40)
