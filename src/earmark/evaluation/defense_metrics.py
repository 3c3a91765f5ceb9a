"""Evaluation of defenses on a finished attack run, against the ground truth."""

import copy
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from earmark.defenses import (
    DEFENSES,
    Defense,
    Detector,
    Filter,
    InputCheck,
    Repair,
    TrustedDataset,
)
from earmark.defenses.removal import PitchOnly
from earmark.errors import EarmarkError, NotApplicableError, UsageError
from earmark.evaluation.attack_run import AttackRun
from earmark.evaluation.defense_results import (
    MAX_ACCURACY_LOSS,
    DefenseResult,
    DefenseResultBase,
    DetectorResult,
    DetectorVerdict,
    NotApplicableResult,
    QueryResult,
    RepairResult,
    describe_defense,
)
from earmark.evaluation.filter_metrics import FilterEvaluator
from earmark.evaluation.input_check_metrics import evaluate_input_check
from earmark.evaluation.repair_curves import RepairEvaluator
from earmark.evaluation.test_sets import EvaluationSet
from earmark.models import Classifier
from earmark.poisoning.attack import Attack
from earmark.progress import log_info
from earmark.registry import to_list
from earmark.seeds import derive_seed
from earmark.training.trainer import Trainer

DefenseLike = str | Defense


def make_defenses(specs: DefenseLike | Sequence[DefenseLike], attack: Attack) -> list[Defense]:
    """Build and validate defenses from objects or text such as `spectre,expected_rate=0.02`."""
    defenses: list[Defense] = []
    items: list[DefenseLike] = to_list(specs)
    for item in items:
        defense = DEFENSES.parse_instance(item) if isinstance(item, str) else item
        if not isinstance(defense, Filter | Detector | InputCheck | Repair | PitchOnly):
            raise UsageError(
                f"{item!r} is not a defense. Give a name, or an object whose class extends "
                "earmark.defenses.Filter, Detector, InputCheck or Repair."
            )
        if isinstance(defense, PitchOnly) and not any(t.carrier() for t, _ in attack.backdoors):
            raise UsageError(
                "The pitch-only query needs a trigger that both changes the speech and adds a "
                "sound, as pbsm does."
            )
        describe_defense(defense)  # rejects settings that cannot be stored, before any training
        defenses.append(defense)
    return defenses


def evaluate_defenses(
    run: AttackRun, trainer: Trainer, defenses: Sequence[Defense], seed: int
) -> Iterator[DefenseResult]:
    """Evaluate each defense independently on a copy of the run's victim, and yield its result.

    Args:
        run: The result of `run_attack`.
        trainer: The trainer that `run` used.
        defenses: The result of `make_defenses`.
        seed: Seeds the sampling of trusted clips, and each defense.
    """
    evaluator = _DefenseEvaluator(run, trainer, derive_seed(seed, "defense"))
    yield from map(evaluator.evaluate_defense, defenses)


@dataclass(frozen=True, eq=False)
class _DefenseEvaluator:
    """Evaluates the defenses of one run, and lazily builds the datasets that they share."""

    run: AttackRun
    trainer: Trainer
    seed: int

    def evaluate_defense(self, defense: Defense) -> DefenseResult:
        base = describe_defense(defense)
        log_info(f"Defending: {base.name}")
        try:
            if isinstance(defense, Filter):
                return self._filter_evaluator.evaluate(defense)
            if isinstance(defense, Detector):
                return self._evaluate_detector(defense, base)
            if isinstance(defense, InputCheck):
                victim = copy.deepcopy(self.run.victim)
                return evaluate_input_check(defense, victim, self._trusted, self._test_sets)
            if isinstance(defense, Repair):
                return self._evaluate_repair(defense, base)
            return self._evaluate_pitch_only(base)
        except NotApplicableError as error:
            return NotApplicableResult(name=base.name, settings=base.settings, reason=str(error))

    def _evaluate_detector(self, detector: Detector, base: DefenseResultBase) -> DetectorResult:
        def run_detector(model: Classifier) -> DetectorVerdict:
            scores, flagged_labels = detector(copy.deepcopy(model), self._trusted)
            label_scores = dict(zip(model.labels, scores, strict=True))
            return DetectorVerdict(scores=label_scores, accused=flagged_labels)

        start = time.perf_counter()
        victim_verdict = run_detector(self.run.victim)
        seconds = time.perf_counter() - start
        return DetectorResult(
            name=base.name,
            settings=base.settings,
            measure=detector.measure,
            victim=victim_verdict,
            twin=run_detector(self.run.clean_model),
            seconds=seconds,
        )

    def _evaluate_repair(self, repair: Repair, base: DefenseResultBase) -> RepairResult:
        trusted, (victim_evaluator, clean_evaluator) = self._trusted, self._repair_evaluators
        points, seconds = victim_evaluator.measure_curve(repair, trusted)
        min_accuracy = self.run.result.benign_accuracy - MAX_ACCURACY_LOSS
        candidates = [point for point in points if point.accuracy.value >= min_accuracy]
        return RepairResult(
            name=base.name,
            settings=base.settings,
            axis=repair.axis,
            points=tuple(points),
            best=min(candidates, key=lambda point: point.mean_success, default=None),
            twin=clean_evaluator.measure_endpoint(repair, trusted),
            seconds=seconds,
        )

    def _evaluate_pitch_only(self, base: DefenseResultBase) -> QueryResult:
        test_sets = {
            index: self.run.test_sets.build_triggered(backdoor, carrier)
            for index, backdoor in enumerate(self.run.poison.attack.backdoors)
            if (carrier := backdoor.trigger.carrier())
        }
        success, clean_model_success = (
            {index: test_set.measure_hit_rate(model) for index, test_set in test_sets.items()}
            for model in (self.run.victim, self.run.clean_model)
        )
        return QueryResult(
            name=base.name,
            settings=base.settings,
            success=success,
            clean_model_success=clean_model_success,
        )

    @cached_property
    def _filter_evaluator(self) -> FilterEvaluator:
        return FilterEvaluator(self.trainer, self.run.poison, self.run.victim, self.seed)

    @cached_property
    def _trusted(self) -> TrustedDataset:
        corpus = self.trainer.corpus
        indices = [
            index
            for index in self.trainer.train_indices
            if index not in self.run.poison.replacements
        ]
        if not indices:
            raise EarmarkError("Every training clip is poisoned, so a defense has none to trust.")
        return TrustedDataset(
            corpus.get_audio_sequence(indices),
            corpus.label_indices[indices],
            self.seed,
            task=corpus.task,
        )

    @cached_property
    def _test_sets(self) -> list[EvaluationSet]:
        builder, backdoors = self.run.test_sets, self.run.poison.attack.backdoors
        return [
            builder.build_clean(),
            *(builder.build_triggered(b, self.run.test_trigger) for b in backdoors),
        ]

    @cached_property
    def _repair_evaluators(self) -> tuple[RepairEvaluator, RepairEvaluator]:
        return (
            RepairEvaluator(self.run.victim, self._test_sets),
            RepairEvaluator(self.run.clean_model, self._test_sets),
        )
