"""Plain descriptions of the acoustic traits of flagged windows. No verdict depends on them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.audio.decoding import Audio
from earmark.audio.f0 import track_f0
from earmark.audio.resampling import resample
from earmark.audio.spectra import compute_power, stft
from earmark.auditing.features import SAMPLE_RATE

_FRAME_S, _HOP_S = 0.016, 0.004
_BIN_HZ = 1 / _FRAME_S
_MIN_TONE_PROMINENCE_DB = 9.0
_TONE_RADIUS_BINS = 12
_MAX_TONES = 3
_RANGE_DB = 80
_MIN_STANDARD_ERRORS = 3.5  # a few dozen speakers differ in pitch by chance
_REGIONS = {"below 500 Hz": (60, 500), "from 1 to 4 kHz": (1000, 4000), "above 4 kHz": (4000, 7500)}


@dataclass(frozen=True)
class _WindowProfile:
    """One window: its spectrogram `(frames, bins)` in dB under its peak, its pitch and level."""

    decibels: Tensor
    semitones: float
    level_db: float

    @classmethod
    def from_audio(cls, audio: Audio, sample_rate: int) -> "_WindowProfile":
        samples = torch.tensor(audio.samples)[None]
        resampled = resample(samples, audio.sample_rate, sample_rate)
        powers = compute_power(
            stft(resampled, round(_FRAME_S * sample_rate), round(_HOP_S * sample_rate))
        )[0]
        decibels = 10 * (powers / powers.max().clamp_min(1e-20)).log10()
        track = track_f0(resample(samples, audio.sample_rate, SAMPLE_RATE), SAMPLE_RATE)
        pitch = 12 * math.log2(track.median_hz) if track.voiced.any() else math.nan
        level_db = 10 * math.log10(max(float(samples.square().mean()), 1e-20))
        return cls(decibels.clamp_min(-_RANGE_DB), pitch, level_db)


@torch.no_grad()
def describe_shared_traits(flagged: Sequence[Audio], controls: Sequence[Audio]) -> list[str]:
    """Describe how the median window of `flagged` differs from that of `controls`."""
    sample_rate = max(SAMPLE_RATE, int(np.median([audio.sample_rate for audio in flagged])))
    profiles = [
        [_WindowProfile.from_audio(audio, sample_rate) for audio in audio_clips]
        for audio_clips in (flagged, controls)
    ]
    traits = [
        *_describe_pitch(*profiles),
        *_describe_tones(*profiles),
        *_describe_levels(*profiles),
    ]
    return traits or ["a sound that no simple measure names: listen to the examples"]


def _describe_pitch(flagged: list[_WindowProfile], controls: list[_WindowProfile]) -> Iterator[str]:
    pitches = [
        [p.semitones for p in group if not math.isnan(p.semitones)] for group in (flagged, controls)
    ]
    if 2 * len(pitches[0]) < len(flagged) or not pitches[1]:
        return
    (low, middle, high), baseline = (np.quantile(group, [0.25, 0.5, 0.75]) for group in pitches)
    # F0 is bimodal across speakers and its median is unstable, so the quartiles count too.
    shift = (low + middle + high - baseline.sum()) / 3
    if high - low < min(2, (baseline[2] - baseline[0]) / 3):
        yield f"nearly one pitch, about {5 * round(2 ** (middle / 12) / 5)} Hz, as of one voice"
    elif abs(shift) >= max(
        2, _MIN_STANDARD_ERRORS * math.sqrt(sum(np.var(group) / len(group) for group in pitches))
    ):
        yield f"pitch about {abs(shift):.0f} semitones {'high' if shift > 0 else 'low'}"


def _describe_tones(flagged: list[_WindowProfile], controls: list[_WindowProfile]) -> Iterator[str]:
    """Name narrow bands that are prominent in most flagged windows: stationary, or transient."""
    if bins := _find_peak_bins(
        *([p.decibels.quantile(0.2, 0) for p in group] for group in (flagged, controls))
    ):
        kind = "a steady tone"
    elif bins := _find_peak_bins(
        *([p.decibels.amax(0) for p in group] for group in (flagged, controls))
    ):
        tracks = (p.decibels[:, bins[0]] for p in flagged)
        frames = np.median([int((levels > levels.max() - 10).sum()) for levels in tracks])
        kind = f"a tone of about {1000 * frames * _HOP_S:.0f} ms"
    else:
        return
    yield f"{kind} at {' and '.join(f'{b * _BIN_HZ / 1000:.1f}' for b in sorted(bins))} kHz"


def _find_peak_bins(flagged: list[Tensor], controls: list[Tensor]) -> list[int]:
    """Return the bins where only the median spectrum of `flagged` has a peak, highest first."""
    excess = torch.stack(flagged).median(0).values - torch.stack(controls).median(0).values
    neighborhoods = F.pad(excess[None], (_TONE_RADIUS_BINS,) * 2, "reflect")[0]
    neighborhoods = neighborhoods.unfold(0, 2 * _TONE_RADIUS_BINS + 1, 1)
    prominence = (excess - neighborhoods.quantile(0.3, dim=1)).minimum(excess)
    prominence *= (excess >= neighborhoods.amax(1)) & (torch.arange(len(excess)) * _BIN_HZ > 500)
    heights, bins = prominence.topk(_MAX_TONES)
    return bins[heights >= _MIN_TONE_PROMINENCE_DB].tolist()


def _describe_levels(
    flagged: list[_WindowProfile], controls: list[_WindowProfile]
) -> Iterator[str]:
    def compute_median_difference(values: Sequence[float], baseline: Sequence[float]) -> float:
        return float(np.median(values) - np.median(baseline))

    gain_db = compute_median_difference(
        *([p.level_db for p in group] for group in (flagged, controls))
    )
    if abs(gain_db) >= 6:
        yield f"about {abs(gain_db):.0f} dB {'louder' if gain_db > 0 else 'quieter'}"
    floors = (
        [float(p.decibels.mean(1).quantile(0.1)) for p in group] for group in (flagged, controls)
    )
    if (floor_gain_db := compute_median_difference(*floors)) >= 6:
        yield f"about {floor_gain_db:.0f} dB more sound in the pauses"
    differences_db = {
        name: compute_median_difference(
            *([_compute_region_level(p, *edges) for p in group] for group in (flagged, controls))
        )
        for name, edges in _REGIONS.items()
    }
    name = max(differences_db, key=lambda region: abs(differences_db[region]))
    if abs(differences_db[name]) >= 8:
        direction = "more" if differences_db[name] > 0 else "less"
        yield f"about {abs(differences_db[name]):.0f} dB {direction} {name}"


def _compute_region_level(profile: _WindowProfile, low_hz: float, high_hz: float) -> float:
    """Return the mean level of a frequency range, which a single tone hardly changes."""
    band = profile.decibels[:, round(low_hz / _BIN_HZ) : round(high_hz / _BIN_HZ)]
    return float(band.quantile(0.9, dim=0).mean())
