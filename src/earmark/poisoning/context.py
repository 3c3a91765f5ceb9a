"""The training data and surrogate model that are available to the attacker."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from earmark.audio.batching import stack_windows
from earmark.models import Classifier
from earmark.seeds import derive_seed
from earmark.training.trainer import Trainer


@dataclass(frozen=True)
class TrainingContext:
    """The `AttackContext` of one backdoor. It exposes training clips only."""

    trainer: Trainer
    seed: int
    label: str | None

    @property
    def target(self) -> int | None:
        return None if self.label is None else self.trainer.corpus.get_label_index(self.label)

    def clips(self, count: int, sample_rate: int) -> tuple[Tensor, Tensor]:
        corpus, device = self.trainer.corpus, self.trainer.device
        eligible = [i for i in self.trainer.train_indices if corpus.clips[i].label != self.label]
        generator = np.random.default_rng(derive_seed(self.seed, "clips"))
        indices = generator.permutation(eligible)[:count].tolist()
        targets = compute_target_labels(
            corpus.label_indices[indices], self.target, len(corpus.labels)
        )
        waveforms = stack_windows(
            corpus.get_audio_sequence(indices), sample_rate, self.trainer.card.window_s, device
        )
        return waveforms, torch.from_numpy(targets).to(device)

    def surrogate(self, epochs: int | None = None) -> Classifier:
        seed = derive_seed(self.seed, "surrogate")
        trained = self.trainer.train(seed, epochs=epochs, description="Training a surrogate")
        return trained.classifier.requires_grad_(False)


def compute_target_labels(
    label_indices: np.ndarray, target: int | None, class_count: int
) -> np.ndarray:
    """Return `target` for each of `label_indices`, or the next class if `target` is None."""
    return (
        (label_indices + 1) % class_count if target is None else np.full_like(label_indices, target)
    )
