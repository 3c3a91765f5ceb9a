"""Black-box optimization of an equalizer curve or a noise spectrum.

The curve is high-dimensional, so its amplitude is kept small: a large one fools any model.
"""

import numpy as np
from numpy.typing import NDArray

from earmark.models import Classifier
from earmark.scanning.evaluator import FloatArray, WaveformBatch, compute_log_odds
from earmark.scanning.objective import MAX_TARGET_COUNT, InversionObjective, TargetClass
from earmark.scanning.optimizers.successive_halving import SuccessiveHalving
from earmark.scanning.perturbations.base import Perturbation, Transform
from earmark.scanning.perturbations.catalog import TRANSFORM_TYPES

_INITIAL_PAIR_COUNT = 384
_PAIR_COUNT = 96
_NOISE_STD = 0.4  # relative to the transform type's `curve_db`
_STEP_SIZE = 0.7


class AntitheticGradientSearch(SuccessiveHalving):
    """Zeroth-order gradient ascent, with gradients estimated from antithetic Gaussian samples.

    This is the estimator of natural evolution strategies (NES). It needs only the model's outputs.

    Args:
        model: The suspect model.
        clips: The search set.
        objective: Normalizes the model's outputs.
        rng: The source of all randomness.
        transform: Provides the type and the fixed parameters. Only the points at which its curve is
            0 are optimized.
    """

    penalty_weight = 0.0
    rounds = ((MAX_TARGET_COUNT, 2), (5, 3), (3, 4), (1, 6))

    def __init__(
        self,
        model: Classifier,
        clips: WaveformBatch,
        objective: InversionObjective,
        rng: np.random.Generator,
        transform: Transform,
    ) -> None:
        self._model, self._clips, self._objective, self._rng = model, clips, objective, rng
        self._transform, self._transform_type = transform, TRANSFORM_TYPES[transform.type_name]
        self._free_mask = np.array(transform.curve) == 0
        self._curves: dict[TargetClass, NDArray[np.float64]] = {}
        self._iteration_counts: dict[TargetClass, int] = {}
        self._objectives: dict[TargetClass, float] = {}
        # All targets start from the flat curve, so they share the first gradient samples.
        indices = np.arange(_INITIAL_PAIR_COUNT) % len(clips)
        self._initial_samples = self._evaluate_antithetic_pairs(
            np.zeros(self._free_mask.sum()), indices, 2 * _NOISE_STD
        )

    def get_best_objective(self, target: TargetClass) -> float:
        """Return the mean normalized log-odds of the latest samples around the curve."""
        self._initialize_target(target)
        return self._objectives[target]

    def get_best_perturbation(self, target: TargetClass) -> Perturbation:
        """Return the transform with the current curve."""
        return Perturbation.from_transforms(
            self._transform.replace_curve(self._convert_to_decibels(self._curves[target][None])[0])
        )

    def run_iteration(self, target: TargetClass) -> None:
        """Take one gradient ascent step."""
        self._initialize_target(target)
        source_indices = self._rng.permutation(np.flatnonzero(self._clips.label_indices != target))
        self._update_curve(
            target,
            *self._evaluate_antithetic_pairs(
                self._curves[target], np.resize(source_indices, _PAIR_COUNT), _NOISE_STD
            ),
        )

    def _initialize_target(self, target: TargetClass) -> None:
        if target not in self._curves:
            self._curves[target] = np.zeros(self._free_mask.sum())
            self._iteration_counts[target] = 0
            self._update_curve(target, *self._initial_samples)

    def _convert_to_decibels(self, curves: NDArray[np.float64]) -> NDArray[np.float64]:
        full_curves = np.tile(self._transform.curve, (len(curves), 1))
        full_curves[:, self._free_mask] = curves * self._transform_type.curve_db
        return full_curves

    def _evaluate_antithetic_pairs(
        self, curve: NDArray[np.float64], indices: NDArray[np.int64], noise_std: float
    ) -> tuple[NDArray[np.int64], NDArray[np.float64], FloatArray]:
        """Return label indices, noise, and log-odds `(2, clips, classes)` for `curve` ± noise."""
        noise = self._rng.normal(0, noise_std, (len(indices), len(curve)))
        log_odds = []
        for batch in np.array_split(np.arange(len(indices)), len(indices) // 32):
            waveforms = self._clips.waveforms[indices[batch]].repeat(2, 1)
            curves = curve + np.concatenate([noise[batch], -noise[batch]])
            perturbed = self._transform_type.apply(
                waveforms,
                self._model.sample_rate,
                curve=waveforms.new_tensor(self._convert_to_decibels(curves)),
                **self._transform.parameters,
            )
            log_odds.append(
                compute_log_odds(self._model, perturbed.clamp(-1, 1)).reshape(2, len(batch), -1)
            )
        return self._clips.label_indices[indices], noise, np.concatenate(log_odds, axis=1)

    def _update_curve(
        self,
        target: TargetClass,
        label_indices: NDArray[np.int64],
        noise: NDArray[np.float64],
        log_odds: FloatArray,
    ) -> None:
        target_indices = self._objective.compute_target_map(
            target, log_odds.mean(0), label_indices
        )[label_indices]
        source_mask = target_indices != label_indices
        normalized_log_odds = self._objective.normalize_log_odds(log_odds, target_indices)[
            :, source_mask
        ]
        gradient = (normalized_log_odds[0] - normalized_log_odds[1]) @ noise[source_mask]
        step_size = _STEP_SIZE / (1 + self._iteration_counts[target] / 8)
        curve = self._curves[target] + step_size * gradient / (gradient.std() + 1e-9)
        self._curves[target] = (curve - curve.mean()) / (curve.std() + 1e-9)
        self._iteration_counts[target] += 1
        self._objectives[target] = float(normalized_log_odds.mean())
