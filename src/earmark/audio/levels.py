"""Levels in decibels."""

import torch
from torch import Tensor

SILENCE_RMS = 1e-10  # the RMS that represents digital silence: -200 dBFS


def compute_rms(waveforms: Tensor) -> Tensor:
    """Return the root mean square of `(..., samples)` as `(..., 1)`, never zero."""
    return waveforms.square().mean(-1, keepdim=True).clamp_min(SILENCE_RMS**2).sqrt()


def amplitude_to_db(amplitude: Tensor) -> Tensor:
    """Convert an amplitude ratio to decibels."""
    return 20 * torch.log10(amplitude)
