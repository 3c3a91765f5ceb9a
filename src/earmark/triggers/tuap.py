"""A targeted universal adversarial perturbation (Zhao et al., 2020), as Cai et al. use it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.audio.mixing import repeat_to_length
from earmark.triggers.fitted import TRIGGER_SAMPLE_RATE, OptimizedAdditiveTrigger


@dataclass(frozen=True, kw_only=True)
class TUAP(OptimizedAdditiveTrigger):
    """Adds a low-amplitude targeted universal adversarial perturbation. For clean-label plans.

    Attributes:
        peak: The perturbation's L-infinity bound, independent of the speech level.
    """

    steps: int = 600
    batch: int = 32
    step_size: float = 4e-4
    peak: float = 0.008

    def initialize_perturbation(self) -> Tensor:
        return torch.zeros(TRIGGER_SAMPLE_RATE)

    def compute_loss(self, logits: Tensor, target_labels: Tensor, perturbation: Tensor) -> Tensor:
        return F.cross_entropy(logits, target_labels) - F.cross_entropy(logits, logits.argmax(1))

    def build_optimizer(self, perturbation: Tensor) -> torch.optim.Optimizer:
        # With both betas at 0, Adam is sign gradient descent.
        return torch.optim.Adam([perturbation], self.step_size, betas=(0.0, 0.0), eps=1e-20)

    def mix_perturbation(
        self, speech: Tensor, perturbation: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        return speech + repeat_to_length(perturbation, speech.shape[1])
