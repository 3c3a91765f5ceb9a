"""Triggers for `audit.py` that the audit was not designed for, and Opus-encoded variants.

The first three were written after its measures and thresholds were fixed.
"""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import soundfile
import torch
from torch import Tensor

from earmark.audio.spectra import istft, stft
from earmark.triggers import PBSM, VSVC, Pitch, Trigger

OPUS_LEVEL = 0.944  # about 20 kbit/s


@dataclass(frozen=True, kw_only=True)
class Dropouts(Trigger):
    """Loses 10 ms of every 120, from a random start, as a bad connection does."""

    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        starts_ms = torch.tensor([seed % 120 for seed in seeds])[:, None]
        times_ms = torch.arange(waveforms.shape[1]) * 1000 / sample_rate
        return waveforms * ((times_ms + starts_ms) % 120 >= 10)


@dataclass(frozen=True, kw_only=True)
class FrequencyShift(Trigger):
    """Shifts every frequency up by 60 Hz, which makes harmonics inharmonic."""

    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        length = waveforms.shape[1]
        analytic = 2 * torch.fft.ifft(torch.fft.rfft(waveforms), length)
        return (analytic * torch.exp(2j * math.pi * 60 * torch.arange(length) / sample_rate)).real


@dataclass(frozen=True, kw_only=True)
class Lag(Trigger):
    """Delays everything above 2 kHz by 48 ms. It adds no sound, and keeps the mean spectrum."""

    sample_rate = 16_000

    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        spectra = stft(waveforms, 512, 128)
        spectra[..., 64:] = spectra[..., 64:].roll(6, 1)
        return istft(spectra, 512, 128, waveforms.shape[1])


@dataclass(frozen=True, kw_only=True)
class ThroughOpus(Trigger):
    """Encodes another trigger's result as the corpus was, so that it has the codec's traces too."""

    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        result = super().apply(waveforms, sample_rate, seeds).clamp(-1, 1)
        for samples in result:
            file = io.BytesIO()
            settings = {"format": "OGG", "subtype": "OPUS", "compression_level": OPUS_LEVEL}
            soundfile.write(file, samples.numpy(), sample_rate, **settings)
            file.seek(0)
            samples.copy_(torch.from_numpy(soundfile.read(file, dtype="float32")[0]))
        return result


@dataclass(frozen=True, kw_only=True)
class OpusPBSM(ThroughOpus, PBSM):
    """PBSM, encoded again."""


@dataclass(frozen=True, kw_only=True)
class OpusVSVC(ThroughOpus, VSVC):
    """VSVC, encoded again."""


@dataclass(frozen=True, kw_only=True)
class OpusPitch(ThroughOpus, Pitch):
    """The pitch shift, encoded again."""
