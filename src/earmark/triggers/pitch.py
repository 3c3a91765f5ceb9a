"""The pitch-only trigger."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from earmark.audio.pitch import shift_pitch
from earmark.registry import check_range
from earmark.triggers.base import Trigger


@dataclass(frozen=True, kw_only=True)
class Pitch(Trigger):
    """Shifts the pitch and the formants: PBSM without its tone burst.

    Attributes:
        semitones: The shift; a negative value lowers the pitch.
    """

    sample_rate = 16_000
    _threaded = True

    semitones: float = 5.0

    def __post_init__(self) -> None:
        check_range(self, semitones=(-24, 24))

    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        return shift_pitch(waveforms, self.semitones) if self.semitones else waveforms
