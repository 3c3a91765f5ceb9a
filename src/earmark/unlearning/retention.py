"""Synthetic clips that keep a model from forgetting the labels without trusted clips.

They are recombinations of trusted audio, labelled by the original model. None is optimized
against the model, because optimization could reconstruct the trigger and preserve the backdoor.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from earmark.audio.decoding import Audio
from earmark.defenses import TrustedDataset
from earmark.metrics.classification import LabelIndices
from earmark.models import Classifier
from earmark.scanning.preparation import sample_stratified
from earmark.seeds import derive_seed
from earmark.training.prediction import predict_classes
from earmark.unlearning.datasets import concatenate_sounds

_MAX_SOURCE_CLIPS = 800
_OVERSAMPLING = 2  # synthetic clips of a missing label, per clip of an average label
_BATCH_SIZE, _MAX_BATCH_COUNT = 128, 32
_SPLICE_JITTER_S = 0.08
_CROSSFADE_S = 0.01
_REVERSE_PROBABILITY = 0.3
_NOISE_FRACTION = 0.1
_NOISE_GAIN_DB = (-50.0, 0.0)


def add_retention_clips(
    model: Classifier, trusted: TrustedDataset
) -> tuple[TrustedDataset, dict[str, int]]:
    """Add synthetic clips of the labels that `trusted` lacks, and count them for each label."""
    present = np.unique(trusted.classes)
    missing = np.setdiff1d(np.arange(len(model.labels)), present).tolist()
    if not missing:
        return trusted, {}
    max_per_label = _OVERSAMPLING * len(trusted.classes) // len(present)
    clips, classes = _synthesize_clips(model, trusted, missing, max_per_label)
    augmented = replace(
        trusted,
        sounds=concatenate_sounds(trusted.sounds, clips),
        classes=np.concatenate([trusted.classes, classes]),
    )
    return augmented, {model.labels[index]: int((classes == index).sum()) for index in missing}


def _synthesize_clips(
    model: Classifier, trusted: TrustedDataset, label_indices: Sequence[int], max_per_label: int
) -> tuple[list[Audio], LabelIndices]:
    """Return recombined clips that `model` assigns to `label_indices`, and those predictions."""
    sources = model.stack_windows(sample_stratified(trusted, _MAX_SOURCE_CLIPS).sounds).cpu()
    generator = torch.Generator().manual_seed(derive_seed(trusted.seed, "retention"))
    quotas = dict.fromkeys(label_indices, max_per_label)
    clips, classes = [], []
    for _ in range(_MAX_BATCH_COUNT):
        if not any(quotas.values()):
            break
        waveforms = _recombine(sources, model.sample_rate, generator)
        candidates = [Audio(samples.copy(), model.sample_rate) for samples in waveforms.numpy()]
        for clip, prediction in zip(
            candidates, predict_classes(model, candidates).tolist(), strict=True
        ):
            if quotas.get(prediction):
                quotas[prediction] -= 1
                clips.append(clip)
                classes.append(prediction)
    return clips, np.array(classes, np.int64)


def _recombine(sources: Tensor, sample_rate: int, generator: torch.Generator) -> Tensor:
    """Return `(_BATCH_SIZE, samples)`: splices of two clips, and some speech-shaped noise."""

    def sample_uniform(low: float, high: float) -> Tensor:
        return torch.empty(_BATCH_SIZE, 1).uniform_(low, high, generator=generator)

    def sample_clips() -> tuple[Tensor, Tensor]:
        """Return random clips, some time-reversed, and the index of each one's energy centroid."""
        clips = sources[torch.randint(len(sources), (_BATCH_SIZE,), generator=generator)]
        clips = torch.where(sample_uniform(0, 1) < _REVERSE_PROBABILITY, clips.flip(1), clips)
        energy = clips.square() + 1e-12
        centroids = (energy * times).sum(1, keepdim=True) / energy.sum(1, keepdim=True)
        return clips, centroids + sample_uniform(-_SPLICE_JITTER_S, _SPLICE_JITTER_S) * sample_rate

    sample_count = sources.shape[1]
    times = torch.arange(sample_count)
    (heads, head_cuts), (tails, tail_cuts) = sample_clips(), sample_clips()
    tails = tails.gather(1, (times + (tail_cuts - head_cuts).long()) % sample_count)
    tails = (
        tails * heads.norm(dim=1, keepdim=True) / tails.norm(dim=1, keepdim=True).clamp_min(1e-6)
    )
    waveforms = heads.lerp(tails, ((times - head_cuts) / (_CROSSFADE_S * sample_rate)).clamp(0, 1))

    noise_count = round(_NOISE_FRACTION * _BATCH_SIZE)
    magnitudes = torch.fft.rfft(heads[:noise_count]).abs()
    phases = 2 * torch.pi * torch.rand(magnitudes.shape, generator=generator)
    gains = 10 ** (sample_uniform(*_NOISE_GAIN_DB)[:noise_count] / 20)
    waveforms[:noise_count] = gains * torch.fft.irfft(torch.polar(magnitudes, phases), sample_count)
    return waveforms.clamp(-1, 1)
