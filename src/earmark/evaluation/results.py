"""The result records of training, evaluation and attack runs. Rates are fractions."""

import platform
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import JsonValue
from torch import device as Device

from earmark import __version__
from earmark.corpora import Corpus, DataSpec, SkippedItem
from earmark.devices import describe_hardware
from earmark.evaluation.defense_results import DefenseResult
from earmark.evaluation.stealth_results import StealthResult
from earmark.metrics import Estimate
from earmark.metrics.classification import Confusion, WakeWordErrors, convert_dense_confusion
from earmark.options import Task
from earmark.poisoning.attack import AttackSpec
from earmark.poisoning.injection import PoisonStatistics
from earmark.poisoning.plan import TriggerSpec
from earmark.records import FrozenModel, Record
from earmark.training.convergence import Epoch
from earmark.training.trainer import TrainSpec

RESULT_FILENAME = "result.json"


class Environment(FrozenModel):
    """The time, software versions and hardware with which a record was made."""

    time: datetime
    earmark: str
    python: str
    torch: str
    hardware: str

    @classmethod
    def from_device(cls, device: Device) -> Self:
        return cls(
            time=datetime.now(UTC).replace(microsecond=0),
            earmark=__version__,
            python=platform.python_version(),
            torch=str(torch.__version__),
            hardware=describe_hardware(device),
        )


class CorpusSummary(FrozenModel):
    """The corpus that a result was measured on.

    Attributes:
        name: The base name of its path.
        digest: A hash of its audio, names, labels and splits.
        task: Whether its labels are keywords or speakers.
        options: The options that it was loaded with.
        training_clips: The number of clips trained on.
        test_clips: The number of clips evaluated.
        measured_on: The split of the evaluated clips, or `all`.
        unusable: Clips that were skipped because they are damaged, empty or missing.
    """

    name: str
    digest: str
    task: Task
    options: DataSpec
    training_clips: int
    test_clips: int
    measured_on: str = "test"
    unusable: tuple[SkippedItem, ...]

    @classmethod
    def from_corpus(
        cls, corpus: Corpus, options: DataSpec, training_clip_count: int, test_indices: list[int]
    ) -> Self:
        splits = {corpus.clips[index].split for index in test_indices}
        return cls(
            name=corpus.root.resolve().name,
            digest=corpus.digest,
            task=corpus.task,
            options=options,
            training_clips=training_clip_count,
            test_clips=len(test_indices),
            measured_on=str(splits.pop()) if len(splits) == 1 else "all",
            unusable=corpus.unusable,
        )


class Accuracy(FrozenModel):
    """One classifier's accuracy on the clean test set.

    Attributes:
        overall: The fraction of clips that it classifies correctly.
        by_class: The same for each true label.
        confusion: Clip counts by true label and then predicted label. A count of 0 is omitted.
        wake_word: Its detection errors, if the corpus was loaded with a wake word.
    """

    overall: Estimate
    by_class: dict[str, Estimate]
    confusion: Confusion
    wake_word: WakeWordErrors | None = None


class AddedLevel(FrozenModel):
    """Median level of a trigger's added sound over the speech's. Above 0 dB it is the louder.

    Attributes:
        whole_clip_db: Over the whole clip. Silent clips are excluded from both medians.
        while_sounding_db: Over the frames where the added sound is active. None if the speech is
            digital silence there in most clips.
    """

    whole_clip_db: float
    while_sounding_db: float | None = None


class BackdoorResult(FrozenModel):
    """One trigger's metrics, on the test clips whose label is not its target.

    Attributes:
        trigger: Its name and settings.
        target: The target label; None for an all-to-all backdoor.
        success: The attack success rate: the fraction of those clips predicted as the target.
        by_class: The same for each true label.
        answers: For each backdoor's target, the fraction of clips predicted as that label.
        controls: The success rate of similar transforms that should not activate the backdoor.
        clean_model_success: The clean model's attack success rate on the same clips.
        words_kept: The clean model's accuracy on them.
        level: The level of an additive trigger, relative to the speech.
        dose: The number and fraction of training clips that it poisoned.
    """

    trigger: TriggerSpec
    target: str | None
    success: Estimate
    by_class: dict[str, Estimate]
    answers: dict[str, float]
    controls: dict[str, Estimate]
    clean_model_success: Estimate | None = None
    words_kept: Estimate | None = None
    level: AddedLevel | None = None
    dose: PoisonStatistics | None = None


def _convert_confusion_matrices(content: dict[str, Any]) -> None:
    for key in content.keys() & {"accuracy", "twin_accuracy"}:
        accuracy = content[key]
        accuracy["confusion"] = convert_dense_confusion(accuracy["confusion"], content["labels"])


class EvaluationResult(Record):
    """A classifier's accuracy, and the attack success rate of any triggers against it.

    The float fields are averaged over backdoors. `accuracy` and `backdoors` hold the same metrics
    with counts and confidence intervals.
    """

    migrations: ClassVar = {1: _convert_confusion_matrices}

    format: str = "earmark-evaluation"
    version: int = 2
    status: Literal["done"] = "done"
    benign_accuracy: float
    attack_success_rate: float | None
    labels: tuple[str, ...]
    accuracy: Accuracy
    backdoors: tuple[BackdoorResult, ...]
    conditions: dict[str, TriggerSpec]
    corpus: CorpusSummary
    notes: tuple[str, ...]
    environment: Environment

    @classmethod
    def from_evaluation(cls, evaluation: "EvaluationResult", **fields: Any) -> Self:
        """Build a subclass's record from `evaluation`, and from `fields` that add or override."""
        inherited = {name: value for name, value in evaluation if name not in Record.model_fields}
        return cls(**inherited | fields)


class TrainingSummary(FrozenModel):
    """The architecture, the requested options, their resolved values, and the learning curve."""

    model: str
    options: TrainSpec
    recipe: dict[str, JsonValue]
    front_end: dict[str, JsonValue]
    window_s: float
    seed: int
    history: tuple[Epoch, ...]
    seconds: float


class TrainResult(EvaluationResult):
    """The evaluation of a classifier that was trained on an unpoisoned corpus."""

    format: str = "earmark-training"
    training: TrainingSummary


class ExamplePrediction(FrozenModel):
    """A test clip that a report embeds, with the victim's clean and triggered predictions."""

    clip: str
    label: str
    backdoor: int
    clean_answer: str
    triggered_answer: str


class RunResult(TrainResult):
    """A victim trained on a poisoned corpus, and a clean model ("twin") trained without poison.

    Attributes:
        poisoned_clips: The number of poisoned clips, over all backdoors.
        words_kept: The clean model's accuracy on triggered clips.
        accuracy_variance: The clean model's accuracy minus the victim's, under the papers' name.
        controls: `clean_model_accuracy`, `clean_model_success_rate`, and `<name>_success_rate`
            for each control of the triggers.
        attack: The poisoning options.
        twin_accuracy: The clean model's accuracy on the clean test set.
        twin_history: The clean model's learning curve.
        examples: The clips in the `examples` directory beside the record.
        defenses: The result of each defense.
        judges: The result of each stealth metric, for each backdoor.
    """

    format: str = "earmark-run"
    poisoned_clips: int
    words_kept: float
    accuracy_variance: float
    controls: dict[str, float]
    attack: AttackSpec
    twin_accuracy: Accuracy
    twin_history: tuple[Epoch, ...]
    examples: tuple[ExamplePrediction, ...]
    defenses: tuple[DefenseResult, ...] = ()
    judges: tuple[StealthResult, ...] = ()
