"""Sampling of trusted clips, the accuracy precondition, and the search and held-out split."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from earmark.audio.indexing import group_indices
from earmark.defenses import TrustedDataset
from earmark.metrics.classification import LabelIndices
from earmark.models import Classifier
from earmark.scanning.confirmation import ScanContext
from earmark.scanning.duplicates import BATCH_SIZE, DuplicateIndex
from earmark.scanning.evaluator import WaveformBatch, compute_log_odds
from earmark.scanning.objective import InversionObjective

_MIN_CLIPS_PER_LABEL = 4
_MAX_SEARCH_CLIPS = 60
_MIN_ADJUSTED_ACCURACY = 0.4  # balanced accuracy, rescaled so that chance is 0
_MIN_REFERENCE_LOG_ODDS = 0.5
_SCALED_MARGIN = 5.0


def sample_stratified(trusted: TrustedDataset, max_count: int) -> TrustedDataset:
    """Sample at most `max_count` clips, round-robin over classes (a subset, if they are many)."""
    return replace(
        trusted.select_clips(_interleave_classes(trusted, max_count)[:max_count]),
        is_subsampled=True,
    )


def sample_distinct_clips(
    trusted: TrustedDataset, max_count: int, window_s: float
) -> tuple[TrustedDataset, int]:
    """Sample like `sample_stratified`, skipping duplicates. Also return how many were skipped."""
    order, index = _interleave_classes(trusted, max_count), DuplicateIndex(window_s)
    selected: list[int] = []
    duplicate_count = 0
    while len(selected) < max_count and order:
        size = min(BATCH_SIZE, max(max_count - len(selected), duplicate_count))
        batch, order = order[:size], order[size:]
        is_duplicate = index.add_and_flag(trusted.select_clips(batch).sounds)
        selected += np.array(batch)[~is_duplicate].tolist()
        duplicate_count += int(is_duplicate.sum())
    return replace(trusted.select_clips(selected[:max_count]), is_subsampled=True), duplicate_count


def _interleave_classes(trusted: TrustedDataset, max_count: int) -> list[int]:
    """Shuffle clip indices round-robin over as many classes as `max_count` clips can represent."""
    order = np.random.default_rng(trusted.seed).permutation(len(trusted.classes))
    classes = list(dict.fromkeys(trusted.classes[order]))[: max_count // _MIN_CLIPS_PER_LABEL]
    order = order[np.isin(trusted.classes[order], classes)]
    return list(order[_order_round_robin(trusted.classes[order])].tolist())


def find_accuracy_problem(is_correct: ArrayLike, label_indices: ArrayLike) -> str | None:
    """Return the reason why the balanced accuracy rules out any detector, or None."""
    correct = np.asarray(is_correct)
    groups = group_indices(np.asarray(label_indices).tolist()).values()
    if len(groups) < 2:
        return "The distinct trusted clips all have one label. Give clips of at least two."
    accuracy, chance = np.mean([correct[indices].mean() for indices in groups]), 1 / len(groups)
    if accuracy < chance + _MIN_ADJUSTED_ACCURACY * (1 - chance):
        return (
            f"The model gets {accuracy:.0%} of each label's trusted clips right on average, where "
            f"chance gives {chance:.0%}. Check the order of its labels, its sample rate and its "
            "front end, and that the clips suit it."
        )
    return None


def build_scan_context(model: Classifier, clips: WaveformBatch) -> ScanContext:
    """Split correctly classified `clips` in two, and calibrate the objective on them."""
    log_odds = compute_log_odds(model, clips.waveforms)
    if np.median(log_odds.max(1)) < _MIN_REFERENCE_LOG_ODDS:
        model = _apply_temperature_scaling(model, clips)
        log_odds = compute_log_odds(model, clips.waveforms)
    baseline = np.zeros((len(model.labels),) * 2, np.float32)
    for label_index, members in group_indices(clips.label_indices.tolist()).items():
        baseline[label_index] = log_odds[members].mean(0)
    objective = InversionObjective(
        max(float(np.median(log_odds.max(1))), _MIN_REFERENCE_LOG_ODDS), baseline
    )
    # A stratified split, so that a rare class occurs in both sets.
    by_class = clips.label_indices.argsort(kind="stable")
    first, second = (
        indices[_order_round_robin(clips.label_indices[indices])]
        for indices in (by_class[::2], by_class[1::2])
    )
    held_out = np.concatenate([second, first[_MAX_SEARCH_CLIPS:]])
    return ScanContext(model, objective, clips[first[:_MAX_SEARCH_CLIPS]], clips[held_out])


class _LogitScaler(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, scores: Tensor) -> Tensor:
        return scores * self.factor


def _apply_temperature_scaling(model: Classifier, clips: WaveformBatch) -> Classifier:
    """Scale outputs whose range is too small for logits: cosines, sigmoids or probabilities."""
    best, second = model(clips.waveforms).topk(2).values.T
    scaler = _LogitScaler(_SCALED_MARGIN / float((best - second).median().clamp_min(1e-6)))
    network = nn.Sequential(model.network, scaler)
    scaled_model = Classifier(network, model.labels, model.front_end, model.window_s)
    scaled_model.feature_extractor = model.feature_extractor
    return scaled_model.to(model.device)


def _order_round_robin(label_indices: LabelIndices) -> LabelIndices:
    """Return the permutation that takes one clip of each class, then another, and so on."""
    ranks = np.empty(len(label_indices), int)
    for members in group_indices(label_indices.tolist()).values():
        ranks[members] = np.arange(len(members))
    return ranks.argsort(kind="stable")
