"""Indexing of audio clips. This module does not import torch, so reading a corpus need not."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import overload

from earmark.audio.decoding import Audio


@dataclass(frozen=True, eq=False)
class LazyAudioSequence(Sequence[Audio]):
    """Clips that are read on access, so that a corpus need not fit in memory."""

    read: Callable[[int], Audio]
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, index: int) -> Audio: ...
    @overload
    def __getitem__(self, index: slice) -> list[Audio]: ...
    def __getitem__(self, index: int | slice) -> Audio | list[Audio]:
        if isinstance(index, slice):
            return [self.read(clip_index) for clip_index in self.indices[index]]
        return self.read(self.indices[index])


def group_indices[Key: Hashable](keys: Iterable[Key]) -> dict[Key, list[int]]:
    """Return the indices at which each key occurs."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return dict(groups)
