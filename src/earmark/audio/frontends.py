"""Front ends: each is a feature extractor from waveforms to a network's input."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from earmark.audio.decoding import MAX_SAMPLE_RATE
from earmark.audio.spectra import compute_power, stft
from earmark.errors import UsageError, format_unknown_name
from earmark.records import FrozenModel


class FrontEndSpec(FrozenModel):
    """A feature extractor's settings. Sizes are in samples; `waveform` uses only `sample_rate`."""

    kind: Literal["log-mel", "waveform"] = "log-mel"
    sample_rate: int = Field(16_000, ge=4_000, le=MAX_SAMPLE_RATE)
    n_fft: int = Field(512, ge=16, le=16_384)
    hop: int = Field(200, ge=16, le=16_384)
    bands: int = Field(64, ge=1, le=512)

    def build_feature_extractor(self) -> nn.Module:
        """Return a module from `(clips, samples)` to `(clips, channels, frames)`."""
        if self.kind == "waveform":
            return nn.Unflatten(1, (1, -1))
        return LogMel(self.sample_rate, self.n_fft, self.hop, self.bands)


FRONT_ENDS = {
    "fast": FrontEndSpec(),
    "paper": FrontEndSpec(sample_rate=22_050, n_fft=1024, hop=256, bands=80),
    "wide": FrontEndSpec(sample_rate=44_100, n_fft=1024, hop=512, bands=80),
    "waveform": FrontEndSpec(kind="waveform"),
    "wide-waveform": FrontEndSpec(kind="waveform", sample_rate=44_100),
}


def get_front_end(name: str) -> FrontEndSpec:
    """Look up a front end by name."""
    if name not in FRONT_ENDS:
        raise UsageError(format_unknown_name("front end", name, FRONT_ENDS))
    return FRONT_ENDS[name]


class LogMel(nn.Module):
    """The log-mel spectrogram in decibels, floored 80 dB below each clip's peak, as in librosa."""

    filters: Tensor

    def __init__(self, sample_rate: int, n_fft: int, hop: int, bands: int) -> None:
        super().__init__()
        self.n_fft, self.hop = n_fft, hop
        self.register_buffer(
            "filters", compute_mel_filters(sample_rate, n_fft, bands), persistent=False
        )

    def forward(self, waveforms: Tensor) -> Tensor:
        """Map `(clips, samples)` to `(clips, bands, 1 + samples // hop)`."""
        decibels = 10 * torch.log10(
            (self.compute_power_spectrogram(waveforms) @ self.filters.T).clamp_min(1e-10)
        )
        return torch.maximum(decibels, decibels.amax((1, 2), keepdim=True) - 80).mT

    def compute_power_spectrogram(self, waveforms: Tensor) -> Tensor:
        """Return the squared STFT magnitudes, `(clips, frames, bins)`."""
        return compute_power(stft(waveforms, self.n_fft, self.hop))


def compute_mel_edges_hz(sample_rate: int, bands: int) -> np.ndarray:
    """Return the `bands + 2` edges of Slaney's mel filters: linear to 1 kHz, then logarithmic."""
    hz_per_mel, knee_mel, log_step = 200 / 3, 15, np.log(6.4) / 27
    mels = np.linspace(0, knee_mel + np.log(sample_rate / 2000) / log_step, bands + 2)
    return np.where(mels < knee_mel, mels * hz_per_mel, 1000 * np.exp(log_step * (mels - knee_mel)))


def compute_mel_filters(sample_rate: int, n_fft: int, bands: int) -> Tensor:
    """Return triangular filters of unit area up to Nyquist, as `(bands, n_fft // 2 + 1)`."""
    edges = compute_mel_edges_hz(sample_rate, bands)[:, None]
    low, center, high = edges[:-2], edges[1:-1], edges[2:]
    hz = np.fft.rfftfreq(n_fft, 1 / sample_rate)
    triangles = np.minimum((hz - low) / (center - low), (high - hz) / (high - center)).clip(0)
    return torch.from_numpy(triangles * 2 / (high - low)).float()
