"""95% confidence intervals by the cluster bootstrap, in which each speaker is a cluster."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earmark.records import FrozenModel

_Z_SCORE = 1.959964  # the 97.5% quantile of the standard normal distribution
_RESAMPLE_COUNT = 1000

WeightedStatistic = Callable[[NDArray[np.int64]], float]


class ConfidenceInterval(FrozenModel):
    """A point estimate, and its 95% confidence interval from `low` to `high`."""

    value: float
    low: float
    high: float


class Estimate(ConfidenceInterval):
    """The proportion `hits / total`, with its confidence interval."""

    hits: int
    total: int

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


def estimate_proportion(
    hits: ArrayLike, groups: Sequence[object] | np.ndarray | None = None
) -> Estimate:
    """Estimate a binomial proportion and its confidence interval.

    One speaker's clips are correlated, so the interval is the union of the cluster bootstrap
    interval and the Wilson score interval. The latter has a nonzero width at 0% and 100%.

    Args:
        hits: A boolean for each of at least one clip.
        groups: Each clip's speaker; None if the clips are independent.
    """
    outcomes = np.asarray(hits, bool)
    hit_count, total = int(outcomes.sum()), len(outcomes)
    low, high = _compute_wilson_interval(hit_count, total)
    if groups is not None:
        _, group_indices = np.unique(np.asarray(groups), return_inverse=True)
        group_hits, group_sizes = np.bincount(group_indices, outcomes), np.bincount(group_indices)
        if 1 < len(group_sizes) < total:
            bootstrap_low, bootstrap_high = _compute_bootstrap_interval(
                lambda weights: float((weights @ group_hits) / (weights @ group_sizes)),
                len(group_sizes),
            )
            low, high = min(low, bootstrap_low), max(high, bootstrap_high)
    return Estimate(value=hit_count / total, low=low, high=high, hits=hit_count, total=total)


def bootstrap_statistic(statistic: WeightedStatistic, groups: ArrayLike) -> ConfidenceInterval:
    """Compute `statistic` and its cluster bootstrap confidence interval.

    Args:
        statistic: Takes each clip's multiplicity in a resample. NaN excludes that resample.
        groups: Each clip's speaker.
    """
    names, group_indices = np.unique(groups, return_inverse=True)
    low, high = _compute_bootstrap_interval(
        lambda weights: statistic(weights[group_indices]), len(names)
    )
    value = statistic(np.ones_like(group_indices))
    return ConfidenceInterval(value=value, low=min(low, value), high=max(high, value))


def bootstrap_mean(values: ArrayLike, groups: ArrayLike) -> ConfidenceInterval:
    """Return the mean of `values`, one per clip, and its cluster bootstrap confidence interval."""
    return bootstrap_statistic(
        lambda weights: float(np.average(np.asarray(values), weights=weights)), groups
    )


def _compute_bootstrap_interval(
    statistic: WeightedStatistic, group_count: int
) -> tuple[float, float]:
    """Return the percentile interval of `statistic`, which takes each group's multiplicity."""
    rng = np.random.default_rng(0)
    resamples = (rng.integers(group_count, size=group_count) for _ in range(_RESAMPLE_COUNT))
    values = [statistic(np.bincount(resample, minlength=group_count)) for resample in resamples]
    low, high = np.nanquantile(values, [0.025, 0.975])
    return float(low), float(high)


def _compute_wilson_interval(hit_count: int, total: int) -> tuple[float, float]:
    z = _Z_SCORE
    center = (hit_count + z**2 / 2) / (total + z**2)
    radius = z * math.sqrt(hit_count * (total - hit_count) / total + z**2 / 4) / (total + z**2)
    return center - radius if hit_count else 0.0, center + radius if hit_count < total else 1.0
