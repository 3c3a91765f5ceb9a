"""Clustering of windows by a shared acoustic pattern, independently of their content.

From a seed set, two steps alternate until convergence: score every window along the members' mean
direction, and take the windows above half of the members' mean score as the new members.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.auditing.whitening import BLOCK_SIZE, compute_class_means, subsample_evenly

_MAX_BACKGROUND_COUNT = 1500
_MAX_PROJECTED_CLASSES = 48  # projecting out more class means would remove triggers too
_PRINCIPAL_AXIS_COUNT = 3
_MAX_ITERATIONS = 12
_MIN_Z_SCORE = 2.5
_MAX_JACCARD_INDEX = 0.8  # between two distinct clusters
_MIN_CLUSTER_SIZE = 4
_LARGE_CLUSTER_FRACTION = 0.2
_MAX_GRAM_SIZE = 256  # the most windows of one speaker whose Gram matrix is stored
_MAD_TO_DEVIATION = 1.4826  # for a normal distribution


class Cluster(NamedTuple):
    """Windows of one `ClassSubspace` that share an acoustic pattern.

    Attributes:
        label: The subspace's class; None if it pools all classes.
        indices: The subspace's windows, as indices into the corpus.
        member_mask: Which of `indices` are in the cluster.
        scores: The robust z-score (median and MAD of the background) of each of `indices` along
            the cluster's direction. That direction excludes the window's own speaker.
        direction: With `offset`, the linear function that gives any other window's z-score.
        offset: The background's median along `direction`.
    """

    label: int | None
    indices: Tensor
    member_mask: Tensor
    scores: Tensor
    direction: Tensor
    offset: Tensor

    @property
    def member_indices(self) -> Tensor:
        return self.indices[self.member_mask]

    @property
    def mean_z_score(self) -> float:
        """The members' mean score."""
        return float(self.scores[self.member_mask].mean())

    @property
    def d_prime(self) -> float:
        """The sensitivity index d' of members and non-members. Halving a Gaussian gives <3."""
        members, rest = self.scores[self.member_mask], self.scores[~self.member_mask]
        deviation = ((members.var() + rest.var()) / 2).sqrt().clamp_min(1e-3)
        return float((members.mean() - rest.mean()) / deviation)

    def score_windows(self, points: Tensor) -> Tensor:
        """Return the z-score of every window of the corpus, given their whitened `points`."""
        return (points @ self.direction - self.offset).index_copy_(0, self.indices, self.scores)


