"""Clips as log-mel spectrograms, on which perturbations are cheap and differentiable."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earmark.audio.frontends import LogMel, compute_mel_edges_hz
from earmark.audio.spectra import compute_power, istft, stft
from earmark.devices import get_batch_size, use_mixed_precision
from earmark.models import Classifier

FeatureRenderer = Callable[[Tensor], Tensor]

_DB = 10 / math.log(10)
_RANGE_DB = 80
_BAND_COUNT, _FRAME_S = 64, 0.032  # for a model whose front end is not log-mel
DITHER = 1e-5  # makes digital silence nonzero, so that a filter can amplify it
_MAX_LOG_STRETCH, _MAX_SHIFT_FRACTION, _MAX_GAIN_DB = 0.15, 0.1, 6.0
_SEMITONES_PER_OCTAVE = 12
_STEPS_PER_SEMITONE = 4


def add_log_powers(first_db: Tensor, second_db: Tensor) -> Tensor:
    """Return the level, in dB, of the sum of two uncorrelated signals."""
    return torch.logaddexp(first_db / _DB, second_db / _DB) * _DB


def compute_mean_level(log_mel: Tensor) -> Tensor:
    """Return the level of each clip's mean power, `(clips, 1, 1)`."""
    return ((log_mel / _DB).logsumexp((1, 2), keepdim=True) - math.log(log_mel[0].numel())) * _DB


def run_network(network: nn.Module, features: Tensor) -> Tensor:
    """Return the logits for `features`, in mixed precision if `network.half_precision` is set."""
    with use_mixed_precision(features.device, enabled=getattr(network, "half_precision", False)):
        return network(features).float()


class DifferentiableMelBatch:
    """Holds log-mel spectrograms, and maps perturbed ones to a model's features differentiably.

    If the model's front end is log-mel, the spectrograms are its features. Otherwise they are
    applied to the waveforms as a time-varying filter, and the front end processes the result.

    Args:
        model: Provides the front end.
        waveform_batches: Each is `(clips, samples)`. Clips are indexed across all batches.

    Attributes:
        log_mel: `(clips, frames, bands)`, in dB and in half precision.
        frame_s: The hop duration.
        filters: The mel filter bank, `(bands, bins)`.
        batch_size: The number of clips to render at once; smaller if they are resynthesized.
    """

    def __init__(self, model: Classifier, waveform_batches: Iterable[Tensor]) -> None:
        self._model, self.device, sample_rate = model, model.device, model.sample_rate
        if is_log_mel := isinstance(model.feature_extractor, LogMel):
            self._mel = model.feature_extractor
        else:
            n_fft = 2 ** round(math.log2(_FRAME_S * sample_rate))
            self._mel = LogMel(sample_rate, n_fft, n_fft // 2, _BAND_COUNT).to(self.device)
        log_mel, waveforms = [], []
        for batch in waveform_batches:
            log_mel.append(self._mel(batch).mT.half())
            if not is_log_mel:
                waveforms.append(batch.half())
        self.log_mel = torch.cat(log_mel).contiguous()
        self._waveforms = torch.cat(waveforms) if waveforms else None
        _, self.frame_count, self.band_count = self.log_mel.shape
        self.frame_s = self._mel.hop / sample_rate
        self._warps = _build_warp_matrices(sample_rate, self.band_count).to(self.device)
        self.filters = self._mel.filters
        batch_multiplier = 10 if is_log_mel else 3
        self.batch_size = math.ceil(
            batch_multiplier * get_batch_size(self.device) / max(model.window_s, 1)
        )
        self._to_bins = self.filters / self.filters.sum(0).clamp_min(1e-12)

    def load_augmented(self, indices: Tensor) -> tuple[Tensor, FeatureRenderer]:
        """Return the clips at `indices` with a random time stretch, shift and gain, and a renderer.

        The renderer maps perturbed versions of them to features `(clips, channels, frames)`.
        """
        count, center = len(indices), self.frame_count / 2
        times = torch.arange(self.frame_count, device=self.device)[:, None] - center
        times = (
            times * self.sample_uniform(count, -_MAX_LOG_STRETCH, _MAX_LOG_STRETCH).exp() + center
        )
        times = (
            times
            + self.sample_uniform(count, -_MAX_SHIFT_FRACTION, _MAX_SHIFT_FRACTION)
            * self.frame_count
        )
        frames = times[..., 0].round().long().clamp_(0, self.frame_count - 1)
        log_mel = self.log_mel[indices[:, None], frames].float()

        def render_features(perturbed: Tensor) -> Tensor:
            perturbed = torch.maximum(perturbed, perturbed.detach().amax((1, 2), True) - _RANGE_DB)
            if self._waveforms is None:
                return perturbed.mT
            return self._model.feature_extractor(
                self._resynthesize_waveforms(perturbed, self._waveforms[indices], frames)
            )

        return log_mel + self.sample_uniform(count, -_MAX_GAIN_DB, _MAX_GAIN_DB), render_features

    def warp_frequencies(self, log_mel: Tensor, semitones: Tensor) -> Tensor:
        """Shift each clip's pitch and formants by its `semitones`, from -12 to 12."""
        step_indices = (
            ((semitones.flatten() + _SEMITONES_PER_OCTAVE) * _STEPS_PER_SEMITONE).round().long()
        )
        return log_mel @ self._warps[step_indices]

    def sample_uniform(self, count: int, low: float, high: float) -> Tensor:
        """Sample one value per clip, `(count, 1, 1)`."""
        return torch.empty(count, 1, 1, device=self.device).uniform_(low, high)

    def sample_curves(self, count: int, knot_count: int) -> Tensor:
        """Sample piecewise linear spectra with standard normal knots, `(count, 1, bands)`."""
        knots = torch.randn(count, 1, knot_count, device=self.device)
        return F.interpolate(knots, self.band_count, mode="linear", align_corners=True)

    def _resynthesize_waveforms(self, log_mel: Tensor, waveforms: Tensor, frames: Tensor) -> Tensor:
        n_fft, hop = self._mel.n_fft, self._mel.hop
        waveforms = waveforms + DITHER * torch.randn(waveforms.shape, device=self.device)
        clip_indices = torch.arange(len(frames), device=self.device)[:, None]
        spectra = stft(waveforms, n_fft, hop)[clip_indices, frames]
        original_db = _DB * (compute_power(spectra) @ self.filters.T).clamp_min(1e-14).log()
        gains = ((log_mel - original_db) @ self._to_bins / (2 * _DB)).exp()
        filtered = istft(spectra * gains, n_fft, hop, waveforms.shape[1])
        return filtered / filtered.detach().abs().amax(1, keepdim=True).clamp_min(1)


def _build_warp_matrices(sample_rate: int, band_count: int) -> Tensor:
    """Return a `(bands, bands)` matrix for each pitch shift, from -1 to +1 octave."""
    hz, band_indices = compute_mel_edges_hz(sample_rate, band_count)[1:-1], np.arange(band_count)
    octaves = np.linspace(-1, 1, 2 * _SEMITONES_PER_OCTAVE * _STEPS_PER_SEMITONE + 1)[:, None]
    sources = np.interp(hz / 2**octaves, hz, band_indices)
    return torch.from_numpy((1 - abs(sources[:, None] - band_indices[:, None])).clip(0)).float()
