"""The statistics that `rules` compares with `thresholds`. Costly ones are computed on demand."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.auditing.clustering import ClassSubspace, Cluster
from earmark.auditing.dataset import SearchState
from earmark.auditing.features import MAX_LEVELS, VOICED_FRACTION
from earmark.auditing.lda import LabelPredictions
from earmark.auditing.permutation import follows_label_map
from earmark.auditing.thresholds import THRESHOLDS
from earmark.auditing.whitening import compute_class_means, whiten_features

_HIGH_BAND_COUNT = 8


class ClusterStatistics:
    """The statistics of `cluster` at the stage `state`. Counts and rates are by recording."""

    def __init__(self, cluster: Cluster, state: SearchState) -> None:
        self.cluster, self.state, self.windows = cluster, state, state.windows
        self.member_indices = cluster.member_indices
        self.task, self.is_pooled = self.windows.task, cluster.label is None
        self.mean_z_score, self.d_prime = cluster.mean_z_score, cluster.d_prime
        self.speaker_count = self.windows.count_speakers(self.member_indices)

    @property
    def cluster_fraction(self) -> float:
        """The members' fraction of their label, or of the corpus if the cluster is pooled."""
        count_recordings = self.windows.count_recordings
        return count_recordings(self.member_indices) / count_recordings(self.cluster.indices)

    @property
    def class_fraction(self) -> float:
        """The label's fraction of the active recordings."""
        count_recordings = self.windows.count_recordings
        return count_recordings(self.cluster.indices) / count_recordings(self.state.active_mask)

    @property
    def is_speech(self) -> bool:
        """Whether the median member has voiced frames, unlike silence or noise."""
        voiced_fractions = self.windows.acoustic_features[self.member_indices, VOICED_FRACTION]
        return bool(voiced_fractions.float().median() >= THRESHOLDS.min_voiced_fraction)

    @property
    def is_classifier_accurate(self) -> bool:
        return self.state.is_classifier_accurate

    @property
    def has_low_margins(self) -> bool:
        """Whether members fit their label poorly, even for a classifier that was fitted on them."""
        margins = self.windows.initial_predictions.margins[self.cluster.indices]
        members, rest = margins[self.cluster.member_mask], margins[~self.cluster.member_mask]
        is_low = members.median() < THRESHOLDS.low_margin_ratio * rest.median()
        return bool(members.quantile(0.25) < 0 or is_low)

    @cached_property
    def held_out_predictions(self) -> LabelPredictions:
        """The predictions of a classifier that is fitted without the members."""
        return self.state.predict_without(self.member_indices)

    @property
    def error_rate(self) -> float:
        """The members' error rate in `held_out_predictions`."""
        return self.windows.compute_error_rate(self.member_indices, self.held_out_predictions)

    @property
    def class_error_rate(self) -> float:
        """The error rate of the rest of the label."""
        indices = self.cluster.indices[~self.cluster.member_mask]
        return self.windows.compute_error_rate(indices, self.held_out_predictions)

    @property
    def corpus_agreement(self) -> float:
        """The accuracy on all active windows outside the cluster."""
        mask = self.state.active_mask.index_fill(0, self.member_indices, False)
        return 1 - self.windows.compute_error_rate(mask, self.held_out_predictions)

    @property
    def top_prediction_fraction(self) -> float:
        """The fraction of the misclassified members that have the most frequent prediction."""
        indices, predictions = self.member_indices, self.held_out_predictions
        error_indices = indices[predictions.label_indices[indices] != self.cluster.label]
        return self.windows.compute_top_prediction_fraction(error_indices, predictions)

    @property
    def has_label_map(self) -> bool:
        """Whether the members' labels are a one-to-one function of their predicted labels."""
        indices = self.windows.select_one_per_recording(self.member_indices)
        predicted_labels = self.held_out_predictions.label_indices[indices].tolist()
        return follows_label_map(predicted_labels, self.windows.label_indices[indices].tolist())

    @cached_property
    def z_scores(self) -> Tensor:
        """The z-score of every window of the corpus along the cluster's direction."""
        return self.cluster.score_windows(self.state.points)

    @cached_property
    def leakage(self) -> Tensor:
        """Each other label's recordings with half the members' z-score, per member, descending."""
        mask = (self.z_scores > self.mean_z_score / 2) & self._other_label_mask
        counts = self.windows.count_recordings_by_class(mask).sort(descending=True).values
        return counts / self.windows.count_recordings(self.member_indices)

    def is_in_trusted_data(self, min_z_score: float) -> bool:
        """Whether the label's trusted windows exceed `min_z_score` at half the members' rate."""
        windows, label = self.windows, self.cluster.label
        trusted_mask = windows.is_trusted & (label is None or windows.label_indices == label)
        expected_count = self.cluster_fraction * windows.count_recordings(trusted_mask)
        observed_count = windows.count_recordings((self.z_scores > min_z_score) & trusted_mask)
        return observed_count >= max(THRESHOLDS.min_trusted_recordings, expected_count / 2)

    @cached_property
    def has_shared_accent(self) -> bool | None:
        """Whether the members' speakers cluster under other labels too; None if few occur there."""
        windows, other_mask = self.windows, self._other_label_mask
        speaker_ids = windows.speaker_ids
        same_speaker_mask = other_mask & torch.isin(speaker_ids, speaker_ids[self.member_indices])
        if 2 * windows.count_speakers(same_speaker_mask) < self.speaker_count:
            return None
        if (other_mask & ~same_speaker_mask).sum() < THRESHOLDS.min_accent_reference_windows:
            return False
        subspace = ClassSubspace.from_points(
            None, self.state.points, windows.label_indices, speaker_ids, other_mask
        )
        d_prime = subspace.measure_cluster(same_speaker_mask[subspace.indices]).d_prime
        return d_prime > THRESHOLDS.min_accent_d_prime

    @property
    def is_speaker_effect(self) -> bool:
        """Whether unnamed members are one speaker's repetitions, or speakers of other labels too.

        The first shows as low variance. The second shows when other labels' windows have members
        as nearest neighbors about as often as the cluster's size predicts.
        """
        subspace = self.state.build_subspace(self.cluster.label)
        mask, points = torch.isin(subspace.indices, self.member_indices), subspace.project_points()
        max_variance = THRESHOLDS.max_single_speaker_variance_ratio * points.var(0).sum()
        if points[mask].var(0).sum() < max_variance:
            return True
        if self.mean_z_score >= THRESHOLDS.max_accent_z_score:
            return False
        directions = F.normalize(points - points[~mask].mean(0))
        neighbor_rate = mask[(subspace.background @ directions.T).argmax(1)].float().mean()
        return bool(neighbor_rate > THRESHOLDS.min_accent_neighbor_ratio * mask.float().mean())

    @property
    def has_many_speakers(self) -> bool:
        """Whether the members' speaker embeddings vary much more than one speaker's do."""
        embeddings, labels = self.windows.content_features.float(), self.windows.label_indices
        means = compute_class_means(embeddings, labels, self.windows.class_count)
        within_variance = (embeddings - means[labels]).var(0).sum()
        member_excess = embeddings[self.member_indices].var(0).sum() - within_variance
        total_excess = embeddings.var(0).sum() - within_variance
        return bool(member_excess >= THRESHOLDS.min_multiple_speaker_variance * total_excess)

    @property
    def is_band_limited(self) -> bool:
        """Whether members lack the highest frequencies, as after a telephone or a lossy codec."""
        features, mask = self.windows.acoustic_features, self.cluster.member_mask
        levels = features[self.cluster.indices, MAX_LEVELS][:, -_HIGH_BAND_COUNT:].float()
        loss_db = (levels[~mask].median(0).values - levels[mask].median(0).values).mean()
        return bool(loss_db >= THRESHOLDS.min_high_band_loss_db)

    @property
    def class_distance_ratio(self) -> float:
        """How much farther members are from other classes than the rest of their label is.

        Distances are medians, to the nearest other class's mean, in the span of those means in a
        content space that is fitted without the label. Relabelled windows are near their source
        class, so their ratio is under 1. With one other class the span is empty, and it is 1.
        """
        windows, cluster, other_mask = self.windows, self.cluster, self._other_label_mask
        labels = windows.label_indices
        points = whiten_features(windows.content_features, labels, other_mask, windows.originals)
        means = compute_class_means(points, labels, windows.class_count, other_mask)
        means = means[labels[other_mask].unique()]
        basis = torch.linalg.qr((means[1:] - means[0]).T).Q
        distances = torch.cdist(points[cluster.indices] @ basis, means @ basis)
        distances, mask = distances.amin(1).clamp_min(1e-6), cluster.member_mask
        return float(distances[mask].median() / distances[~mask].median())

    @cached_property
    def content_ratio(self) -> float:
        """The members' mean z-score in the content features, over that in the acoustic features."""
        state = SearchState(self.windows, self.windows.content_points, self.state.active_mask)
        subspace = state.build_subspace(self.cluster.label)
        cluster = subspace.measure_cluster(torch.isin(subspace.indices, self.member_indices))
        return cluster.mean_z_score / self.mean_z_score

    @property
    def _other_label_mask(self) -> Tensor:
        return self.state.active_mask & (self.windows.label_indices != self.cluster.label)


