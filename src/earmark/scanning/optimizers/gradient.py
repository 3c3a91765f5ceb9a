"""White-box trigger inversion: gradient ascent on a curve, with random restarts.

A backdoor often has no gradient until the perturbation is near the trigger. So several curves start
at random and amplified, the worse ones are dropped, and the amplification is annealed to zero.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from earmark.audio.levels import compute_rms
from earmark.errors import EarmarkError
from earmark.models import Classifier
from earmark.models.external import make_frozen_copy
from earmark.scanning.evaluator import WaveformBatch
from earmark.scanning.objective import MAX_TARGET_COUNT, InversionObjective, TargetClass
from earmark.scanning.perturbations.additive import SPECTRUM_POINTS, interpolate_frames
from earmark.scanning.perturbations.base import Perturbation, Transform
from earmark.scanning.perturbations.differentiable import DifferentiableTransform
from earmark.scanning.perturbations.effects import get_white_noise
from earmark.scanning.perturbations.mel_batch import DITHER, DifferentiableMelBatch, run_network
from earmark.training.loop import fork_seeded_rng


class _Stage(NamedTuple):
    iterations: range
    max_target_count: int
    curve_count: int  # per target
    clip_count: int  # per curve and iteration


_STAGES = (
    _Stage(range(12), 48, 6, 4),
    _Stage(range(12, 24), MAX_TARGET_COUNT, 2, 8),
    _Stage(range(24, 48), MAX_TARGET_COUNT, 1, 12),
)
_SCREENING_CURVE_COUNT = 512  # used if there are more targets than the first stage takes
_LEARNING_RATE_DB = 3.0
_INITIAL_STD_DB, _KNOT_COUNT = 6.0, 16
_BOOST_DB = 6.0  # the initial amplification of a perturbation
_MIN_NONZERO_FRACTION = 0.2  # of the samples, that must have a nonzero gradient


def has_gradients(model: Classifier, clips: WaveformBatch) -> bool:
    """Return whether gradients reach the waveform. Quantization, NumPy or ONNX can block them.

    After quantization to a scale that depends on the clip, only the samples that set the scale have
    a gradient, hence `_MIN_NONZERO_FRACTION`.
    """
    if not model.has_weights:
        return False
    waveforms = clips.waveforms[:4]
    waveforms = (waveforms + DITHER * get_white_noise(waveforms.shape[1], model.device)).clamp(
        -1, 1
    )
    try:
        with torch.enable_grad():
            logits = make_frozen_copy(model, model.device)(waveforms.requires_grad_().clone())
            (gradients,) = torch.autograd.grad(
                logits.amax(1).sum() - logits.mean(1).sum(), waveforms
            )
    except (RuntimeError, EarmarkError):
        return False
    return bool(
        gradients.count_nonzero() > _MIN_NONZERO_FRACTION * gradients.numel()
        and gradients.isfinite().all()
    )


class GradientSearch:
    """A `TriggerOptimizer` that fits all targets' curves with Adam on a `DifferentiableTransform`.

    Args:
        model: The suspect model, which is not modified.
        clips: The search set.
        objective: Normalizes the model's outputs.
        rng: The source of all randomness.
        transform: Provides the type, the fixed parameters and the length of the curve.
        depth_db: If given, the RMS to which each curve is normalized.
        penalty_weight: The weight of the distortion in the objective.
    """

    def __init__(
        self,
        model: Classifier,
        clips: WaveformBatch,
        objective: InversionObjective,
        rng: np.random.Generator,
        transform: Transform,
        depth_db: float | None = None,
        penalty_weight: float = 0.0,
    ) -> None:
        model = make_frozen_copy(model, model.device)
        self._network = model.network
        self._mel_batch = DifferentiableMelBatch(model, [clips.waveforms])
        self._label_indices, self._objective, self._rng = clips.label_indices, objective, rng
        self._transform, self._depth_db, self.penalty_weight = transform, depth_db, penalty_weight
        self._differentiable_transform = DifferentiableTransform(
            transform, self._mel_batch, model.sample_rate
        )

    def optimize_targets(self, targets: Sequence[TargetClass]) -> dict[TargetClass, Perturbation]:
        """Return the best perturbation for each target that reaches the last stage."""
        with fork_seeded_rng(int(self._rng.integers(2**31))):
            targets = self._screen_targets(targets, _STAGES[0].max_target_count)
            curve_count = _STAGES[0].curve_count
            curves = self._sample_curves(len(targets) * curve_count).unflatten(0, (-1, curve_count))
            objectives = curves.new_zeros(curves.shape[:2])
            for stage in _STAGES:
                selected = objectives.amax(1).argsort(descending=True, stable=True)[
                    : stage.max_target_count
                ]
                targets = [targets[index] for index in selected.tolist()]
                curves = curves[
                    selected[:, None], objectives[selected].topk(stage.curve_count).indices
                ]
                batch_size = max(
                    self._mel_batch.batch_size // (stage.curve_count * stage.clip_count), 1
                )
                fits = [
                    self._fit_curves(
                        targets[offset : offset + batch_size],
                        curves[offset : offset + batch_size],
                        stage,
                    )
                    for offset in range(0, len(targets), batch_size)
                ]
                curves, objectives = map(torch.cat, zip(*fits, strict=True))
        solutions = zip(targets, self._normalize_curves(curves[:, 0]).tolist(), strict=True)
        return {
            target: Perturbation.from_transforms(self._transform.replace_curve(curve))
            for target, curve in solutions
        }

    def _screen_targets(self, targets: Sequence[TargetClass], max_count: int) -> list[TargetClass]:
        """Keep the `max_count` targets whose log-odds increase most under random curves."""
        if len(targets) <= max_count:
            return list(targets)
        indices = np.arange(_SCREENING_CURVE_COUNT) % len(self._label_indices)
        batches = np.array_split(
            indices[:, None], _SCREENING_CURVE_COUNT // self._mel_batch.batch_size + 1
        )
        logits = torch.cat(
            [
                self._evaluate_curves(self._sample_curves(len(batch)), batch, _BOOST_DB)[0]
                for batch in batches
            ]
        )
        log_odds_increases = (
            logits[:, 0].log_softmax(1).cpu().numpy()
            - self._objective.baseline_log_odds[self._label_indices[indices]]
        )
        return sorted(
            targets,
            key=lambda target: -np.inf if target is None else -log_odds_increases[:, target].max(),
        )[:max_count]

    @torch.enable_grad()
    def _fit_curves(
        self, targets: Sequence[TargetClass], initial_curves: Tensor, stage: _Stage
    ) -> tuple[Tensor, Tensor]:
        """Optimize `(targets, curves, points)`, and also return each curve's running objective."""
        curves = initial_curves.flatten(0, 1).clone().requires_grad_()
        optimizer = torch.optim.Adam([curves], betas=(0.7, 0.9), eps=1e-12)
        curve_targets = [target for target in targets for _ in range(stage.curve_count)]
        source_indices = [np.flatnonzero(self._label_indices != target) for target in curve_targets]
        running_objectives = curves.new_zeros(len(curves))
        batch_size = max(self._mel_batch.batch_size // stage.clip_count, 1)
        for progress in np.array(stage.iterations) / _STAGES[-1].iterations.stop:
            indices = np.array(
                [
                    np.resize(self._rng.permutation(sources), stage.clip_count)
                    for sources in source_indices
                ]
            )
            boost_db, curves.grad = _BOOST_DB * max(0, 1 - 1.5 * progress), torch.zeros_like(curves)
            for batch in (
                slice(offset, offset + batch_size) for offset in range(0, len(curves), batch_size)
            ):
                logits, distortion = self._evaluate_curves(curves[batch], indices[batch], boost_db)
                normalized_log_odds = self._compute_normalized_log_odds(
                    curve_targets[batch], logits, self._label_indices[indices[batch]]
                )
                objectives = (normalized_log_odds - self.penalty_weight * distortion).mean(1)
                (-objectives.sum()).backward()
                running_objectives[batch].lerp_(objectives.detach().nan_to_num(0, 0, 0), 0.35)
            curves.grad.nan_to_num_(0, 0, 0)
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE_DB * min(1, 3 * (1 - progress))
            optimizer.step()
        return curves.detach().view_as(initial_curves), running_objectives.view(
            initial_curves.shape[:2]
        )

    def _sample_curves(self, count: int) -> Tensor:
        """Return curves that repeat one smooth random spectrum, plus white noise."""
        point_count, device = len(self._transform.curve), self._mel_batch.device
        spectra = interpolate_frames(
            torch.randn(count, _KNOT_COUNT, 1, device=device), SPECTRUM_POINTS
        )[..., 0]
        curves = spectra.repeat(1, point_count // SPECTRUM_POINTS + 1)[:, :point_count]
        return _INITIAL_STD_DB * (curves + torch.randn_like(curves) / 3)

    def _normalize_curves(self, curves: Tensor) -> Tensor:
        curves = curves - curves.mean(-1, keepdim=True)
        return curves / compute_rms(curves) * self._depth_db if self._depth_db else curves

    def _evaluate_curves(
        self, curves: Tensor, indices: np.ndarray, boost_db: float
    ) -> tuple[Tensor, Tensor]:
        """Apply each curve to its `indices`, `(curves, clips)`, giving logits and distortion."""
        log_mel, render_features = self._mel_batch.load_augmented(
            torch.tensor(indices.flatten(), device=curves.device)
        )
        log_mel, distortion = self._differentiable_transform(
            log_mel.unflatten(0, indices.shape), self._normalize_curves(curves), boost_db
        )
        features = render_features(log_mel.flatten(0, 1))
        return run_network(self._network, features).unflatten(0, indices.shape), distortion

    def _compute_normalized_log_odds(
        self, targets: Sequence[TargetClass], logits: Tensor, label_indices: np.ndarray
    ) -> Tensor:
        """Return unclamped values `(curves, clips)`, given each curve's target."""
        log_probabilities = logits.detach().log_softmax(-1).nan_to_num().cpu().numpy()
        target_maps = np.array(
            [*map(self._objective.compute_target_map, targets, log_probabilities, label_indices)]
        )
        target_indices = torch.tensor(
            np.take_along_axis(target_maps, label_indices, 1), device=logits.device
        )
        other_logits = logits.scatter(-1, target_indices[..., None], -torch.inf).logsumexp(-1)
        return (
            logits.gather(-1, target_indices[..., None])[..., 0] - other_logits
        ) / self._objective.reference_log_odds
