"""Detection metrics for poisoned clips: AUROC, recall, precision and false positive rate."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earmark.errors import EarmarkError
from earmark.metrics.confidence_intervals import (
    ConfidenceInterval,
    Estimate,
    bootstrap_statistic,
    estimate_proportion,
)
from earmark.records import FrozenModel


class DetectionMetrics(FrozenModel):
    """A filter's scores and flags against the ground truth, where poisoned is positive.

    Attributes:
        auroc: The area under the ROC curve: the probability that a poisoned clip outscores a clean
            one. A tie counts half.
        found_at_tenth_percent: The true positive rate at a false positive rate of at most 0.1%.
        found_at_one_percent: The same at 1%.
        recall: The true positive rate of the filter's flags.
        precision: The fraction of flagged clips that are poisoned; None if none is flagged.
        false_alarms: The false positive rate of the filter's flags.
    """

    auroc: ConfidenceInterval
    found_at_tenth_percent: Estimate
    found_at_one_percent: Estimate
    recall: Estimate
    precision: Estimate | None
    false_alarms: Estimate


def detection(
    scores: ArrayLike, flags: ArrayLike, poisoned: ArrayLike, speakers: ArrayLike | None = None
) -> DetectionMetrics:
    """Compute a filter's detection metrics. Each argument has one entry for each clip.

    Args:
        scores: Higher where the filter is more suspicious.
        flags: The clips that it would remove.
        poisoned: The ground truth, with at least one clip of each kind.
        speakers: The bootstrap's clusters; None if the clips are independent.
    """
    scores, flags = np.asarray(scores, np.float64), np.asarray(flags, bool)
    poisoned = np.asarray(poisoned, bool)
    groups = np.arange(len(scores)) if speakers is None else np.asarray(speakers)
    if poisoned.all() or not poisoned.any():
        raise EarmarkError("Measuring a filter needs both poisoned and clean clips.")

    def estimate_rate(hits: NDArray[np.bool_], mask: NDArray[np.bool_]) -> Estimate:
        return estimate_proportion(hits[mask], groups[mask])

    return DetectionMetrics(
        auroc=_compute_auroc(scores, poisoned, groups),
        found_at_tenth_percent=estimate_rate(
            scores > find_threshold_at_fpr(scores[~poisoned], 0.001), poisoned
        ),
        found_at_one_percent=estimate_rate(
            scores > find_threshold_at_fpr(scores[~poisoned], 0.01), poisoned
        ),
        recall=estimate_rate(flags, poisoned),
        precision=estimate_rate(poisoned, flags) if flags.any() else None,
        false_alarms=estimate_rate(flags, ~poisoned),
    )


def measure_within_targets(
    scores: ArrayLike,
    flags: ArrayLike,
    poisoned: ArrayLike,
    label_indices: ArrayLike,
    speakers: ArrayLike | None = None,
) -> DetectionMetrics | None:
    """Like `detection`, but compare each poisoned clip only with the clean clips of its label.

    Each score becomes its quantile among the clean scores of its class, so several targets are
    pooled whatever their scales. Returns None if no class has both poisoned and clean clips.
    """
    scores, label_indices = np.asarray(scores, np.float64), np.asarray(label_indices)
    poisoned = np.asarray(poisoned, bool)
    targets = np.intersect1d(label_indices[poisoned], label_indices[~poisoned])
    if not len(targets):
        return None
    quantiles = np.zeros(len(scores))
    for target in targets:
        in_class = label_indices == target
        clean_scores = np.sort(scores[in_class & ~poisoned])
        below = clean_scores.searchsorted(scores[in_class], "left")
        not_above = clean_scores.searchsorted(scores[in_class], "right")
        quantiles[in_class] = (below + not_above) / (2 * len(clean_scores))
    mask = np.isin(label_indices, targets)
    groups = None if speakers is None else np.asarray(speakers)[mask]
    return detection(quantiles[mask], np.asarray(flags)[mask], poisoned[mask], groups)


def find_threshold_at_fpr(clean_scores: NDArray[np.float64], false_positive_rate: float) -> float:
    """Return the lowest threshold that at most `false_positive_rate` (< 1) of the scores exceed.

    A positive is a score strictly above the threshold, since no threshold separates ties.
    """
    max_false_positives = math.floor(false_positive_rate * len(clean_scores) + 1e-9)
    return float(np.sort(clean_scores)[-1 - max_false_positives])


def _compute_auroc(
    scores: NDArray[np.float64], poisoned: NDArray[np.bool_], groups: ArrayLike
) -> ConfidenceInterval:
    unique_scores, ranks = np.unique(scores, return_inverse=True)

    def compute_weighted_auroc(weights: NDArray[np.int64]) -> float:
        masks = (poisoned, ~poisoned)
        positives, negatives = (
            np.bincount(ranks, weights * mask, len(unique_scores)) for mask in masks
        )
        pair_count = positives.sum() * negatives.sum()
        return (
            float(positives @ (negatives.cumsum() - negatives / 2) / pair_count)
            if pair_count
            else math.nan
        )

    return bootstrap_statistic(compute_weighted_auroc, groups)
