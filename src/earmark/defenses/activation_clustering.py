"""Activation clustering (Chen et al., 2018)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from earmark.defenses.filters import FilterOutput, RepresentationFilter, SuspectDataset
from earmark.defenses.outliers import iterate_class_components
from earmark.registry import check_range

_COMPONENT_COUNT = 10


@dataclass(frozen=True, kw_only=True)
class ActivationClustering(RepresentationFilter):
    """Clusters each class's representations with 2-means, and flags a small cluster.

    Attributes:
        max_share: A cluster is flagged if it holds less than this fraction of its class.
    """

    max_share: float = 0.35

    def __post_init__(self) -> None:
        check_range(self, max_share=(0, 0.5))

    def screen(self, suspects: SuspectDataset) -> FilterOutput:
        features = suspects.get_representation(self.layer)
        return cluster_activations(features, suspects.classes, self.max_share, suspects.seed)


def cluster_activations(
    features: ArrayLike, classes: ArrayLike, max_share: float = 0.35, seed: int = 0
) -> FilterOutput:
    """Run 2-means on ten principal components of each class's `features`, `(clips, units)`.

    The published method only flags. To rank clips too, the score is the signed distance from the
    decision boundary, positive on the side of the smaller cluster.
    """
    from sklearn.cluster import KMeans

    scores = np.zeros(np.size(classes))
    flags = np.zeros(len(scores), bool)
    for indices, points in iterate_class_components(features, classes, _COMPONENT_COUNT):
        kmeans = KMeans(2, n_init=10, random_state=seed % 2**32).fit(points)
        small_center, large_center = kmeans.cluster_centers_[np.bincount(kmeans.labels_).argsort()]
        direction = (small_center - large_center) / np.linalg.norm(small_center - large_center)
        scores[indices] = (points - (small_center + large_center) / 2) @ direction
        if (in_small_cluster := scores[indices] > 0).mean() < max_share:
            flags[indices] = in_small_cluster
    return FilterOutput(scores, flags)
