"""Default table layouts, for a study file that defines none."""

from collections.abc import Collection, Iterable

from earmark.reports.study.metrics import DEFENSE_METRICS, iterate_metric_values
from earmark.studies.presets.presentation import METRIC_DIMENSION, PlotSpec, TableSpec
from earmark.studies.results import StudyResult

_MAIN_METRICS = ("success", "twin-success", "accuracy", "twin-accuracy")
_OPTIONAL_METRICS = ("pitch-only", "own-voice", "other-voice")


def build_default_layouts(record: StudyResult) -> tuple[TableSpec, ...]:
    """Return a table of the attacks, and one for each kind of defense that was tried."""
    axes = tuple(axis for axis in record.axes if axis != "seed" and not is_defense_dimension(axis))
    by_defense = (*axes, "defense", *(a for a in record.axes if a.startswith("defense.")))
    overall, defended = (
        _collect_metric_names(record, ()),
        _collect_metric_names(record, ["defense"]),
    )

    metrics = (*_MAIN_METRICS, *(name for name in _OPTIONAL_METRICS if name in overall))
    layouts = [
        TableSpec.from_options(figures=metrics, rows=axes, plot=_build_plot_spec(record, axes))
    ]
    if defense_metrics := [name for name in DEFENSE_METRICS if name in defended]:
        layouts.append(
            TableSpec.from_options(
                title="Looking for the backdoor", figures=defense_metrics, rows=by_defense
            )
        )
    if "success" in defended:
        layouts += [
            TableSpec.from_options(
                title="At the end of each repair", figures=_MAIN_METRICS, rows=by_defense
            ),
            TableSpec.from_options(
                title="Along each repair",
                figures=("success", "accuracy"),
                rows=(*by_defense, "step"),
                plot=PlotSpec(x="step"),
            ),
        ]
    return tuple(layouts)


def is_defense_dimension(dimension: str) -> bool:
    """Return whether `dimension` is `defense` or a defense's parameter."""
    return dimension.partition(".")[0] == "defense"


def parse_numbers(labels: Iterable[str]) -> list[float] | None:
    """Parse `labels` as floats. Return None unless all of them are finite numbers."""
    try:
        numbers = [float(label) for label in labels]
    except ValueError:
        return None
    return numbers if all(abs(number) < 1e100 for number in numbers) else None


def _collect_metric_names(record: StudyResult, dimensions: Collection[str]) -> set[str]:
    results = (cell.result for cell in record.cells if cell.result)
    return {
        coordinates[METRIC_DIMENSION]
        for result in results
        for coordinates, _ in iterate_metric_values(result, dimensions)
    }


def _build_plot_spec(record: StudyResult, axes: tuple[str, ...]) -> PlotSpec | None:
    """Use a numeric axis for x if there is one, and the next varying axis for color."""
    varying = [axis for axis in axes if len(record.axes[axis]) > 1]
    varying.sort(key=lambda axis: parse_numbers(record.axes[axis]) is None)
    return PlotSpec(x=varying[0], colour=[*varying, METRIC_DIMENSION][1]) if varying else None
