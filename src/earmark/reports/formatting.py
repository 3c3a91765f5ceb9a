"""Text formatting of proportions and confidence intervals."""

from earmark.metrics import Estimate


def format_percent(fraction: float) -> str:
    """Format `fraction` in percent. A value strictly between 0 and 1 never rounds to either."""
    return f"{min(max(fraction, 0.001), 0.999) if 0 < fraction < 1 else fraction:.1%}"


def format_interval(estimate: Estimate) -> str:
    """Format the bounds of a 95% confidence interval in percent."""
    return f"{100 * estimate.low:.1f} to {100 * estimate.high:.1f}"
