"""The search for poison: cluster each label, apply `rules`, and expand the accepted clusters."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.auditing.cluster_statistics import ClusterStatistics, LabelErrorStatistics
from earmark.auditing.clustering import Cluster
from earmark.auditing.dataset import SearchState, WindowDataset
from earmark.auditing.lda import LabelPredictions
from earmark.auditing.rules import (
    POISON_KINDS,
    PoisonKind,
    Rule,
    classify_cluster,
    classify_label_errors,
    meets_minimum,
)
from earmark.auditing.thresholds import THRESHOLDS
from earmark.auditing.whitening import compute_class_means, whiten_features
from earmark.progress import track_progress

FLAG_THRESHOLD = 10.0
MIN_CLASS_CLIPS = 12

_POOLED_PRIORITY = 1.2
_MAX_SPEAKER_CLUSTER_FRACTION = 0.6
# Expansion: the z-score above which a window joins an accepted cluster.
_FLAG_Z_SCORE_RANGE, _MISCLASSIFIED_FLAG_Z_SCORE = (4.5, 6.5), 3.5
_MIN_RESIDUAL_ERROR_RATIO = 4.0
_DEGENERATE_Z_SCORE = 100.0
_MAX_MARGIN_SCORE, _MAX_CLUSTER_SCORE = 4.0, 5.9  # their sum is under `FLAG_THRESHOLD`


@dataclass(frozen=True)
class PoisonCluster:
    """Flagged windows that share an acoustic pattern which could be a backdoor's trigger.

    Attributes:
        rule: The rule that accepted the cluster.
        window_indices: The windows, by descending z-score.
        speaker_count: The number of speakers, or else recordings, in the accepted cluster.
        mean_z_score: See `Cluster.mean_z_score`.
        d_prime: See `Cluster.d_prime`.
    """

    rule: Rule
    window_indices: NDArray[np.int64]
    speaker_count: int
    mean_z_score: float
    d_prime: float

    @property
    def kind(self) -> PoisonKind:
        return POISON_KINDS[self.rule]


class SearchResult(NamedTuple):
    """The result of `detect_poison`. Tensors have one entry for each window.

    Attributes:
        poison_clusters: The accepted clusters, by descending `mean_z_score`.
        predictions: Those of a reference classifier that is fitted without the accepted clusters.
        scores: The suspicion score, which is at least `FLAG_THRESHOLD` for poison.
        ambiguous_mask: The members of clusters that `Rule.AMBIGUOUS_SOURCE_CLASS` decided.
    """

    poison_clusters: list[PoisonCluster]
    predictions: LabelPredictions
    scores: Tensor
    ambiguous_mask: Tensor


def detect_poison(windows: WindowDataset) -> SearchResult:
    """Search each label, and all labels pooled, for clusters that the rules accept as poison."""
    predictions, active_mask = windows.initial_predictions, ~windows.is_trusted
    state = _build_state(windows, torch.ones_like(active_mask), active_mask)
    clusters = _find_clusters(
        state, track_progress([None, *range(windows.class_count)], "Searching")
    )
    accepted, ambiguous_mask = _apply_rules(clusters, state)
    if not accepted:
        return SearchResult([], predictions, _score_cleared(clusters, predictions), ambiguous_mask)

    # The poison biased the whitening and the classifier, so both are refitted without it. This is
    # done once: excluding the expanded clusters too would make their natural variation an outlier.
    accepted_indices = torch.cat([cluster.member_indices for cluster, _ in accepted])
    clean_mask = active_mask.index_fill(0, accepted_indices, False)
    predictions = windows.classifier.fit_predict(clean_mask | windows.is_trusted)
    del state  # frees its points before the next ones are allocated
    fit_mask = clean_mask & (predictions.margins >= 0) | windows.is_trusted
    state = _build_state(windows, fit_mask, clean_mask)

    scores, poison_clusters = _score_margins(predictions), []
    for cluster, rule in accepted:
        expanded = _expand_cluster(cluster, state, predictions)
        indices, z_scores = expanded.indices, expanded.scores
        is_new = expanded.member_mask & (scores[indices] < FLAG_THRESHOLD)
        flagged_scores = FLAG_THRESHOLD + z_scores.clamp_min(0)
        new_scores = flagged_scores.where(is_new, _score_unflagged(expanded, predictions))
        scores[indices] = scores[indices].maximum(new_scores)
        if is_new.any():
            ranked = indices[is_new][z_scores[is_new].argsort(descending=True)].numpy()
            speaker_count = windows.count_speakers(cluster.member_indices)
            poison_clusters.append(
                PoisonCluster(rule, ranked, speaker_count, cluster.mean_z_score, cluster.d_prime)
            )
    poison_clusters.sort(key=lambda poison_cluster: -poison_cluster.mean_z_score)
    return SearchResult(poison_clusters, predictions, scores, ambiguous_mask)


def _build_state(windows: WindowDataset, fit_mask: Tensor, active_mask: Tensor) -> SearchState:
    """Whiten the acoustic features by the covariance of the windows in `fit_mask`."""
    features, labels = windows.acoustic_features, windows.label_indices
    points = whiten_features(features, labels, fit_mask, windows.originals)
    return SearchState(windows, points, active_mask)


def _find_clusters(state: SearchState, labels: Iterable[int | None]) -> list[Cluster]:
    """Return the candidate clusters of each of `labels`, where None pools all labels."""
    windows, mask = state.windows, state.active_mask
    means = compute_class_means(state.points, windows.label_indices, windows.class_count, mask)
    sizes, margins = windows.count_recordings_by_class(mask), windows.initial_predictions.margins
    return [
        cluster
        for label in labels
        if label is None or MIN_CLASS_CLIPS <= sizes[label] < sizes.sum()
        for cluster in state.build_subspace(label, means).find_clusters(margins)
        # The majority of a speaker's windows is assumed to be that speaker.
        if windows.task == "keyword"
        or cluster.member_mask.float().mean() <= _MAX_SPEAKER_CLUSTER_FRACTION
    ]


def _apply_rules(
    clusters: list[Cluster], state: SearchState
) -> tuple[list[tuple[Cluster, Rule]], Tensor]:
    """Classify `clusters`, strongest first. A label is searched again without an accepted one.

    Returns:
        The accepted clusters with their rules, and `SearchResult.ambiguous_mask`.
    """
    windows, ambiguous_mask = state.windows, torch.zeros_like(state.active_mask)
    accepted: list[tuple[Cluster, Rule]] = []
    pending, z_scores_by_label = _sort_by_priority(clusters), _measure_baselines(clusters, state)
    while pending:
        cluster = pending.pop()
        others = sorted(z for label, z in z_scores_by_label.items() if label != cluster.label)
        baseline_z_score = others[len(others) * 2 // 3] if others else 0.0
        rule = classify_cluster(ClusterStatistics(cluster, state), baseline_z_score)
        if rule is Rule.AMBIGUOUS_SOURCE_CLASS:
            ambiguous_mask[cluster.member_indices] = True
        elif rule in POISON_KINDS:
            accepted.append((cluster, rule))
            active_mask = state.active_mask.index_fill(0, cluster.member_indices, False)
            state = replace(state, active_mask=active_mask)
            labels = [*range(windows.class_count)] if cluster.label is None else [cluster.label]
            ambiguous_mask[cluster.indices] = False  # the new search decides these windows again
            new_clusters = _find_clusters(state, labels)
            pending = [other for other in pending if other.label not in (None, *labels)]
            pending = _sort_by_priority(pending + new_clusters)
            z_scores_by_label |= dict.fromkeys(labels, 0.0)
            z_scores_by_label |= _measure_baselines(new_clusters, state)

    targets = {cluster.label for cluster, _ in accepted}
    if windows.task == "keyword" and None not in targets and state.is_classifier_accurate:
        for label in (label for label in range(windows.class_count) if label not in targets):
            errors = _measure_label_errors(label, clusters, state)
            if (rule := classify_label_errors(errors)) in POISON_KINDS:
                accepted.append((errors.cluster_statistics.cluster, rule))
    return accepted, ambiguous_mask


def _measure_label_errors(
    label: int, clusters: list[Cluster], state: SearchState
) -> LabelErrorStatistics:
    """The classifier may have learned a weak trigger, so it is refitted without likely clusters."""
    candidates = (ClusterStatistics(c, state) for c in clusters if c.label == label)
    excluded = [
        statistics.member_indices
        for statistics in candidates
        if meets_minimum(statistics, THRESHOLDS.weak_trigger) and statistics.has_low_margins
    ]
    predictions = (
        state.predict_without(torch.cat(excluded))
        if excluded
        else state.windows.initial_predictions
    )
    return LabelErrorStatistics(label, predictions, state)


def _sort_by_priority(clusters: list[Cluster]) -> list[Cluster]:
    """Put the strongest cluster last. A pooled cluster outranks its parts in single labels."""
    return sorted(
        clusters, key=lambda c: c.mean_z_score * (_POOLED_PRIORITY if c.label is None else 1)
    )


def _measure_baselines(clusters: list[Cluster], state: SearchState) -> dict[int, float]:
    """Return the `mean_z_score` of each label's best separated cluster: its natural variation."""
    z_scores_by_label = {}
    for cluster in sorted(clusters, key=lambda cluster: cluster.d_prime):
        statistics = ClusterStatistics(cluster, state)
        if cluster.label is None or statistics.speaker_count < THRESHOLDS.relabelled.speaker_count:
            continue
        # With two labels one cluster is the whole baseline, so it must not be present in both.
        if state.windows.class_count != 2 or statistics.leakage.sum() <= 1:
            z_scores_by_label[cluster.label] = cluster.mean_z_score
    return z_scores_by_label


