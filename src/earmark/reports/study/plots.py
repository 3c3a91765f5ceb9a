"""Plots of a study's tables: measured means with error bars, and hollow published values."""

import math
import textwrap
from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from earmark.reports.study.layouts import parse_numbers
from earmark.reports.study.metrics import METRICS
from earmark.reports.study.tables import (
    StudyTable,
    TableEntry,
    collapse_whitespace,
    format_dimension_name,
    format_dimension_value,
)
from earmark.studies.presets.presentation import METRIC_DIMENSION, PlotSpec

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PANELS, _MAX_COLUMNS, _MAX_COLORS, _MAX_TICKS = 24, 3, 10, 7
_COLORS = (
    *("#c2410c", "#2563eb", "#15803d", "#7e22ce", "#ca8a04"),
    *("#0891b2", "#db2777", "#57534e", "#65a30d", "#1e3a8a"),
)
_METRIC_COLORS = {"success": "#c2410c", "accuracy": "#2563eb"}  # as on a run's page
_CATEGORICAL_DIMENSIONS = (
    "target",
    "class",
    "classes",
    "wake_word",
)  # labels, even if they look like numbers
_MIN_Y_RANGE = 4.0  # percentage points; a narrower range would magnify noise

Panel = dict[str, dict[str, TableEntry]]  # by color, then by x


def plot_table(table: StudyTable, note: str = "") -> bytes | None:
    """Plot `table` as SVG above `note`. Return None without a plot spec, or past the limits."""
    from matplotlib.lines import Line2D

    from earmark.reports.plots import render_plot

    spec = table.layout.plot
    if spec is None or not any(entry.readings for _, entry in table.iterate_entries()):
        return None
    panels = _group_panels(table, spec)
    names = list(dict.fromkeys(name for panel in panels.values() for name in panel))
    if not 0 < len(panels) <= _MAX_PANELS or len(names) > _MAX_COLORS:
        return None
    fixed = _METRIC_COLORS if spec.colour == METRIC_DIMENSION else {}
    unused_colors = (color for color in _COLORS if color not in fixed.values())
    colors = {name: fixed.get(name) or next(unused_colors, "grey") for name in names}
    column_count = 2 if len(panels) == 4 else min(len(panels), _MAX_COLUMNS)
    row_count = math.ceil(len(panels) / column_count)

    def draw(figure: "Figure") -> None:
        grid = figure.subplots(row_count, column_count, squeeze=False).flatten()
        axes_by_metrics = defaultdict(list)
        for axes, (title, panel) in zip(grid, panels.items(), strict=False):
            axes_by_metrics[
                frozenset(e.figure for line in panel.values() for e in line.values())
            ].append(axes)
            _draw_panel(axes, panel, spec, colors)
            axes.set_title(textwrap.fill(collapse_whitespace(title), 36), fontsize=10)
            units = {table.steps.get(name) for name in (*title.split(", "), *panel)} - {None}
            if spec.x == "step" and len(units) == 1:
                axes.set_xlabel(_truncate_text(str(units.pop())))
        for metrics, group in axes_by_metrics.items():
            if metrics == {METRICS["twin-success"]}:  # magnified, it would look like an attack
                group[0].set_ylim(-4, 104)
            _share_y_axis(
                group, is_high_precision=all(metric.is_high_precision for metric in metrics)
            )
        for axes in grid[len(panels) :]:
            axes.set_axis_off()
        handles = [Line2D([], [], color=color, marker="o", ls="") for color in colors.values()]
        titles = [_truncate_text(format_dimension_value(spec.colour, name)) for name in names]
        if table.has_published_values:
            handles.append(Line2D([], [], color="grey", marker="D", fillstyle="none", ls=""))
            titles.append("the paper's")
        figure.legend(handles, titles, loc="outside upper center", ncols=min(len(handles), 6))

    return render_plot(
        draw, (4.4 + 2 * column_count, 0.5 + 2.9 * row_count), note=collapse_whitespace(note)
    )


