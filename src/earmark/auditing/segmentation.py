"""Splitting a signal into the windows that the audit examines."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from earmark.audio.decoding import Audio

Span = tuple[int, int]  # the first sample, and the one after the last

WINDOW_S = 4.0

_FRAME_S = 0.05
_CUT_SEARCH_FRAMES = 10  # on each side of an evenly spaced cut
_MIN_PARENT_S = 1.5  # a 1 s crop of a shorter window always includes its loudest part
_MASKED_DB = 20
_DECAY_FRAMES = 3  # frames this near to a loud frame belong to its onset or decay
_MIN_MASKED_FRAMES = 8
_EVENT_DB, _MIN_EVENT_FRAMES = 8, 3


def compute_window_spans(audio: Audio) -> list[Span]:
    """Return the windows of `audio`, which cover all of it except windows of digital silence.

    It is cut at quiet frames into windows of about `WINDOW_S`. A window's features are relative
    to its peak, so an event `_MASKED_DB` under a louder one is split off into its own window.
    """
    samples = audio.samples
    if audio.duration_s < _MIN_PARENT_S:
        return [(0, len(samples))] if samples.any() else []
    cuts = _find_cuts(audio)
    peaks = [float(np.abs(samples[start:end]).max()) for start, end in pairwise(cuts)]
    boundaries, quiet_peak = set(cuts), max(peaks) * 10 ** (-_MASKED_DB / 20)
    for span, peak in zip(pairwise(cuts), peaks, strict=True):
        masked_spans = list(_find_masked_spans(audio, *span))
        boundaries.update(*masked_spans)
        for quiet_span in masked_spans or ([span] if 0 < peak < quiet_peak else []):
            boundaries.update(_find_event_boundaries(audio, *quiet_span))
    return [(start, end) for start, end in pairwise(sorted(boundaries)) if samples[start:end].any()]


def _find_event_boundaries(audio: Audio, start: int, end: int) -> list[int]:
    """Return the cuts that separate a span's loud frames from pauses of a second or more."""
    frame_size = round(_FRAME_S * audio.sample_rate)
    powers = _compute_frame_powers(audio, start, end)
    loud_frames = np.flatnonzero(powers >= powers.max() * 10 ** (-_MASKED_DB / 10))
    first = start + (int(loud_frames[0]) - 2 * _DECAY_FRAMES) * frame_size
    last = start + (int(loud_frames[-1]) + 1 + 2 * _DECAY_FRAMES) * frame_size
    return [
        cut
        for cut, pause in ((first, first - start), (last, end - last))
        if pause >= audio.sample_rate
    ]


def _compute_frame_powers(audio: Audio, start: int, end: int) -> NDArray[np.float64]:
    """Return the variance of each whole frame between the samples `start` and `end`."""
    frame_size = round(_FRAME_S * audio.sample_rate)
    frames = audio.samples[start : end - (end - start) % frame_size].reshape(-1, frame_size)
    return np.asarray(frames.var(1, dtype=np.float64))


def _find_cuts(audio: Audio) -> list[int]:
    """Return the boundaries of consecutive windows, with 0 and the length of `audio`."""
    sample_count, window_count = len(audio.samples), math.ceil(audio.duration_s / WINDOW_S)
    step = 2 * round(_FRAME_S * audio.sample_rate)
    radius = step * _CUT_SEARCH_FRAMES // 2
    cuts = [0]
    for index in range(1, window_count):
        first = index * sample_count // window_count - radius
        powers = np.square(audio.samples[first : first + 2 * radius]).reshape(-1, step).sum(1)
        cuts.append(first + int(powers.argmin()) * step + step // 2)
    return [*cuts, sample_count]


def _find_masked_spans(audio: Audio, start: int, end: int) -> Iterator[Span]:
    """Yield each run of frames `_MASKED_DB` under the peak that is more than noise or decay."""
    if end - start < _MIN_PARENT_S * audio.sample_rate:
        return
    frame_size = round(_FRAME_S * audio.sample_rate)
    powers = _compute_frame_powers(audio, start, end)
    is_loud = powers >= powers.max() * 10 ** (-_MASKED_DB / 10)
    is_masked = np.convolve(is_loud, np.ones(2 * _DECAY_FRAMES + 1), "same") == 0
    runs = np.flatnonzero(np.diff(is_masked, prepend=False, append=False)).reshape(-1, 2)
    for first, last in runs.tolist():
        if last - first < _MIN_MASKED_FRAMES:
            continue
        run = powers[first:last]
        baseline = np.full_like(run, np.quantile(run, 0.2))
        # A level that only falls away from a loud neighbor is that neighbor's decay or onset.
        if first > 0:
            baseline = np.maximum(baseline, np.minimum.accumulate(run))
        if last < len(powers):
            baseline = np.maximum(baseline, np.minimum.accumulate(run[::-1])[::-1])
        if (run > baseline * 10 ** (_EVENT_DB / 10)).sum() >= _MIN_EVENT_FRAMES:
            span_end = end if last == len(powers) else start + last * frame_size
            yield (span := (start + first * frame_size, span_end))
            yield from _find_masked_spans(audio, *span)
