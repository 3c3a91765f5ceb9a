import numpy as np
import pytest
import sklearn.metrics
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from earmark.metrics import estimate_proportion
from earmark.metrics.classification import (
    compute_confusion_matrix,
    compute_wake_word_errors,
    convert_dense_confusion,
)
from earmark.metrics.confidence_intervals import bootstrap_mean
from earmark.metrics.stealth import compute_added_levels_db


@given(st.lists(st.booleans(), min_size=1, max_size=60))
def test_proportion_of_independent_clips_has_wilson_interval(hits):
    rate = estimate_proportion(hits)
    assert (rate.low, rate.high) == pytest.approx(
        binomtest(sum(hits), len(hits)).proportion_ci(method="wilson"), abs=1e-6
    )


def test_correlated_speakers_widen_interval():
    speakers = np.arange(1000) // 100
    by_clip, by_speaker = (
        estimate_proportion(speakers < 5),
        estimate_proportion(speakers < 5, speakers),
    )
    assert by_clip.high - by_clip.low < 0.07
    assert (by_speaker.low, by_speaker.value, by_speaker.high) == pytest.approx((0.2, 0.5, 0.8))


def test_proportion_and_mean_share_bootstrap_resamples():
    speakers = np.random.default_rng(0).integers(20, size=500)
    proportion = estimate_proportion(speakers < 7, speakers)
    mean = bootstrap_mean(speakers < 7, speakers)
    assert (proportion.low, proportion.high) == (mean.low, mean.high)


def test_perfect_proportion_has_nonzero_interval():
    assert estimate_proportion([True] * 20, np.arange(20) // 2).low < 0.85


def test_confusion_matrix_has_true_labels_in_rows():
    matrix = compute_confusion_matrix(np.array([0, 0, 1]), np.array([1, 1, 1]), ["a", "b", "c"])
    assert matrix == {"a": {"b": 2}, "b": {"b": 1}}


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_sparse_confusion_equals_converted_scikit_learn_matrix(pairs):
    classes, predicted = np.array(pairs).T
    dense = sklearn.metrics.confusion_matrix(classes, predicted, labels=range(5)).tolist()
    assert compute_confusion_matrix(classes, predicted, "edcba") == convert_dense_confusion(
        dense, "edcba"
    )


def test_wake_word_errors_match_manual_counts():
    is_wake_word, is_detected = (
        np.array([1, 1, 0, 0, 0, 0], bool),
        np.array([1, 0, 1, 0, 0, 0], bool),
    )
    errors = compute_wake_word_errors(
        is_wake_word, is_detected, np.array(list("abcdef")), np.full(6, 2.0)
    )
    assert (errors.false_rejects.value, errors.false_accepts.value) == (0.5, 0.25)
    assert errors.false_accepts_per_hour == 450


@pytest.mark.parametrize("scale", [1, 0.5])
def test_added_level_is_higher_over_active_frames(scale):
    time = torch.arange(16_000)[None] / 16_000
    speech, tone = 0.1 * torch.sin(2000 * time), 0.1 * torch.sin(9000 * time) * (time < 0.1)
    ((clip_db, active_db),) = compute_added_levels_db(
        speech, scale * (speech + tone), 16_000
    ).tolist()
    assert (clip_db, active_db) == pytest.approx((-10, 0), abs=0.4)
