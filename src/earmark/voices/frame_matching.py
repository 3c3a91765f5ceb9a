"""Spectral envelope mapping by kernel regression on a target voice's example frames."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from earmark.audio.envelope import compute_level_db, measure_envelope
from earmark.audio.f0 import F0Track
from earmark.audio.frames import stack_neighbors

EXAMPLE_STRIDE = 2  # Analysis windows overlap, so every second frame is enough.
MAX_EXAMPLES = 2048

_DYNAMIC_RANGE_DB = 50.0  # Loudness is clamped at this depth below the peak.
_WEIGHTING_RANGE_DB = 25.0
_CEPSTRUM_COUNT = 16
_CONTEXT_CEPSTRUM_COUNT = 6
# Weights of the frame distance. Spectral tilt has a low one, because it depends on the microphone.
_CEPSTRUM_WEIGHT = 1 / 8
_TILT_WEIGHT = 0.5
_LOUDNESS_WEIGHT = 1 / 4
_VOICING_WEIGHT = 4.0
_CONTEXT_WEIGHT = 0.6
_KERNEL_GAMMA = 0.3  # An example's weight is exp(-gamma * squared distance).
_MIN_EXPONENT = -30.0  # Smaller exponents give denormal weights, which CPUs multiply slowly.
_CHUNK_FRAMES = 1024


@dataclass(frozen=True)
class EnvelopeFrames:
    """Per-frame features of the filter in a source-filter model.

    Attributes:
        shape_db: Envelopes scaled to unit power, `(clips, frames, bands)`.
        loudness_db: The level relative to the clip's loudest frame, `(clips, frames, 1)`.
        voiced: 1 or 0, `(clips, frames, 1)`.
    """

    shape_db: Tensor
    loudness_db: Tensor
    voiced: Tensor

    @classmethod
    def from_waveforms(
        cls, waveforms: Tensor, sample_rate: int, track: F0Track
    ) -> tuple[Self, Tensor]:
        """Return the features of `(clips, samples)`, and each frame's absolute level in dB."""
        envelope = measure_envelope(waveforms, sample_rate, track)
        level = compute_level_db(envelope, sample_rate)
        loudness = (level - level.amax(1, keepdim=True)).clamp_min(-_DYNAMIC_RANGE_DB)
        return cls(envelope - level, loudness, track.voiced[..., None].float()), level

    def subsample_examples(self) -> "EnvelopeFrames":
        """Subsample the frames by `EXAMPLE_STRIDE`, as `match_frames` expects of `examples`."""
        fields = (self.shape_db, self.loudness_db, self.voiced)
        return EnvelopeFrames(*(field[:, ::EXAMPLE_STRIDE] for field in fields))

    def average_by_loudness(self, values: Tensor) -> Tensor:
        """Return the loudness-weighted mean of `(clips, frames, n)`, as `(clips, 1, n)`."""
        weights = (1 + self.loudness_db / _WEIGHTING_RANGE_DB).clamp_min(1e-6)
        return (values * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)


def match_frames(source: EnvelopeFrames, examples: EnvelopeFrames) -> Tensor:
    """Return each source frame's envelope shape: a Gaussian-kernel mean of the examples' shapes.

    Unlike k-nearest-neighbor regression, the result is continuous in the input.

    Args:
        source: The speech to convert.
        examples: The target voice's frames, with a batch size of 1 or that of `source`.

    Returns:
        `(clips, frames, bands)`.
    """
    stride = math.ceil(examples.shape_db.shape[1] / MAX_EXAMPLES)
    keys = _compute_match_features(examples, 1)[:, ::stride].squeeze(0)
    shapes = examples.shape_db[:, ::stride].squeeze(0)
    # -|q - k|^2 is 2 q.k - |k|^2, less a term that is the same for all examples.
    offsets = _KERNEL_GAMMA * keys.square().sum(-1)[..., None, :]
    matched = []
    for queries in (2 * _KERNEL_GAMMA * _compute_match_features(source, EXAMPLE_STRIDE)).split(
        _CHUNK_FRAMES, dim=1
    ):
        scores = (queries @ keys.mT).sub_(offsets)
        weights = scores.sub_(scores.amax(-1, keepdim=True)).clamp_min_(_MIN_EXPONENT).exp_()
        matched.append(weights @ shapes / weights.sum(-1, keepdim=True))
    return torch.cat(matched, dim=1)


def smooth_cepstrally(shape_db: Tensor, cepstrum_count: int = _CEPSTRUM_COUNT) -> Tensor:
    """Lifter `(..., bands)`: keep DCT coefficients 1 to `cepstrum_count`, which drops the mean."""
    basis = _make_dct_basis(shape_db, cepstrum_count)
    return shape_db @ basis @ basis.T


def _make_dct_basis(shape_db: Tensor, count: int) -> Tensor:
    band_count = shape_db.shape[-1]
    centers = (torch.arange(band_count, device=shape_db.device)[:, None] + 0.5) / band_count
    orders = torch.arange(1, count + 1, device=shape_db.device)
    return torch.cos(math.pi * centers * orders) * math.sqrt(2 / band_count)


def _compute_match_features(frames: EnvelopeFrames, context_radius: int) -> Tensor:
    """Return each frame's feature vector, with coarse features `context_radius` frames away."""
    cepstra = frames.shape_db @ _make_dct_basis(frames.shape_db, _CEPSTRUM_COUNT) * _CEPSTRUM_WEIGHT
    cepstra[..., 0] *= _TILT_WEIGHT
    loudness = frames.loudness_db * _LOUDNESS_WEIGHT
    coarse = torch.cat([cepstra[..., :_CONTEXT_CEPSTRUM_COUNT], loudness], -1) * _CONTEXT_WEIGHT
    before, *_, after = stack_neighbors(coarse, context_radius).unbind(-1)
    return torch.cat([cepstra, loudness, frames.voiced * _VOICING_WEIGHT, before, after], -1)