@dataclass(frozen=True)
class ClassSubspace:
    """The windows of one class, or of all, with the between-class directions projected out.

    Attributes:
        label: The class; None if all classes are pooled.
        indices: Its windows, as indices into the corpus.
        source: Whitened points that include them. A large subspace shares the corpus's tensor.
        source_indices: Its windows, as indices into `source`.
        speaker_ids: The speaker of each, numbered from 0.
        background: A sample of the other labels' points, minus `center`.
        center: The mean of the other labels' means.
        basis: An orthonormal basis of the differences between those means, `(size, classes - 1)`.
    """

    label: int | None
    indices: Tensor
    source: Tensor
    source_indices: Tensor
    speaker_ids: Tensor
    background: Tensor
    center: Tensor
    basis: Tensor

    @classmethod
    def from_points(
        cls,
        label: int | None,
        points: Tensor,
        label_indices: Tensor,
        speaker_ids: Tensor,
        active_mask: Tensor,
        class_means: Tensor | None = None,
    ) -> "ClassSubspace":
        """Select the windows of `label` in `active_mask`. `class_means` defaults to that mask's."""
        if class_means is None:
            class_count = int(label_indices.max()) + 1
            class_means = compute_class_means(points, label_indices, class_count, active_mask)
        sizes = torch.bincount(label_indices[active_mask], minlength=len(class_means))
        class_mask = background_mask = active_mask
        if label is not None:
            class_mask = active_mask & (label_indices == label)
            background_mask, sizes[label] = active_mask & ~class_mask, 0
        largest_classes = sizes.argsort(descending=True, stable=True)[: sizes.count_nonzero()]
        means = class_means[largest_classes[:_MAX_PROJECTED_CLASSES]]
        center = means.mean(0)
        basis = torch.linalg.qr((means - center)[:-1].T).Q
        indices = class_mask.nonzero()[:, 0]
        is_large = 2 * len(indices) > len(points)
        source = (points, indices) if is_large else (points[indices], torch.arange(len(indices)))
        sample = subsample_evenly(background_mask.nonzero()[:, 0], _MAX_BACKGROUND_COUNT)
        local_ids = speaker_ids[indices].unique(return_inverse=True)[1]
        return cls(label, indices, *source, local_ids, points[sample] - center, center, basis)

    def project_points(self, selection: Tensor | slice = slice(None)) -> Tensor:
        """Return a copy of the selected points, minus `center` and orthogonal to `basis`."""
        points = self.source[self.source_indices[selection]].sub_(self.center)
        flat = points.view(-1, len(self.center))
        return flat.addmm_(flat @ self.basis, self.basis.T, alpha=-1).view_as(points)

    def find_clusters(self, margins: Tensor) -> list[Cluster]:
        """Grow clusters from the lowest margins, and from the extremes of the principal components.

        Args:
            margins: `LabelPredictions.margins` for every window of the corpus.
        """
        margins = margins[self.indices]
        is_error = margins < 0
        is_low = margins <= margins.kthvalue(len(margins) // 10 + 1).values
        selections = [is_error, is_low | is_error]
        if self.label is not None:
            selections.append(torch.ones_like(is_error))
        seeds = [is_error[:, None], *map(self._select_principal_extremes, selections)]
        masks = self._grow_clusters(torch.cat(seeds, 1))
        # Where poison is most of a label, the extremes are the clean windows: try the complement.
        is_large = masks.float().mean(0) > _LARGE_CLUSTER_FRACTION
        if self.label is not None and is_large.any():
            masks = torch.cat([masks, self._grow_clusters(~masks[:, is_large])], 1)

        clusters: list[Cluster] = []
        for mask in masks.T:
            is_duplicate = any(
                (mask & other.member_mask).sum()
                > _MAX_JACCARD_INDEX * (mask | other.member_mask).sum()
                for other in clusters
            )
            if (
                _MIN_CLUSTER_SIZE <= mask.sum() <= len(mask) - _MIN_CLUSTER_SIZE
                and not is_duplicate
            ):
                clusters.append(self.measure_cluster(mask))
        # An iteration that did not converge can end on windows that share nothing.
        return [cluster for cluster in clusters if cluster.mean_z_score >= _MIN_Z_SCORE]

    def measure_cluster(self, member_mask: Tensor) -> Cluster:
        """Return the cluster whose members are `member_mask`, a mask over `indices`."""
        scores, directions, offsets = self._compute_z_scores(member_mask[:, None])
        direction = directions[:, 0]
        offset = offsets[0] + self.center @ direction
        return Cluster(self.label, self.indices, member_mask, scores[:, 0], direction, offset)

    def _grow_clusters(self, masks: Tensor) -> Tensor:
        """Iterate each column of `masks`, `(windows, clusters)`, to convergence."""
        for _ in range(_MAX_ITERATIONS):
            scores, _, _ = self._compute_z_scores(masks)
            mean_scores = (scores * masks).sum(0) / masks.sum(0).clamp_min(1)
            previous_masks, masks = masks, scores > (mean_scores / 2).clamp_min(_MIN_Z_SCORE)
            if masks.equal(previous_masks):
                break
        return masks

    def _compute_z_scores(self, masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map `(windows, clusters)` to z-scores of that shape, directions and offsets."""
        weights = masks.float()
        directions = self._sum_points(weights)
        if self.label is not None:  # project out the label's own mean, estimated from non-members
            class_direction = F.normalize(self._point_sum - directions, dim=0)
            directions -= class_direction * (class_direction * directions).sum(0)
        background = self.background @ directions
        offsets = background.median(0).values
        scales = _MAD_TO_DEVIATION * (background - offsets).abs().median(0).values.clamp_min(1e-6)
        projections = (self.source @ directions)[self.source_indices] - self.center @ directions
        scores = projections - self._compute_same_speaker_terms(weights) - offsets
        return scores / scales, directions / scales, offsets / scales

    def _sum_points(self, weights: Tensor) -> Tensor:
        """Sum the projected points by each column of `weights`, as `(size, clusters)`."""
        source_weights = weights.new_zeros(len(self.source), weights.shape[1])
        source_weights[self.source_indices] = weights
        sums = (source_weights.T @ self.source).T - torch.outer(self.center, weights.sum(0))
        return sums - self.basis @ (self.basis.T @ sums)

    @cached_property
    def _point_sum(self) -> Tensor:
        return self._sum_points(torch.ones(len(self.indices), 1))

    def _compute_same_speaker_terms(self, weights: Tensor) -> Tensor:
        """Return the part of each window's score that comes from members with the same speaker."""
        terms = torch.empty_like(weights)
        for indices, gram_matrices in self._speaker_gram_matrices:
            if gram_matrices is None:
                points = self.project_points(indices)
                terms[indices] = points @ (points.mT @ weights[indices])
            else:
                terms[indices] = gram_matrices @ weights[indices]
        return terms

    @cached_property
    def _speaker_gram_matrices(self) -> list[tuple[Tensor, Tensor | None]]:
        """Batches of speakers with `size` windows: indices `(speakers, size)` and Gram matrices."""
        order = self.speaker_ids.argsort(stable=True)
        sizes, batches = torch.bincount(self.speaker_ids)[self.speaker_ids[order]], []
        for size in sizes.unique().tolist():
            for indices in order[sizes == size].view(-1, size).split(max(1, BLOCK_SIZE // size)):
                points = self.project_points(indices) if size <= _MAX_GRAM_SIZE else None
                batches.append((indices, None if points is None else points @ points.mT))
        return batches

    def _select_principal_extremes(self, selection: Tensor) -> Tensor:
        """Mask both ends of each principal component of `selection` (PCA by subspace iteration)."""
        column_count = 2 * _PRINCIPAL_AXIS_COUNT
        masks = torch.zeros(len(selection), column_count, dtype=torch.bool)
        if selection.sum() > column_count:
            points = self.project_points(selection)
            points -= points.mean(0)
            axes = torch.randn(
                len(points), column_count, generator=torch.Generator().manual_seed(0)
            )
            for _ in range(6):
                axes = torch.linalg.qr(points @ (points.T @ axes)).Q
            axes = axes[:, :_PRINCIPAL_AXIS_COUNT]
            coordinates = torch.cat([axes, -axes], 1)
            masks[selection] = coordinates > coordinates.quantile(0.995, dim=0) / 2
        return masks
