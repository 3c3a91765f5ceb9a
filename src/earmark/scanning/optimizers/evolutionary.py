"""Black-box evolutionary search over perturbations with few parameters."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from earmark.models import Classifier
from earmark.scanning.evaluator import FloatArray, PerturbationEvaluator, WaveformBatch
from earmark.scanning.objective import MAX_TARGET_COUNT, InversionObjective, TargetClass
from earmark.scanning.optimizers.successive_halving import SuccessiveHalving
from earmark.scanning.perturbations.base import Perturbation, Transform
from earmark.scanning.perturbations.catalog import TRANSFORM_TYPES

SUBSET_CLIP_COUNT = 10

_FULL_CLIP_COUNT = 30
_OFFSPRING_COUNT = 20
_ELITE_COUNT = 3
_CROSSOVER_POOL_SIZE = 16  # the best initial individuals, which are preferred as donors
_MUTATION_STDS = (0.02, 0.06, 0.18)
_TRANSFORM_PENALTY = 0.1
# Never combined with other transforms, with which they can turn one vowel into another.
_FILTER_TYPES = ("high-pass", "low-pass", "band")


@dataclass(frozen=True, eq=False)
class _Individual:
    perturbation: Perturbation
    log_odds: FloatArray
    distortion: FloatArray
    objectives: dict[TargetClass, float] = field(default_factory=dict)


def sample_initial_population(
    transform_types: Iterable[str], rng: np.random.Generator, sample_rate: int
) -> list[Perturbation]:
    """Sample single-transform perturbations from a Halton sequence over each type's ranges."""
    from scipy.stats import qmc

    return [
        Perturbation.from_transforms(Transform.from_fractions(name, fractions, sample_rate))
        for name in transform_types
        for fractions in qmc.Halton(len(TRANSFORM_TYPES[name].parameters), seed=rng).random(
            TRANSFORM_TYPES[name].initial_sample_count
        )
    ]


