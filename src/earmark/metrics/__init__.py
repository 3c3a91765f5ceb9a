"""Metrics and their confidence intervals. No attack or defense computes its own metrics."""

from earmark.metrics.confidence_intervals import Estimate, estimate_proportion

__all__ = ["Estimate", "estimate_proportion"]
