"""What a scan examined, and whether that supports the verdict `no-evidence`."""

from collections.abc import Iterable, Sequence
from typing import Literal, Self

import numpy as np

from earmark.coverage import CoverageGap
from earmark.metrics.classification import LabelIndices
from earmark.records import FrozenModel

MIN_SOURCE_CLIPS = 16  # correctly classified clips of labels other than the target
SOURCE_SHORTAGE = "too few trusted clips of the other labels"

Unit = Literal["label", "search", "clip"]


class ScanGap(CoverageGap):
    """Labels, searches or trusted clips that were not examined.

    Attributes:
        unit: What `count` counts.
    """

    unit: Unit


class ScanCoverage(FrozenModel):
    """The extent of a scan.

    Attributes:
        labels: The labels that were examined as a backdoor's target.
        screened_labels: Those of `labels` that every search dropped after its first round.
        searches: The searches that ran, or the name of another detector.
        clip_count: The number of distinct trusted clips that were used.
        not_examined: Everything else, grouped by cause.
        sufficient: Whether the absence of a finding supports the verdict `no-evidence`.
    """

    labels: tuple[str, ...] = ()
    screened_labels: tuple[str, ...] = ()
    searches: tuple[str, ...] = ()
    clip_count: int
    not_examined: tuple[ScanGap, ...]
    sufficient: bool

    def add_gaps(self, *gaps: ScanGap) -> Self:
        """Return a copy with `gaps` appended to `not_examined`."""
        return self.replace(not_examined=(*self.not_examined, *gaps))


def build_gaps(unit: Unit, reason: str, names: Iterable[str]) -> list[ScanGap]:
    """Return one gap for `names`, or none if `names` is empty."""
    gap = CoverageGap.from_names(reason, names)
    return [ScanGap(**dict(gap), unit=unit)] if gap.count else []


def build_source_gaps(labels: Sequence[str], correct_indices: LabelIndices) -> list[ScanGap]:
    """Return a gap for the labels that do not occur in `correct_indices`."""
    absent = np.setdiff1d(np.arange(len(labels)), correct_indices).tolist()
    reason = "no correctly classified trusted clip, so searched as a target but not as a source"
    return build_gaps("label", reason, (labels[index] for index in absent))


def format_source_shortage(labels: Sequence[str]) -> str:
    """Return the reason why `labels` could not be examined as targets."""
    return (
        f"Too few clips to examine {format_labels(labels)}: a target needs {MIN_SOURCE_CLIPS} "
        "trusted clips of the other labels that the model classifies correctly."
    )


def format_labels(labels: Sequence[str], max_count: int = 5) -> str:
    """Quote and join the first `max_count` labels, and count the rest."""
    remainder = f" and {len(labels) - max_count:,} more" if labels[max_count:] else ""
    return ", ".join(f"“{label}”" for label in labels[:max_count]) + remainder
