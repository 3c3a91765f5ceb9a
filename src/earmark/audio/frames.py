"""The 10 ms frame grid that pitch tracking, envelopes and their resynthesis share."""

import torch
from torch import Tensor

FRAME_SECONDS = 0.01


def get_hop_length(sample_rate: int) -> int:
    """Return the distance between frames. Frame `i` is centered on sample `i * hop`."""
    return round(FRAME_SECONDS * sample_rate)


def interpolate_at(values: Tensor, positions: Tensor) -> Tensor:
    """Interpolate `(..., n)` linearly at fractional indices `(..., m)`, clamped at both ends."""
    last = values.shape[-1] - 1
    positions = positions.clamp(0, last)
    left = positions.long().expand(*values.shape[:-1], -1)
    slopes = values.diff(append=values[..., -1:])
    return values.gather(-1, left).addcmul(slopes.gather(-1, left), positions.frac().to(values))


def upsample_frames(values: Tensor, sample_rate: int, sample_count: int) -> Tensor:
    """Linearly interpolate `(clips, frames)` to `(clips, sample_count)`."""
    hop = get_hop_length(sample_rate)
    ramp = torch.arange(hop, device=values.device) / hop
    slopes = values.diff(append=values[:, -1:])
    return values[..., None].addcmul(slopes[..., None], ramp).flatten(1)[:, :sample_count]


def stack_neighbors(values: Tensor, radius: int) -> Tensor:
    """Stack each frame of `(clips, frames, ...)` with `radius` on each side, in a new last axis.

    The first and last frames are replicated as padding.
    """
    frames = values.shape[1]
    index = torch.arange(-radius, frames + radius, device=values.device).clamp(0, frames - 1)
    return values[:, index].unfold(1, 2 * radius + 1, 1)


def smooth_frames(values: Tensor, radius: int) -> Tensor:
    """Average `(clips, frames, ...)` over `radius` frames on either side, with Hann weights."""
    weights = torch.hann_window(2 * radius + 2)[1:] / (radius + 1)
    shifted = stack_neighbors(values, radius).unbind(-1)
    return sum((w * v for w, v in zip(weights.tolist(), shifted, strict=True)), 0 * values)
