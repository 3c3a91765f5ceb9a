"""FlowMur: a clean-label attack with an optimized, SNR-scaled perturbation (Lan et al., 2024)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from earmark.audio.levels import compute_rms
from earmark.audio.mixing import tile_at_random_offsets
from earmark.registry import check_range
from earmark.triggers.base import Trigger
from earmark.triggers.fitted import TRIGGER_SAMPLE_RATE, OptimizedAdditiveTrigger


@dataclass(frozen=True, kw_only=True)
class FlowMur(OptimizedAdditiveTrigger):
    """Adds an optimized perturbation at a random offset and a high SNR. For clean-label plans.

    Attributes:
        length_ms: The perturbation's duration.
        peak: Its maximum amplitude before scaling.
        snr_db: The ratio of the speech's energy to the scaled perturbation's.
        scaled: Whether the perturbation is scaled to `snr_db`. If False, it is averaged with the
            speech unscaled, which is much louder.
        scaled_at_test: The value of `scaled` for test clips; False in the authors' code.
    """

    steps: int = 600
    batch: int = 32
    step_size: float = 1e-2
    length_ms: float = 500.0
    peak: float = 0.2
    snr_db: float = 30.0
    scaled: bool = True
    scaled_at_test: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, length_ms=(10, 1000), snr_db=(-20, 80))

    def initialize_perturbation(self) -> Tensor:
        return torch.full((round(self.length_ms * TRIGGER_SAMPLE_RATE / 1000),), self.peak / 2)

    def for_testing(self) -> Self:
        return replace(self, scaled=self.scaled_at_test)

    def carrier(self) -> Trigger | None:
        return None if self.scaled else _HalfGain()

    def mix_for_optimization(
        self, speech: Tensor, perturbation: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        tiled = tile_at_random_offsets(perturbation, speech.shape[1], TRIGGER_SAMPLE_RATE, seeds)
        gain = self._compute_gain(speech, tiled)
        return (speech + gain * tiled) / (1 + gain)

    def mix_perturbation(
        self, speech: Tensor, perturbation: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        tiled = tile_at_random_offsets(perturbation, speech.shape[1], TRIGGER_SAMPLE_RATE, seeds)
        if self.scaled:
            return speech + self._compute_gain(speech, tiled) * tiled
        return (speech + tiled) / 2

    def _compute_gain(self, speech: Tensor, tiled: Tensor) -> Tensor:
        return compute_rms(speech) / compute_rms(tiled) * math.pow(10, -self.snr_db / 20)


@dataclass(frozen=True, kw_only=True)
class _HalfGain(Trigger):
    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        return waveforms / 2
