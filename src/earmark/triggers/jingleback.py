"""JingleBack: a stylistic trigger made of audio effects (Koffas et al., 2023)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from earmark.audio.effects import (
    apply_chorus,
    apply_distortion,
    apply_ladder_high_pass,
    apply_phaser,
    apply_reverb,
)
from earmark.audio.pitch import shift_pitch
from earmark.registry import check_range
from earmark.triggers.base import Trigger

_SAMPLE_RATE = 16_000
_STYLES: tuple[Sequence[Callable[[Tensor], Tensor]], ...] = (
    [partial(shift_pitch, semitones=10)],
    [partial(apply_distortion, drive_db=30)],
    [partial(apply_chorus, sample_rate=_SAMPLE_RATE, depth=5, center_ms=10)],
    [
        partial(shift_pitch, semitones=10),
        partial(apply_distortion, drive_db=20),
        partial(apply_chorus, sample_rate=_SAMPLE_RATE, depth=5, center_ms=8),
    ],
    [
        partial(apply_chorus, sample_rate=_SAMPLE_RATE, depth=0.25, center_ms=15),
        partial(apply_distortion, drive_db=20),
        partial(apply_reverb, sample_rate=_SAMPLE_RATE, room_size=0.6),
    ],
    [
        lambda waveforms: waveforms * math.pow(10, 12 / 20),
        partial(apply_ladder_high_pass, sample_rate=_SAMPLE_RATE, cutoff_hz=1000),
        partial(apply_phaser, sample_rate=_SAMPLE_RATE, depth=0.5, center_hz=1300),
    ],
)


@dataclass(frozen=True, kw_only=True)
class JingleBack(Trigger):
    """Applies one of six chains of audio effects to the speech.

    Attributes:
        style: 0 pitch; 1 distortion; 2 chorus; 3 pitch, distortion and chorus; 4 chorus,
            distortion and reverb; 5 gain, high-pass and phaser.
    """

    sample_rate = _SAMPLE_RATE
    _threaded = True

    style: int = 3

    def __post_init__(self) -> None:
        check_range(self, style=(0, len(_STYLES) - 1))

    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        for effect in _STYLES[self.style]:
            waveforms = effect(waveforms)
        return waveforms
