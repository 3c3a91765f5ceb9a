"""The robust covariance filter of Diakonikolas et al. (2017), with SPECTRE's constants."""

import math

import numpy as np
from numpy.typing import NDArray

from earmark.defenses.outliers import Floats

_TAIL_FACTOR = 10
_FAILURE_PROBABILITY = 0.1
_MEDIAN_SLACK = 3
_EIGENVALUE_TOLERANCE = 0.01


def trim_outliers(points: Floats, poison_count: int) -> Floats:
    """Remove outliers from centered `(points, dimensions)` until their fourth moments are Gaussian.

    At most `2 * poison_count` points are removed. Gaussian points lose none.
    """
    min_count = len(points) - 2 * poison_count
    poison_fraction = poison_count / len(points)
    while len(points) > min_count:
        deviations, threshold = _find_tail(points, poison_fraction)
        outlier_count = min(int((deviations > threshold).sum()), len(points) - min_count)
        if not outlier_count:
            break
        points = points[np.argsort(deviations)[:-outlier_count]]
    return points


def compute_whitening(centered: Floats) -> Floats:
    """Return the matrix that gives `(points, dimensions)` an identity second moment."""
    variances, axes = np.linalg.eigh(centered.T @ centered / len(centered))
    return axes / np.sqrt(variances.clip(1e-9 * (variances[-1] or 1)))


def _find_tail(points: Floats, poison_fraction: float) -> tuple[Floats, float]:
    """Return each point's deviation, and the threshold above which points are outliers."""
    point_count, dimension = points.shape
    whitened = points @ compute_whitening(points)
    squared_norms = np.square(whitened).sum(1)
    max_norm = _TAIL_FACTOR * dimension * math.log(point_count / _FAILURE_PROBABILITY)
    if squared_norms.max() > max_norm:
        return squared_norms, max_norm

    log_odds = -math.log(poison_fraction)
    variance, values = _find_top_quadratic_form(whitened.astype(np.float32))
    if variance <= 1 + _TAIL_FACTOR * poison_fraction * log_odds**2:
        return squared_norms, math.inf
    deviations = np.abs(values - np.median(values)) / math.sqrt(2)
    # The tail bound is vacuous up to `_TAIL_FACTOR * log_odds`; there only the maximum violates it.
    thresholds = deviations - _MEDIAN_SLACK
    threshold = thresholds[thresholds > _TAIL_FACTOR * log_odds].min(initial=thresholds.max())
    return deviations, threshold if threshold > 0 else math.inf


def _find_top_quadratic_form(whitened: NDArray[np.float32]) -> tuple[float, Floats]:
    """Return the variance and values of `x'Px` for the unit-norm `P` that maximizes the former."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    point_count, dimension = whitened.shape

    def evaluate_form(form: NDArray[np.float32]) -> NDArray[np.float32]:
        values = np.einsum("ij,ij->i", whitened @ form.reshape(dimension, dimension), whitened)
        return values - values.mean()

    def apply_covariance(form: NDArray[np.float32]) -> NDArray[np.float32]:
        return ((whitened.T * evaluate_form(form)) @ whitened).ravel() / point_count + form.ravel()

    # The identity is added so that the operator never maps the start vector to zero.
    size = dimension**2
    covariance = LinearOperator((size, size), apply_covariance, dtype=np.float32)
    start = np.ones(size, np.float32)
    _, forms = eigsh(covariance, 1, v0=start, ncv=min(size, 6), tol=_EIGENVALUE_TOLERANCE)
    values = evaluate_form(forms[:, 0]).astype(np.float64)
    return float(values.var()), values
