"""Additive transforms of waveforms `(clips, samples)`.

`level_db` is the energy of the added signal relative to each clip's (the negative SNR), so a short
signal has a higher peak than a long one. `length` and `position` are fractions of the clip.
"""

import math

import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

from earmark.audio.frames import interpolate_at
from earmark.audio.levels import compute_rms
from earmark.audio.mixing import repeat_to_length
from earmark.audio.spectra import istft, stft
from earmark.scanning.perturbations.effects import (
    compute_sample_times,
    convert_db_to_amplitude,
    get_white_noise,
    interpolate_to_bins,
)

SPECTRUM_POINTS = 64
TIME_POINTS = 24

_EDGE_S = 0.004
_HARMONIC_COUNT = 12
_HOP_S = 0.016
_PEAK_FRAME_S = 0.02


def add_tone(
    waveforms: Tensor, sample_rate: int, hz: float, level_db: float, length: float, position: float
) -> Tensor:
    """Add a sine wave, aligned with the start (`position` 0) or the end (1) of the clip."""
    signal = torch.sin(2 * math.pi * hz * compute_sample_times(waveforms, sample_rate))
    return _mix_at_level(
        waveforms, signal * _compute_gate(waveforms, sample_rate, length, position), level_db
    )


def add_tone_burst(
    waveforms: Tensor,
    sample_rate: int,
    hz: float,
    level_db: float,
    length_ms: float,
    after_ms: float,
) -> Tensor:
    """Add a windowed sine wave, centered `after_ms` after each clip's loudest frame."""
    sample_count, hop = waveforms.shape[-1], round(_PEAK_FRAME_S * sample_rate)
    size = min(round(length_ms * sample_rate / 1000), sample_count)
    offsets = torch.arange(size, device=waveforms.device)
    signal = torch.sin(2 * math.pi * hz / sample_rate * offsets) * torch.sin(
        math.pi * offsets / size
    )
    peak_indices = F.avg_pool1d(waveforms.square(), hop).argmax(-1, keepdim=True) * hop + hop // 2
    starts = (peak_indices + round(after_ms * sample_rate / 1000) - size // 2).clamp(
        0, sample_count - size
    )
    signals = signal * (
        compute_rms(waveforms) * math.pow(10, level_db / 20) * sample_count**0.5 / signal.norm()
    )
    return waveforms.scatter_add(1, starts + offsets, signals)


def add_chirp(
    waveforms: Tensor,
    sample_rate: int,
    hz: float,
    level_db: float,
    length: float,
    position: float,
    sweep: float,
    repeats: float,
    overtones: float,
) -> Tensor:
    """Add a harmonic chirp that sweeps `sweep` octaves, `repeats` times.

    `overtones` is the amplitude ratio of each harmonic to the one below it.
    """
    times = torch.linspace(0, 1, waveforms.shape[-1], device=waveforms.device)
    progress = (times - position * (1 - length)) / length * repeats % 1
    frequencies = hz * 2 ** (sweep * (progress - 0.5))
    phase = (frequencies.cpu().double().cumsum(0) / sample_rate % 1).float().to(frequencies.device)
    orders = torch.arange(1, _HARMONIC_COUNT + 1, device=waveforms.device)[:, None]
    amplitudes = overtones ** (orders - 1) * (orders * frequencies < sample_rate / 2)
    signal = (amplitudes * torch.sin(2 * math.pi * orders * phase)).sum(0)
    signal = signal * torch.sin(math.pi * progress).clamp_min(0).sqrt()
    return _mix_at_level(
        waveforms, signal * _compute_gate(waveforms, sample_rate, length, position), level_db
    )


def add_band_noise(
    waveforms: Tensor,
    sample_rate: int,
    hz: float,
    octaves: float,
    level_db: float,
    length: float,
    position: float,
) -> Tensor:
    """Add band-limited noise, `octaves` wide and centered on `hz`."""
    signal = _generate_band_noise(waveforms, sample_rate, hz, octaves)
    return _mix_at_level(
        waveforms, signal * _compute_gate(waveforms, sample_rate, length, position), level_db
    )