class EvolutionarySearch(SuccessiveHalving):
    """An elitist evolutionary search, which needs only the model's outputs.

    Offspring are evaluated on a subset of the clips, and only the best on the remainder. The
    model's outputs are stored, so each evaluation serves every target.

    Args:
        model: The suspect model.
        clips: The search set, with the classes interleaved.
        objective: Normalizes the model's outputs.
        rng: The source of all randomness.
        initial_population: The first individuals, which are also the donors for crossover.
        max_transform_count: The maximum number of transforms in one perturbation.
        penalty_weight: The weight of the distortion in the objective.
    """

    rounds = ((MAX_TARGET_COUNT, 1), (5, 2), (3, 2), (1, 4))

    def __init__(
        self,
        model: Classifier,
        clips: WaveformBatch,
        objective: InversionObjective,
        rng: np.random.Generator,
        initial_population: Sequence[Perturbation],
        max_transform_count: int,
        penalty_weight: float,
    ) -> None:
        self._label_indices, self._sample_rate = clips.label_indices, model.sample_rate
        self._objective = objective
        self._rng = rng
        self._max_transform_count = max_transform_count
        self.penalty_weight = penalty_weight
        split = min(SUBSET_CLIP_COUNT, len(clips) - 1)
        self._subset_evaluator = PerturbationEvaluator(model, clips[:split])
        self._remainder_evaluator = PerturbationEvaluator(model, clips[split:_FULL_CLIP_COUNT])
        self._seen: set[Perturbation] = set()
        self._population: list[_Individual] = []
        self._initial_population = self._evaluate_on_subset(initial_population)
        self._crossover_pools: dict[TargetClass, list[_Individual]] = {}

    def get_best_objective(self, target: TargetClass) -> float:
        """Return the objective of the best individual."""
        return self._compute_objective(
            self._sort_by_objective(self._population or self._initial_population, target)[0], target
        )

    def get_best_perturbation(self, target: TargetClass) -> Perturbation:
        """Return the best fully evaluated individual."""
        return self._sort_by_objective(self._population, target)[0].perturbation

    def run_iteration(self, target: TargetClass) -> None:
        """Generate and evaluate one generation of offspring."""
        if target not in self._crossover_pools:
            self._crossover_pools[target] = self._sort_by_objective(
                self._initial_population, target
            )[:_CROSSOVER_POOL_SIZE]
            self._evaluate_fully(self._select_diverse(self._initial_population, target))
        parents = self._select_diverse(self._population, target)
        parent_indices = (self._rng.geometric(0.5, _OFFSPRING_COUNT) - 1) % len(parents)
        offspring = self._evaluate_on_subset(
            self._mutate(parents[index].perturbation, target) for index in parent_indices
        )
        self._evaluate_fully(self._sort_by_objective(offspring, target)[:_ELITE_COUNT])

    def _compute_objective(self, individual: _Individual, target: TargetClass) -> float:
        if target not in individual.objectives:
            label_indices = self._label_indices[: len(individual.log_odds)]
            target_indices = self._objective.compute_target_map(
                target, individual.log_odds, label_indices
            )[label_indices]
            objectives = (
                self._objective.normalize_log_odds(individual.log_odds, target_indices)
                - self.penalty_weight * individual.distortion
            )
            mean_objective = float(objectives[target_indices != label_indices].mean())
            individual.objectives[target] = mean_objective - _TRANSFORM_PENALTY * len(
                individual.perturbation.transforms
            )
        return individual.objectives[target]

    def _sort_by_objective(
        self, individuals: Iterable[_Individual], target: TargetClass
    ) -> list[_Individual]:
        return sorted(
            individuals, key=lambda individual: -self._compute_objective(individual, target)
        )

    def _select_diverse(
        self, individuals: Iterable[_Individual], target: TargetClass
    ) -> list[_Individual]:
        """Return the best individuals that have distinct sequences of transform types."""
        best_by_types: dict[tuple[str, ...], _Individual] = {}
        for individual in self._sort_by_objective(individuals, target):
            best_by_types.setdefault(
                tuple(transform.type_name for transform in individual.perturbation.transforms),
                individual,
            )
        return list(best_by_types.values())[: _ELITE_COUNT + 1]

    def _evaluate_on_subset(self, perturbations: Iterable[Perturbation]) -> list[_Individual]:
        new = [
            perturbation
            for perturbation in dict.fromkeys(perturbations)
            if perturbation not in self._seen
        ]
        self._seen.update(new)
        return (
            list(map(_Individual, new, *self._subset_evaluator.evaluate_perturbations(new)))
            if new
            else []
        )

    def _evaluate_fully(self, individuals: Sequence[_Individual]) -> None:
        evaluated = {individual.perturbation for individual in self._population}
        if new := [
            individual for individual in individuals if individual.perturbation not in evaluated
        ]:
            outputs = self._remainder_evaluator.evaluate_perturbations(
                [individual.perturbation for individual in new]
            )
            self._population += (
                _Individual(
                    old.perturbation,
                    np.concatenate([old.log_odds, log_odds]),
                    np.append(old.distortion, distortion),
                )
                for old, log_odds, distortion in zip(new, *outputs, strict=True)
            )

    def _mutate(self, parent: Perturbation, target: TargetClass) -> Perturbation:
        """Mutate one transform's parameters, or add or substitute a donor's transform."""
        rng, transforms = self._rng, list(parent.transforms)
        transform = transforms.pop(rng.integers(len(transforms)))
        if transform.type_name in _FILTER_TYPES or rng.random() < 0.6:
            stds = rng.choice(_MUTATION_STDS, len(transform.parameters))
            return Perturbation.from_transforms(
                *transforms, transform.mutate_parameters(rng, self._sample_rate, stds)
            )
        if len(parent.transforms) < self._max_transform_count and rng.random() < 0.8:
            transforms.append(transform)
        pool = self._crossover_pools[target] if rng.random() < 0.6 else self._initial_population
        new = pool[rng.integers(len(pool))].perturbation.transforms[-1]
        if new.type_name in _FILTER_TYPES:
            return Perturbation.from_transforms(
                new.mutate_parameters(rng, self._sample_rate, _MUTATION_STDS[1])
            )
        is_additive = TRANSFORM_TYPES[new.type_name].is_additive
        return Perturbation.from_transforms(
            *(old for old in transforms if is_additive or old.type_name != new.type_name), new
        )
