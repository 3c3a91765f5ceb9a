"""Checkpoints, from which an interrupted training run resumes."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from earmark import cache
from earmark.errors import EarmarkError

SAVE_INTERVAL_S = 60.0

_CACHE_KIND = "checkpoints"
_TENSORS_FILENAME, _PROGRESS_FILENAME = "state.safetensors", "progress.json"


class Checkpoint:
    """The latest state of one training run, saved in the cache every `SAVE_INTERVAL_S`.

    Processes that train the same model share the entry. Writes are atomic, and resuming from any
    saved state gives the same final weights.

    Args:
        key: A `compute_content_key` of every input of the training run.
    """

    def __init__(self, key: str) -> None:
        self._key, self._last_save_time = key, time.monotonic()

    @property
    def is_due(self) -> bool:
        """Whether `SAVE_INTERVAL_S` has passed since construction or the last save."""
        return time.monotonic() - self._last_save_time >= SAVE_INTERVAL_S

    def save(self, tensors: Mapping[str, Tensor], progress: Any) -> None:
        """Save `tensors`, and any JSON-serializable `progress`."""
        cpu_tensors = {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }

        def write_entry(directory: Path) -> None:
            (directory / _TENSORS_FILENAME).write_bytes(save(cpu_tensors))
            (directory / _PROGRESS_FILENAME).write_text(json.dumps(progress), "utf-8")

        with suppress(OSError, EarmarkError):  # a full disk need not end the training
            cache.put_entry(_CACHE_KIND, self._key, write_entry)
        self._last_save_time = time.monotonic()

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> Any:
        """Fill `tensors` in place and return the progress, or None if no intact entry exists."""

        def read_entry(directory: Path) -> tuple[dict[str, Tensor], Any]:
            progress = json.loads((directory / _PROGRESS_FILENAME).read_bytes())
            return load((directory / _TENSORS_FILENAME).read_bytes()), progress

        if (saved := cache.get_entry(_CACHE_KIND, self._key, read_entry)) is None:
            return None
        for name, tensor in tensors.items():
            tensor.copy_(saved[0][name])
        return saved[1]

    def remove(self) -> None:
        """Delete the entry."""
        cache.delete_entry(_CACHE_KIND, self._key)
