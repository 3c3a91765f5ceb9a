"""Whether a search could have found poison, and which of its label errors are reliable."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from earmark.auditing.dataset import WindowDataset
from earmark.auditing.detection import MIN_CLASS_CLIPS
from earmark.auditing.features import VOICED_FRACTION
from earmark.auditing.lda import LabelPredictions
from earmark.auditing.rules import Rule, find_concentrated_labels
from earmark.auditing.thresholds import THRESHOLDS


class UnresolvedWindows(NamedTuple):
    """Unflagged windows of one label that `rule` could neither accept as poison nor clear."""

    rule: Rule
    window_indices: NDArray[np.int64]


class Reliability(NamedTuple):
    """See `ClipScores` for the attributes. `unsearched` is keyed by label index."""

    agreement: float
    inconclusive_reason: str | None
    unsearched: dict[int, str]
    unresolved: tuple[UnresolvedWindows, ...]
    label_errors_checked: bool
    label_error_mask: Tensor


def assess_reliability(
    windows: WindowDataset,
    predictions: LabelPredictions,
    is_unflagged: Tensor,
    ambiguous_mask: Tensor,
) -> Reliability:
    """Measure the reference classifier, and decide which of its results are supported.

    Args:
        windows: The searched windows.
        predictions: The reference classifier's cross-validated predictions.
        is_unflagged: The mask of windows that are neither flagged nor trusted.
        ambiguous_mask: See `SearchResult.ambiguous_mask`.
    """
    if not is_unflagged.any():
        return Reliability(0.0, "Every clip is flagged.", {}, (), False, is_unflagged)
    agreement = 1 - windows.compute_error_rate(is_unflagged, predictions)
    sizes = windows.count_recordings_by_class(~windows.is_trusted)
    unsearched, searched_mask = {}, is_unflagged.clone()
    for label, size in enumerate(sizes.tolist()):
        indices = (is_unflagged & (windows.label_indices == label)).nonzero()[:, 0]
        accuracy = 1 - windows.compute_error_rate(indices, predictions) if len(indices) else 1.0
        if 0 < size < MIN_CLASS_CLIPS:
            unsearched[label] = f"it has fewer than {MIN_CLASS_CLIPS} distinct clips"
        elif accuracy < THRESHOLDS.min_usable_agreement:
            unsearched[label] = "the reference classifier misclassifies most of its clips"
        searched_mask[indices] = label not in unsearched

    is_voiced = windows.acoustic_features[:, VOICED_FRACTION] >= THRESHOLDS.min_voiced_fraction
    unsearched_count = int(sizes[list(unsearched)].sum())
    reason = None
    if agreement < THRESHOLDS.min_agreement:
        reason = (
            f"Only {int(100 * agreement)}% of clips are predicted as their label, and the audit "
            f"needs {THRESHOLDS.min_agreement:.0%} to detect wrong labels."
        )
    elif 2 * windows.count_recordings(is_voiced & ~windows.is_trusted) < sizes.sum():
        reason = "Most clips have no voiced speech, and the audit only finds poison in speech."
    elif unsearched_count >= THRESHOLDS.relabelled.speaker_count:
        causes = ", or ".join(sorted(set(unsearched.values())))
        reason = f"{unsearched_count:,} clips are in a class that was not searched: {causes}."

    unresolved = _find_unresolved(windows, predictions, searched_mask, ambiguous_mask)
    is_checked = (
        _compute_narrow_error_rate(predictions.margins[is_unflagged])
        <= THRESHOLDS.max_narrow_error_rate
        and agreement >= THRESHOLDS.min_usable_agreement
    )
    label_error_mask = predictions.is_clear_error & searched_mask & is_checked
    for item in unresolved:
        label_error_mask[item.window_indices] = False
    return Reliability(agreement, reason, unsearched, unresolved, is_checked, label_error_mask)


def _find_unresolved(
    windows: WindowDataset,
    predictions: LabelPredictions,
    searched_mask: Tensor,
    ambiguous_mask: Tensor,
) -> tuple[UnresolvedWindows, ...]:
    """Return each label's ambiguous clusters, or its concentrated errors, with its other errors."""
    is_error = predictions.margins < 0
    clear_counts, error_counts, sizes = (
        windows.count_recordings_by_class(mask & searched_mask)
        for mask in (predictions.is_clear_error, is_error, searched_mask)
    )
    concentrated_labels = find_concentrated_labels(clear_counts, error_counts - clear_counts, sizes)
    ambiguous_counts = windows.count_recordings_by_class(ambiguous_mask & searched_mask).tolist()
    unresolved = []
    for label, ambiguous_count in enumerate(ambiguous_counts):
        is_ambiguous = ambiguous_count >= THRESHOLDS.relabelled.speaker_count
        if is_ambiguous or label in concentrated_labels:
            rule = Rule.AMBIGUOUS_SOURCE_CLASS if is_ambiguous else Rule.CONCENTRATED_LABEL_ERRORS
            class_mask = searched_mask & (windows.label_indices == label)
            mask = class_mask & (ambiguous_mask | is_error)
            unresolved.append(UnresolvedWindows(rule, mask.nonzero()[:, 0].numpy()))
    return tuple(unresolved)


def _compute_narrow_error_rate(margins: Tensor) -> float:
    """Return the fraction of `margins` that are negative by under half the median magnitude.

    It tracks the classifier's own error rate. Unlike the agreement, it hardly depends on label
    errors, whose margins are far below zero if the classifier is accurate.
    """
    return float(((margins < 0) & (margins > -margins.abs().median() / 2)).float().mean())
