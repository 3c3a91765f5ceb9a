"""`load_corpus` and its options: class selection, splitting, decoding and segmentation."""

import math
import posixpath
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import field_validator

from earmark.corpora.corpus import Corpus
from earmark.corpora.duplicates import describe_test_duplicates
from earmark.corpora.labels import check_not_transcribed, describe_suspect_labels
from earmark.corpora.listing import Clip, Listing, SkipKind, SkippedItem
from earmark.corpora.reading import read_listing
from earmark.corpora.spans import drop_redundant_channels, select_decodable_clips
from earmark.corpora.splitting import assign_splits
from earmark.corpora.store import AudioStore, open_store
from earmark.errors import (
    EarmarkError,
    UnknownClassError,
    UnknownWakeWordError,
    format_unknown_name,
)
from earmark.files import PathLike, add_inputs
from earmark.options import DataOptions
from earmark.records import OTHER_LABEL, FrozenModel

_SCD_10 = ("yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go")
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_AUXILIARY_WORDS = (
    "bed",
    "bird",
    "cat",
    "dog",
    "happy",
    "house",
    "marvin",
    "sheila",
    "tree",
    "wow",
)
CLASS_SETS = {"scd10": _SCD_10, "scd30": _SCD_10 + _DIGITS + _AUXILIARY_WORDS}

MAX_CLIP_S = 1800  # triggers process a full clip in memory

_MIN_SEGMENT_POWER_RATIO = 0.01  # relative to the utterance's loudest segment; less is silence


class DataSpec(DataOptions, FrozenModel):
    """Validated `DataOptions`: which clips of a corpus are used, and how they are split."""

    @field_validator("classes", mode="before")
    @classmethod
    def _parse_classes(cls, classes: Any) -> Any:
        if isinstance(classes, str):
            class_set = CLASS_SETS.get(classes.lower().replace("-", ""))
            classes = class_set or [label.strip() for label in classes.split(",") if label.strip()]
        return tuple(dict.fromkeys(classes)) if isinstance(classes, list | tuple) else classes


def load_corpus(
    path: PathLike,
    spec: DataSpec | None = None,
    *,
    keep_utterances: bool = False,
    allow_long_clips: bool = False,
    model_labels: Collection[str] | None = None,
) -> Corpus:
    """Read, split and decode the corpus at a directory or manifest.

    Args:
        path: The corpus directory or manifest file.
        spec: The selection and split options.
        keep_utterances: For the speaker task, do not cut utterances into one-second segments.
        allow_long_clips: Keep keyword clips longer than `MAX_CLIP_S`, for callers that window them.
        model_labels: If given, clips with any other label are skipped, with a note.
    """
    spec = spec or DataSpec()
    listing = read_listing(Path(path))
    task = spec.task or listing.task
    if listing.label_error and (spec.task != "speaker" or not listing.clips):
        raise EarmarkError(listing.label_error)
    if listing.split_error and spec.split == "auto":
        raise EarmarkError(
            f"{listing.split_error} To ignore the corpus's split, pass --split speaker or "
            "--split utterance."
        )
    _check_has_clips(path, listing.clips, listing.unusable + listing.skipped)
    add_inputs(_find_clip_directories(listing))
    if task == "speaker":
        _label_by_speaker(listing)
    elif listing.task == "speaker":
        _label_by_transcript(listing)
    drop_redundant_channels(listing)
    # Splitting comes first, so that neither a subset nor a damaged file moves other clips.
    listing.clips, split_notes = assign_splits(listing.clips, spec.split, task, spec.split_seed)
    if model_labels is not None:
        _filter_by_labels(listing, model_labels)
    clips, labels = _select_classes(listing, spec)
    if task == "keyword":
        check_not_transcribed(clips, labels_are_transcripts=listing.labels_are_transcripts)

    file_indices = {
        file: index for index, file in enumerate(dict.fromkeys(clip.path for clip in clips))
    }
    root = listing.root.absolute()
    store = open_store([root / file for file in file_indices])
    max_duration_s = math.inf if allow_long_clips or task == "speaker" else MAX_CLIP_S
    clips = select_decodable_clips(listing, clips, file_indices, store, max_duration_s)
    _check_has_clips(path, clips, listing.unusable)
    notes = describe_test_duplicates(clips, file_indices, store) + describe_suspect_labels(labels)
    if task == "speaker" and not keep_utterances:
        clips = [
            segment
            for clip in clips
            for segment in _segment_utterance(clip, store, file_indices[clip.path], spec.pieces)
        ]

    present_labels = {clip.label for clip in clips}
    unusable = sorted(listing.unusable)
    return Corpus(
        root=listing.root,
        layout=listing.layout,
        task=task,
        labels=tuple(label for label in labels if label in present_labels),
        clips=tuple(clips),
        skipped=tuple(sorted(listing.skipped + unusable)),
        unusable=tuple(unusable),
        reading_notes=(*listing.task_notes, *listing.notes, *notes),
        split_notes=(*listing.split_notes, *split_notes),
        store=store,
        file_indices=file_indices,
    )


