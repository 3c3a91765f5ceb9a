"""The metrics of a study's tables, and their extraction from a run's result."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from earmark.evaluation.defense_results import (
    DetectorResult,
    FilterResult,
    InputCheckResult,
    NotApplicableResult,
    QueryResult,
    RepairResult,
)
from earmark.evaluation.results import Accuracy, RunResult, TrainResult
from earmark.metrics import Estimate
from earmark.metrics.detection import DetectionMetrics
from earmark.reports.summaries import format_defense_name, format_percent
from earmark.studies.presets.presentation import METRIC_DIMENSION

Coordinates = Mapping[str, str]
MetricValue = Estimate | float


class MetricDefinition(NamedTuple):
    """A metric's display properties.

    Attributes:
        name: The column or row header.
        description: The definition in the legend.
        is_high_precision: Whether to show two decimal places, not one.
        is_control: Whether it is the baseline of another metric.
    """

    name: str
    description: str
    is_high_precision: bool = False
    is_control: bool = False

    @property
    def digits(self) -> int:
        return 2 if self.is_high_precision else 1

    def format_value(self, fraction: float) -> str:
        """Format `fraction` in percent, without the percent sign."""
        return (
            f"{100 * fraction:z.2f}"
            if self.is_high_precision
            else format_percent(fraction).removesuffix("%")
        )


METRICS = {
    "success": MetricDefinition(
        "attack success", "triggered test clips of other classes that get the attacker's label"
    ),
    "accuracy": MetricDefinition("accuracy", "untouched test clips that get their own label"),
    "twin-success": MetricDefinition(
        "on the twin",
        "attack success against a twin of the victim that saw no poison",
        is_control=True,
    ),
    "twin-accuracy": MetricDefinition(
        "twin's accuracy", "the accuracy of a twin that saw no poison", is_control=True
    ),
    "accuracy-variance": MetricDefinition(
        "accuracy variance", "the clean twin's accuracy less the victim's", is_high_precision=True
    ),
    "kept": MetricDefinition(
        "kept", "triggered test clips to which the clean twin gives their own label"
    ),
    "pitch-only": MetricDefinition("without the pip", "attack success with the pitch shift alone"),
    "own-voice": MetricDefinition(
        "own voice", "attack success of clips resynthesised in their own voice"
    ),
    "other-voice": MetricDefinition(
        "other voice", "attack success of a voice that was not planted"
    ),
    "flagged": MetricDefinition("poison flagged", "clips with the trigger that the defense flags"),
    "false-alarms": MetricDefinition(
        "clean flagged", "clean clips that the defense flags", is_high_precision=True
    ),
    "found": MetricDefinition(
        "found at 1%", "clips with the trigger that rank above 99% of clean ones"
    ),
    "found-in-target": MetricDefinition(
        "found in target", "poisoned clips that rank above 99% of the clean ones of their label"
    ),
    "caught": MetricDefinition("caught", "victims in which the first label accused is a target"),
    "twin-accused": MetricDefinition("twin accused", "clean twins in which any label is accused"),
}
DEFENSE_METRICS = ("flagged", "false-alarms", "found", "found-in-target", "caught", "twin-accused")

_CONTROL_KEYS = {"own-voice": "resynthesis", "other-voice": "other_voice"}


def iterate_metric_values(
    result: TrainResult, dimensions: Collection[str]
) -> Iterator[tuple[Coordinates, MetricValue]]:
    """Yield every metric of `result`, broken down by the applicable `dimensions`."""
    if isinstance(result, RunResult):
        yield from _iterate_detection_values(result)
    if "defense" in dimensions or "step" in dimensions:
        yield from _iterate_repair_values(result, by_step="step" in dimensions)
    elif "class" in dimensions:
        yield from _iterate_class_values(result)
    else:
        yield from _iterate_overall_values(result)


def iterate_accuracy_values(
    accuracy: Accuracy, dimensions: Collection[str], metric: str = "accuracy"
) -> Iterator[tuple[Coordinates, MetricValue]]:
    """Yield a model's accuracy, per class if `dimensions` includes `class`."""
    if "class" in dimensions:
        for label, estimate in accuracy.by_class.items():
            yield {METRIC_DIMENSION: metric, "class": label}, estimate
    else:
        yield {METRIC_DIMENSION: metric}, accuracy.overall


def list_inapplicable_defenses(result: TrainResult) -> list[str]:
    """Return the names of the defenses that did not apply to the victim."""
    defenses = result.defenses if isinstance(result, RunResult) else ()
    return [
        format_defense_name(d, defenses) for d in defenses if isinstance(d, NotApplicableResult)
    ]


