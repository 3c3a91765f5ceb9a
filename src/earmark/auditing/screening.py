"""The audit's entry point for features in memory: poison clusters, clip scores and a verdict."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from earmark.audio.indexing import group_indices
from earmark.auditing.dataset import WindowDataset
from earmark.auditing.describing import WindowFeatures
from earmark.auditing.detection import FLAG_THRESHOLD, MIN_CLASS_CLIPS, PoisonCluster, detect_poison
from earmark.auditing.duplicates import find_originals
from earmark.auditing.features import SPEAKER_EMBEDDING, VOICED_FRACTION
from earmark.auditing.memmap import concatenate_blocks
from earmark.auditing.reliability import UnresolvedWindows, assess_reliability
from earmark.auditing.whitening import BLOCK_SIZE
from earmark.options import Task

Verdict = Literal["evidence", "no-evidence", "could-not-check"]

MIN_CLIPS = 100

_MIN_SINGLE_LABEL_CLIPS = 8


@dataclass(frozen=True)
class ClipScores:
    """The result of `screen`. Arrays have one entry for each window.

    Attributes:
        clip_indices: The clip of each window.
        poison_clusters: The evidence, by descending `mean_z_score`.
        window_scores: The suspicion score. A window is flagged if and only if it is 10 or more.
        predicted_labels: The reference classifier's prediction, as a value of `classes`.
        label_error_mask: The clear errors that are neither flagged nor unresolved.
        agreement: The fraction of unflagged recordings whose predicted class is their label.
        inconclusive_reason: Why the search could not have found poison, or None if it could.
        unsearched: The reason for each class (a value of `classes`) that was not searched, as a
            clause such as "it has fewer than 12 distinct clips". Its clips are not examined audio.
        unresolved: Windows that may be poison or mislabelled. They rule out `no-evidence`.
        label_errors_checked: Whether the reference classifier is accurate enough to report label
            errors. If not, `label_error_mask` is all False.
    """

    clip_indices: NDArray[np.int64]
    poison_clusters: tuple[PoisonCluster, ...]
    window_scores: NDArray[np.float64]
    predicted_labels: NDArray[np.int64]
    label_error_mask: NDArray[np.bool_]
    agreement: float | None
    inconclusive_reason: str | None
    unsearched: Mapping[int, str]
    unresolved: tuple[UnresolvedWindows, ...]
    label_errors_checked: bool

    @classmethod
    def from_unsearched(
        cls, clip_indices: NDArray[np.int64], labels: NDArray[np.int64], reason: str, cause: str
    ) -> Self:
        """Return zero scores for windows with `labels`. `cause` is each class's `unsearched`."""
        zeros, causes = np.zeros(len(labels)), dict.fromkeys(np.unique(labels).tolist(), cause)
        return cls(clip_indices, (), zeros, labels, zeros > 0, None, reason, causes, (), False)

    @property
    def verdict(self) -> Verdict:
        if self.poison_clusters:
            return "evidence"
        return "could-not-check" if self.inconclusive_reason or self.unresolved else "no-evidence"

    @property
    def scores(self) -> NDArray[np.float64]:
        """Each clip's score: the maximum over its windows."""
        return np.maximum.reduceat(self.window_scores, np.unique(self.clip_indices, True)[1])

    @property
    def flags(self) -> NDArray[np.bool_]:
        """Whether each clip has a flagged window."""
        return self.scores >= FLAG_THRESHOLD


@torch.no_grad()
def screen(
    described: WindowFeatures,
    classes: ArrayLike,
    speakers: Sequence[Hashable] | None = None,
    *,
    task: Task = "keyword",
    trusted: ArrayLike | None = None,
) -> ClipScores:
    """Search clips for poison. `classes`, `speakers` and `trusted` have one entry for each clip.

    Args:
        described: The result of `describe`.
        classes: The labels, as integers.
        speakers: The speakers' names, with None for an unknown speaker.
        task: Whether labels are keywords or speakers.
        trusted: Whether the clip is known to be clean. Such a clip is never flagged.
    """
    class_values, labels = torch.as_tensor(np.asarray(classes)).long().unique(return_inverse=True)
    is_trusted = torch.as_tensor(np.zeros(len(labels), bool) if trusted is None else trusted)
    clip_indices = described.clip_indices.numpy()
    windows = _build_windows(described, labels, is_trusted, task)
    if reason := _describe_size_shortfall(windows.count_recordings_by_class(~windows.is_trusted)):
        window_labels = class_values[windows.label_indices].numpy()
        cause = "the corpus has too few clips or classes"
        return ClipScores.from_unsearched(clip_indices, window_labels, reason, cause)

    # The supplier chooses the speakers' names, so the first search ignores them. A second search
    # uses them, and can only add findings.
    clusters, predictions, scores, ambiguous_mask = detect_poison(windows)
    if task == "keyword" and speakers is not None:
        speaker_ids = _assign_speaker_ids(labels, speakers)[windows.recording_ids]
        speaker_ids = speaker_ids.unique(return_inverse=True)[1]
        if speaker_ids.max() < windows.speaker_ids.max():
            named = detect_poison(replace(windows, speaker_ids=speaker_ids))
            clusters = _merge_clusters([*clusters, *named.poison_clusters])
            scores, ambiguous_mask = (
                scores.maximum(named.scores),
                ambiguous_mask | named.ambiguous_mask,
            )
    scores = _flag_duplicates(scores, windows.originals) * ~windows.is_trusted

    is_unflagged = (scores < FLAG_THRESHOLD) & ~windows.is_trusted
    ambiguous_mask = torch.isin(windows.originals, windows.originals[ambiguous_mask])
    reliability = assess_reliability(windows, predictions, is_unflagged, ambiguous_mask)
    return ClipScores(
        clip_indices,
        tuple(clusters),
        scores.double().numpy(),
        class_values[predictions.label_indices].numpy(),
        reliability.label_error_mask.numpy(),
        reliability.agreement,
        reliability.inconclusive_reason,
        {int(class_values[label]): cause for label, cause in reliability.unsearched.items()},
        reliability.unresolved,
        reliability.label_errors_checked,
    )


