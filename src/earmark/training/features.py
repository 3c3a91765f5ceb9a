"""Memory-mapped training features, for corpora larger than device or host memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.audio.decoding import Audio
from earmark.cache import get_or_build
from earmark.devices import get_batch_size, has_free_memory
from earmark.models import Classifier
from earmark.training.prediction import extract_features, iterate_feature_batches


@dataclass(frozen=True, eq=False)
class StoredFeatures:
    """Features memory-mapped from the cache, which any number of models and processes share.

    Attributes:
        stored: `(clips, frames, channels)`, read-only.
        replacements: The features that override some clips of `stored`.
        replacement_indices: Each clip's index in `replacements`, or -1.
    """

    stored: NDArray[np.float16]
    replacements: NDArray[np.float16]
    replacement_indices: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.stored)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Clips, channels and frames, as for a tensor of features."""
        clips, frames, channels = self.stored.shape
        return clips, channels, frames

    def read_batch(self, indices: Tensor) -> Tensor:
        """Read the clips at `indices` as `(clips, frames, channels)`, on the CPU."""
        batch = self.stored.take(indices.numpy(), axis=0)
        sources = self.replacement_indices[indices.numpy()]
        batch[sources >= 0] = self.replacements[sources[sources >= 0]]
        return torch.from_numpy(batch)

    def replace_clips(
        self, indices: Sequence[int], classifier: Classifier, audio_clips: Sequence[Audio]
    ) -> "StoredFeatures":
        """Return the stored features, with those of `audio_clips` at `indices`."""
        replacement_indices = np.full(len(self), -1)
        replacement_indices[indices] = np.arange(len(indices))
        return StoredFeatures(
            self.stored,
            extract_features(classifier, audio_clips).mT.cpu().numpy(),
            replacement_indices,
        )

    def preload_to_device(self, device: torch.device) -> "StoredFeatures | Tensor":
        """Return a copy on `device` if it has enough free memory, or else `self`."""
        if not has_free_memory(device, self.stored.nbytes):
            return self
        features = torch.empty(self.stored.shape, dtype=torch.float16, device=device)
        batch_size = get_batch_size(device)
        for batch, indices in zip(
            features.split(batch_size), torch.arange(len(self)).split(batch_size), strict=True
        ):
            batch.copy_(self.read_batch(indices))
        return features.mT


def load_or_extract_features(
    key: str, classifier: Classifier, audio_clips: Sequence[Audio]
) -> StoredFeatures:
    """Return the features of `audio_clips`, computing them only if the cache lacks `key`."""

    def write_entry(directory: Path) -> None:
        with (directory / "features.f16").open("wb") as file:
            for batch in iterate_feature_batches(classifier, audio_clips):
                file.write(batch.cpu().numpy().data)
        np.save(directory / "shape.npy", (len(audio_clips), *batch.shape[1:]))

    def read_entry(directory: Path) -> StoredFeatures:
        shape = tuple(np.load(directory / "shape.npy").tolist())
        stored = np.asarray(np.memmap(directory / "features.f16", np.float16, "r", shape=shape))
        return StoredFeatures(stored, stored[:0], np.full(len(stored), -1))

    return get_or_build("features", key, write_entry, read_entry)