def _expand_cluster(
    accepted: Cluster, state: SearchState, predictions: LabelPredictions
) -> Cluster:
    """Add the weak members of `accepted`, because a few clips suffice to teach a backdoor."""
    windows, indices, mask = state.windows, accepted.member_indices, state.active_mask
    means = compute_class_means(state.points, windows.label_indices, windows.class_count, mask)
    extended_state = replace(state, active_mask=mask.index_fill(0, indices, True))
    subspace = extended_state.build_subspace(accepted.label, means)
    member_mask = torch.isin(subspace.indices, indices)
    is_misclassified = predictions.margins[subspace.indices] < 0
    cluster = subspace.measure_cluster(member_mask)
    for _ in range(2):  # only strong members set the direction, or it drifts to natural variation
        core_mask = (cluster.scores > cluster.mean_z_score / 2) & (member_mask | is_misclassified)
        if core_mask.any():
            cluster = subspace.measure_cluster(core_mask)
    midpoint = cluster.mean_z_score / 2
    cutoffs = torch.where(
        is_misclassified,
        min(midpoint, _MISCLASSIFIED_FLAG_Z_SCORE),
        float(np.clip(midpoint, *_FLAG_Z_SCORE_RANGE)),
    )
    # If the label still has far more clear errors than the others, most of them are poison too.
    label, error_mask = (
        accepted.label if windows.class_count > 2 else None,
        predictions.is_clear_error,
    )
    if (
        label is not None
        and state.compute_rate_ratio(error_mask, label) >= _MIN_RESIDUAL_ERROR_RATIO
    ):
        cutoffs[error_mask[subspace.indices]] = 0
    if cluster.mean_z_score > _DEGENERATE_Z_SCORE:  # the background's deviation is almost zero
        cutoffs.clamp_min_(cluster.mean_z_score / 10)
    return cluster._replace(member_mask=cluster.scores > cutoffs)


