"""SPECTRE (Hayase, Kong, Somani and Oh, 2021): robust whitening and quantum entropy scores."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from earmark.defenses.filters import (
    DEFAULT_EXPECTED_RATE,
    BudgetedFilter,
    FilterOutput,
    SuspectDataset,
)
from earmark.defenses.outliers import Floats, iterate_class_components, select_outliers
from earmark.defenses.robust_covariance import compute_whitening, trim_outliers

_DIMENSIONS = tuple(root**2 for root in range(1, 9))
_CLIPS_PER_DIMENSION = 4  # with fewer, the covariance of a trimmed class is ill-conditioned
_ALPHA = 4
# The limits on a class's assumed poison fraction are those of backdoor-toolbox.
_MAX_POISON_FRACTION = 0.33
_SMALL_CLASS_SIZE = 500
_SMALL_CLASS_POISON_FRACTION = 0.1


@dataclass(frozen=True, kw_only=True)
class SPECTRE(BudgetedFilter):
    """Whitens a layer's output by a robust covariance, and flags one class's outliers."""

    def screen(self, suspects: SuspectDataset) -> FilterOutput:
        features = suspects.get_representation(self.layer)
        return spectre(features, suspects.classes, self.get_expected_rate())


class _Signature(NamedTuple):
    strength: float
    scores: Floats


def spectre(
    features: ArrayLike, classes: ArrayLike, expected_rate: float = DEFAULT_EXPECTED_RATE
) -> FilterOutput:
    """Score `features`, `(clips, units)`, by quantum entropy (QUE). A typical clip scores about 1.

    Only the class with the strongest signature, the presumed target, has clips flagged: 1.5 times
    the expected poison count. While classes are compared, one of under 500 clips is assumed to be
    at most 10% poison, since removing more inflates its signature.
    """
    scores = np.zeros(np.size(classes))
    flags = np.zeros(len(scores), bool)
    expected_count, candidates = expected_rate * len(scores), []

    def limit_count(class_size: int, max_fraction: float) -> int:
        return round(min(expected_count, max_fraction * class_size))

    for indices, components in iterate_class_components(features, classes, _DIMENSIONS[-1]):
        points = components[:, : max(1, len(indices) // _CLIPS_PER_DIMENSION)]
        is_small = len(indices) < _SMALL_CLASS_SIZE
        max_fraction = _SMALL_CLASS_POISON_FRACTION if is_small else _MAX_POISON_FRACTION
        poison_count = limit_count(len(indices), max_fraction)
        strength, scores[indices] = _find_signature(points, poison_count)
        candidates.append((strength, indices, points, poison_count))
    if candidates:
        _, indices, points, compared_count = max(candidates, key=lambda candidate: candidate[0])
        poison_count = limit_count(len(indices), _MAX_POISON_FRACTION)
        if poison_count != compared_count:
            scores[indices] = _find_signature(points, poison_count).scores
        flags[indices[select_outliers(scores[indices], poison_count)]] = True
    return FilterOutput(scores, flags)


def _find_signature(points: Floats, poison_count: int) -> _Signature:
    """Return the signature for the number of dimensions whose removals deviate the most."""
    signatures = []
    for dimension in sorted({min(size, points.shape[1]) for size in _DIMENSIONS}):
        reduced = points[:, :dimension]
        inliers = trim_outliers(reduced, poison_count) if dimension > 1 else reduced
        scores = _compute_quantum_scores(reduced, inliers)
        remaining = np.delete(points, select_outliers(scores, poison_count), axis=0)
        strength = float(_compute_quantum_scores(points, remaining).mean())
        signatures.append(_Signature(strength, scores))
    return max(signatures, key=lambda signature: signature.strength)


def _compute_quantum_scores(points: Floats, inliers: Floats) -> Floats:
    """Whiten `points` by `inliers`, and return squared norms weighted to variances above 1."""
    whitened = points @ compute_whitening(inliers - inliers.mean(0))
    variances, axes = np.linalg.eigh(whitened.T @ whitened / len(whitened))
    weights = np.exp(_ALPHA * (variances - variances[-1]) / max(variances[-1] - 1, 1e-9))
    return (whitened @ axes) ** 2 @ (weights / weights.sum())