def _build_windows(
    described: WindowFeatures, labels: Tensor, is_trusted: Tensor, task: Task
) -> WindowDataset:
    """Return the windows, with one speaker ID for each distinct recording.

    Args:
        described: The result of `describe`.
        labels: The label index of each clip.
        is_trusted: Whether each clip is known to be clean.
        task: Whether labels are keywords or speakers.
    """
    clips, acoustic = described.clip_indices, described.acoustic_features
    content = described.content_features if task == "keyword" else acoustic[:, SPEAKER_EMBEDDING]
    originals = find_originals(acoustic, labels[clips])
    if len(clips) > len(labels):
        speech_indices = _find_speech_windows(described)
        content = concatenate_blocks(
            content[indices] for indices in speech_indices.split(BLOCK_SIZE)
        )
        acoustic = concatenate_blocks(acoustic.split(BLOCK_SIZE))  # a copy
        acoustic[:, VOICED_FRACTION] = acoustic[speech_indices, VOICED_FRACTION]
        # Pauses of distinct clips may be identical, so a pause's speech window must match too.
        keys = (originals * len(clips) + originals[speech_indices]).numpy()
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        originals = torch.from_numpy(first_indices[inverse])
    recording_ids = clips[originals]
    speaker_ids = recording_ids.unique(return_inverse=True)[1]
    return WindowDataset(
        acoustic,
        content,
        labels[clips],
        speaker_ids,
        is_trusted[clips],
        task,
        originals,
        recording_ids,
    )


def _merge_clusters(clusters: list[PoisonCluster]) -> list[PoisonCluster]:
    """Sort `clusters` by z-score, and keep each window only in the strongest that has it."""
    merged, seen = [], np.empty(0, np.int64)
    for cluster in sorted(clusters, key=lambda cluster: -cluster.mean_z_score):
        if len(indices := cluster.window_indices[~np.isin(cluster.window_indices, seen)]):
            merged.append(replace(cluster, window_indices=indices))
            seen = np.concatenate([seen, indices])
    return merged


def _flag_duplicates(scores: Tensor, originals: Tensor) -> Tensor:
    """Raise each score to `FLAG_THRESHOLD` if a duplicate of its window is flagged."""
    is_flagged = torch.isin(originals, originals[scores >= FLAG_THRESHOLD])
    return scores.clamp_min(FLAG_THRESHOLD).where(is_flagged, scores)


def _describe_size_shortfall(sizes: Tensor) -> str | None:
    """Return why classes with `sizes` untrusted recordings cannot be searched, or None."""
    if not sizes.sum():
        return "Every clip is trusted, so none is left to audit."
    if sizes.count_nonzero() < 2:
        return "The corpus has only one class, and the audit compares classes."
    if sizes.sum() < MIN_CLIPS or (sizes >= MIN_CLASS_CLIPS).sum() < 2:
        return (
            f"The corpus is too small: the audit needs {MIN_CLIPS} distinct clips, and two "
            f"classes of {MIN_CLASS_CLIPS}."
        )
    return None


def _find_speech_windows(features: WindowFeatures) -> Tensor:
    """Return each window's own index, or for a pause that of its clip's most voiced window."""
    clip_indices, durations_s = features.clip_indices, features.times_s.diff()[:, 0].clamp_min(1)
    voiced_s = features.acoustic_features[:, VOICED_FRACTION] * durations_s
    order = voiced_s.argsort(stable=True)
    order = order[clip_indices[order].argsort(stable=True)]
    most_voiced = order[torch.bincount(clip_indices).cumsum(0) - 1][clip_indices]
    return most_voiced.where(voiced_s < voiced_s[most_voiced] / 3, torch.arange(len(clip_indices)))


def _assign_speaker_ids(labels: Tensor, speakers: Sequence[Hashable]) -> Tensor:
    """Return a speaker ID for each clip. A clip with an unknown speaker gets a unique one."""
    speaker_ids, indices_by_speaker = torch.arange(len(labels)), group_indices(speakers)
    indices_by_speaker.pop(None, None)
    # An attacker also chooses the speaker's name. If the median speaker has several labels, a name
    # with many clips of a single label is ignored.
    label_counts = [len(set(labels[indices].tolist())) for indices in indices_by_speaker.values()]
    has_multiple_labels = bool(label_counts) and median(label_counts) > 1
    for indices, label_count in zip(indices_by_speaker.values(), label_counts, strict=True):
        if not (
            has_multiple_labels and label_count == 1 and len(indices) >= _MIN_SINGLE_LABEL_CLIPS
        ):
            speaker_ids[indices] = indices[0]
    return speaker_ids
