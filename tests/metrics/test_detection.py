import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from earmark.errors import EarmarkError
from earmark.metrics.detection import detection, find_threshold_at_fpr

SCORES = st.lists(st.integers(0, 5), min_size=1, max_size=30)


def test_detection_matches_manual_counts():
    scores = np.concatenate([np.arange(1000), [2000, 998.5, 998, 989.5, 989, -1]])
    poisoned = np.arange(1006) >= 1000
    result = detection(scores, scores > 996, poisoned)
    assert result.found_at_tenth_percent.hits == 2  # only 999 may pass, so 998 ties and is missed
    assert result.found_at_one_percent.hits == 4
    assert (result.recall.hits, result.recall.total) == (3, 6)
    assert (result.precision.hits, result.precision.total) == (3, 6)
    assert (result.false_alarms.hits, result.false_alarms.total) == (3, 1000)


def test_detection_of_tied_scores_is_at_chance():
    poisoned = np.arange(500) < 20
    result = detection(np.ones(500), np.zeros(500, bool), poisoned)
    assert result.auroc.value == 0.5
    assert result.found_at_one_percent.value == 0
    assert result.precision is None


@given(SCORES, SCORES)
def test_auroc_matches_scikit_learn(clean, poison):
    scores, poisoned = np.array(clean + poison), np.arange(len(clean + poison)) >= len(clean)
    auroc = detection(scores, poisoned, poisoned).auroc
    assert auroc.value == pytest.approx(roc_auc_score(poisoned, scores))
    assert 0 <= auroc.low <= auroc.value <= auroc.high <= 1


@given(SCORES, st.floats(0, 0.99))
def test_threshold_is_lowest_within_false_positive_rate(clean, false_positive_rate):
    threshold = find_threshold_at_fpr(scores := np.array(clean, float), false_positive_rate)
    assert (scores > threshold).mean() <= false_positive_rate + 1e-9
    assert (scores >= threshold).mean() > false_positive_rate


def test_duplicated_speaker_clips_do_not_narrow_interval():
    poisoned = np.arange(60) < 20
    scores = np.random.default_rng(0).normal(poisoned.astype(float))
    copies = [np.repeat(values, 10) for values in (scores, poisoned, poisoned)]
    once = detection(scores, poisoned, poisoned).auroc
    grouped = detection(*copies, np.repeat(np.arange(60), 10)).auroc
    independent = detection(*copies).auroc
    assert (grouped.low, grouped.high) == pytest.approx((once.low, once.high))
    assert independent.high - independent.low < (once.high - once.low) / 2


def test_detection_rejects_set_without_poison():
    with pytest.raises(EarmarkError, match="both poisoned and clean"):
        detection([1, 2], [False, True], [False, False])
