"""The short-time Fourier transform and its inverse, with time before frequency."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def get_hann_window(n_fft: int, width: int, device: torch.device) -> Tensor:
    """Return a periodic Hann window of `width` samples, centered in `n_fft`."""
    left = (n_fft - width) // 2
    return F.pad(torch.hann_window(width, device=device), (left, n_fft - width - left))


def split_frames(waveforms: Tensor, size: int, hop: int) -> Tensor:
    """View `(clips, samples)` as centered, zero-padded frames `(clips, frames, size)`."""
    return F.pad(waveforms, (size // 2, size - size // 2)).unfold(-1, size, hop)


def stft(waveforms: Tensor, n_fft: int, hop: int, width: int | None = None) -> Tensor:
    """Transform `(clips, samples)` to complex `(clips, 1 + samples // hop, n_fft // 2 + 1)`."""
    window = get_hann_window(n_fft, width or n_fft, waveforms.device)
    return torch.fft.rfft(split_frames(waveforms, n_fft, hop) * window)


def istft(spectra: Tensor, n_fft: int, hop: int, length: int, width: int | None = None) -> Tensor:
    """Invert `stft` to `(clips, length)`. The hop must divide `n_fft`."""
    window = get_hann_window(n_fft, width or n_fft, spectra.device)
    summed = overlap_add(torch.fft.irfft(spectra, n_fft) * window, hop)
    weights = overlap_add(window.square().expand(1, spectra.shape[1], n_fft), hop)
    waveforms = (summed / weights.clamp_min(1e-10))[:, n_fft // 2 : n_fft // 2 + length]
    return F.pad(waveforms, (0, length - waveforms.shape[1]))


def overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Sum `(clips, frames, size)`, each `hop` later than the last. The hop must divide the size."""
    clips, count, size = frames.shape
    summed = frames.new_zeros(clips, count + size // hop - 1, hop)
    for index, part in enumerate(frames.split(hop, dim=-1)):
        summed[:, index : index + count] += part
    return summed.flatten(1)


def compute_power(spectra: Tensor) -> Tensor:
    """Return squared magnitudes, without the square root that `abs` would take."""
    return torch.addcmul(spectra.real.square(), spectra.imag, spectra.imag)
