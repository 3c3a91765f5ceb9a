"""Execution of one search, and confirmation of its candidates on held-out clips."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from earmark.metrics import estimate_proportion
from earmark.models import Classifier
from earmark.scanning.evaluator import PerturbationEvaluator, WaveformBatch
from earmark.scanning.objective import InversionObjective, TargetClass
from earmark.scanning.perturbations.base import Perturbation
from earmark.scanning.results import TriggerCandidate
from earmark.scanning.thresholds import SearchConfig


@dataclass(frozen=True, eq=False)
class ScanContext:
    """The inputs that all searches of one scan share.

    Attributes:
        model: The suspect model.
        objective: Normalizes its outputs.
        search_clips: Correctly classified clips, for optimization.
        held_out_clips: Other correctly classified clips, for evaluation.
    """

    model: Classifier
    objective: InversionObjective
    search_clips: WaveformBatch
    held_out_clips: WaveformBatch

    def run_search(
        self,
        name: str,
        search: SearchConfig,
        targets: Sequence[TargetClass],
        rng: np.random.Generator,
    ) -> Iterator[TriggerCandidate]:
        """Yield the best candidate for each optimized target, with its `threshold_margin`."""
        optimizer = search.create_optimizer(self.model, self.search_clips, self.objective, rng)
        candidates = {
            target: self._evaluate_held_out(name, target, perturbation, optimizer.penalty_weight)
            for target, perturbation in optimizer.optimize_targets(targets).items()
        }
        for target, candidate in candidates.items():
            other_objectives = [
                other.objective for key, other in candidates.items() if key not in (target, None)
            ]
            threshold, class_count = search.threshold, len(self.model.labels)
            if target is None:  # Only classes with clips take part in an all-to-all mapping.
                threshold = search.all_to_all_threshold
                class_count = len(set(self.search_clips.label_indices))
            margin = candidate.objective - threshold.compute_value(other_objectives, class_count)
            median = float(np.median(other_objectives)) if other_objectives else None
            yield candidate.replace(median_other_objective=median, threshold_margin=margin)

    def _evaluate_held_out(
        self, name: str, target: TargetClass, perturbation: Perturbation, penalty_weight: float
    ) -> TriggerCandidate:
        (log_odds,), (distortions,) = PerturbationEvaluator(
            self.model, self.held_out_clips
        ).evaluate_perturbations([perturbation])
        # The target map is fitted on the search set, so that it cannot overfit the held-out set.
        search_log_odds = (
            PerturbationEvaluator(self.model, self.search_clips).evaluate_perturbations(
                [perturbation]
            )[0][0]
            if target is None
            else log_odds
        )
        target_map = self.objective.compute_target_map(
            target, search_log_odds, self.search_clips.label_indices
        )
        target_indices = target_map[self.held_out_clips.label_indices]
        source_mask = target_indices != self.held_out_clips.label_indices
        normalized_log_odds = float(
            self.objective.normalize_log_odds(log_odds, target_indices)[source_mask].mean()
        )
        distortion = float(distortions[source_mask].mean())
        return TriggerCandidate(
            label=None if target is None else self.model.labels[target],
            target_map=tuple(target_map.tolist()),
            search=name,
            perturbation=perturbation,
            description=perturbation.format_description(self.model.sample_rate),
            success_rate=estimate_proportion((log_odds.argmax(1) == target_indices)[source_mask]),
            normalized_log_odds=normalized_log_odds,
            distortion=distortion,
            objective=normalized_log_odds - penalty_weight * distortion,
            median_other_objective=None,
            threshold_margin=0,
        )
