"""Collection of a table's measured and published values, each with its coordinates."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from earmark.evaluation.results import RunResult, TrainResult
from earmark.evaluation.run_config import DEFAULT_MODEL
from earmark.registry import split_settings
from earmark.reports.study.layouts import is_defense_dimension
from earmark.reports.study.metrics import (
    Coordinates,
    MetricValue,
    iterate_accuracy_values,
    iterate_metric_values,
    list_inapplicable_defenses,
)
from earmark.reports.study.tables import FAILED, NOT_APPLICABLE, UNMEASURED, Key
from earmark.studies.presets.cited import PublishedResults
from earmark.studies.presets.presentation import (
    BREAKDOWN_DIMENSIONS,
    METRIC_DIMENSION,
    NO_ATTACK,
    TableSpec,
)
from earmark.studies.results import GridCell, StudyResult
from earmark.studies.settings import format_axis_label


class TableValue(NamedTuple):
    """A run's value or the reason that it is missing; without `run_index`, a published value.

    A dimension that `coordinates` omits matches every value of that dimension.
    """

    coordinates: Coordinates
    value: MetricValue | str
    run_index: int | None = None


def collect_published_values(
    published: PublishedResults | None, layout: TableSpec, dimensions: Sequence[str]
) -> list[TableValue]:
    """Return the published values that fit a table with `layout` and `dimensions`."""
    return [
        TableValue(coordinates, percentage)
        for coordinates, percentage in (published.iterate_values() if published else ())
        if coordinates[METRIC_DIMENSION] in layout.figures
        and all((d in coordinates) == (d in dimensions) for d in BREAKDOWN_DIMENSIONS)
        and (layout.no_attack or NO_ATTACK not in coordinates.values())
    ]


def collect_measured_values(
    record: StudyResult, layout: TableSpec, dimensions: Sequence[str], settings: Iterable[str]
) -> list[TableValue]:
    """Return the runs' values. `settings` are the published dimensions, which need not be axes."""
    # A defense leaves its victim as it was, so runs that differ in no other way count once.
    by_defense = any(
        is_defense_dimension(dimension) or dimension == "step" for dimension in dimensions
    )
    run_coordinates = [
        {key: _format_setting(cell, key) for key in settings}
        | {axis: at for axis, at in cell.at.items() if by_defense or not is_defense_dimension(axis)}
        for cell in record.cells
    ]
    values: list[TableValue] = []
    if layout.no_attack and "accuracy" in layout.figures:
        values += _collect_clean_model_values(
            record.cells, [p | {layout.no_attack: NO_ATTACK} for p in run_coordinates], dimensions
        )
    for run_index, (cell, at) in enumerate(zip(record.cells, run_coordinates, strict=True)):
        if cell.result is None:
            values += (
                TableValue(at | {METRIC_DIMENSION: metric}, _get_missing_reason(cell), run_index)
                for metric in layout.figures
            )
        else:
            run_values = _iterate_run_values(cell, cell.result, layout.figures, dimensions)
            values += (
                TableValue({**at, **coordinates}, value, run_index)
                for coordinates, value in run_values
            )

    distinct: dict[frozenset[tuple[str, str]], TableValue] = {}
    for table_value in values:
        existing = distinct.setdefault(
            key := frozenset(table_value.coordinates.items()), table_value
        )
        if isinstance(existing.value, str) and not isinstance(table_value.value, str):
            distinct[key] = table_value
    return list(distinct.values())


def _format_setting(cell: GridCell, key: str) -> str:
    """Return a run's value for `key`. An omitted coordinate would match every published value."""
    head, _, parameter = key.partition(".")
    if key in cell.settings:
        return format_axis_label(key, cell.settings[key])
    if parameter and isinstance(text := cell.settings.get(head), str):
        return split_settings(text)[1].get(parameter, "default")
    return DEFAULT_MODEL if key == "model" else "default"


def _iterate_run_values(
    cell: GridCell, result: TrainResult, metrics: Collection[str], dimensions: Sequence[str]
) -> Iterator[tuple[Coordinates, MetricValue | str]]:
    defenses = result.defenses if isinstance(result, RunResult) else ()
    defense_coordinates = {}
    if "defense" in cell.at and len(defenses) == 1:  # the axis's label names it, settings and all
        defense_coordinates = {"defense": cell.at["defense"]}
    elif "defense" in cell.at and not defenses:  # the row that the defenses are compared with
        dimensions = [dimension for dimension in dimensions if dimension != "defense"]
    for coordinates, value in iterate_metric_values(result, dimensions):
        if coordinates[METRIC_DIMENSION] in metrics:
            yield (
                {**coordinates, **defense_coordinates} if "defense" in coordinates else coordinates,
                value,
            )
    for name in list_inapplicable_defenses(result) if "defense" in dimensions else ():
        yield from (
            ({"defense": name, METRIC_DIMENSION: metric} | defense_coordinates, NOT_APPLICABLE)
            for metric in metrics
        )


def _collect_clean_model_values(
    cells: Sequence[GridCell], run_coordinates: list[dict[str, str]], dimensions: Sequence[str]
) -> list[TableValue]:
    """Return the clean models' accuracy, except where a trigger raised the sample rate."""
    groups = [
        tuple(at for axis, at in coordinates.items() if axis != "seed")
        for coordinates in run_coordinates
    ]
    min_sample_rates: dict[Key, float] = {}
    for group, cell in zip(groups, cells, strict=True):
        if isinstance(cell.result, RunResult):
            min_sample_rates[group] = min(
                min_sample_rates.get(group, math.inf), _get_sample_rate(cell.result)
            )
    selected: dict[Key, list[TableValue]] = {}
    for run_index, (group, cell, at) in enumerate(zip(groups, cells, run_coordinates, strict=True)):
        key = tuple(at.values())
        if cell.result is None:
            selected.setdefault(
                key,
                [
                    TableValue(
                        at | {METRIC_DIMENSION: "accuracy"}, _get_missing_reason(cell), run_index
                    )
                ],
            )
        elif (
            isinstance(cell.result, RunResult)
            and _get_sample_rate(cell.result) == min_sample_rates[group]
        ):
            estimates = iterate_accuracy_values(cell.result.twin_accuracy, dimensions)
            selected[key] = [
                TableValue({**at, **coordinates}, estimate, run_index)
                for coordinates, estimate in estimates
            ]
    return [table_value for values in selected.values() for table_value in values]


def _get_sample_rate(result: RunResult) -> float:
    sample_rate = result.training.front_end.get("sample_rate")
    return sample_rate if isinstance(sample_rate, int) else 0


def _get_missing_reason(cell: GridCell) -> str:
    return FAILED if cell.status == "failed" else UNMEASURED
