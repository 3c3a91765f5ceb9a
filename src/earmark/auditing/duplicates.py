"""Near-duplicate detection: windows that are one recording after a shift, a gain or a codec."""

from collections.abc import Iterator

import torch
from torch import Tensor

from earmark.audio.indexing import group_indices
from earmark.auditing.features import BAND_DEVIATIONS, BIN_LEVELS, MAX_LEVELS, MEAN_LEVELS
from earmark.auditing.whitening import BLOCK_SIZE

MAX_DISTANCE_DB = 1.2  # root mean square difference between the fingerprints of duplicates

# About 100 Hz to 3.7 kHz, which codecs and resampling to 8 kHz preserve.
_BANDS, _BINS = slice(3, 49), slice(4, 118)
_DYNAMIC_RANGE_DB = 40
_MAX_LEAF_SIZE = 1024
_TREE_COUNT = 8


def find_originals(acoustic_features: Tensor, label_indices: Tensor) -> Tensor:
    """Return the index of the window that each window duplicates, or else its own index.

    Only windows of one label are compared: a clip with a weak trigger and a new label is not a
    duplicate of its clean source. The cost is O(n log n) in the number of windows.

    Args:
        acoustic_features: `WindowFeatures.acoustic_features`, `(windows, size)`.
        label_indices: The label of each window.
    """
    originals = torch.arange(len(label_indices))
    generator = torch.Generator().manual_seed(0)
    for members in group_indices(label_indices.tolist()).values():
        indices = torch.tensor(members)
        blocks = (acoustic_features[block] for block in indices.split(BLOCK_SIZE))
        fingerprints = torch.cat([compute_fingerprints(block) for block in blocks])
        originals[indices] = indices[_cluster_fingerprints(fingerprints, generator)]
    return originals


def compute_fingerprints(acoustic_features: Tensor) -> Tensor:
    """Return spectral statistics over time, scaled so that Euclidean distance is an RMS in dB."""
    features = acoustic_features.float()
    parts = [
        _normalize_levels(features[:, MEAN_LEVELS][:, _BANDS]),
        _normalize_levels(features[:, MAX_LEVELS][:, _BANDS]),
        _normalize_levels(features[:, BIN_LEVELS][:, _BINS]),
        features[:, BAND_DEVIATIONS][:, _BANDS],
    ]
    return torch.cat([part / (len(parts) * part.shape[1]) ** 0.5 for part in parts], 1)


def _normalize_levels(levels_db: Tensor) -> Tensor:
    """Remove the gain, and clamp the low levels that codec noise dominates."""
    levels_db = levels_db.maximum(levels_db.amax(1, keepdim=True) - _DYNAMIC_RANGE_DB)
    return levels_db - levels_db.mean(1, keepdim=True)


def _cluster_fingerprints(fingerprints: Tensor, generator: torch.Generator) -> Tensor:
    """Return each fingerprint's leader, by leader clustering in random projection trees.

    Unlike connected components, leader clustering cannot merge distant windows through a long
    chain of similar ones.
    """
    leaders = torch.arange(len(fingerprints))
    for _ in range(_TREE_COUNT if len(fingerprints) > _MAX_LEAF_SIZE else 1):
        parents = torch.arange(len(fingerprints))
        for leaf in _split_into_leaves(fingerprints, leaders.unique(), generator):
            parents[leaf] = leaf[_assign_leaders(fingerprints[leaf])]
        leaders = parents[leaders]
    return leaders


def _split_into_leaves(
    fingerprints: Tensor, indices: Tensor, generator: torch.Generator
) -> Iterator[Tensor]:
    """Halve `indices` along the difference of two random members, down to `_MAX_LEAF_SIZE`."""
    if len(indices) <= _MAX_LEAF_SIZE:
        yield indices.sort().values
        return
    points = fingerprints[indices]
    first, second = points[torch.randint(len(indices), (2,), generator=generator)]
    for half in indices[(points @ (first - second)).argsort(stable=True)].chunk(2):
        yield from _split_into_leaves(fingerprints, half, generator)


def _assign_leaders(fingerprints: Tensor) -> Tensor:
    """Let the fingerprints with most neighbours lead those within `MAX_DISTANCE_DB` of them."""
    is_near = torch.cdist(fingerprints, fingerprints) <= MAX_DISTANCE_DB
    leaders, degrees = torch.arange(len(is_near)), is_near.sum(1)
    is_unassigned = degrees > 1
    for index in degrees.argsort(descending=True, stable=True)[: is_unassigned.sum()].tolist():
        if is_unassigned[index]:
            leaders[is_near[index] & is_unassigned] = index
            is_unassigned &= ~is_near[index]
    return leaders
