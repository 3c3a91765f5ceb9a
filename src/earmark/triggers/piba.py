"""An approximation of the position-independent backdoor attack (Shi et al., 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from earmark.audio.mixing import tile_at_random_offsets
from earmark.audio.synthesis import synthesize_environmental_sounds
from earmark.registry import check_range
from earmark.triggers.fitted import TRIGGER_SAMPLE_RATE, OptimizedAdditiveTrigger


@dataclass(frozen=True, kw_only=True)
class PIBA(OptimizedAdditiveTrigger):
    """Adds a short birdsong-like perturbation, optimized to work at any offset.

    Attributes:
        length_ms: The perturbation's duration.
        peak: Its maximum amplitude, independent of the speech level.
        likeness: The weight in the loss of the squared L2 distance from the birdsong template,
            normalized by the template's energy.
    """

    steps: int = 600
    batch: int = 32
    step_size: float = 1e-3
    length_ms: float = 180.0
    peak: float = 0.05
    likeness: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, length_ms=(10, 1000), likeness=(0, 1e6))

    @cached_property
    def _birdsong(self) -> Tensor:
        template = synthesize_environmental_sounds()["birdsong"][
            : round(self.length_ms * TRIGGER_SAMPLE_RATE / 1000)
        ]
        return template * (self.peak / template.abs().max())

    def initialize_perturbation(self) -> Tensor:
        return self._birdsong.clone()

    def compute_loss(self, logits: Tensor, target_labels: Tensor, perturbation: Tensor) -> Tensor:
        template = self._birdsong.to(perturbation.device)
        distance = torch.dist(perturbation, template).square() / template.square().sum()
        return super().compute_loss(logits, target_labels, perturbation) + self.likeness * distance

    def mix_perturbation(
        self, speech: Tensor, perturbation: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        return speech + tile_at_random_offsets(
            perturbation, speech.shape[1], TRIGGER_SAMPLE_RATE, seeds
        )