@dataclass(frozen=True, eq=False)
class LabelErrorStatistics:
    """The statistics of the active windows of `label` that are clear errors in `predictions`.

    They are tested as they are, because clustering would find some similarity in any set.
    """

    label: int
    predictions: LabelPredictions
    state: SearchState

    @property
    def error_count(self) -> int:
        return self.state.windows.count_recordings(self._error_indices)

    @property
    def top_prediction_fraction(self) -> float:
        windows = self.state.windows
        return windows.compute_top_prediction_fraction(self._error_indices, self.predictions)

    @property
    def rate_ratio(self) -> float:
        """The label's rate of clear errors, over that of the other labels."""
        return self.state.compute_rate_ratio(self._error_mask, self.label)

    @cached_property
    def cluster_statistics(self) -> ClusterStatistics:
        """The statistics of the errors, taken as one cluster."""
        subspace = self.state.build_subspace(self.label)
        cluster = subspace.measure_cluster(self._error_mask[subspace.indices])
        return ClusterStatistics(cluster, self.state)

    @property
    def other_errors_z_score(self) -> float:
        """The mean z-score of the other labels' errors along that cluster's direction, or 0."""
        mask = self._error_mask & (self.state.windows.label_indices != self.label)
        return float(self.cluster_statistics.z_scores[mask].mean().nan_to_num())

    @cached_property
    def _error_mask(self) -> Tensor:
        return self.predictions.is_clear_error & self.state.active_mask

    @cached_property
    def _error_indices(self) -> Tensor:
        return (self._error_mask & (self.state.windows.label_indices == self.label)).nonzero()[:, 0]