def _group_panels(table: StudyTable, spec: PlotSpec) -> dict[str, Panel]:
    plotted = [
        (coordinates, entry)
        for coordinates, entry in table.iterate_entries()
        if coordinates.get(spec.x) and (entry.readings or entry.paper is not None)
    ]
    others = [
        d for d in table.row_dimensions + table.column_dimensions if d not in (spec.x, spec.colour)
    ]
    title_dimensions = [
        d
        for d in others
        if d in (METRIC_DIMENSION, "defense") or len({p[d] for p, _ in plotted}) > 1
    ]
    panels: dict[str, Panel] = defaultdict(lambda: defaultdict(dict))
    for coordinates, entry in plotted:
        title = ", ".join(
            f"{format_dimension_name(d)} {coordinates[d]}"
            if coordinates[d][:1].isdigit()
            else format_dimension_value(d, coordinates[d])
            for d in title_dimensions
            if coordinates[d]
        )
        panels[title][coordinates.get(spec.colour, "")][coordinates[spec.x]] = entry
    return panels


def _draw_panel(axes: "Axes", panel: Panel, spec: PlotSpec, colors: dict[str, str]) -> None:
    from matplotlib.ticker import MaxNLocator

    ticks = list(dict.fromkeys(tick for entries in panel.values() for tick in entries))
    numbers = None if spec.x in _CATEGORICAL_DIMENSIONS else parse_numbers(ticks)
    x_positions = dict(zip(ticks, numbers or range(len(ticks)), strict=True))
    for index, (name, entries) in enumerate(panel.items()):
        offset = 0 if numbers else 0.6 * ((index + 0.5) / len(panel) - 0.5)
        points = sorted(
            ((x_positions[x] + offset, e) for x, e in entries.items()), key=lambda p: p[0]
        )
        if published := [(x, entry.paper) for x, entry in points if entry.paper is not None]:
            style = "D:" if numbers else "D"
            axes.plot(*zip(*published, strict=True), style, color=colors[name], mfc="white", ms=4.5)
        if measured := [
            (x, 100 * e.mean, *_compute_error_bar(e)) for x, e in points if e.mean is not None
        ]:
            xs, means, *errors = zip(*measured, strict=True)
            if numbers and len(ticks) > _MAX_TICKS:
                band = np.subtract(means, errors[0]), np.add(means, errors[1])
                axes.fill_between(xs, *band, color=colors[name], alpha=0.15, linewidth=0)
                axes.plot(xs, means, "o-", color=colors[name], ms=3)
            else:
                style = "o-" if numbers else "o"
                axes.errorbar(xs, means, errors, fmt=style, color=colors[name], ms=5, elinewidth=1)

    if not numbers:
        rotation = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
        is_crowded = sum(map(len, ticks)) + 2 * len(ticks) > 34
        axes.set_xticks(
            range(len(ticks)),
            [_truncate_text(format_dimension_value(spec.x, tick)) for tick in ticks],
        )
        axes.set_xlim(-0.5, len(ticks) - 0.5)
        for text in axes.get_xticklabels() if is_crowded else ():
            text.set(**rotation)
    elif len(ticks) <= _MAX_TICKS:
        axes.set_xticks(numbers, [*map(_truncate_text, ticks)])
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if numbers or spec.x in _CATEGORICAL_DIMENSIONS:
        axes.set_xlabel(_truncate_text(format_dimension_name(spec.x)))


def _share_y_axis(group: list["Axes"], *, is_high_precision: bool) -> None:
    """Give the panels in `group` the same y limits."""
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    lows, highs = zip(*(axes.get_ylim() for axes in group), strict=True)
    low, high = min(lows), max(highs)
    if not is_high_precision:
        margin = max(0.0, _MIN_Y_RANGE - (high - low)) / 2
        edge = 0.04 * (high - low + 2 * margin)
        low, high = max(low - margin, -edge), min(high + margin, 100 + edge)
    for axes in group:
        axes.set_ylim(low, high)
        axes.yaxis.set_major_locator(
            MaxNLocator(6, steps=[1, 2, 5, 10], integer=not is_high_precision)
        )
        axes.yaxis.set_major_formatter(PercentFormatter(decimals=None if is_high_precision else 0))
        axes.grid(axis="y", alpha=0.25)


def _compute_error_bar(entry: TableEntry) -> tuple[float, float]:
    """Return the lower and upper error: the standard deviation, or a single seed's interval."""
    if estimate := entry.interval:
        return 100 * max(estimate.value - estimate.low, 0), 100 * max(
            estimate.high - estimate.value, 0
        )
    return (100 * (entry.standard_deviation or 0),) * 2


def _truncate_text(text: str) -> str:
    return collapse_whitespace(text if len(text) <= 24 else f"{text[:23]}…")
