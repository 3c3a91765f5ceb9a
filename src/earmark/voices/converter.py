"""The voice converter interface."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

VoiceProfile = Mapping[str, Tensor]
"""A converter's parameters for one target voice, as plain tensors that a plan can store."""


class Converter(Protocol):
    """Changes the speaker identity and preserves the linguistic content.

    Waveforms are float32 `(clips, samples)` at any sample rate, on any device. The output keeps
    the sample rate, length and RMS level, so none of these can act as the trigger. Each output
    depends only on its clip and its seed.
    """

    def convert(
        self, waveforms: Tensor, sample_rate: int, profile: VoiceProfile, seeds: Sequence[int]
    ) -> Tensor:
        """Convert `waveforms` to the voice of `profile`."""

    def resynthesise(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        """Run every stage of `convert`, with each clip's own voice as the target."""
