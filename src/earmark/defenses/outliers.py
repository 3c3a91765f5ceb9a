"""Per-class PCA and outlier selection, shared by the representation filters."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

_REMOVAL_FACTOR = 1.5  # the papers remove this multiple of the expected poison count
_RELATIVE_TOLERANCE = 1e-6  # of the largest feature; smaller deviations are rounding error


def iterate_class_components(
    features: ArrayLike, classes: ArrayLike, component_count: int
) -> Iterator[tuple[NDArray[np.int64], Floats]]:
    """Yield each class's clip indices and PCA scores, `(clips, at most component_count)`.

    Components with zero variance are omitted, and so is a class whose clips are all identical.
    """
    from sklearn.utils.extmath import randomized_svd

    features, classes = np.asarray(features), np.asarray(classes)
    for label in np.unique(classes):
        indices = np.flatnonzero(classes == label)
        class_features = features[indices].astype(np.float64)
        left_vectors, singular_values, _ = randomized_svd(
            class_features - class_features.mean(0), component_count, random_state=0
        )
        has_variance = singular_values > _RELATIVE_TOLERANCE * np.abs(
            class_features
        ).max() * np.sqrt(len(indices))
        if has_variance.any():
            yield indices, (left_vectors * singular_values)[:, has_variance]


def select_outliers(scores: Floats, poison_count: float) -> NDArray[np.int64]:
    """Return the indices of the top `1.5 * poison_count` scores, and at most half of them all."""
    count = min(round(_REMOVAL_FACTOR * poison_count), len(scores) // 2)
    return np.argsort(-scores, kind="stable")[:count]
