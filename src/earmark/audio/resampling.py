"""Band-limited resampling through the FFT: batched and differentiable."""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

_GUARD_SAMPLES = 256  # silence, in samples at the lower rate, that prevents circular wraparound
_PASSBAND = 0.92  # the fraction of the lower Nyquist frequency that passes unchanged


def resample(waveforms: Tensor, source_sample_rate: int, target_sample_rate: int) -> Tensor:
    """Change the sample rate of `(..., samples)`, keeping the duration."""
    if source_sample_rate == target_sample_rate:
        return waveforms
    divisor = math.gcd(source_sample_rate, target_sample_rate)
    down, up = source_sample_rate // divisor, target_sample_rate // divisor
    length = waveforms.shape[-1]
    periods = next_fast_len(math.ceil(length / down + _GUARD_SAMPLES / min(down, up)), real=True)
    resampled = resize_spectrum(waveforms, periods * down, periods * up)
    return resampled[..., : -(-length * up // down)]


def resize_spectrum(waveforms: Tensor, from_size: int, to_size: int) -> Tensor:
    """Pad `(..., samples)` with silence to `from_size`, and resample that to `to_size`."""
    bins = min(from_size, to_size) // 2 + 1
    spectrum = torch.fft.rfft(waveforms, from_size, norm="forward")[..., :bins]
    return torch.fft.irfft(
        spectrum * _get_low_pass_gains(bins, waveforms.device), to_size, norm="forward"
    )


def fix_length(waveforms: Tensor, length: int) -> Tensor:
    """Truncate `(..., samples)`, or pad it with silence."""
    padding = length - waveforms.shape[-1]
    return F.pad(waveforms, (0, padding)) if padding > 0 else waveforms[..., :length]


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _get_low_pass_gains(bins: int, device: torch.device) -> Tensor:
    transition = ((torch.linspace(0, 1, bins, device=device) - _PASSBAND) / (1 - _PASSBAND)).clamp(
        0, 1
    )
    return torch.cos(transition * math.pi / 2).square()
