"""Feature extraction for the windows of clips of any sample rate and length, with a cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from earmark.audio.batching import CPU
from earmark.audio.decoding import Audio
from earmark.audio.indexing import group_indices
from earmark.auditing.features import compute_features
from earmark.auditing.memmap import concatenate_blocks
from earmark.auditing.segmentation import compute_window_spans
from earmark.cache import compute_content_key, get_or_build, get_package_key
from earmark.devices import get_batch_size, map_parallel
from earmark.models.whisper import WhisperEncoder
from earmark.progress import track_progress

_SHARD_SIZE = 256
_CACHE_FILE_NAME = "descriptions.safetensors"


@dataclass(frozen=True)
class WindowFeatures:
    """The features of some clips, with one row for each window. Every clip has at least one.

    Attributes:
        clip_indices: The window's clip, in ascending order.
        times_s: Its start and end in that clip, `(windows, 2)`.
        acoustic_features: The features in which triggers are searched, `(windows, size)`, float16.
        content_features: The features that predict the keyword, in the same form.
    """

    clip_indices: Tensor
    times_s: Tensor
    acoustic_features: Tensor
    content_features: Tensor


def describe(
    sounds: Sequence[Audio], whisper: WhisperEncoder | None = None, device: torch.device = CPU
) -> WindowFeatures:
    """Extract the features of every window of `sounds`. Results are cached by content."""
    features, _ = extract_features(len(sounds), lambda index: [sounds[index]], whisper, device)
    return features


def extract_features(
    clip_count: int,
    read_signals: Callable[[int], Sequence[Audio]],
    whisper: WhisperEncoder | None,
    device: torch.device,
) -> tuple[WindowFeatures, Tensor]:
    """Extract the features of clips that have one or more signals, such as channels.

    The windows of all of a clip's signals have the same index in `WindowFeatures.clip_indices`.

    Returns:
        The features, and each window's index in the result of `read_signals(clip_index)`.
    """
    key_parts = get_package_key(), device.type, whisper and whisper.compute_cache_key()
    whisper = whisper and whisper.to(device)
    locations: list[tuple[int, int, float, float]] = []

    def iterate_windows() -> Iterator[Audio]:
        for clip_index in track_progress(range(clip_count), "Extracting features"):
            signals = read_signals(clip_index)
            for signal_index, start, end in _locate_windows(signals):
                samples, sample_rate = (
                    signals[signal_index].samples,
                    signals[signal_index].sample_rate,
                )
                locations.append((clip_index, signal_index, start / sample_rate, end / sample_rate))
                yield Audio(samples[start:end], sample_rate)

    windows = iterate_windows()
    pending = iter(lambda: list(islice(windows, _SHARD_SIZE)), [])
    shards = map_parallel(
        lambda shard: _load_or_compute_shard(shard, key_parts, whisper, device), pending, device
    )
    with closing(shards):
        first = next(shards)
        joined = concatenate_blocks(
            torch.cat([s["acoustic"], s["content"]], 1) for s in chain([first], shards)
        )
    table = torch.tensor(locations, dtype=torch.float64)
    acoustic, content = joined.tensor_split([first["acoustic"].shape[1]], 1)
    return WindowFeatures(table[:, 0].long(), table[:, 2:], acoustic, content), table[:, 1].long()


def _locate_windows(signals: Sequence[Audio]) -> list[tuple[int, int, int]]:
    """Return `(signal_index, start, end)` for each window. An all-zero clip has one window."""
    locations = [
        (signal_index, *span)
        for signal_index, signal in enumerate(signals)
        for span in compute_window_spans(signal)
    ]
    return locations or [(0, 0, min(len(signals[0].samples), signals[0].sample_rate))]


def _load_or_compute_shard(
    shard: list[Audio], key_parts: object, whisper: WhisperEncoder | None, device: torch.device
) -> dict[str, Tensor]:
    def build_entry(directory: Path) -> None:
        (directory / _CACHE_FILE_NAME).write_bytes(
            safetensors.torch.save(_compute_shard(shard, whisper, device))
        )

    def read_entry(directory: Path) -> dict[str, Tensor]:
        return safetensors.torch.load((directory / _CACHE_FILE_NAME).read_bytes())

    audio = (part for s in shard for part in (s.sample_rate, np.ascontiguousarray(s.samples).data))
    return get_or_build(
        "descriptions", compute_content_key(key_parts, *audio), build_entry, read_entry
    )


@torch.no_grad()
def _compute_shard(
    windows: list[Audio], whisper: WhisperEncoder | None, device: torch.device
) -> dict[str, Tensor]:
    # Padding depends on the window alone, so that its features never depend on its batch.
    shapes = ((w.sample_rate, max(2, math.ceil(2 * w.duration_s - 1e-6))) for w in windows)
    order, parts = [], []
    for (sample_rate, half_seconds), indices in group_indices(shapes).items():
        batch_size = max(1, 4 * get_batch_size(device) // half_seconds)
        for batch in (
            indices[start : start + batch_size] for start in range(0, len(indices), batch_size)
        ):
            waveforms = np.zeros(
                (len(batch), math.ceil(half_seconds * sample_rate / 2)), np.float32
            )
            for waveform, index in zip(waveforms, batch, strict=True):
                waveform[: len(windows[index].samples)] = windows[index].samples[: len(waveform)]
            durations_s = torch.tensor(
                [windows[index].duration_s for index in batch], device=device
            )
            parts.append(
                compute_features(
                    torch.from_numpy(waveforms).to(device), sample_rate, durations_s, whisper
                )
            )
            order += batch
    inverse_order = torch.tensor(order).argsort()
    acoustic, content = (torch.cat(part).cpu()[inverse_order] for part in zip(*parts, strict=True))
    # A floating-point file may hold samples so large that their powers overflow.
    return {
        "acoustic": acoustic.half().nan_to_num(0, 0, 0),
        "content": content.half().nan_to_num(0, 0, 0),
    }
