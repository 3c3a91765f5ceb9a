"""Feature whitening, by within-class covariance normalization (WCCN)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.auditing.memmap import concatenate_blocks

BLOCK_SIZE = 2048  # the number of windows that are copied at once

_MAX_COVARIANCE_SAMPLES = 20_000
_SHRINKAGE = 0.05


def compute_class_means(
    points: Tensor, label_indices: Tensor, class_count: int, mask: Tensor | None = None
) -> Tensor:
    """Average the `points` in `mask` by class, from `(windows, size)` to `(class_count, size)`."""
    if mask is not None:
        masked_labels = label_indices.where(mask, class_count)
        return compute_class_means(points, masked_labels, class_count + 1)[:class_count]
    sums = points.new_zeros(class_count, points.shape[1]).index_add_(0, label_indices, points)
    return sums / torch.bincount(label_indices, minlength=class_count).clamp_min(1)[:, None]


def subsample_evenly[Indices: (Tensor, NDArray[np.int64])](
    indices: Indices, max_count: int
) -> Indices:
    """Return at most `max_count` evenly spaced elements of `indices`."""
    return indices[:: max(1, -(-len(indices) // max_count))]


def whiten_features(
    features: Tensor, label_indices: Tensor, fit_mask: Tensor, originals: Tensor
) -> Tensor:
    """Apply Cholesky whitening with shrinkage, and then length normalization.

    Length normalization keeps an unusual recording from scoring high in every direction.

    Args:
        features: `(windows, size)`.
        label_indices: The label of each window.
        fit_mask: The windows from which the within-class covariance is estimated.
        originals: The index of the window that each duplicates. Duplicates share one weight.
    """
    fit_indices = subsample_evenly(fit_mask.nonzero()[:, 0], _MAX_COVARIANCE_SAMPLES)
    residuals, labels = features[fit_indices].float(), label_indices[fit_indices]
    center, size = residuals.mean(0), residuals.shape[1]
    residuals -= compute_class_means(residuals, labels, int(label_indices.max()) + 1)[labels]
    _, inverse, counts = originals[fit_indices].unique(return_inverse=True, return_counts=True)
    residuals *= counts[inverse, None] ** -0.5
    scale = (residuals.norm(dim=0) / len(counts) ** 0.5).clamp_min(1e-2)
    residuals /= scale
    covariance = residuals.T @ residuals / len(counts)
    covariance.diagonal().add_(_SHRINKAGE + size / len(counts))
    factor = torch.linalg.cholesky(covariance).T

    blocks = ((block.float() - center) / scale for block in features.split(BLOCK_SIZE))
    points = concatenate_blocks(
        torch.linalg.solve_triangular(factor, block, upper=True, left=False) for block in blocks
    )
    lengths = points.norm(dim=1, keepdim=True).clamp_min(1e-6)
    return points.mul_(lengths.median() / lengths)
