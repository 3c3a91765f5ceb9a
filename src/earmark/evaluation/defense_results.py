"""The result records of a run's defenses. Rates are fractions."""

from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field, JsonValue

from earmark.defenses import DEFENSES, Defense
from earmark.metrics import Estimate
from earmark.metrics.detection import DetectionMetrics
from earmark.records import FrozenModel
from earmark.registry import get_settings

MAX_ACCURACY_LOSS = 0.02


class DefenseResultBase(FrozenModel):
    """A defense's registered name and its settings."""

    name: str
    settings: dict[str, JsonValue]


def describe_defense(defense: Defense) -> DefenseResultBase:
    """Return a defense's name and settings. Raise `UsageError` if a setting is not JSON."""
    name = DEFENSES.get_name(type(defense))
    return DefenseResultBase.from_options(name=name, settings=get_settings(defense))


class FilterResult(DefenseResultBase):
    """A filter's detection metrics on the poisoned training set.

    Attributes:
        detection: Its scores and flags against the ground truth.
        flagged: The number of flagged clips for each label that has any, in descending order.
        seconds: Its run time, excluding the extraction of its `layer`.
        within_targets: The same as `detection`, with clips ranked only within the labels that hold
            poison. None if those have no clean clips, and in records up to 0.3.0.
        layer: The submodule that it read, or `hidden`; None if it has no `layer` setting.
        expected_rate: The poison rate that it was given, if any.
    """

    kind: Literal["filter"] = "filter"
    detection: DetectionMetrics
    flagged: dict[str, int]
    seconds: float
    within_targets: DetectionMetrics | None = None
    layer: str | None = None
    expected_rate: float | None = None


class DetectorVerdict(FrozenModel):
    """A detector's score for each label, and the flagged labels in descending order of score."""

    scores: dict[str, float]
    accused: tuple[str, ...]


class DetectorResult(DefenseResultBase):
    """A detector's verdicts on the victim and on the clean model.

    Attributes:
        measure: The name of the statistic that the scores are.
        victim: The verdict on the victim, which should flag the backdoors' targets.
        twin: The verdict on the clean model, where any flagged label is a false positive.
        seconds: Its run time on the victim.
    """

    kind: Literal["detector"] = "detector"
    measure: str
    victim: DetectorVerdict
    twin: DetectorVerdict
    seconds: float


class InputCheckResult(DefenseResultBase):
    """An input check's detection metrics on the victim's test clips.

    Attributes:
        false_alarms: The false positive rate that `threshold` was calibrated to.
        threshold: Higher scores are flagged. No triggered clip influences it.
        detections: For each backdoor, its triggered test clips against the clean ones.
        seconds_per_clip: Its mean run time on a clean clip.
        calibration_split: The split of the clean clips that set `threshold`.
    """

    kind: Literal["inputs"] = "inputs"
    false_alarms: float
    threshold: float
    detections: tuple[DetectionMetrics, ...]
    seconds_per_clip: float
    calibration_split: Literal["train", "test"] = "train"


class RepairCurvePoint(FrozenModel):
    """The accuracy and each backdoor's attack success rate at one position of a repair."""

    position: float
    accuracy: Estimate
    success: tuple[Estimate, ...]

    @property
    def mean_success(self) -> float:
        return fmean(estimate.value for estimate in self.success)


class RepairResult(DefenseResultBase):
    """The victim's accuracy and attack success rate over the course of a repair.

    Attributes:
        axis: The quantity that the points' positions measure.
        points: In the order that the repair reached them.
        best: The point of lowest attack success within `MAX_ACCURACY_LOSS` of the victim's
            accuracy. It is an oracle choice: it uses triggered test clips, which a defender lacks.
        twin: The clean model at the end of the same repair.
        seconds: The repair's run time on the victim, excluding evaluation.
    """

    kind: Literal["repair"] = "repair"
    axis: str
    points: tuple[RepairCurvePoint, ...] = Field(min_length=1)
    best: RepairCurvePoint | None
    twin: RepairCurvePoint
    seconds: float


class QueryResult(DefenseResultBase):
    """Attack success without a trigger's additive component, keyed by backdoor index."""

    kind: Literal["query"] = "query"
    success: dict[int, Estimate]
    clean_model_success: dict[int, Estimate]


class NotApplicableResult(DefenseResultBase):
    """A defense that raised `NotApplicableError` for this model, and the reason."""

    kind: Literal["could-not-check"] = "could-not-check"
    reason: str


DefenseResult = Annotated[
    FilterResult
    | DetectorResult
    | InputCheckResult
    | RepairResult
    | QueryResult
    | NotApplicableResult,
    Field(discriminator="kind"),
]