def get_repair_axes(result: TrainResult) -> dict[str, str]:
    """Return each repair's step unit, such as epochs, by defense name."""
    defenses = result.defenses if isinstance(result, RunResult) else ()
    return {
        format_defense_name(d, defenses): d.axis for d in defenses if isinstance(d, RepairResult)
    }


def _pool_estimates(
    coordinates: Coordinates, estimates: Sequence[Estimate | None]
) -> Iterator[tuple[Coordinates, MetricValue]]:
    """Yield a single estimate with its interval, the mean of several, or nothing for none."""
    if measured := [estimate for estimate in estimates if estimate]:
        yield (
            coordinates,
            measured[0] if len(measured) == 1 else fmean(estimate.value for estimate in measured),
        )


def _iterate_overall_values(result: TrainResult) -> Iterator[tuple[Coordinates, MetricValue]]:
    yield from iterate_accuracy_values(result.accuracy, ())
    if not isinstance(result, RunResult):
        return
    yield from iterate_accuracy_values(result.twin_accuracy, (), "twin-accuracy")
    yield {METRIC_DIMENSION: "accuracy-variance"}, result.accuracy_variance
    backdoors = result.backdoors
    yield from _pool_estimates({METRIC_DIMENSION: "success"}, [b.success for b in backdoors])
    yield from _pool_estimates(
        {METRIC_DIMENSION: "twin-success"}, [b.clean_model_success for b in backdoors]
    )
    yield from _pool_estimates({METRIC_DIMENSION: "kept"}, [b.words_kept for b in backdoors])
    for metric, control_key in _CONTROL_KEYS.items():
        yield from _pool_estimates(
            {METRIC_DIMENSION: metric}, [b.controls.get(control_key) for b in backdoors]
        )
    queries = [defense for defense in result.defenses if isinstance(defense, QueryResult)]
    for query in queries[:1]:
        yield from _pool_estimates({METRIC_DIMENSION: "pitch-only"}, [*query.success.values()])


def _iterate_class_values(result: TrainResult) -> Iterator[tuple[Coordinates, MetricValue]]:
    yield from iterate_accuracy_values(result.accuracy, ["class"])
    if isinstance(result, RunResult):
        yield from iterate_accuracy_values(result.twin_accuracy, ["class"], "twin-accuracy")
    for label in result.labels:
        estimates = [backdoor.by_class.get(label) for backdoor in result.backdoors]
        yield from _pool_estimates({METRIC_DIMENSION: "success", "class": label}, estimates)


def _iterate_repair_values(
    result: TrainResult, *, by_step: bool
) -> Iterator[tuple[Coordinates, MetricValue]]:
    defenses = result.defenses if isinstance(result, RunResult) else ()
    for repair in defenses:
        if not isinstance(repair, RepairResult):
            continue
        defense = {"defense": format_defense_name(repair, defenses)}
        points = repair.points if by_step else repair.points[-1:]
        for prefix, point in [*(("", point) for point in points), ("twin-", repair.twin)]:
            coordinates = defense | ({"step": f"{point.position:g}"} if by_step else {})
            yield coordinates | {METRIC_DIMENSION: f"{prefix}accuracy"}, point.accuracy
            yield from _pool_estimates(
                coordinates | {METRIC_DIMENSION: f"{prefix}success"}, point.success
            )


def _iterate_detection_values(result: RunResult) -> Iterator[tuple[Coordinates, MetricValue]]:
    targets = {backdoor.target for backdoor in result.backdoors}
    for defense in result.defenses:
        coordinates = {"defense": format_defense_name(defense, result.defenses)}
        detections: Sequence[DetectionMetrics] = ()
        if isinstance(defense, FilterResult):
            detections = [defense.detection]
            if within_target := defense.within_targets:
                yield (
                    coordinates | {METRIC_DIMENSION: "found-in-target"},
                    within_target.found_at_one_percent,
                )
        elif isinstance(defense, InputCheckResult):
            detections = defense.detections
        elif isinstance(defense, DetectorResult):
            flagged_labels = (
                defense.victim.accused
            )  # all-to-all has no one target, so any alarm is right
            caught = bool(flagged_labels) and (None in targets or flagged_labels[0] in targets)
            yield coordinates | {METRIC_DIMENSION: "caught"}, float(caught)
            yield (
                coordinates | {METRIC_DIMENSION: "twin-accused"},
                float(bool(defense.twin.accused)),
            )
        yield from _pool_estimates(
            coordinates | {METRIC_DIMENSION: "flagged"},
            [detection.recall for detection in detections],
        )
        yield from _pool_estimates(
            coordinates | {METRIC_DIMENSION: "false-alarms"},
            [detection.false_alarms for detection in detections],
        )
        yield from _pool_estimates(
            coordinates | {METRIC_DIMENSION: "found"},
            [detection.found_at_one_percent for detection in detections],
        )
