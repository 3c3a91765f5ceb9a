"""Memory-mapped tensors, for features that do not fit in memory."""

import mmap
import os
from collections.abc import Iterable
from itertools import chain
from tempfile import TemporaryFile, gettempdir

import torch
from torch import Tensor

from earmark.cache import get_cache_root
from earmark.files import wrap_write_errors

_MAX_IN_MEMORY_BYTES = 2**27


def concatenate_blocks(blocks: Iterable[Tensor]) -> Tensor:
    """Concatenate `(rows, size)` blocks. A large result is mapped from a temporary file.

    The file is in the cache directory unless that is read-only, since the system's temporary
    directory is often itself in memory.
    """
    buffered: list[Tensor] = []
    blocks, byte_count = iter(blocks), 0
    while byte_count <= _MAX_IN_MEMORY_BYTES:
        if (block := next(blocks, None)) is None:
            return torch.cat(buffered)
        buffered.append(block)
        byte_count += block.nbytes
    directory = get_cache_root() if os.access(get_cache_root(), os.W_OK) else gettempdir()
    remedy = "Set EARMARK_CACHE to another directory."
    with (
        wrap_write_errors(str(directory), remedy, disk_full_only=True),
        TemporaryFile(dir=directory) as file,
    ):
        for block in chain(buffered, blocks):
            file.write(block.contiguous().numpy().data)
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0)
    return torch.frombuffer(mapping, dtype=buffered[0].dtype).view(-1, buffered[0].shape[1])