def _check_has_clips(path: PathLike, clips: list[Clip], skipped: list[SkippedItem]) -> None:
    if not clips:
        example = f" {len(skipped)} skipped, such as {skipped[0]}." if skipped else ""
        raise EarmarkError(
            f"{path} holds no usable clips.{example} Earmark reads a directory of audio files "
            "for each class, or a manifest."
        )


def _find_clip_directories(listing: Listing) -> Iterator[Path]:
    """Yield the directories that contain clips or are named after their class.

    The manifest's directory and its ancestors are excluded, since they hold unrelated files too.
    """
    directories: set[Path] = set()
    labels: defaultdict[Path, set[str]] = defaultdict(set)
    for directory, label in {(posixpath.dirname(clip.path), clip.label) for clip in listing.clips}:
        directories.add(Path(directory))
        for ancestor in Path(directory).parents:
            labels[ancestor].add(label)
    # A label such as `home` may also be the name of an ancestor of all classes.
    directories |= {
        ancestor
        for ancestor, descendant_labels in labels.items()
        if descendant_labels == {ancestor.name}
    }
    root = listing.root.resolve()
    return (
        resolved
        for path in directories
        if not root.is_relative_to(resolved := (root / path).resolve())
    )


def _label_by_speaker(listing: Listing) -> None:
    """Use speakers as labels. If the corpus names no speakers, its labels are the speaker IDs."""
    relabeled = [clip._replace(label=clip.speaker) for clip in listing.clips if clip.speaker]
    if relabeled:
        for clip in listing.clips:
            if not clip.speaker:
                listing.mark_unusable(clip, "its speaker is not named", SkipKind.UNLABELLED)
    listing.clips = relabeled or [clip._replace(speaker=clip.label) for clip in listing.clips]


def _label_by_transcript(listing: Listing) -> None:
    """In a speaker corpus with transcripts, mark the clips without one as unusable."""
    if transcribed := [clip for clip in listing.clips if clip.label != clip.speaker]:
        for clip in listing.clips:
            if clip.label == clip.speaker:
                listing.mark_unusable(clip, "it has no transcript", SkipKind.UNLABELLED)
        listing.clips = transcribed
        listing.task_notes.clear()


def _filter_by_labels(listing: Listing, labels: Collection[str]) -> None:
    known_labels = set(labels)
    excluded = [clip for clip in listing.clips if clip.label not in known_labels]
    names = ", ".join(sorted({clip.label for clip in excluded})[:10])
    if len(excluded) == len(listing.clips):
        raise EarmarkError(
            f"The model knows none of the corpus's labels ({names}). "
            f"Its own are {', '.join(sorted(known_labels)[:40])}."
        )
    if excluded:
        listing.notes.append(f"{len(excluded):,} clips have labels that the model lacks ({names}).")
        listing.skipped += [
            SkippedItem(clip.id, "the model lacks its label", SkipKind.LABEL_NOT_IN_MODEL)
            for clip in excluded
        ]
        listing.clips = [clip for clip in listing.clips if clip.label in known_labels]


def _select_classes(listing: Listing, spec: DataSpec) -> tuple[list[Clip], tuple[str, ...]]:
    counts = Counter(clip.label for clip in listing.clips)
    labels = spec.classes or tuple(sorted(counts))
    if missing := [label for label in labels if label not in counts]:
        suffix = f" Also missing: {', '.join(missing[1:])}." if missing[1:] else ""
        raise UnknownClassError(format_unknown_name("label", missing[0], sorted(counts)) + suffix)
    if spec.top_classes:
        largest = sorted(labels, key=lambda label: -counts[label])[: spec.top_classes]
        labels = tuple(label for label in labels if label in largest)

    selected_labels = set(labels)
    clips = [clip for clip in listing.clips if clip.label in selected_labels]
    excluded_ids = (clip.id for clip in listing.clips if clip.label not in selected_labels)
    listing.skipped += [
        SkippedItem(clip_id, "its class was not chosen", SkipKind.CLASS_NOT_CHOSEN)
        for clip_id in excluded_ids
    ]
    if (wake_word := spec.wake_word) is None:
        return clips, labels
    if wake_word not in selected_labels:
        raise UnknownWakeWordError(format_unknown_name("wake word", wake_word, labels))
    return [c if c.label == wake_word else c._replace(label=OTHER_LABEL) for c in clips], (
        OTHER_LABEL,
        wake_word,
    )


def _segment_utterance(
    clip: Clip, store: AudioStore, file_index: int, max_segments: int | None
) -> list[Clip]:
    """Cut an utterance into one-second segments, excluding silent ones."""
    audio = store.read_clip(file_index, clip)
    if len(audio.samples) <= audio.sample_rate:
        return [clip]
    segments = audio.samples[: int(audio.duration_s) * audio.sample_rate].reshape(
        -1, audio.sample_rate
    )
    powers = np.einsum("ij,ij->i", segments, segments)
    loudest = np.argsort(-powers, kind="stable")[:max_segments].tolist()
    starts = sorted(
        clip.start_s + s for s in loudest if powers[s] >= _MIN_SEGMENT_POWER_RATIO * powers.max()
    )
    return [clip._replace(start_s=start, end_s=start + 1) for start in starts]
