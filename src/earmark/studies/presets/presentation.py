"""The `[report]` section of a study file: the tables and plots of its results.

A *dimension* is an axis of the study's grid, `figure`, or a breakdown of each run: `class`,
`defense` or `step` (the position along a repair). Seeds are always averaged, and nothing else is.
"""

from collections.abc import Collection
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from earmark.errors import UsageError, format_unknown_name
from earmark.records import FrozenModel
from earmark.studies.presets.cited import load_published_results

MetricName = Literal[
    "success",
    "accuracy",
    "twin-success",
    "twin-accuracy",
    "accuracy-variance",
    "kept",
    "pitch-only",
    "own-voice",
    "other-voice",
    "flagged",
    "false-alarms",
    "found",
    "found-in-target",
    "caught",
    "twin-accused",
]

METRIC_DIMENSION = "figure"
BREAKDOWN_DIMENSIONS = ("class", "defense", "step")
NO_ATTACK = "no attack"


class PlotSpec(FrozenModel):
    """The plot of a table, with a panel for each combination of its other dimensions.

    Attributes:
        x: The dimension along the horizontal axis.
        colour: The dimension that colours tell apart.
    """

    x: str
    colour: str = METRIC_DIMENSION


class TableSpec(FrozenModel):
    """The layout of one table.

    Attributes:
        title: Its heading.
        figures: The metrics in its cells.
        rows: The dimensions that run down it. Those named nowhere are put before them.
        columns: The dimensions that run across it.
        no_attack: An axis that gets the clean model as a further value, `no attack`.
        plot: How it is drawn, if at all.
    """

    title: str = ""
    figures: tuple[MetricName, ...] = Field(("success", "twin-success", "accuracy"), min_length=1)
    rows: tuple[str, ...] = ()
    columns: tuple[str, ...] = (METRIC_DIMENSION,)
    no_attack: str | None = None
    plot: PlotSpec | None = None

    @model_validator(mode="after")
    def _check_distinct_dimensions(self) -> Self:
        if len({*self.rows, *self.columns}) < len(self.rows) + len(self.columns):
            raise ValueError("a dimension stands twice in rows and columns")
        if self.plot and self.plot.x == self.plot.colour:
            raise ValueError("plot.x and plot.colour are the same dimension")
        return self


class ReportSpec(FrozenModel):
    """What a study's reports show.

    Attributes:
        cites: A published table or figure whose numbers stand beside the measured ones.
        departures: Where the study, even as written, differs from what it cites.
        tables: With none, the reports choose tables that suit the runs.
        pictures: Drawn from the runs of the first seed: each trigger's `spectrograms`, and the
            `tsne` map of each victim's hidden features.
    """

    cites: str | None = None
    departures: tuple[str, ...] = ()
    tables: tuple[TableSpec, ...] = ()
    pictures: tuple[Literal["spectrograms", "tsne"], ...] = ()

    @field_validator("cites")
    @classmethod
    def _check_citation(cls, name: str | None) -> str | None:
        if name is not None and name not in load_published_results():
            raise ValueError(format_unknown_name("published table", name, load_published_results()))
        return name

    def check_dimensions(self, axes: Collection[str]) -> None:
        """Raise `UsageError` if a table names a dimension that a study with `axes` lacks."""
        known = [*axes, METRIC_DIMENSION, *BREAKDOWN_DIMENSIONS]
        for name in {METRIC_DIMENSION, "class", "step"}.intersection(axes):
            raise UsageError(f"grid.{name}: The reports use this name. Give the axis another.")
        for index, table in enumerate(self.tables):
            named = {
                "rows": table.rows,
                "columns": table.columns,
                "plot": (table.plot.x, table.plot.colour) if table.plot else (),
                "no_attack": (table.no_attack,) if table.no_attack else (),
            }
            for key, names in named.items():
                allowed = axes if key == "no_attack" else known
                for name in names:
                    if name not in allowed:
                        problem = format_unknown_name("dimension", name, allowed)
                        raise UsageError(f"report.tables.{index}.{key}: {problem}")
