"""Tiling of a short waveform across clips of any length."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.seeds import derive_seed


def repeat_to_length(waveforms: Tensor, length: int) -> Tensor:
    """Repeat `(..., period)` end to end, and cut it to `(..., length)`."""
    return waveforms.tile(-(-length // waveforms.shape[-1]))[..., :length]


def tile_at_random_offsets(
    waveform: Tensor, length: int, period: int, seeds: Sequence[int]
) -> Tensor:
    """Place `waveform` at a seeded random offset, and again every `period` samples.

    Args:
        waveform: `(samples,)`, at most a period long. It is cut only where a clip ends.
        length: The clips' length.
        period: The distance between repeats.
        seeds: One for each clip.

    Returns:
        `(clips, length)`, silent between the repeats.
    """
    span = min(length, period)
    waveform = waveform[:span]
    max_offset = span - len(waveform)
    offsets = [derive_seed(seed, "offset") % (max_offset + 1) for seed in seeds]
    placed = torch.stack([F.pad(waveform, (offset, max_offset - offset)) for offset in offsets])
    return repeat_to_length(placed, length)
