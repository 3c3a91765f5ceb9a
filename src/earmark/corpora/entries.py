"""Logic shared by all manifest formats, whose entries give a file, a label and a time span."""

import math
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from earmark.corpora.labels import are_sentences
from earmark.corpora.listing import Clip, Listing, SkipKind, SkippedItem
from earmark.corpora.tables import normalize_path, normalize_unicode
from earmark.errors import EarmarkError

_THOUSANDS_SEPARATOR = re.compile(r"[1-9]\d{0,2},\d{3}(?!\d)")  # 1,250 may be 1250 or 1.25
_MAX_SAMPLED_PATHS = 20


class ManifestEntry(NamedTuple):
    """A clip as a manifest gives it, with an empty label if it has none.

    Attributes:
        location: The manifest and the line, for messages.
        clip: The clip, with a path relative to the listing's root.
        end_is_file_duration: Whether `clip.end_s` may only be the file's rounded duration.
    """

    location: str
    clip: Clip
    end_is_file_duration: bool = False


def add_entries(listing: Listing, entries: Iterable[ManifestEntry]) -> None:
    """Add the entries that have a file and a label, refusing two that disagree about a clip."""
    entries_by_id: dict[str, ManifestEntry] = {}
    list_names = cache(_list_names)
    for location, clip, end_is_file_duration in entries:
        path = _find_audio_file(listing.root, clip.path, list_names)
        clip = clip._replace(path=path or listing.make_relative(clip.path))
        entry = ManifestEntry(location, clip)
        if not clip.label:
            listing.mark_unusable(clip, f"{location}, has no label", SkipKind.UNLABELLED)
        elif not path:
            reason = f"{location}: there is no file {clip.path}"
            listing.mark_unusable(
                clip._replace(end_s=None) if end_is_file_duration else clip,
                reason,
                SkipKind.MISSING,
            )
        elif (first_entry := entries_by_id.setdefault(clip.id, entry)) is entry:
            listing.clips.append(clip)
            if end_is_file_duration:
                listing.file_duration_ids.add(clip.id)
        else:
            first_location = first_entry.location.removeprefix(f"{location.rpartition(', ')[0]}, ")
            if first_entry.clip != clip:
                raise EarmarkError(
                    f"{location}, gives {clip.path} another label or split than {first_location}."
                )
            listing.skipped.append(
                SkippedItem(
                    clip.path, f"{location}, repeats {first_location}", SkipKind.DUPLICATE_ENTRY
                )
            )


def _find_audio_file(
    root: Path, path: str, list_names: Callable[[Path], dict[str, str]]
) -> str | None:
    """Return `path` in the Unicode form that the file system has, or None if it is no file."""
    if _is_file(root / path):
        return path
    if path.isascii():
        return None
    actual_path = Path()
    for part in Path(path).parts:
        actual_path /= list_names(root / actual_path).get(normalize_unicode(part), part)
    return actual_path.as_posix() if _is_file(root / actual_path) else None


def _list_names(directory: Path) -> dict[str, str]:
    """Map the NFC form of each name in `directory` to the name itself."""
    try:
        return {normalize_unicode(path.name): path.name for path in directory.iterdir()}
    except (OSError, ValueError):
        return {}


def join_path(directory: str, path: str) -> str:
    """Convert `path`, relative to `directory`, to one relative to the root. Absolute paths stay."""
    return normalize_path((Path(directory) / normalize_path(path)).as_posix())


def find_working_directory(root: Path, directory: str, paths: Sequence[str]) -> str:
    """Infer the working directory of a Kaldi or Lhotse recipe, which its `paths` are relative to.

    Returns:
        The candidate from which the most files exist, relative to `root`. Ties go to `directory`,
        then its ancestors, then the current working directory.
    """
    depth = len((root / directory).resolve().parents)
    bases = [posixpath.join(directory, "../" * steps) for steps in range(depth + 1)]
    return select_base_directory(root, [*bases, Path.cwd().as_posix()], paths)


def select_base_directory(root: Path, bases: Sequence[str], paths: Sequence[str]) -> str:
    """Return the first of `bases` from which the most of a sample of `paths` exist."""
    sampled_paths = paths[:: 1 + len(paths) // _MAX_SAMPLED_PATHS]
    return max(
        bases,
        key=lambda base: sum(_is_file(root / join_path(base, path)) for path in sampled_paths),
    )


def parse_seconds(
    text: str | None, name: str, location: str, *, is_end: bool = False
) -> float | None:
    """Read a time with a decimal point or comma. An empty cell or an end of -1 gives None."""
    if not text:
        return None
    try:
        value = float(text if _THOUSANDS_SEPARATOR.match(text) else text.replace(",", "."))
    except ValueError:
        value = math.nan
    if is_end and value == -1:
        return None
    if not 0 <= value < 1e8:
        raise EarmarkError(
            f"{location}: {name} is {text!r}. Write seconds with a decimal point, as 1.5."
        )
    return value


def parse_channel(text: str | None, location: str) -> int | None:
    """Read a channel index, counted from 0. An empty cell gives None."""
    if text and not re.fullmatch(r"[0-9]{1,3}", text):
        raise EarmarkError(f"{location}: the channel is {text!r}. Write its index, counted from 0.")
    return int(text) if text else None


def select_labels(listing: Listing, entries: list[ManifestEntry]) -> list[ManifestEntry]:
    """Use speakers as labels if the entries have no transcripts, or these are sentences."""
    texts = [entry.clip.label for entry in entries if entry.clip.label]
    if (texts and not are_sentences(texts)) or not any(entry.clip.speaker for entry in entries):
        return entries
    listing.task = "speaker"
    reason = "The transcripts are sentences" if texts else "There are no transcripts"
    listing.task_notes.append(f"{reason}, so the speakers are the labels.")
    return [
        ManifestEntry(location, clip._replace(label=clip.label or clip.speaker or ""))
        for location, clip, _ in entries
    ]


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file can raise)
