"""The part of a verdict's coverage that the audit and the scan share: what was not examined."""

from collections.abc import Iterable
from typing import Self

from pydantic import NonNegativeInt

from earmark.records import FrozenModel

MAX_STORED_NAMES = 20
MAX_DISPLAYED_NAMES = 3


class CoverageGap(FrozenModel):
    """Items that were not examined, all for the same reason.

    Attributes:
        reason: The cause, as a lowercase phrase without a final period.
        count: The number of items.
        names: Relative paths or labels that identify them, at most `MAX_STORED_NAMES`.
    """

    reason: str
    count: NonNegativeInt
    names: tuple[str, ...] = ()

    @classmethod
    def from_names(cls, reason: str, names: Iterable[str]) -> Self:
        """Build a gap from one name per item. Repeated names are counted, and stored once."""
        all_names = list(names)
        unique_names = tuple(dict.fromkeys(all_names))
        return cls(reason=reason, count=len(all_names), names=unique_names[:MAX_STORED_NAMES])

    def format_summary(self, singular: str, plural: str) -> str:
        """Return one line, such as `2 files: missing (a.wav, b.wav)`, for the given unit."""
        summary = f"{self.count:,} {singular if self.count == 1 else plural}: {self.reason}"
        if not self.names:
            return summary
        ellipsis = ", ..." if len(self.names) > MAX_DISPLAYED_NAMES else ""
        return f"{summary} ({', '.join(self.names[:MAX_DISPLAYED_NAMES])}{ellipsis})"
