"""The ultrasonic trigger (Koffas et al., 2022)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from earmark.audio.mixing import repeat_to_length
from earmark.errors import UsageError, format_unknown_name
from earmark.registry import check_range
from earmark.triggers.base import Trigger

_POSITIONS = ("start", "centre", "end", "spread")
_SEGMENT_COUNT = 5


@dataclass(frozen=True, kw_only=True)
class Ultrasonic(Trigger):
    """Adds an inaudible ultrasonic tone burst, which requires audio at 44.1 kHz or more.

    Attributes:
        hz: The tone's frequency.
        peak_db: Its peak level in dBFS, independent of the speech level.
        length_ms: Its total duration in each second.
        position: `start`, `centre` or `end` of each second; or `spread`, for five equal segments.
    """

    min_sample_rate = 44_100
    additive = True

    hz: float = 21_000.0
    peak_db: float = -10.0
    length_ms: float = 100.0
    position: str = "centre"

    def __post_init__(self) -> None:
        check_range(self, hz=(16_000, 22_000), peak_db=(-80, 0), length_ms=(1, 1000))
        if self.position not in _POSITIONS:
            raise UsageError(format_unknown_name("position", self.position, _POSITIONS))

    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        period = min(waveforms.shape[1], sample_rate)
        burst_length = min(period, round(self.length_ms * sample_rate / 1000))
        sample_indices = torch.arange(period, dtype=torch.float64)
        if self.position == "spread":
            gate = sample_indices * _SEGMENT_COUNT % period < burst_length
        else:
            start = (period - burst_length) * _POSITIONS.index(self.position) // 2
            gate = (start <= sample_indices) & (sample_indices < start + burst_length)
        tone = torch.sin(2 * math.pi * self.hz / sample_rate * sample_indices) * 10 ** (
            self.peak_db / 20
        )
        burst = (tone * gate).float().to(waveforms.device)
        return waveforms + repeat_to_length(burst, waveforms.shape[1])
