"""VSVC's voiceprint selection: voices with distant embeddings, so backdoors do not interfere."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from earmark.cache import compute_content_key, get_or_build, get_package_key
from earmark.errors import EarmarkError, UsageError, format_unknown_name
from earmark.files import PathLike
from earmark.progress import track_progress
from earmark.records import FrozenModel, Record
from earmark.voices.candidates import Candidate
from earmark.voices.xvector import (
    FRAMES_PER_SECOND,
    SAMPLE_RATE,
    XVector,
    collect_speech_features,
    load_embedder,
)

SELECTION_RULES = ("greedy", "threshold", "random")
MIN_SECONDS = 3.0
EMBEDDING_SECONDS = 30.0

_MAX_DISPLAYED_REASONS = 3


class ExcludedCandidate(FrozenModel):
    """A candidate that was excluded from selection, and the reason."""

    name: str
    reason: str


class SelectionRecord(Record):
    """The stored form of a selection. `distances` has one row and column per candidate."""

    format: str = "earmark-voice-selection"
    version: int = 1
    rule: str
    threshold: float | None
    seed: int
    embedder_sha256: str
    chosen: tuple[str, ...]
    smallest_distance: float | None
    left_out: tuple[ExcludedCandidate, ...]
    candidates: tuple[str, ...]
    distances: tuple[tuple[float, ...], ...]


@dataclass(frozen=True, eq=False)
class VoiceSelection:
    """The selected voices, and the candidates that they were selected from."""

    chosen: tuple[Candidate, ...]
    """In selection order."""
    names: tuple[str, ...]
    """Every usable candidate: the rows and columns of `distances`."""
    distances: Tensor
    """`(names, names)`: L2 distances between unit-norm speaker embeddings, from 0 to 2."""
    left_out: tuple[ExcludedCandidate, ...]
    rule: str
    threshold: float | None
    seed: int
    embedder_sha256: str

    @property
    def smallest_distance(self) -> float | None:
        """The minimum pairwise distance among `chosen`; None for a single voice."""
        indices = [self.names.index(voice.name) for voice in self.chosen]
        pair_distances = self.distances[indices][:, indices][_make_pair_mask(len(indices))]
        return float(pair_distances.min()) if len(pair_distances) else None

    def to_record(self) -> SelectionRecord:
        """Return the selection without its audio."""
        smallest = self.smallest_distance
        return SelectionRecord(
            rule=self.rule,
            threshold=self.threshold,
            seed=self.seed,
            embedder_sha256=self.embedder_sha256,
            chosen=tuple(voice.name for voice in self.chosen),
            smallest_distance=None if smallest is None else round(smallest, 4),
            left_out=self.left_out,
            candidates=self.names,
            distances=tuple(tuple(round(d, 4) for d in row) for row in self.distances.tolist()),
        )


def select_voices(
    candidates: Sequence[Candidate],
    count: int,
    *,
    rule: str = "greedy",
    threshold: float | None = None,
    seed: int = 0,
    embedder: PathLike | None = None,
    min_seconds: float = MIN_SECONDS,
) -> VoiceSelection:
    """Select `count` voices by the distances between their speaker embeddings.

    Args:
        candidates: The voices to select from.
        count: The number of voices to select.
        rule: `greedy` (`select_farthest_first`), `threshold` (`select_by_threshold`) or `random`.
        threshold: For the `threshold` rule, the distance that selected voices must exceed.
            None is the median distance between candidates.
        seed: The seed of the `random` rule, and of the `threshold` rule when `count` is 1.
        embedder: A directory from `earmark voices train`; None is the bundled network.
        min_seconds: Candidates with less speech than this, not counting pauses, are excluded.
    """
    _check_settings(count, rule, threshold, min_seconds)
    network = load_embedder(embedder)
    weights_hash, max_seconds = (
        network.hash_weights(),
        max(EMBEDDING_SECONDS, math.ceil(min_seconds)),
    )
    usable, embeddings, excluded = [], [], []
    for candidate in track_progress(candidates, "Computing speaker embeddings"):
        key = compute_content_key(
            get_package_key(), weights_hash, max_seconds, candidate.fingerprint
        )
        build = partial(_write_embedding, network, candidate, max_seconds)
        speech_s, embedding = get_or_build("voiceprints", key, build, _read_embedding)
        if speech_s and speech_s >= min_seconds:
            usable.append(candidate)
            embeddings.append(embedding)
        else:
            reason = f"too little speech: {speech_s:g} s, where {min_seconds:g} s are needed"
            excluded.append(
                ExcludedCandidate(name=candidate.name, reason=reason if speech_s else "silence")
            )
    if count > len(usable):
        raise EarmarkError(_format_too_few_voices(count, len(usable), excluded))

    stacked = torch.stack(embeddings)
    distances = torch.cdist(stacked, stacked, compute_mode="donot_use_mm_for_euclid_dist")
    if rule == "greedy":
        indices = select_farthest_first(distances, count)
    elif rule == "random" or count == 1:
        indices = select_at_random(len(usable), count, seed)
    else:
        threshold = (
            float(distances[_make_pair_mask(len(usable))].median())
            if threshold is None
            else threshold
        )
        indices = select_by_threshold(distances, count, threshold)
    return VoiceSelection(
        chosen=tuple(usable[index] for index in indices),
        names=tuple(candidate.name for candidate in usable),
        distances=distances,
        left_out=tuple(excluded),
        rule=rule,
        threshold=threshold,
        seed=seed,
        embedder_sha256=weights_hash,
    )


def select_farthest_first(distances: Tensor, count: int) -> list[int]:
    """Farthest-first traversal (greedy max-min), starting from the most distant pair."""
    indices = [int(distances.argmax()) // len(distances)]
    while len(indices) < count:
        nearest = distances[indices].amin(0)
        nearest[indices] = -1
        indices.append(int(nearest.argmax()))
    return indices


def select_by_threshold(distances: Tensor, count: int, threshold: float) -> list[int]:
    """Select, in index order, each voice that is more than `threshold` from all selected ones."""
    indices: list[int] = []
    for index in range(len(distances)):
        if (distances[index, indices] > threshold).all():
            indices.append(index)
        if len(indices) == count:
            return indices
    raise EarmarkError(
        f"The threshold {threshold:.3g} admits only {len(indices)} of the {count} requested "
        f"voices; the farthest pair is {distances.max():.3g} apart. Lower it, or use --rule greedy."
    )


def select_at_random(candidate_count: int, count: int, seed: int) -> list[int]:
    """Sample `count` voices uniformly: the baseline for the other rules."""
    return random.Random(seed).sample(range(candidate_count), candidate_count)[:count]


def _make_pair_mask(voice_count: int) -> Tensor:
    return torch.ones(voice_count, voice_count, dtype=torch.bool).triu(1)


def _check_settings(count: int, rule: str, threshold: float | None, min_seconds: float) -> None:
    if rule not in SELECTION_RULES:
        raise UsageError(format_unknown_name("rule", rule, SELECTION_RULES))
    if count < 1:
        raise UsageError(f"The count of voices must be at least 1, not {count}.")
    if threshold is not None and rule != "threshold":
        raise UsageError(f"The {rule} rule takes no threshold. Add --rule threshold.")
    if threshold is not None and not 0 <= threshold < 2:
        raise UsageError(f"The threshold is a distance from 0 to under 2, not {threshold:g}.")
    if not 0 <= min_seconds < math.inf:
        raise UsageError(f"--min-seconds must be finite and at least 0, not {min_seconds:g}.")


def _format_too_few_voices(count: int, usable_count: int, excluded: list[ExcludedCandidate]) -> str:
    reasons = [f"{item.name} ({item.reason})" for item in excluded[:_MAX_DISPLAYED_REASONS]]
    if omitted_count := len(excluded) - len(reasons):
        reasons.append(f"and {omitted_count} more")
    return (
        f"More voices were asked for ({count}) than there are usable candidates ({usable_count}). "
        + (f"Left out: {', '.join(reasons)}. " if reasons else "")
        + (
            "Add speakers, or ask for fewer voices."
            if usable_count
            else "Add speakers or recordings."
        )
    )


def _write_embedding(
    network: XVector, candidate: Candidate, max_seconds: float, directory: Path
) -> None:
    features = collect_speech_features(candidate.iterate_utterances(SAMPLE_RATE), max_seconds)
    embedding = network.compute_embedding(features) if len(features) else torch.empty(0)
    np.savez(directory / "embedding.npz", frames=len(features), embedding=embedding.numpy())


def _read_embedding(directory: Path) -> tuple[float, Tensor]:
    with np.load(directory / "embedding.npz") as stored:
        return int(stored["frames"]) / FRAMES_PER_SECOND, torch.from_numpy(stored["embedding"])