def _score_cleared(clusters: list[Cluster], predictions: LabelPredictions) -> Tensor:
    """Score windows by their margin, and by misclassified or strong clusters that were cleared."""
    scores, minimum = _score_margins(predictions), THRESHOLDS.clean_label
    for cluster in clusters:
        is_strong = (
            cluster.mean_z_score >= minimum.mean_z_score and cluster.d_prime >= minimum.d_prime
        )
        if is_strong or predictions.margins[cluster.member_indices].median() < 0:
            cluster_scores = _score_unflagged(cluster, predictions)
            scores[cluster.indices] = scores[cluster.indices].maximum(cluster_scores)
    return scores


def _score_unflagged(cluster: Cluster, predictions: LabelPredictions) -> Tensor:
    """Score `cluster.indices` by their margins and z-scores, below `FLAG_THRESHOLD`."""
    bounded = _MAX_CLUSTER_SCORE * torch.tanh(cluster.scores.clamp_min(0) / _MAX_CLUSTER_SCORE)
    return _score_margins(predictions)[cluster.indices] + bounded


def _score_margins(predictions: LabelPredictions) -> Tensor:
    """Map each margin to a score between 0 (fits its label) and `_MAX_MARGIN_SCORE`."""
    median_margin = predictions.margins.median().abs().clamp_min(1e-3)
    return _MAX_MARGIN_SCORE * torch.sigmoid(-4 * predictions.margins / median_margin)
