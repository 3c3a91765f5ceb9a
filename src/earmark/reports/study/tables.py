"""A study's tables: values pooled over seeds, with published values and missing markers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, stdev

from earmark.metrics import Estimate
from earmark.reports.study.metrics import (
    METRICS,
    MetricDefinition,
    MetricValue,
)
from earmark.studies.presets.cited import PublishedResults, load_published_results
from earmark.studies.presets.presentation import METRIC_DIMENSION, TableSpec
from earmark.studies.results import StudyResult

FAILED, UNMEASURED, NOT_APPLICABLE = "failed", "unmeasured", "could not check"

_WHITESPACE_AND_CONTROLS = re.compile(r"[\s\x00-\x1f\x7f-\x9f\ufffe\uffff]+")

Key = tuple[str, ...]


@dataclass(frozen=True)
class TableEntry:
    """One cell of a table.

    Attributes:
        figure: The metric.
        readings: The value for each measured seed.
        missing_reasons: The reason for each unmeasured seed, or one if no run was planned.
        paper: The published percentage.
        runs: The indices of its runs in `StudyResult.cells`.
    """

    figure: MetricDefinition
    readings: tuple[MetricValue, ...]
    missing_reasons: tuple[str, ...]
    paper: float | None
    runs: tuple[int, ...]

    @property
    def values(self) -> list[float]:
        return [value.value if isinstance(value, Estimate) else value for value in self.readings]

    @property
    def mean(self) -> float | None:
        return fmean(self.values) if self.readings else None

    @property
    def standard_deviation(self) -> float | None:
        """The sample standard deviation over seeds."""
        return stdev(self.values) if self.readings[1:] else None

    @property
    def interval(self) -> Estimate | None:
        """The estimate with its confidence interval, if exactly one seed was measured."""
        single = self.readings[0] if len(self.readings) == 1 else None
        return single if isinstance(single, Estimate) else None

    @property
    def missing_reason(self) -> str:
        """The most severe reason that a seed, or the whole cell, has no value."""
        return next(
            (
                reason
                for reason in (FAILED, NOT_APPLICABLE, UNMEASURED)
                if reason in self.missing_reasons
            ),
            "",
        )

    @property
    def value_text(self) -> str:
        """The mean and standard deviation, in percent."""
        if self.mean is None:
            return ""
        spread = (
            ""
            if self.standard_deviation is None
            else f" ± {100 * self.standard_deviation:.{self.figure.digits}f}"
        )
        return self.figure.format_value(self.mean) + spread

    @property
    def missing_text(self) -> str:
        """The reason that the cell, or some of its seeds, has no value."""
        if not (self.readings and self.missing_reasons):
            return self.missing_reason
        reason = self.missing_reason
        return f"{self.missing_reasons.count(reason)} of {len(self.runs)} {reason}"

    @property
    def interval_text(self) -> str:
        """The bounds of `interval`, in percent."""
        estimate, digits = self.interval, self.figure.digits
        return (
            f"{100 * estimate.low:.{digits}f} to {100 * estimate.high:.{digits}f}"
            if estimate
            else ""
        )

    @property
    def published_text(self) -> str:
        return "" if self.paper is None else f"{self.paper:.2f}"


@dataclass(frozen=True)
class StudyTable:
    """Entries by row and column.

    Attributes:
        layout: The requested layout.
        row_dimensions: The dimensions of the rows.
        column_dimensions: The dimensions of the columns.
        rows: Each row's value in each of `row_dimensions`; empty for a published-only row.
        columns: The same for `column_dimensions`.
        entries: `[row][column]`.
        steps: Each repair's step unit, by defense name.
    """

    layout: TableSpec
    row_dimensions: Key
    column_dimensions: Key
    rows: list[Key]
    columns: list[Key]
    entries: list[list[TableEntry]]
    steps: dict[str, str]

    @property
    def has_published_values(self) -> bool:
        """Whether any entry has a published value."""
        return any(entry.paper is not None for row in self.entries for entry in row)

    def iterate_entries(self) -> Iterator[tuple[dict[str, str], TableEntry]]:
        """Yield the coordinates and the entry of each non-empty cell."""
        dimensions = self.row_dimensions + self.column_dimensions
        for row, entries in zip(self.rows, self.entries, strict=True):
            for column, entry in zip(self.columns, entries, strict=True):
                if entry.runs or entry.paper is not None:
                    yield dict(zip(dimensions, row + column, strict=True)), entry


def get_published_results(record: StudyResult) -> PublishedResults | None:
    """Return the published table or figure that `record` cites, if any."""
    return load_published_results()[record.report.cites] if record.report.cites else None


def collapse_whitespace(text: str) -> str:
    """Replace each run of whitespace and control characters, invalid in XML, with a space."""
    return _WHITESPACE_AND_CONTROLS.sub(" ", text)


def format_dimension_value(dimension: str, value: str) -> str:
    """Return the display text of a dimension's value."""
    return METRICS[value].name if dimension == METRIC_DIMENSION else value


def format_key(dimensions: Key, key: Key) -> list[str]:
    """Return the headings of a row or a column."""
    return [format_dimension_value(*pair) for pair in zip(dimensions, key, strict=True)]


def format_dimension_name(dimension: str) -> str:
    """Return a dimension's display name: `semitones` for `trigger.semitones`."""
    return dimension.removeprefix("trigger.")
