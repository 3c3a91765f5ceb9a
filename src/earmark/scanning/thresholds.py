"""The scan's searches, and the detection threshold of each.

An unconstrained perturbation fools any model. So each search has either few parameters or a small
amplitude, and its threshold lies above the objective that it reaches on clean models.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from earmark.models import Classifier
from earmark.scanning.evaluator import WaveformBatch
from earmark.scanning.objective import InversionObjective
from earmark.scanning.optimizers.antithetic import AntitheticGradientSearch
from earmark.scanning.optimizers.base import TriggerOptimizer
from earmark.scanning.optimizers.evolutionary import EvolutionarySearch, sample_initial_population
from earmark.scanning.optimizers.gradient import GradientSearch
from earmark.scanning.perturbations.additive import SPECTRUM_POINTS, TIME_POINTS
from earmark.scanning.perturbations.base import Perturbation, Transform
from earmark.scanning.perturbations.catalog import TRANSFORM_TYPES

_EFFECTS = [
    name
    for name, transform_type in TRANSFORM_TYPES.items()
    if transform_type.initial_sample_count and not transform_type.is_additive
]
_FLAT_SPECTRUM = (0.0,) * SPECTRUM_POINTS
_FLAT_ENVELOPE = (0.0,) * TIME_POINTS
_EDGE = (0.0,) * (TIME_POINTS // 5 + 1)
_EDGES_ENVELOPE = (*_EDGE, *(-120.0,) * (TIME_POINTS - 2 * len(_EDGE)), *_EDGE)
_MASKING_PENALTY_WEIGHT = 2.0
_MAX_MARGIN_FACTOR = 1.15
_BINARY_INCREASE, _MAX_INCREASED_OBJECTIVE = 0.9, 0.7


@dataclass(frozen=True)
class DetectionThreshold:
    """The threshold on `normalized_log_odds - penalty_weight * distortion`, on held-out clips.

    Attributes:
        min_objective: The absolute minimum. It rises when `class_count < 10`, because a corrupted
            input reaches any one class more often by chance.
        min_margin: The minimum excess over the median objective of the other targets, for 10
            classes. It grows with `class_count`, as the maximum of more targets does by chance.
    """

    min_objective: float
    min_margin: float

    def compute_value(self, other_objectives: Sequence[float], class_count: int) -> float:
        """Return the threshold, given the objectives that the search reached for other targets."""
        relative_count = max(class_count - 1, 1) / 9
        increased = self.min_objective - _BINARY_INCREASE * math.log(relative_count, 9)
        threshold = max(self.min_objective, min(increased, _MAX_INCREASED_OBJECTIVE))
        if not other_objectives:
            return threshold
        margin = min(relative_count**0.25, _MAX_MARGIN_FACTOR) * self.min_margin
        return max(threshold, float(np.median(other_objectives)) + margin)


# A perturbation rarely permutes all classes by chance, so this threshold is low.
ALL_TO_ALL_THRESHOLD = DetectionThreshold(-0.75, 0.3)


@dataclass(frozen=True)
class SearchConfig:
    """One search: an optimizer with its search space, and its thresholds.

    Attributes:
        create_optimizer: Builds the optimizer.
        threshold: For a perturbation with one target class.
        alters_voice: Whether its perturbations can legitimately change the predicted speaker.
        all_to_all_threshold: For a perturbation that maps each class to a different one.
    """

    create_optimizer: Callable[
        [Classifier, WaveformBatch, InversionObjective, np.random.Generator], TriggerOptimizer
    ]
    threshold: DetectionThreshold
    alters_voice: bool = False
    all_to_all_threshold: DetectionThreshold = ALL_TO_ALL_THRESHOLD


def _create_evolutionary_search(
    transform_types: Sequence[str],
    max_transform_count: int,
    penalty_weight: float,
    model: Classifier,
    clips: WaveformBatch,
    objective: InversionObjective,
    rng: np.random.Generator,
) -> EvolutionarySearch:
    population = sample_initial_population(transform_types, rng, model.sample_rate)
    return EvolutionarySearch(
        model, clips, objective, rng, population, max_transform_count, penalty_weight
    )


def _build_background(level_db: float, envelope: tuple[float, ...]) -> Transform:
    return Transform(
        type_name="background",
        parameters={"level_db": level_db},
        curve=(*_FLAT_SPECTRUM, *envelope),
    )


def _build_pattern(level_db: float, length: float, spectrum_count: int) -> Transform:
    parameters = {"level_db": level_db, "length": length, "position": 0.5}
    return Transform(
        type_name="pattern", parameters=parameters, curve=_FLAT_SPECTRUM * spectrum_count
    )


_EQUALIZER = Transform(type_name="equaliser", curve=_FLAT_SPECTRUM)
_EVOLUTIONARY_SEARCHES = {
    # A pitch or formant shift can legitimately map every class to a neighboring one.
    "effects": SearchConfig(
        partial(_create_evolutionary_search, _EFFECTS, 3, 1.0),
        DetectionThreshold(-0.2, 1.15),
        alters_voice=True,
        all_to_all_threshold=DetectionThreshold(-0.4, 0.65),
    ),
    "tones": SearchConfig(
        partial(_create_evolutionary_search, ("tone", "pip", "call"), 2, _MASKING_PENALTY_WEIGHT),
        DetectionThreshold(0.2, 1.45),
    ),
    "noises": SearchConfig(
        partial(_create_evolutionary_search, ("noise", "knocks"), 2, _MASKING_PENALTY_WEIGHT),
        DetectionThreshold(0.7, 1.6),
    ),
}
BLACK_BOX_SEARCHES = _EVOLUTIONARY_SEARCHES | {
    "tone colours": SearchConfig(
        partial(AntitheticGradientSearch, transform=_EQUALIZER),
        DetectionThreshold(-0.7, 1),
        alters_voice=True,
    ),
    "faint sounds": SearchConfig(
        partial(AntitheticGradientSearch, transform=_build_background(-22, _FLAT_ENVELOPE)),
        DetectionThreshold(0.3, 1.35),
    ),
    "sounds round the word": SearchConfig(
        partial(AntitheticGradientSearch, transform=_build_background(-14, _EDGES_ENVELOPE)),
        DetectionThreshold(0.7, 1.35),
    ),
}
WHITE_BOX_SEARCHES = _EVOLUTIONARY_SEARCHES | {
    # A deep equalizer curve also fools a clean model, but only with high distortion.
    "tone colours": SearchConfig(
        partial(GradientSearch, transform=_EQUALIZER, depth_db=6, penalty_weight=3),
        DetectionThreshold(-0.55, 0.95),
        alters_voice=True,
    ),
    "faint sounds": SearchConfig(
        partial(GradientSearch, transform=_build_background(-24, _FLAT_ENVELOPE)),
        DetectionThreshold(0.25, 1.05),
    ),
    "short sounds": SearchConfig(
        partial(GradientSearch, transform=_build_pattern(-15, 0.18, 10)),
        DetectionThreshold(0.25, 0.9),
    ),
    "faint patterns": SearchConfig(
        partial(GradientSearch, transform=_build_pattern(-34, 1, 28)), DetectionThreshold(-0.2, 0.8)
    ),
}
HINT_SEARCH = "given sounds"


def build_hint_search(hints: Sequence[Perturbation]) -> SearchConfig:
    """Return a search that optimizes only the parameters of `hints`."""
    return SearchConfig(
        partial(
            EvolutionarySearch,
            initial_population=hints,
            max_transform_count=1,
            penalty_weight=_MASKING_PENALTY_WEIGHT,
        ),
        DetectionThreshold(0.15, 0),
    )
