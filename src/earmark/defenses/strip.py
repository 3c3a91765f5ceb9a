"""STRIP (Gao et al., 2019): test-time trigger detection by the entropy of perturbed inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from earmark.audio.decoding import Audio
from earmark.defenses.input_checks import InputCheck
from earmark.defenses.repairs import TrustedDataset
from earmark.devices import get_batch_size
from earmark.models import Classifier
from earmark.progress import track_batches
from earmark.registry import check_range


@dataclass(frozen=True, kw_only=True)
class STRIP(InputCheck):
    """Superimposes clean clips on an input, and scores it by negative mean prediction entropy.

    Attributes:
        overlays: The number of trusted clips to superimpose, one at a time.
        weight: The gain applied to each superimposed clip.
    """

    overlays: int = 100
    weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, overlays=(1, 10_000), weight=(0.001, 1000))

    @torch.no_grad()
    def score(
        self, model: Classifier, trusted: TrustedDataset, sounds: Sequence[Audio]
    ) -> ArrayLike:
        indices = np.random.default_rng(trusted.seed).permutation(len(trusted.sounds))[
            : self.overlays
        ]
        overlays = self.weight * model.stack_windows(
            [trusted.sounds[index] for index in indices.tolist()]
        )
        scores: list[float] = []
        for batch in track_batches(sounds, 4 * get_batch_size(model.device), "STRIP"):
            clips = model.stack_windows(batch)
            logits = torch.stack([model((clips + overlay).clamp_(-1, 1)) for overlay in overlays])
            probabilities = logits.cpu().double().softmax(2)
            scores += (-torch.special.entr(probabilities).sum(2).mean(0)).tolist()
        return scores
