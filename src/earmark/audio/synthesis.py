"""Synthetic environmental sounds, the default where the user supplies no recordings."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from earmark.audio.levels import compute_rms

SAMPLE_RATE = 16_000
_RMS = 0.05


def synthesize_environmental_sounds() -> dict[str, Tensor]:
    """Return one second of each sound by name, at `SAMPLE_RATE` and -26 dBFS."""
    times_s = torch.arange(SAMPLE_RATE, dtype=torch.float64) / SAMPLE_RATE
    waveforms = {name: synthesize(times_s) for name, synthesize in _SYNTHESIZERS.items()}
    return {
        name: (_RMS * waveform / compute_rms(waveform)).float()
        for name, waveform in waveforms.items()
    }


def _synthesize_tone(hz: Tensor, harmonics: Sequence[float] = (1,)) -> Tensor:
    """Return a tone that follows a frequency for each sample."""
    phase = 2 * math.pi * hz.cumsum(0) / SAMPLE_RATE
    return torch.stack(
        [amplitude * (n * phase).sin() for n, amplitude in enumerate(harmonics, 1)]
    ).sum(0)


def _synthesize_noise(low_hz: float, high_hz: float) -> Tensor:
    """Return noise that falls off by 12 dB an octave on both sides of a band."""
    white = torch.randn(SAMPLE_RATE, generator=torch.Generator().manual_seed(0)).double()
    hz = torch.fft.rfftfreq(SAMPLE_RATE, 1 / SAMPLE_RATE)
    return torch.fft.irfft(torch.fft.rfft(white) / (1 + (low_hz / hz) ** 2 + (hz / high_hz) ** 2))


def _synthesize_birdsong(times_s: Tensor) -> Tensor:
    progress = times_s / 0.09 % 1
    return _synthesize_tone(4600 - 2000 * progress, (1, 0.1)) * torch.sin(math.pi * progress) ** 2


def _synthesize_bell(times_s: Tensor) -> Tensor:
    partials = 880 * times_s.new_tensor([[1], [2.76], [5.4]])
    return (torch.sin(2 * math.pi * partials * times_s) * torch.exp(-times_s * partials / 400)).sum(
        0
    )


def _synthesize_siren(times_s: Tensor) -> Tensor:
    return _synthesize_tone(1000 + 350 * torch.sin(4 * math.pi * times_s), (1, 0.2, 0.3))


def _synthesize_engine(times_s: Tensor) -> Tensor:
    return _synthesize_tone(
        torch.full_like(times_s, 55), [1 / n for n in range(1, 40)]
    ) + _synthesize_noise(80, 900)


def _synthesize_clock(times_s: Tensor) -> Tensor:
    return _synthesize_noise(800, 1600) * torch.exp(-(times_s % 0.25) / 0.06)


def _synthesize_rain(times_s: Tensor) -> Tensor:
    return _synthesize_noise(1000, 6000) * (1 + 0.2 * torch.sin(6 * math.pi * times_s))


_SYNTHESIZERS: dict[str, Callable[[Tensor], Tensor]] = {
    "bell": _synthesize_bell,
    "birdsong": _synthesize_birdsong,
    "clock": _synthesize_clock,
    "engine": _synthesize_engine,
    "rain": _synthesize_rain,
    "siren": _synthesize_siren,
}
