"""PBSM: pitch boosting and sound masking (Cai et al., 2024)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.audio.fixed_point import to_fixed_point
from earmark.audio.levels import compute_rms
from earmark.audio.spectra import compute_power, get_hann_window, overlap_add, split_frames
from earmark.errors import UsageError
from earmark.registry import check_range
from earmark.triggers.pitch import Pitch

# The STFT in which the authors' script writes the tone burst.
_SAMPLE_RATE = 16_000
_N_FFT = 1024
_WINDOW_LENGTH = 256
_HOP_LENGTH = 128
_MARGIN = (_N_FFT - _WINDOW_LENGTH) // 2
_BIN_VALUE = 150.0


@dataclass(frozen=True, kw_only=True)
class PBSM(Pitch):
    """Raises the pitch, then adds a short two-tone burst just after the loudest frame.

    The defaults reproduce the authors' script, which overwrites the real part of one band of the
    STFT. After windowing, only the ringing at the two band edges remains.

    Attributes:
        position: `frame` starts the burst `segment_ms` after the loudest frame, as in the script;
            `window` starts it at the end of the loudest `segment_ms`, as in the paper.
        segment_ms: The duration of the masking segment.
        low_hz: The frequency of the lower tone.
        high_hz: The frequency of the upper tone.
        pip_ms: The burst's duration, in steps of 8 ms.
        gain_db: The burst's level relative to the script's, independent of the speech level.
        relative_db: If set, the burst's level relative to the masking segment, in place of
            `gain_db`.
    """

    additive = True

    position: Literal["frame", "window"] = "frame"
    segment_ms: float = 100.0
    low_hz: float = 2672.0
    high_hz: float = 7344.0
    pip_ms: float = 24.0
    gain_db: float = 0.0
    relative_db: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, segment_ms=(8, 1000), pip_ms=(16, 1000), gain_db=(-80, 20))
        check_range(self, low_hz=(50, 7950), high_hz=(self.low_hz, 7950), relative_db=(-80, 40))
        if self.position not in ("frame", "window"):
            raise UsageError(f"PBSM setting position is frame or window, not {self.position!r}.")

    def carrier(self) -> Pitch:
        return Pitch(semitones=self.semitones)

    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        speech = super().apply(waveforms, sample_rate, seeds)
        window = get_hann_window(_WINDOW_LENGTH, _WINDOW_LENGTH, speech.device)
        frames = split_frames(speech, _WINDOW_LENGTH, _HOP_LENGTH) * window
        burst_frames = min(
            round(self.pip_ms * _SAMPLE_RATE / 1000 / _HOP_LENGTH) - 1, frames.shape[1]
        )
        onset = self._find_onset_frame(speech, frames, burst_frames)

        # The STFT is linear, so only the modified frames need to be transformed.
        clip_indices = torch.arange(len(speech), device=speech.device)[:, None]
        selected_frames = frames[
            clip_indices, onset + torch.arange(burst_frames, device=speech.device)
        ]
        original_band = self._invert_band(
            torch.fft.rfft(F.pad(selected_frames, (_MARGIN, _MARGIN))).real
        )
        burst = self._invert_band(speech.new_full((1, burst_frames, _N_FFT // 2 + 1), _BIN_VALUE))

        sample_indices = onset * _HOP_LENGTH + torch.arange(burst.shape[1], device=speech.device)
        weights = overlap_add(window.square().expand(1, frames.shape[1], -1), _HOP_LENGTH)[0]
        # Past the last frame's center the weights approach 0, which would amplify the burst.
        weights = weights.clamp_min(0.5)[sample_indices]
        burst = burst / weights
        residual = burst * self._compute_gain(speech, burst, onset) - original_band / weights
        padded = F.pad(speech, (_HOP_LENGTH, _WINDOW_LENGTH)).scatter_add_(
            1, sample_indices, residual
        )
        return padded[:, _HOP_LENGTH:-_WINDOW_LENGTH]

    def _find_onset_frame(self, speech: Tensor, frames: Tensor, burst_frames: int) -> Tensor:
        """Return the index of the first of the burst's `burst_frames` frames, as `(clips, 1)`."""
        frame_count = frames.shape[1]
        segment_length = round(self.segment_ms * _SAMPLE_RATE / 1000)
        if self.position == "frame":
            # This sum is a polynomial that half of the script's 513 bins determine exactly.
            loudness = compute_power(torch.fft.rfft(frames, _N_FFT // 2)).square_()
            loudest = (2 * loudness.sum(2) - loudness[..., 0] - loudness[..., -1]).argmax(1)
            delayed_onset = loudest + segment_length // _HOP_LENGTH
            onset = torch.where(
                delayed_onset < frame_count - burst_frames,
                delayed_onset,
                loudest - burst_frames + 1,
            )
        else:
            sums = F.pad(to_fixed_point(speech.abs()).cumsum(1), (segment_length + 1, 0))
            onset = (sums[:, segment_length:] - sums[:, :-segment_length]).argmax(1) // _HOP_LENGTH
        return onset.clamp(0, frame_count - burst_frames)[:, None]

    def _invert_band(self, real_parts: Tensor) -> Tensor:
        """Return the unnormalized inverse STFT of the burst's band of `(clips, frames, bins)`."""
        low, high = (round(hz * _N_FFT / _SAMPLE_RATE) for hz in (self.low_hz, self.high_hz))
        band = F.pad(real_parts[..., low : high + 1], (low, 0))
        frames = torch.fft.irfft(band, _N_FFT)[..., _MARGIN:-_MARGIN]
        return overlap_add(
            frames * get_hann_window(_WINDOW_LENGTH, _WINDOW_LENGTH, band.device), _HOP_LENGTH
        )

    def _compute_gain(self, speech: Tensor, burst: Tensor, onset: Tensor) -> Tensor | float:
        if self.relative_db is None:
            return math.pow(10, self.gain_db / 20)
        segment_length = round(self.segment_ms * _SAMPLE_RATE / 1000)
        masker_indices = onset * _HOP_LENGTH + torch.arange(segment_length, device=speech.device)
        masker = F.pad(speech, (segment_length, 0)).gather(1, masker_indices)
        return compute_rms(masker) / compute_rms(burst) * math.pow(10, self.relative_db / 20)
