"""Audio effects. Each maps waveforms `(clips, samples)` and `sample_rate` to the same shape."""

import math
from dataclasses import replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

from earmark.audio import effects
from earmark.audio.envelope import impose_envelope, measure_envelope, warp_envelope
from earmark.audio.f0 import MAX_HZ, MIN_HZ, track_f0
from earmark.audio.frames import interpolate_at, smooth_frames
from earmark.audio.levels import compute_rms
from earmark.audio.pitch import shift_pitch, stretch_time
from earmark.audio.psola import change_pitch
from earmark.audio.resampling import resize_spectrum

_KNEE_HZ = 700.0  # Curve points are mel-spaced: linear below this, logarithmic above.
_PADDING_S = 0.02  # prevents circular wraparound of a filter's impulse response


def convert_db_to_amplitude(decibels: Tensor) -> Tensor:
    """Convert decibels to a ratio of amplitudes."""
    return (decibels * (math.log(10) / 20)).exp()


def compute_curve_frequencies(point_count: int, sample_rate: int) -> Tensor:
    """Return the frequencies of a curve's points, from 0 to the Nyquist frequency."""
    return _KNEE_HZ * torch.linspace(0, math.log1p(sample_rate / 2 / _KNEE_HZ), point_count).expm1()


def interpolate_to_bins(curve: Tensor, size: int, sample_rate: int) -> Tensor:
    """Interpolate `curve`, `(..., points)`, to the bins of a real FFT of `size` samples."""
    hz = torch.fft.rfftfreq(size, 1 / sample_rate, device=curve.device)
    positions = (hz / _KNEE_HZ).log1p() / math.log1p(sample_rate / 2 / _KNEE_HZ)
    return interpolate_at(curve, positions * (curve.shape[-1] - 1))


def compute_sample_times(waveforms: Tensor, sample_rate: int) -> Tensor:
    """Return the time of each sample, in seconds."""
    return torch.arange(waveforms.shape[-1], device=waveforms.device) / sample_rate


def transpose_pitch(
    waveforms: Tensor, sample_rate: int, semitones: float, frame_ms: float
) -> Tensor:
    """Shift pitch and formants together. A larger `frame_ms` causes more temporal smearing."""
    return shift_pitch(waveforms, semitones, _compute_frame_length(sample_rate, frame_ms))


def change_speed(waveforms: Tensor, sample_rate: int, semitones: float) -> Tensor:
    """Resample, which changes both pitch and duration."""
    length = waveforms.shape[-1]
    size = next_fast_len(round(length * 2 ** (-semitones / 12)), real=True)
    return _center_to_length(resize_spectrum(waveforms, length, size), length)


def change_tempo(waveforms: Tensor, sample_rate: int, factor: float) -> Tensor:
    """Time-stretch by `factor`, preserving pitch."""
    return _center_to_length(
        stretch_time(waveforms, factor, _compute_frame_length(sample_rate, 32)), waveforms.shape[-1]
    )


def change_voice(
    waveforms: Tensor, sample_rate: int, pitch_hz: float, intonation: float, formants: float
) -> Tensor:
    """Set the median F0 to `pitch_hz`, and scale the F0 contour and the formant frequencies."""
    track = track_f0(waveforms, sample_rate)
    log_f0_deviation = smooth_frames((track.hz / track.median_hz[:, None]).log(), 1)
    target_track = replace(
        track, hz=(pitch_hz * (intonation * log_f0_deviation).exp()).clamp(MIN_HZ, MAX_HZ)
    )
    envelope = measure_envelope(waveforms, sample_rate, track)
    envelope = warp_envelope(envelope, sample_rate, waveforms.new_full((len(waveforms),), formants))
    shifted = change_pitch(waveforms, sample_rate, track, target_track.hz)
    return _match_rms(impose_envelope(shifted, sample_rate, target_track, envelope), waveforms)


def apply_equalizer(waveforms: Tensor, sample_rate: int, curve: Tensor) -> Tensor:
    """Filter by the gains in `curve`, `([clips,] points)` in dB, and restore the RMS level."""
    length = waveforms.shape[-1]
    size = next_fast_len(length + round(_PADDING_S * sample_rate), real=True)
    spectrum = torch.fft.rfft(waveforms, size) * interpolate_to_bins(
        convert_db_to_amplitude(curve), size, sample_rate
    )
    return _match_rms(torch.fft.irfft(spectrum, size)[:, :length], waveforms)


