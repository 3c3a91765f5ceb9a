"""The record of a study. It holds every run's own record, so all its reports follow from it."""

from typing import ClassVar, Literal

from pydantic import Field, JsonValue

from earmark.evaluation.results import Environment, RunResult, TrainResult
from earmark.records import FrozenModel, Record, keep_content
from earmark.studies.presets.presentation import ReportSpec


def format_coordinates(coordinates: dict[str, str]) -> str:
    """Return the display name of a grid point."""
    return ", ".join(f"{axis} {value}" for axis, value in coordinates.items()) or "the only run"


class Override(FrozenModel):
    """One difference between the study's file and what the caller ran.

    Attributes:
        key: A setting, or an axis of cases.
        was: The values that the file gives it; none if it leaves the default.
        now: The values that were used.
        spared: Cases that set it themselves, and kept their own value.
    """

    key: str
    was: tuple[str, ...]
    now: tuple[str, ...]
    spared: tuple[str, ...] = ()

    def __str__(self) -> str:
        old_text = f" in place of {', '.join(self.was)}" if self.was else ""
        exceptions = f" (not in {', '.join(self.spared)})" if self.spared else ""
        return f"{self.key} is {', '.join(self.now)}{old_text}{exceptions}"


class GridCell(FrozenModel):
    """One point of the grid. Points with the same run key share a directory.

    Attributes:
        at: Its value on each axis.
        settings: Everything that it was given, with directories by name only.
        folder: The run's files, relative to the study's directory.
        status: `trained` by the latest call, `reused` from an earlier one or from another point,
            `failed`, or still `pending`.
        error: Why it failed.
        result: A `TrainResult` where there was no attack.
        estimated_s: In a dry run, how long it should take.
    """

    at: dict[str, str]
    settings: dict[str, JsonValue]
    folder: str
    status: Literal["trained", "reused", "failed", "pending"]
    error: str | None = None
    result: RunResult | TrainResult | None = None
    estimated_s: float | None = None

    @property
    def name(self) -> str:
        return format_coordinates(self.at)


class StudyResult(Record):
    """A study, and the status and result of each of its runs.

    Attributes:
        name: The preset's name, or the file's without its suffix.
        preset: Whether it is one of Earmark's presets.
        title: From the file; by default the name.
        description: From the file.
        report: The file's `[report]` table.
        axes: Each axis with its values, in the order of the file.
        narrowed: The caller's overrides.
        runs: The number of cells, of which `trained`, `reused` and `failed` count a status each.
        estimated_s: In a dry run, how long the pending runs should take, one after the other.
        engine: `local` or `ray`.
        notes: What the reader should know about the study as a whole.
        files: The names of the reports beside the record.
        environment: Of the process that wrote this. Each run's record has its own.
        cells: The last axis varies fastest.
    """

    migrations: ClassVar = {1: keep_content}

    format: str = "earmark-study"
    version: int = 2
    name: str
    preset: bool
    title: str
    description: str
    report: ReportSpec
    axes: dict[str, tuple[str, ...]]
    narrowed: tuple[Override, ...]
    runs: int
    trained: int
    reused: int
    failed: int
    dry_run: bool = False
    estimated_s: float | None = None
    engine: str
    notes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    environment: Environment
    cells: tuple[GridCell, ...] = Field(min_length=1)
