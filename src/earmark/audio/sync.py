"""Sync marks: noise bursts that a matched filter locates despite delay and clock drift."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import signal

from earmark.audio.decoding import Audio

Floats = NDArray[np.float64]

SYNC_MARK_S = 0.4

_BAND_HZ = (400, 3_600)  # about the telephone band
_MARK_RMS = 0.05  # RMS, about that of speech
_SEARCH_SAMPLE_RATE = 8_000
_TOLERANCE_S = 0.025  # the maximum deviation from the onset that the previous mark predicts
_MAX_CANDIDATE_COUNT = 10
_MIN_POWER = 1e-11
# A mark's correlation with unrelated audio has a standard deviation of 1 / sqrt(2 * seconds * Hz).
_MIN_CORRELATION = 6 / np.sqrt(2 * SYNC_MARK_S * (_BAND_HZ[1] - _BAND_HZ[0]))


def make_sync_mark(seed: int, sample_rate: int) -> Audio:
    """Return a band-limited noise burst, uncorrelated with that of any other `seed`."""
    length = round(SYNC_MARK_S * sample_rate)
    hz = np.fft.rfftfreq(length, 1 / sample_rate)
    phases = np.exp(2j * np.pi * np.random.default_rng(seed).random(len(hz)))
    burst = np.fft.irfft(phases * ((_BAND_HZ[0] <= hz) & (hz <= _BAND_HZ[1])), length)
    burst *= _MARK_RMS / burst.std() * signal.windows.tukey(length, 0.1)
    return Audio(burst.astype(np.float32), sample_rate)


def find_sync_marks(recording: Audio, marks: Sequence[Audio], starts_s: Sequence[float]) -> Floats:
    """Return each mark's onset in `recording` in seconds, or NaN where it is not detected.

    Marks are tracked from one to the next, so the recorder's clock may drift. Where the recording
    holds several takes, the most complete one is used.

    Args:
        recording: Of the marks being played, with anything before, between and after them.
        marks: As they were played.
        starts_s: When they were played.
    """
    filtered, *templates = map(_apply_band_pass, [recording, *marks])
    best = np.full(len(marks), np.nan)
    for anchor in 0, len(marks) // 2, len(marks) - 1:
        correlations = _cross_correlate(filtered, templates[anchor])
        peaks, _ = signal.find_peaks(
            correlations, _MIN_CORRELATION, distance=len(templates[anchor])
        )
        for peak in peaks[np.argsort(-correlations[peaks])][:_MAX_CANDIDATE_COUNT]:
            onsets_s = _track_marks(
                filtered, templates, starts_s, anchor, peak / _SEARCH_SAMPLE_RATE
            )
            best = min(best, onsets_s, key=lambda found: int(np.isnan(found).sum()))
        if not np.isnan(best).any():
            break
    return best


def _apply_band_pass(audio: Audio) -> Floats:
    # Polyphase, since an hour of audio in one FFT would take gigabytes.
    samples = signal.resample_poly(audio.samples, _SEARCH_SAMPLE_RATE, audio.sample_rate)
    band = signal.butter(4, _BAND_HZ, "bandpass", fs=_SEARCH_SAMPLE_RATE, output="sos")
    return signal.sosfilt(band, samples)


def _track_marks(
    recording: Floats,
    templates: list[Floats],
    starts_s: Sequence[float],
    anchor: int,
    anchor_s: float,
) -> Floats:
    """Find the other marks, in both directions from the one at index `anchor`."""
    found_s = np.full(len(templates), np.nan)
    for order in range(anchor, len(templates)), range(anchor, -1, -1):
        delay_s = anchor_s - starts_s[anchor]
        for mark in order:
            first, last = (
                max(0, round((starts_s[mark] + delay_s + tolerance_s) * _SEARCH_SAMPLE_RATE))
                for tolerance_s in (-_TOLERANCE_S, _TOLERANCE_S)
            )
            correlations = _cross_correlate(
                recording[first : last + len(templates[mark])], templates[mark]
            )
            if correlations.max(initial=0) >= _MIN_CORRELATION:
                found_s[mark] = (first + correlations.argmax()) / _SEARCH_SAMPLE_RATE
                delay_s = found_s[mark] - starts_s[mark]
    return found_s


def _cross_correlate(recording: Floats, mark: Floats) -> Floats:
    """Return the absolute normalized cross-correlation at each lag where `mark` fits."""
    if len(recording) < len(mark):
        return np.empty(0)
    energy = np.concatenate([[0], np.cumsum(np.square(recording))])
    window_energy = np.maximum(energy[len(mark) :] - energy[: -len(mark)], _MIN_POWER * len(mark))
    return np.abs(signal.oaconvolve(recording, mark[::-1], "valid")) / np.sqrt(
        window_energy * (mark @ mark)
    )
