"""Construction of a study's tables from its layouts, runs and published values."""

from collections import defaultdict

from earmark.reports.study.layouts import build_default_layouts, is_defense_dimension, parse_numbers
from earmark.reports.study.metrics import (
    METRICS,
    Coordinates,
    MetricDefinition,
    get_repair_axes,
)
from earmark.reports.study.tables import (
    UNMEASURED,
    Key,
    StudyTable,
    TableEntry,
    get_published_results,
)
from earmark.reports.study.values import (
    TableValue,
    collect_measured_values,
    collect_published_values,
)
from earmark.studies.presets.presentation import (
    BREAKDOWN_DIMENSIONS,
    METRIC_DIMENSION,
    NO_ATTACK,
    TableSpec,
)
from earmark.studies.results import StudyResult


def build_tables(record: StudyResult) -> list[StudyTable]:
    """Build the study file's non-empty tables, or the default tables if there are none."""
    requested = [
        table for layout in record.report.tables if (table := _build_table(record, layout)).rows
    ]
    return requested or [
        table
        for layout in build_default_layouts(record)
        if (table := _build_table(record, layout)).rows
    ]


def _build_table(record: StudyResult, layout: TableSpec) -> StudyTable:
    plot_dimensions = (layout.plot.x, layout.plot.colour) if layout.plot else ()
    dimensions = list(dict.fromkeys([*layout.rows, *layout.columns, *plot_dimensions]))
    if any(map(is_defense_dimension, dimensions)) and "defense" not in dimensions:
        dimensions.append("defense")
    published = collect_published_values(get_published_results(record), layout, dimensions)
    settings = dict.fromkeys(
        d
        for v in published
        for d in v.coordinates
        if d not in (*BREAKDOWN_DIMENSIONS, METRIC_DIMENSION)
    )
    table_values = [*collect_measured_values(record, layout, dimensions, settings), *published]

    values: dict[str, dict[str, None]] = defaultdict(dict)
    for table_value in table_values:
        for dimension, value in table_value.coordinates.items():
            values[dimension][value] = None
    values.pop("seed" if "seed" not in dimensions else "", None)
    explicit = {*layout.rows, *layout.columns}
    required = [*dimensions, *[METRIC_DIMENSION] * (len(layout.figures) > 1)]
    implicit = [d for d in values if d not in explicit and (len(values[d]) > 1 or d in required)]
    fixed = {d: next(iter(values[d])) for d in values if d not in explicit and d not in implicit}
    row_dimensions, column_dimensions = (*implicit, *layout.rows), layout.columns

    index: dict[Key, dict[Key, list[TableValue]]] = defaultdict(lambda: defaultdict(list))
    for table_value in table_values:
        known = tuple(
            d for d in (*row_dimensions, *column_dimensions) if d in table_value.coordinates
        )
        index[known][tuple(table_value.coordinates[d] for d in known)].append(table_value)

    def build_entry(row: Key, column: Key) -> TableEntry:
        coordinates = fixed | dict(
            zip(row_dimensions + column_dimensions, row + column, strict=True)
        )
        matches = (
            lookup.get(tuple(coordinates[d] for d in known), ()) for known, lookup in index.items()
        )
        cell_values = [table_value for match in matches for table_value in match]
        return _build_entry(
            METRICS[coordinates[METRIC_DIMENSION]],
            cell_values,
            is_outside_grid=_is_outside_grid(record, coordinates),
        )

    rows, columns = (
        _build_keys(table_values, row_dimensions, layout),
        _build_keys(table_values, column_dimensions, layout),
    )
    entries = [[build_entry(row, column) for column in columns] for row in rows]
    return StudyTable(
        layout,
        row_dimensions,
        column_dimensions,
        rows,
        columns,
        entries,
        _collect_step_units(record),
    )


def _is_outside_grid(record: StudyResult, coordinates: Coordinates) -> bool:
    """Return whether the metric applies at `coordinates` but the grid has no run there."""
    if NO_ATTACK in coordinates.values() and coordinates[METRIC_DIMENSION] != "accuracy":
        return False
    axes = (
        axis for axis in record.axes if axis in coordinates and axis not in BREAKDOWN_DIMENSIONS
    )
    return any(coordinates[axis] not in (*record.axes[axis], NO_ATTACK) for axis in axes)


def _collect_step_units(record: StudyResult) -> dict[str, str]:
    steps = {}
    for cell in record.cells:
        for name, axis in get_repair_axes(cell.result).items() if cell.result else ():
            steps[cell.at.get("defense", name)] = steps[name] = axis
    return steps


def _build_entry(
    metric: MetricDefinition, table_values: list[TableValue], *, is_outside_grid: bool
) -> TableEntry:
    measured = {
        table_value.run_index: table_value.value
        for table_value in table_values
        if table_value.run_index is not None
    }
    published = next(
        (v.value for v in table_values if v.run_index is None and isinstance(v.value, float)), None
    )
    missing_reasons = tuple(value for value in measured.values() if isinstance(value, str))
    return TableEntry(
        metric,
        readings=tuple(value for value in measured.values() if not isinstance(value, str)),
        missing_reasons=(UNMEASURED,)
        if not measured and (is_outside_grid or published is not None)
        else missing_reasons,
        paper=published,
        runs=tuple(measured),
    )


def _build_keys(table_values: list[TableValue], dimensions: Key, layout: TableSpec) -> list[Key]:
    """Return row or column keys in study order. A partial key is kept only if none covers it."""
    keys: dict[Key, int] = {}
    by_known: dict[tuple[int, ...], list[tuple[int, Key]]] = defaultdict(list)
    for position, table_value in enumerate(table_values):
        known = tuple(
            n for n, dimension in enumerate(dimensions) if dimension in table_value.coordinates
        )
        by_known[known].append(
            (position, tuple(table_value.coordinates.get(d, "") for d in dimensions))
        )
    for known in sorted(by_known, key=len, reverse=True):
        covered = {tuple(key[n] for n in known) for key in keys}
        for position, key in by_known[known]:
            if tuple(key[n] for n in known) not in covered:
                keys.setdefault(key, position)

    prefix_ranks: dict[Key, int] = {}
    for key in sorted(keys, key=keys.__getitem__):
        for length in range(len(key)):
            prefix_ranks.setdefault(key[: length + 1], len(prefix_ranks))
    ranks: list[dict[str, float]] = []
    for n, dimension in enumerate(dimensions):
        names = layout.figures if dimension == METRIC_DIMENSION else [key[n] for key in keys]
        numbers = range(len(names)) if dimension == METRIC_DIMENSION else parse_numbers(names)
        ranks.append(dict(zip(names, numbers or () if dimension != "step" else (), strict=False)))
    return sorted(
        keys,
        key=lambda key: [
            rank.get(key[n], prefix_ranks[key[: n + 1]]) for n, rank in enumerate(ranks)
        ],
    )
