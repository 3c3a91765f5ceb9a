"""Curves of accuracy and attack success rate over the course of a repair."""

import copy
import math
import time
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from earmark.defenses import Repair, TrustedDataset
from earmark.defenses.repairs import ModelStage
from earmark.devices import get_batch_size
from earmark.errors import EarmarkError
from earmark.evaluation.defense_results import RepairCurvePoint
from earmark.evaluation.test_sets import EvaluationSet
from earmark.models import Classifier
from earmark.progress import track_batches
from earmark.training.loop import fork_seeded_rng
from earmark.training.prediction import predict_classes


@dataclass(frozen=True, eq=False)
class RepairEvaluator:
    """Evaluates repairs of one classifier, and caches the activations that they cannot change.

    Attributes:
        original: The classifier. Each repair receives a copy.
        test_sets: The clean test set, followed by each backdoor's triggered set.
    """

    original: Classifier
    test_sets: list[EvaluationSet]
    _input_cache: dict[tuple[EvaluationSet, ModelStage], list[Tensor]] = field(
        default_factory=dict, init=False
    )

    def measure_curve(
        self, repair: Repair, trusted: TrustedDataset
    ) -> tuple[list[RepairCurvePoint], float]:
        """Return a repair's curve, and its run time in seconds, excluding evaluation."""
        model, points, evaluation_s = copy.deepcopy(self.original), [], 0.0

        def measure(position: float) -> None:
            nonlocal evaluation_s
            start = time.perf_counter()
            points.append(self._measure_point(model, repair, position))
            evaluation_s += time.perf_counter() - start

        start = time.perf_counter()
        with fork_seeded_rng(trusted.seed):
            repair.repair(model, trusted, measure)
        if not points:
            raise EarmarkError(f"{type(repair).__name__}.repair must call measure at least once.")
        return points, time.perf_counter() - start - evaluation_s

    def measure_endpoint(self, repair: Repair, trusted: TrustedDataset) -> RepairCurvePoint:
        """Run a repair, and evaluate only the final model."""
        model, positions = copy.deepcopy(self.original), [0.0]
        with fork_seeded_rng(trusted.seed):
            repair.repair(model, trusted, positions.append)
        return self._measure_point(model, repair, positions[-1])

    def _measure_point(
        self, model: Classifier, repair: Repair, position: float
    ) -> RepairCurvePoint:
        if not math.isfinite(position):
            raise EarmarkError(f"{type(repair).__name__}.repair measured at {position}.")
        modes = [(layer, layer.training) for layer in model.modules()]
        accuracy, *success = (
            test_set.estimate_proportion(
                self._predict(model.eval(), test_set, repair).numpy() == test_set.targets
            )
            for test_set in self.test_sets
        )
        for layer, training in modes:  # a repair may be in the middle of training
            layer.training = training
        return RepairCurvePoint(position=position, accuracy=accuracy, success=tuple(success))

    @torch.no_grad()
    def _predict(self, model: Classifier, test_set: EvaluationSet, repair: Repair) -> Tensor:
        if repair.reach not in ("head", "network"):
            return torch.from_numpy(predict_classes(model, test_set.sounds))
        remaining_layers: nn.Module = model.head() if repair.reach == "head" else model.network
        logits = torch.cat(
            [remaining_layers(batch) for batch in self._get_inputs(test_set, repair.reach)]
        )
        if logits.isnan().any():
            raise EarmarkError(f"After {type(repair).__name__}, the model outputs NaN.")
        return logits.argmax(1).cpu()

    def _get_inputs(self, test_set: EvaluationSet, stage: ModelStage) -> list[Tensor]:
        """Return the cached input batches of `stage` in the original classifier."""
        if (test_set, stage) not in self._input_cache:
            model = self.original
            if stage == "head":
                inputs = [
                    model.compute_embeddings(batch)
                    for batch in self._get_inputs(test_set, "network")
                ]
            else:
                batches = track_batches(
                    test_set.sounds, 4 * get_batch_size(model.device), "Features"
                )
                inputs = [model.feature_extractor(model.stack_windows(batch)) for batch in batches]
            self._input_cache[test_set, stage] = inputs
        return self._input_cache[test_set, stage]
