"""The output of a format reader: clips and skipped files, before any audio is decoded."""

import os
import re
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal, NamedTuple

from earmark.options import Task

Split = Literal["train", "validation", "test"]

SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}


def find_splits_in_name(name: str) -> list[Split]:
    """Return the split of each word in `name` that is one, as in `digits_train-100.txt`."""
    return [SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES]


class Clip(NamedTuple):
    """One labeled span of an audio file.

    Attributes:
        path: The file, relative to the corpus root, with forward slashes.
        label: The class name, verbatim.
        speaker: The speaker ID, if known.
        recording: The recording session ID, if known.
        split: The split; None until one is assigned.
        start_s: The start time within the file.
        end_s: The end time; None for the end of the file.
        channel: The channel index, counted from 0; None for the mono downmix.
    """

    path: str
    label: str
    speaker: str | None = None
    recording: str | None = None
    split: Split | None = None
    start_s: float = 0.0
    end_s: float | None = None
    channel: int | None = None

    @property
    def id(self) -> str:
        """An identifier that is unique within the corpus, and independent of its root."""
        fragments = []
        if self.start_s != 0 or self.end_s is not None:
            end = "" if self.end_s is None else f"{self.end_s:.3f}"
            fragments.append(f"t={self.start_s:.3f},{end}")
        if self.channel is not None:
            fragments.append(f"channel={self.channel}")
        return f"{self.path}#{'&'.join(fragments)}" if fragments else self.path

    def __repr__(self) -> str:
        # `Corpus.digest` hashes this text, and stored plans hold digests without `channel`.
        fields = zip(self._fields, self[:-1] if self.channel is None else self, strict=False)
        return f"Clip({', '.join(f'{name}={value!r}' for name, value in fields)})"


class SkipKind(StrEnum):
    """Why a file or entry was not loaded. Code branches on this, never on `Skipped.reason`."""

    # No audio is left out:
    NOT_AUDIO = "not-audio"  # by suffix and by content
    HIDDEN = "hidden"  # a dot file or macOS metadata whose content is not audio
    UNUSED_SIDE_FILE = "unused-side-file"  # a table, list or annotation that was not read
    DUPLICATE_ENTRY = "duplicate-entry"  # repeats an entry that was loaded
    SYMLINK_LOOP = "symlink-loop"
    # Audio, or possibly audio, that a trainer could load:
    HIDDEN_AUDIO = "hidden-audio"  # as `.x.wav`
    UNKNOWN_SUFFIX = "unknown-suffix"  # as a WAV file named `x.dat`
    BACKGROUND_NOISE = "background-noise"
    SECOND_MICROPHONE = "second-microphone"
    UNLISTED = "unlisted"  # absent from the metadata, or outside the layout's directories
    UNLABELLED = "unlabelled"  # listed without the label that the task needs
    CLASS_NOT_CHOSEN = "class-not-chosen"
    LABEL_NOT_IN_MODEL = "label-not-in-model"
    MISSING = "missing"  # listed, but there is no such file
    DAMAGED = "damaged"  # does not decode within the limits, or its span is empty
    TOO_LONG = "too-long"
    UNREADABLE = "unreadable"  # a file or a directory
    UNSUPPORTED = "unsupported"  # as a Lhotse cut that mixes recordings
    UNSPECIFIED = "unspecified"  # in records stored by release 0.3.0 or earlier

    @property
    def may_hold_audio(self) -> bool:
        """Whether a trainer might load audio here that `Corpus.clips` lacks."""
        return self not in _KINDS_WITHOUT_AUDIO


_KINDS_WITHOUT_AUDIO = frozenset(
    {
        SkipKind.NOT_AUDIO,
        SkipKind.HIDDEN,
        SkipKind.UNUSED_SIDE_FILE,
        SkipKind.DUPLICATE_ENTRY,
        SkipKind.SYMLINK_LOOP,
    }
)


@dataclass(frozen=True, order=True)
class SkippedItem:
    """A file, or an entry of a list, that is not used.

    Attributes:
        path: The file, the clip's ID, or the list and line.
        reason: The cause, for display.
        kind: The cause, for code.
    """

    path: str
    reason: str
    kind: SkipKind = SkipKind.UNSPECIFIED

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


@dataclass
class Listing:
    """A corpus's clips and metadata as read from disk.

    Attributes:
        root: The directory that paths are relative to.
        layout: The name of its layout.
        task: The default task, which the user can override.
        clips: The usable clips.
        skipped: Unused files and entries, with the reason.
        unusable: Entries that should have been clips, but lack a file or a label.
        unusable_paths: The files that those entries name.
        notes: Warnings from reading the corpus.
        task_notes: Why `task` is `speaker`; dropped if the user overrides the task.
        split_notes: Warnings about the source of the split.
        used_files: The side files that were read, relative to `root`.
        labels_are_transcripts: Whether keyword labels come from a field of transcripts.
        time_source: Where start and end times were read, for messages.
        file_duration_ids: The clips whose end may only be their file's rounded duration.
        label_error: Why the labels may be wrong. Raised unless the task is `speaker`.
        split_error: Why the split may be wrong. Raised unless the user picks a split rule.
    """

    root: Path
    layout: str
    task: Task = "keyword"
    clips: list[Clip] = field(default_factory=list)
    skipped: list[SkippedItem] = field(default_factory=list)
    unusable: list[SkippedItem] = field(default_factory=list)
    unusable_paths: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    task_notes: list[str] = field(default_factory=list)
    split_notes: list[str] = field(default_factory=list)
    used_files: set[str] = field(default_factory=set)
    labels_are_transcripts: bool = False
    time_source: str = "The segments"
    file_duration_ids: set[str] = field(default_factory=set)
    label_error: str | None = None
    split_error: str | None = None

    def make_relative(self, path: str) -> str:
        """Return `path` relative to `root`, so that a shared report shows no local directories."""
        if Path(path).anchor != self.root.absolute().anchor:
            return path
        return Path(os.path.relpath(path, self.root)).as_posix()

    def mark_unusable(self, clip: Clip, reason: str, kind: SkipKind) -> None:
        """Record why a clip cannot be used."""
        clip_id = clip._replace(path=self.make_relative(clip.path)).id
        self.unusable.append(SkippedItem(clip_id, reason, kind))
        self.unusable_paths.add(clip.path)
