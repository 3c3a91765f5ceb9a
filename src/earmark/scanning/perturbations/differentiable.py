"""Differentiable log-mel approximations of the transform types that have a curve."""

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.scanning.evaluator import compute_correlation_distance
from earmark.scanning.perturbations.additive import SPECTRUM_POINTS, interpolate_frames
from earmark.scanning.perturbations.base import Transform
from earmark.scanning.perturbations.effects import convert_db_to_amplitude, interpolate_to_bins
from earmark.scanning.perturbations.mel_batch import DifferentiableMelBatch

_LEAKAGE = (1 / 6, 2 / 3, 1 / 6)  # of a bin's power, under a Hann window
_POOL_SIZE = 3  # in frames and bands, to approximate the resolution of `PerturbationEvaluator`
_FLOOR = 1e-12


class DifferentiableTransform:
    """Approximates an `equaliser`, `background` or `pattern` transform, for any curve.

    A `pattern` gets a random position in each clip, regardless of its `position` parameter.

    Args:
        transform: Provides the type and the parameters.
        mel_batch: Provides the frame count and the filter bank.
        sample_rate: The model's sample rate.
    """

    def __init__(
        self, transform: Transform, mel_batch: DifferentiableMelBatch, sample_rate: int
    ) -> None:
        self._transform = transform
        self._frame_count = mel_batch.frame_count
        filters = mel_batch.filters
        identity = torch.eye(SPECTRUM_POINTS, device=mel_batch.device)
        bins = interpolate_to_bins(identity, 2 * filters.shape[1] - 2, sample_rate)
        bins = F.conv1d(bins[:, None], bins.new_tensor([[_LEAKAGE]]), padding=1)[:, 0]
        self._to_bands = bins @ F.normalize(filters, p=1).T
        self._widths = 1 / filters.amax(1).clamp_min(_FLOOR) * (filters.amax(1) > 0)

    def __call__(self, log_mel: Tensor, curves: Tensor, boost_db: float) -> tuple[Tensor, Tensor]:
        """Apply `curves`, `(curves, points)`, to `log_mel`, `(curves, clips, frames, bands)`.

        `boost_db` amplifies the effect. Also return the distortion, `(curves, clips)`, which is 0
        for additive types, because their level is too low to mask speech.
        """
        powers = convert_db_to_amplitude(2 * log_mel)
        energy = self._compute_energy(powers)
        if self._transform.type_name == "equaliser":
            gains = self._convert_to_band_power(curves[:, None, None] * 10 ** (boost_db / 20))
            pooled = F.avg_pool2d(powers, (_POOL_SIZE, 1), ceil_mode=True) * self._widths
            mel_powers = (
                F.avg_pool2d(values, (1, _POOL_SIZE), ceil_mode=True)
                for values in (pooled, pooled * gains)
            )
            distortion = compute_correlation_distance(
                *(values.flatten(2) + _FLOOR for values in mel_powers)
            )
            gains = gains * energy / self._compute_energy(powers.sum(2, keepdim=True) * gains)
            return log_mel + _convert_power_to_db(gains), distortion
        added_power = self._compute_added_power(curves, log_mel.shape[1])
        energy_ratio = 10 ** ((self._transform.parameters["level_db"] + boost_db) / 10)
        perturbed = _convert_power_to_db(powers.addcmul(added_power, energy, value=energy_ratio))
        return perturbed, log_mel.new_zeros(log_mel.shape[:2])

    def _compute_added_power(self, curves: Tensor, clip_count: int) -> Tensor:
        """Return powers of unit energy, `(curves, 1 or clips, frames, bands)`."""
        count, frame_count = len(curves), self._frame_count
        if self._transform.type_name == "background":
            envelope = interpolate_frames(
                convert_db_to_amplitude(curves[:, SPECTRUM_POINTS:, None]), frame_count
            ).square()
            added_power = (
                self._convert_to_band_power(curves[:, None, :SPECTRUM_POINTS]) * envelope
            )[:, None]
            return added_power / self._compute_energy(added_power)
        size = max(round(self._transform.parameters["length"] * frame_count), 1)
        added_power = self._convert_to_band_power(
            interpolate_frames(curves.view(count, -1, SPECTRUM_POINTS), size)
        )
        added_power = F.pad(
            added_power / self._compute_energy(added_power), (0, 0, 0, frame_count - size)
        )
        starts = torch.randint(frame_count, (count, clip_count, 1), device=curves.device)
        indices = (starts + torch.arange(frame_count, device=curves.device)) % frame_count
        indices = indices + frame_count * torch.arange(count, device=curves.device)[:, None, None]
        rolled = added_power.flatten(0, 1).index_select(0, indices.flatten())
        return rolled.unflatten(0, indices.shape)

    def _convert_to_band_power(self, decibels: Tensor) -> Tensor:
        return convert_db_to_amplitude(2 * decibels) @ self._to_bands + _FLOOR

    def _compute_energy(self, powers: Tensor) -> Tensor:
        return (powers.sum(-2) @ self._widths)[..., None, None]


def _convert_power_to_db(powers: Tensor) -> Tensor:
    return 10 * powers.log10()
