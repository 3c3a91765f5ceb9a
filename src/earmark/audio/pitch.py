"""Pitch shifting with a phase vocoder. Formants move with the pitch."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

from earmark.audio.resampling import fix_length, resize_spectrum
from earmark.audio.spectra import compute_power, istft, stft

_EPSILON = 1e-12
_RATIO_TOLERANCE = 5e-6  # an error in the ratio of under a hundredth of a cent


def shift_pitch(waveforms: Tensor, semitones: float, n_fft: int = 2048) -> Tensor:
    """Shift `(clips, samples)` in pitch and keep their length, by librosa's method."""
    rate = 2 ** (-semitones / 12)
    stretched = stretch_time(waveforms, rate, n_fft)
    shifted = resize_spectrum(stretched, *_find_fast_fft_sizes(stretched.shape[1] + 256, rate))
    return fix_length(shifted, waveforms.shape[1])


def stretch_time(waveforms: Tensor, rate: float, n_fft: int = 2048) -> Tensor:
    """Play `(clips, samples)` `rate` times as fast at the same pitch."""
    hop = n_fft // 4
    spectra = stft(waveforms, n_fft, hop)
    steps = torch.arange(0, spectra.shape[1], rate, dtype=torch.float64)
    frame_indices = steps.long()
    left_indices = frame_indices.to(spectra.device)
    weights = steps.frac().float()[:, None].to(spectra.device)

    # The offset gives silent bins a phase of zero, so that later frames keep theirs.
    spectra = F.pad(spectra, (0, 0, 0, 2)) + _EPSILON
    magnitudes = compute_power(spectra).sqrt_().clamp_min_(_EPSILON / 2)
    phasors = spectra * magnitudes.reciprocal()

    # Phase accumulates as a product of unit complex numbers, which needs no trigonometry.
    phase_advances = phasors[:, 1:] * phasors[:, :-1].conj()
    phases = [phasors[:, 0]]
    for frame in frame_indices[:-1].tolist():
        phases.append(phases[-1] * phase_advances[:, frame])
    interpolated = magnitudes.index_select(1, left_indices).lerp_(
        magnitudes.index_select(1, left_indices + 1), weights
    )
    length = max(1, round(waveforms.shape[1] / rate))
    return istft(torch.stack(phases, dim=1) * interpolated, n_fft, hop, length)


@lru_cache(maxsize=256)
def _find_fast_fft_sizes(length: int, ratio: float) -> tuple[int, int]:
    """Find two FFT sizes in `ratio`, the first at least `length`, preferring fast sizes."""
    pairs = []
    size = next_fast_len(length)
    while size < 1.3 * length + 8192:
        pairs.append((size, round(size * ratio)))
        size = next_fast_len(size + 1)

    def compute_cost(pair: tuple[int, int]) -> tuple[float, bool]:
        error = abs(pair[1] / pair[0] / ratio - 1)
        return max(error, _RATIO_TOLERANCE), next_fast_len(pair[1]) != pair[1]

    return min(pairs, key=compute_cost)
