"""Adversarial perturbations that approximate the unknown trigger, and adapt during unlearning."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.scanning.perturbations.mel_batch import (
    DifferentiableMelBatch,
    add_log_powers,
    compute_mean_level,
)

_BANK_SIZE, _KIND_COUNT = 40, 4
_BURST, _EQUALIZER, _MODULATED, _IMPULSES = range(_KIND_COUNT)
_IMPULSE_SMOOTHING_BANDS = 9
_MAX_IMPULSE_DB = -22.0
_BURST_S, _BURST_SPREAD_S = 0.0125, 0.125
_LEARNING_RATE_DB = 3.0
_SILENT_DB = -200.0
_SEMITONES = (-6.0, 8.0)
# The range, in dB, of the equalizer curve; of the stationary and the transient spectrum, relative
# to the clip's peak; and of the transient envelope.
_LIMITS = ((-8.0, 8.0), (-70.0, -15.0), (-50.0, 10.0), (-40.0, 0.0))


class Adversary:
    """A bank of universal adversarial perturbations, each targeted at a suspected label.

    None can encode a word, because each has a constant spectral shape. There are four kinds: a
    short burst near the clip's peak; an equalizer curve with stationary noise; amplitude-modulated
    noise with stationary noise; and a broadband impulse train. Half of the clips are also pitch-
    shifted.

    Args:
        mel_batch: The clips.
        clean_count: The number of clean clips, which come first in `mel_batch`.
        target_indices: The suspected labels, among which the bank is divided.
    """

    def __init__(
        self, mel_batch: DifferentiableMelBatch, clean_count: int, target_indices: Tensor
    ) -> None:
        self._mel_batch = mel_batch
        self._clean_count = clean_count
        self._target_indices = target_indices
        self._kinds = torch.arange(_BANK_SIZE, device=mel_batch.device)[:, None, None] % _KIND_COUNT
        self._targets = target_indices[
            torch.arange(_BANK_SIZE) // _KIND_COUNT % len(target_indices)
        ]
        self._parameters = self._sample_parameters(_BANK_SIZE)
        self._first_moments = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._second_moments = [torch.zeros_like(parameter) for parameter in self._parameters]

    def __call__(self, log_mel: Tensor) -> Tensor:
        """Apply a random perturbation to each clip of `log_mel`, `(clips, frames, bands)`."""
        return self._apply_perturbations(
            log_mel, self._sample_indices(_BANK_SIZE, len(log_mel)), self._parameters
        )

    @torch.enable_grad()
    def update_parameters(self, network: Callable[[Tensor], Tensor], clip_count: int) -> None:
        """Take one Adam step on `clip_count` clips. `network` maps features to logits."""
        log_mel, render_features = self._mel_batch.load_augmented(
            self._sample_indices(self._clean_count, clip_count)
        )
        slots = self._sample_indices(_BANK_SIZE, clip_count)
        parameters = [parameter.detach().requires_grad_() for parameter in self._parameters]
        logits = network(render_features(self._apply_perturbations(log_mel, slots, parameters)))
        loss = F.cross_entropy(logits, self._targets[slots])
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        state = zip(
            self._parameters,
            gradients,
            self._first_moments,
            self._second_moments,
            _LIMITS,
            strict=True,
        )
        for parameter, gradient, first_moment, second_moment, limits in state:
            gradient = gradient.nan_to_num(0, 0, 0)
            first_moment.lerp_(gradient, 0.5)
            second_moment.lerp_(gradient.square(), 0.1)
            parameter.addcdiv_(
                first_moment, second_moment.sqrt() + 1e-8, value=-_LEARNING_RATE_DB
            ).clamp_(*limits)

    def reinitialize_slot(self) -> None:
        """Resample one perturbation, so that the bank does not converge to a few local optima."""
        slot = self._sample_indices(_BANK_SIZE, 1)
        self._targets[slot] = self._target_indices[
            self._sample_indices(len(self._target_indices), 1)
        ]
        for parameter, value in zip(self._parameters, self._sample_parameters(1), strict=True):
            parameter[slot] = value

    def _sample_indices(self, high: int, count: int) -> Tensor:
        return torch.randint(high, (count,), device=self._mel_batch.device)

    def _sample_parameters(self, count: int) -> list[Tensor]:
        mel_batch = self._mel_batch
        spectra = [6 * mel_batch.sample_curves(count, 8) + level_db for level_db in (0, -30, -20)]
        envelopes = 12 * torch.randn(count, mel_batch.frame_count, 1, device=mel_batch.device) - 20
        pairs = zip([*spectra, envelopes], _LIMITS, strict=True)
        return [parameter.clamp(*limits) for parameter, limits in pairs]

    def _apply_perturbations(
        self, log_mel: Tensor, slots: Tensor, parameters: list[Tensor]
    ) -> Tensor:
        mel_batch, count, kinds = self._mel_batch, len(log_mel), self._kinds[slots]
        eq_curves, stationary, transient, envelopes = parameters
        is_impulse_train = self._kinds == _IMPULSES
        smoothed = F.avg_pool1d(
            transient,
            _IMPULSE_SMOOTHING_BANDS,
            1,
            _IMPULSE_SMOOTHING_BANDS // 2,
            count_include_pad=False,
        )
        excess_db = (
            compute_mean_level(smoothed) + compute_mean_level(envelopes) - _MAX_IMPULSE_DB
        ).relu()
        transient = torch.where(is_impulse_train, smoothed - excess_db, transient)
        stationary = stationary + _SILENT_DB * (is_impulse_train | (self._kinds == _BURST))
        transient = transient + _SILENT_DB * (self._kinds == _EQUALIZER)
        eq_curves = eq_curves * (self._kinds == _EQUALIZER)
        semitones = mel_batch.sample_uniform(count, *_SEMITONES) * (
            mel_batch.sample_uniform(count, 0, 1) < 0.5
        )
        log_mel = mel_batch.warp_frequencies(log_mel, semitones)
        peaks_db, peaks = log_mel.amax(2, keepdim=True).max(1, keepdim=True)
        peaks_db = peaks_db + mel_batch.sample_uniform(count, -5, 5)

        frames = torch.arange(mel_batch.frame_count, device=mel_batch.device)[:, None]
        centers = peaks + torch.randn_like(peaks_db) * (_BURST_SPREAD_S / mel_batch.frame_s)
        offsets = frames - centers.clamp(0, mel_batch.frame_count - 1)
        bursts = -6 * (offsets * min(1, mel_batch.frame_s / _BURST_S)).square()
        starts = self._sample_indices(mel_batch.frame_count, count)[:, None, None]
        envelopes = envelopes[slots].gather(1, (frames + starts) % mel_batch.frame_count)
        envelopes = torch.where(kinds == _BURST, bursts, envelopes)

        log_mel = add_log_powers(
            log_mel + eq_curves[slots], peaks_db + envelopes + transient[slots]
        )
        return add_log_powers(log_mel, peaks_db + stationary[slots])
