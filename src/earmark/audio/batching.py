"""Collation of audio clips of any sample rate and length into uniform batches."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from earmark.audio.decoding import Audio, Samples
from earmark.audio.indexing import group_indices
from earmark.audio.resampling import fix_length, resample

CPU = torch.device("cpu")


def find_loudest_window(samples: Samples, length: int) -> Samples:
    """Return the `length` samples that hold the most energy, or all of a shorter clip."""
    if len(samples) <= length:
        return samples
    energy = np.concatenate([[0], np.cumsum(np.square(samples, dtype=np.float64))])
    window_energy = energy[length:] - energy[:-length]
    # Many windows hold a short word about equally well, so take the middle one.
    is_near_max = window_energy >= 0.99 * window_energy.max()
    best = int(window_energy.argmax())
    first = best + 1 - int(np.argmin(np.append(is_near_max[best::-1], False)))
    last = best - 1 + int(np.argmin(np.append(is_near_max[best:], False)))
    start = (first + last) // 2
    return samples[start : start + length]


def stack_windows(
    audio_clips: Sequence[Audio], sample_rate: int, window_s: float, device: torch.device = CPU
) -> Tensor:
    """Stack as `(clips, samples)`, cropping to the loudest window or padding with zeros."""
    audio_clips, length = list(audio_clips), round(window_s * sample_rate)
    stacked = torch.empty(len(audio_clips), length, device=device)
    for source_rate, indices in group_indices(audio.sample_rate for audio in audio_clips).items():
        native = np.zeros((len(indices), round(window_s * source_rate)), np.float32)
        for padded, index in zip(native, indices, strict=True):
            window = find_loudest_window(audio_clips[index].samples, len(padded))
            padded[: len(window)] = window
        group = fix_length(
            resample(torch.from_numpy(native).to(device), source_rate, sample_rate), length
        )
        if len(indices) == len(audio_clips):
            return group
        stacked[indices] = group
    return stacked


def apply_batched_effect(
    audio_clips: Sequence[Audio],
    effect: Callable[[Tensor, int, list[int]], Tensor],
    device: torch.device = CPU,
) -> list[Audio]:
    """Apply a batched effect to uncropped clips, grouped by sample rate and length.

    Args:
        audio_clips: The input clips.
        effect: Takes `(clips, samples)`, their sample rate and their indices in `audio_clips`.
        device: Where the effect runs.
    """
    audio_clips = list(audio_clips)
    outputs = audio_clips.copy()
    for (source_rate, _), indices in group_indices(
        (audio.sample_rate, len(audio.samples)) for audio in audio_clips
    ).items():
        batch = torch.from_numpy(np.stack([audio_clips[index].samples for index in indices])).to(
            device
        )
        for index, samples in zip(
            indices, effect(batch, source_rate, indices).cpu().numpy(), strict=True
        ):
            outputs[index] = Audio(samples, source_rate)
    return outputs


def resample_clips(audio_clips: Sequence[Audio], sample_rate: int) -> list[Audio]:
    """Resample each clip to `sample_rate`, without cropping."""
    outputs = apply_batched_effect(
        audio_clips, lambda batch, source_rate, _: resample(batch, source_rate, sample_rate)
    )
    return [Audio(audio.samples, sample_rate) for audio in outputs]
