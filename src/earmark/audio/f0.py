"""Batched tracking of the fundamental frequency, by normalized autocorrelation."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.audio.frames import get_hop_length, interpolate_at, smooth_frames, stack_neighbors
from earmark.audio.spectra import get_hann_window, stft

MIN_HZ = 60.0
MAX_HZ = 500.0

_WINDOW_SECONDS = 0.048
_PADDED_SECONDS = 0.064  # Fits the longest period, so that lags do not wrap around.
_MAX_HARMONIC_HZ = 1500.0  # The low harmonics have the highest SNR.
_HIGH_PASS_HZ = 200.0  # Corner of a second-order high-pass: hum and thumps are periodic too.
_LAG_POINTS = 1024  # Lags of 1/16 ms.
_STEPS_PER_OCTAVE = 36
_OCTAVE_BONUS = 0.06  # Every multiple of a period correlates too: prefer the shortest.
_DEVIATION_PENALTY = 0.5  # For each octave beyond `_TOLERANCE_OCTAVES` from the median pitch.
_TOLERANCE_OCTAVES = 0.4
_VOICED_PERIODICITY = 0.4
_VOICED_RANGE_DB = 30.0
_UNVOICED_HZ = 150.0


@dataclass(frozen=True)
class F0Track:
    """The pitch of each 10 ms frame. Every field is `(clips, frames)`.

    Attributes:
        hz: The fundamental frequency. It is interpolated across unvoiced frames, so it is
            always between `MIN_HZ` and `MAX_HZ`.
        periodicity: From 0 for noise or silence to 1 for an exactly repeating wave.
        voiced: Whether the frame is periodic, and loud enough in its clip to be the speaker.
    """

    hz: Tensor
    periodicity: Tensor
    voiced: Tensor

    @property
    def median_hz(self) -> Tensor:
        """The median over each clip's voiced frames, `(clips,)`; 150 Hz where there are none."""
        return self.hz.where(self.voiced, math.nan).nanmedian(-1).values.nan_to_num(_UNVOICED_HZ)


def track_f0(waveforms: Tensor, sample_rate: int) -> F0Track:
    """Track the pitch of `(clips, samples)`, one speaker a clip.

    Octave errors are suppressed by a penalty on the distance from the clip's weighted median
    pitch. Unlike a Viterbi search, this needs no loop over frames.
    """
    steps = round(math.log2(MAX_HZ / MIN_HZ) * _STEPS_PER_OCTAVE)
    octaves = torch.linspace(0, math.log2(MAX_HZ / MIN_HZ), steps, device=waveforms.device)
    correlation, power = _compute_autocorrelation(waveforms, sample_rate, 1 / (MIN_HZ * 2**octaves))
    salience = _refine_peak_heights(smooth_frames(correlation, 1)) + _OCTAVE_BONUS * octaves

    peak_salience, initial_indices = salience.max(-1)
    sorted_indices, order = initial_indices.sort(stable=True)
    weights = (power.sqrt() * peak_salience.clamp(0, 1) ** 4).gather(-1, order)
    median_index = (weights.cumsum(-1) < weights.sum(-1, keepdim=True) / 2).sum(-1, keepdim=True)
    median_octave = octaves[sorted_indices.gather(-1, median_index)]
    deviation = ((octaves - median_octave).abs() - _TOLERANCE_OCTAVES).clamp_min(0)
    best = (
        (salience - _DEVIATION_PENALTY * deviation[:, None])
        .argmax(-1, keepdim=True)
        .clamp(1, steps - 2)
    )

    below, peak, above = (correlation.gather(-1, best + step)[..., 0] for step in (-1, 0, 1))
    vertex = ((above - below) / (2 * (2 * peak - above - below)).clamp_min(1e-6)).clamp(-1, 1)
    pitch = (best[..., 0] + vertex) * octaves[1]

    is_loud = power > power.amax(-1, keepdim=True) * 10 ** (-_VOICED_RANGE_DB / 10)
    voiced = stack_neighbors((is_loud & (peak > _VOICED_PERIODICITY)).float(), 2).mean(-1) > 0.5
    pitch = stack_neighbors(_interpolate_gaps(pitch, voiced), 2).median(-1).values
    hz = (MIN_HZ * 2**pitch).where(voiced.any(-1, keepdim=True), _UNVOICED_HZ)
    return F0Track(hz.clamp(MIN_HZ, MAX_HZ), peak.clamp(0, 1), voiced)


def _compute_autocorrelation(
    waveforms: Tensor, sample_rate: int, periods: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each frame's correlation with itself `periods` seconds later, and its power."""
    width, size = round(_WINDOW_SECONDS * sample_rate), round(_PADDED_SECONDS * sample_rate)
    high = round(_MAX_HARMONIC_HZ * _PADDED_SECONDS)
    hz = torch.arange(high, device=waveforms.device) * sample_rate / size
    spectra = stft(waveforms, size, get_hop_length(sample_rate), width)[..., :high]
    magnitude = spectra.abs() * (hz**2 / (hz**2 + _HIGH_PASS_HZ**2))
    # An exponent under 2 flattens the spectrum, so that one strong formant is not taken for F0.
    lags = torch.fft.irfft(magnitude * magnitude.sqrt(), _LAG_POINTS)[..., : _LAG_POINTS // 2]
    window = torch.fft.rfft(get_hann_window(size, width, waveforms.device))[:high]
    taper = torch.fft.irfft(window.abs() ** 1.5, _LAG_POINTS)
    positions = periods * sample_rate * _LAG_POINTS / size
    correlation = interpolate_at(lags, positions) / lags[..., :1].clamp_min(1e-20)
    return correlation * taper[0] / interpolate_at(taper, positions), magnitude.square().sum(-1)


def _refine_peak_heights(values: Tensor) -> Tensor:
    """Raise each local maximum along the last axis to the vertex of its parabola.

    Otherwise a period between two grid points can lose to a multiple of it that lies on one.
    """
    below, center, above = values[..., :-2], values[..., 1:-1], values[..., 2:]
    gain = (above - below).square() / (8 * (2 * center - above - below)).clamp_min(1e-6)
    return values + F.pad(gain * (center >= torch.maximum(below, above)), (1, 1))


def _interpolate_gaps(values: Tensor, known: Tensor) -> Tensor:
    """Linearly interpolate the frames of `(clips, frames)` where `known` is false."""
    frames = values.shape[-1]
    index = torch.arange(frames, device=values.device)
    before = index.where(known, -1).cummax(-1).values
    after = index.where(known, frames).flip(-1).cummin(-1).values.flip(-1)
    before, after = before.where(before >= 0, after), after.where(after < frames, before)
    start, end = (values.gather(-1, indices.clamp(0, frames - 1)) for indices in (before, after))
    return start.lerp(end, ((index - before) / (after - before).clamp_min(1)).clamp(0, 1))
