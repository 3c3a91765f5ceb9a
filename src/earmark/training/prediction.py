"""Batched inference: features, logits, embeddings and predicted classes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.audio.decoding import Audio
from earmark.devices import get_batch_size, map_parallel
from earmark.errors import EarmarkError
from earmark.models import Classifier
from earmark.progress import track_batches


@torch.no_grad()
def iterate_feature_batches(
    classifier: Classifier, audio_clips: Sequence[Audio]
) -> Iterator[Tensor]:
    """Yield float16 `(clips, frames, channels)`, the layout that the training loop indexes."""
    if not len(audio_clips):
        raise EarmarkError("There are no clips to train on.")

    def extract_batch(batch: Sequence[Audio]) -> Tensor:
        return classifier.feature_extractor(classifier.stack_windows(batch)).mT.half().contiguous()

    device = classifier.device
    yield from map_parallel(
        extract_batch, track_batches(audio_clips, 2 * get_batch_size(device), "Features"), device
    )


def extract_features(classifier: Classifier, audio_clips: Sequence[Audio]) -> Tensor:
    """Return `(clips, channels, frames)` as float16 on the classifier's device, to train on."""
    features, offset = torch.empty(0), 0
    for batch in iterate_feature_batches(classifier, audio_clips):
        if not offset:
            features = batch.new_empty(len(audio_clips), *batch.shape[1:])
        features[offset : offset + len(batch)] = batch
        offset += len(batch)
    return features.mT


def logits_of(classifier: Classifier, audio_clips: Sequence[Audio]) -> Tensor:
    """Return the logits `(clips, classes)` on the CPU."""
    return _map_batches(classifier, audio_clips, classifier)


def extract_embeddings(classifier: Classifier, audio_clips: Sequence[Audio]) -> Tensor:
    """Return the penultimate-layer embeddings, `(clips, units)`, on the CPU."""
    return _map_batches(
        classifier,
        audio_clips,
        lambda batch: classifier.compute_embeddings(classifier.feature_extractor(batch)),
    )


def predict_classes(classifier: Classifier, audio_clips: Sequence[Audio]) -> NDArray[np.int64]:
    """Return each clip's predicted index into `classifier.labels`."""
    return logits_of(classifier, audio_clips).argmax(1).numpy()


@torch.no_grad()
def _map_batches(
    classifier: Classifier, audio_clips: Sequence[Audio], compute: Callable[[Tensor], Tensor]
) -> Tensor:
    classifier.eval()
    batches = track_batches(audio_clips, 4 * get_batch_size(classifier.device), "Predicting")
    outputs = torch.cat(
        [compute(classifier.stack_windows(batch)).float().cpu() for batch in batches]
    )
    if outputs.isnan().any():
        raise EarmarkError("The model's outputs contain NaN, so it cannot be evaluated.")
    return outputs