def apply_high_pass(waveforms: Tensor, sample_rate: int, hz: float, order: float) -> Tensor:
    """Attenuate below `hz`, by `6 * order` dB per octave."""
    ratio = hz / compute_curve_frequencies(256, sample_rate).to(waveforms.device).clamp_min(10)
    return apply_equalizer(waveforms, sample_rate, -10 * (1 + ratio ** (2 * order)).log10())


def apply_low_pass(waveforms: Tensor, sample_rate: int, hz: float, order: float) -> Tensor:
    """Attenuate above `hz`, by `6 * order` dB per octave."""
    ratio = compute_curve_frequencies(256, sample_rate).to(waveforms.device) / hz
    return apply_equalizer(waveforms, sample_rate, -10 * (1 + ratio ** (2 * order)).log10())


def apply_band_gain(
    waveforms: Tensor, sample_rate: int, hz: float, octaves: float, gain_db: float
) -> Tensor:
    """Apply `gain_db` to the band of width `octaves` that is centered on `hz`."""
    distance = (compute_curve_frequencies(256, sample_rate).to(waveforms.device) / hz).log2() / (
        octaves / 2
    )
    return apply_equalizer(waveforms, sample_rate, gain_db / (1 + distance**4))


def apply_gain(waveforms: Tensor, sample_rate: int, gain_db: float) -> Tensor:
    """Scale by `gain_db`."""
    return waveforms * math.pow(10, gain_db / 20)


def apply_saturation(waveforms: Tensor, sample_rate: int, drive_db: float) -> Tensor:
    """Amplify by `drive_db` into soft clipping."""
    return effects.apply_distortion(waveforms, drive_db)


def quantize_samples(waveforms: Tensor, sample_rate: int, bits: float) -> Tensor:
    """Quantize to `bits` bits, relative to each clip's peak."""
    step = waveforms.abs().amax(-1, keepdim=True).clamp_min(1e-6) / 2 ** (bits - 1)
    return (waveforms / step).round() * step


def apply_tremolo(waveforms: Tensor, sample_rate: int, hz: float, depth: float) -> Tensor:
    """Modulate the amplitude at `hz`. A `depth` of 1 is ring modulation."""
    carrier = torch.cos(2 * math.pi * hz * compute_sample_times(waveforms, sample_rate))
    return _match_rms(waveforms * (1 - depth + depth * carrier), waveforms)


def apply_chorus(
    waveforms: Tensor, sample_rate: int, hz: float, swing: float, wet: float
) -> Tensor:
    """Mix in a copy whose speed is modulated by the fraction `swing`, at `hz`."""
    seconds = compute_sample_times(waveforms, sample_rate)
    delay = swing / (2 * math.pi * hz) * (1 - torch.sin(2 * math.pi * hz * seconds))
    return waveforms.lerp(interpolate_at(waveforms, (seconds - delay) * sample_rate), wet)


def apply_phaser(waveforms: Tensor, sample_rate: int, hz: float, depth: float) -> Tensor:
    """Sweep notch filters around `hz`."""
    return effects.apply_phaser(waveforms, sample_rate, depth, hz)


def add_echo(waveforms: Tensor, sample_rate: int, delay_ms: float, strength: float) -> Tensor:
    """Add one delayed copy."""
    delay = min(round(delay_ms * sample_rate / 1000), waveforms.shape[-1])
    return waveforms + strength * F.pad(waveforms, (delay, -delay))


def add_reverberation(waveforms: Tensor, sample_rate: int, decay_s: float, wet_db: float) -> Tensor:
    """Convolve with a synthetic room impulse response whose RT60 is `decay_s`."""
    seconds = compute_sample_times(waveforms, sample_rate)
    tail = get_white_noise(len(seconds), waveforms.device) * convert_db_to_amplitude(
        -60 * seconds / decay_s
    )
    wet = effects.convolve(waveforms, tail / tail.norm() * math.pow(10, wet_db / 20))
    return _match_rms(waveforms + wet, waveforms)


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def get_white_noise(length: int, device: torch.device) -> Tensor:
    """Return the same noise on every call and device."""
    return torch.randn(length, generator=torch.Generator().manual_seed(0)).to(device)


def _compute_frame_length(sample_rate: int, frame_ms: float) -> int:
    return 4 * next_fast_len(round(frame_ms * sample_rate / 4000), real=True)


def _center_to_length(waveforms: Tensor, length: int) -> Tensor:
    padding = length - waveforms.shape[-1]
    return F.pad(waveforms, (padding // 2, padding - padding // 2))


def _match_rms(transformed: Tensor, original: Tensor) -> Tensor:
    return transformed * (compute_rms(original) / compute_rms(transformed))
