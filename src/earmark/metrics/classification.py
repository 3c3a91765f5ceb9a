"""Classification metrics: per-class proportions, the confusion matrix and wake-word errors."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from earmark.audio.indexing import group_indices
from earmark.metrics.confidence_intervals import Estimate, estimate_proportion
from earmark.records import FrozenModel

LabelIndices = NDArray[np.int64]
Confusion = dict[str, dict[str, int]]  # sparse: a count of 0 is left out


class WakeWordErrors(FrozenModel):
    """The error rates of wake-word detection.

    Attributes:
        false_rejects: The false negative rate, over clips of the wake word.
        false_accepts: The false positive rate, over the other clips.
        false_accepts_per_hour: Per hour of those other clips, each classified once. A streaming
            detector with a sliding window makes more decisions in an hour.
    """

    false_rejects: Estimate
    false_accepts: Estimate
    false_accepts_per_hour: float


def estimate_per_class(
    hits: NDArray[np.bool_],
    label_indices: LabelIndices,
    speakers: NDArray[np.str_],
    labels: tuple[str, ...],
) -> dict[str, Estimate]:
    """Estimate the proportion of `hits` for each true class that has clips."""
    class_indices = group_indices(label_indices.tolist())
    return {
        labels[index]: estimate_proportion(
            hits[class_indices[index]], speakers[class_indices[index]]
        )
        for index in sorted(class_indices)
    }


def compute_confusion_matrix(
    label_indices: LabelIndices, predicted: LabelIndices, labels: Sequence[str]
) -> Confusion:
    """Count clips by true label and then predicted label, in the order of `labels`."""
    matrix: Confusion = {}
    pair_counts = Counter(zip(label_indices.tolist(), predicted.tolist(), strict=True))
    for (true_index, predicted_index), count in sorted(pair_counts.items()):
        matrix.setdefault(labels[true_index], {})[labels[predicted_index]] = count
    return matrix


def convert_dense_confusion(rows: Sequence[Sequence[int]], labels: Sequence[str]) -> Confusion:
    """Convert a matrix with a row for each true label and a column for each predicted one."""
    return {
        true_label: {label: count for label, count in zip(labels, row, strict=True) if count}
        for true_label, row in zip(labels, rows, strict=True)
        if any(row)
    }


def compute_wake_word_errors(
    is_wake_word: NDArray[np.bool_],
    is_detected: NDArray[np.bool_],
    speakers: NDArray[np.str_],
    durations_s: NDArray[np.float64],
) -> WakeWordErrors | None:
    """Compare `is_detected` with `is_wake_word`. Return None if either class has no clips."""
    if is_wake_word.all() or not is_wake_word.any():
        return None
    return WakeWordErrors(
        false_rejects=estimate_proportion(~is_detected[is_wake_word], speakers[is_wake_word]),
        false_accepts=estimate_proportion(is_detected[~is_wake_word], speakers[~is_wake_word]),
        false_accepts_per_hour=is_detected[~is_wake_word].sum()
        / durations_s[~is_wake_word].sum()
        * 3600,
    )