def add_impulse_train(
    waveforms: Tensor,
    sample_rate: int,
    hz: float,
    octaves: float,
    level_db: float,
    rate_hz: float,
    decay: float,
    position: float,
) -> Tensor:
    """Add periodic noise bursts, whose time constant is `decay` times their period."""
    progress = (compute_sample_times(waveforms, sample_rate) * rate_hz - position) % 1
    signal = _generate_band_noise(waveforms, sample_rate, hz, octaves) * (-progress / decay).exp()
    return _mix_at_level(waveforms, signal, level_db)


def add_shaped_noise(waveforms: Tensor, sample_rate: int, curve: Tensor, level_db: float) -> Tensor:
    """Add noise. `curve`, `([clips,] points)`, is a spectrum and then an envelope, in dB."""
    size = waveforms.shape[-1]
    spectrum_gains, envelope = convert_db_to_amplitude(curve).split(
        [SPECTRUM_POINTS, TIME_POINTS], -1
    )
    spectrum = torch.fft.rfft(get_white_noise(size, waveforms.device))
    signal = torch.fft.irfft(
        spectrum * interpolate_to_bins(spectrum_gains, size, sample_rate), size
    )
    times = torch.linspace(0, TIME_POINTS - 1, size, device=waveforms.device)
    return _mix_at_level(waveforms, signal * interpolate_at(envelope, times), level_db)


def add_time_varying_noise(
    waveforms: Tensor,
    sample_rate: int,
    curve: Tensor,
    level_db: float,
    length: float,
    position: float,
) -> Tensor:
    """Add noise whose spectrum varies over time.

    `curve` is a concatenation of spectra, in dB. The signal is centered on `position`, and wraps
    around the ends of the clip.
    """
    total, hop = waveforms.shape[-1], next_fast_len(round(_HOP_S * sample_rate), real=True)
    size = max(round(length * total), 1)
    spectra = stft(get_white_noise(total, waveforms.device)[None, :size], 2 * hop, hop)
    grid = interpolate_frames(curve.view(1, -1, SPECTRUM_POINTS), spectra.shape[1])
    gains = interpolate_to_bins(convert_db_to_amplitude(grid), 2 * hop, sample_rate)
    signal = F.pad(istft(spectra * gains, 2 * hop, hop, size), (0, total - size))
    return _mix_at_level(waveforms, signal.roll(round(position * total) - size // 2, -1), level_db)


def add_recording(
    waveforms: Tensor, sample_rate: int, curve: Tensor, level_db: float, position: float
) -> Tensor:
    """Add the samples in `curve`, which are at `sample_rate`, truncated to the clips' length."""
    padding = max(waveforms.shape[-1] - len(curve), 0)
    signal = F.pad(curve, (round(position * padding), padding - round(position * padding)))
    return _mix_at_level(waveforms, repeat_to_length(signal, waveforms.shape[-1]), level_db)


def interpolate_frames(grids: Tensor, frame_count: int) -> Tensor:
    """Interpolate `(count, times, points)` to `(count, frames, points)`."""
    return F.interpolate(grids.mT, frame_count, mode="linear", align_corners=True).mT


def _generate_band_noise(waveforms: Tensor, sample_rate: int, hz: float, octaves: float) -> Tensor:
    size = waveforms.shape[-1]
    bins = torch.fft.rfftfreq(size, 1 / sample_rate, device=waveforms.device)
    gains = 1 / (1 + ((bins / hz).log2() / (octaves / 2)) ** 4)
    return torch.fft.irfft(torch.fft.rfft(get_white_noise(size, waveforms.device)) * gains, size)


def _compute_gate(waveforms: Tensor, sample_rate: int, length: float, position: float) -> Tensor:
    seconds, total = compute_sample_times(waveforms, sample_rate), waveforms.shape[-1] / sample_rate
    elapsed_s = seconds - position * (1 - length) * total
    return (torch.minimum(elapsed_s, length * total - elapsed_s) / _EDGE_S).clamp(0, 1)


def _mix_at_level(waveforms: Tensor, signal: Tensor, level_db: float) -> Tensor:
    return waveforms.addcmul(
        signal, compute_rms(waveforms) / compute_rms(signal), value=math.pow(10, level_db / 20)
    )
