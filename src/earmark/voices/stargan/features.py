"""The networks' input and output features, with one frame per 20 ms.

A frame holds the envelope shape, loudness, F0 and voicing. Levels are in the unit of the paper's
normalized mel spectrogram, so that its loss weights apply.
"""

import math
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.audio.envelope import BAND_COUNT, compute_level_db
from earmark.audio.frames import FRAME_SECONDS, interpolate_at, smooth_frames
from earmark.voices.rendering import SourceFilterAnalysis

SAMPLE_RATE = 16_000  # The lowest sample rate that has every band.
STRIDE = 2
FEATURE_HOP_SECONDS = STRIDE * FRAME_SECONDS
FEATURE_SIZE = BAND_COUNT + 3
UNIT_DB = 40 / math.log(10)
REFERENCE_HZ = 150.0

_BASELINE_TILT_DB = (8.0, -40.0)  # Typical speech, at the lowest and highest band.
_MIN_SHAPE_DB = -35.0  # Relative to the baseline tilt: a floor for bands that a codec removed.
_WEIGHTING_RANGE_DB = 35.0  # Frames this far below the peak get the minimum weight.


class SpeechFeatures(NamedTuple):
    """Features as `(clips, frames, n)` tensors, where `n` is 1 except for `shape`.

    Attributes:
        shape: The spectral shape: the unit-power envelope minus the baseline tilt, in `UNIT_DB`.
        loudness: The level relative to the clip's loudest frame, in `UNIT_DB`.
        pitch: The F0, in octaves above `REFERENCE_HZ`.
        voiced: The voicing, from 0 to 1.
    """

    shape: Tensor
    loudness: Tensor
    pitch: Tensor
    voiced: Tensor

    @classmethod
    def from_analysis(cls, analysis: SourceFilterAnalysis) -> Self:
        """Convert `analysis`. Bands above its Nyquist frequency follow the baseline tilt."""
        frames = analysis.frames
        band_count = frames.shape_db.shape[-1]
        shape_db = (frames.shape_db - _make_tilt_db(frames.shape_db)[:band_count]).clamp_min(
            _MIN_SHAPE_DB
        )
        shape_db = F.pad(shape_db, (0, BAND_COUNT - band_count), "replicate")
        pitch = (analysis.track.hz[..., None] / REFERENCE_HZ).log2()
        columns = [shape_db / UNIT_DB, frames.loudness_db / UNIT_DB, pitch, frames.voiced]
        return cls.from_tensor(smooth_frames(torch.cat(columns, -1), 1)[:, ::STRIDE])

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        """Invert `to_tensor`."""
        return cls(*tensor.split([BAND_COUNT, 1, 1, 1], -1))

    def to_tensor(self) -> Tensor:
        """Return `(clips, frames, FEATURE_SIZE)`."""
        return torch.cat(self, -1)

    @property
    def shape_db(self) -> Tensor:
        return self.shape * UNIT_DB + _make_tilt_db(self.shape)

    @property
    def envelope(self) -> Tensor:
        """The equivalent of the paper's mel spectrogram."""
        return self.shape + self.loudness

    @property
    def hz(self) -> Tensor:
        return REFERENCE_HZ * self.pitch.exp2()

    def average_by_loudness(self, values: Tensor) -> Tensor:
        """Return the loudness-weighted mean of `(clips, frames, n)`, as `(clips, 1, n)`."""
        return _compute_weighted_mean(
            values, (1 + self.loudness.detach() * (UNIT_DB / _WEIGHTING_RANGE_DB)).clamp_min(0.02)
        )

    def average_by_voicing(self, values: Tensor) -> Tensor:
        """Return the voicing-weighted mean of `(clips, frames, n)`, as `(clips, 1, n)`."""
        return _compute_weighted_mean(values, self.voiced + 1e-4)

    def add_to_envelope(self, change: Tensor) -> Self:
        """Add `change` to the envelope, moving the resulting gain from `shape` to `loudness`."""
        changed = self._replace(shape=self.shape + change)
        before, after = (
            compute_level_db(features.shape_db, SAMPLE_RATE) for features in (self, changed)
        )
        gain = (after - before) / UNIT_DB
        return changed._replace(shape=changed.shape - gain, loudness=self.loudness + gain)


def upsample_features(values: Tensor, frame_count: int) -> Tensor:
    """Interpolate `(clips, frames, n)` to the 10 ms grid, `(clips, frame_count, n)`."""
    return interpolate_at(values.mT, torch.arange(frame_count, device=values.device) / STRIDE).mT


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)


def _make_tilt_db(like: Tensor) -> Tensor:
    return torch.linspace(*_BASELINE_TILT_DB, BAND_COUNT, device=like.device)
