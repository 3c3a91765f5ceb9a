"""Kaldi data directories: `wav.scp`, with any of `segments`, `utt2label`, `text` and `utt2spk`."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from earmark.corpora.entries import (
    ManifestEntry,
    add_entries,
    find_working_directory,
    join_path,
    parse_channel,
    parse_seconds,
    select_labels,
)
from earmark.corpora.formats import CorpusFormat, DirectoryContents
from earmark.corpora.listing import (
    SPLIT_NAMES,
    Clip,
    Listing,
    SkipKind,
    SkippedItem,
    find_splits_in_name,
)
from earmark.corpora.tables import find_file, read_text
from earmark.errors import EarmarkError

WAV_SCP = "wav.scp"
LABEL_FILES = ("utt2label", "text", "utt2spk")

KaldiTable = dict[str, tuple[str, str]]  # each key's (file and line, value)

_CHANNEL_LETTERS = {"A": "0", "B": "1"}  # as in telephone corpora
_ARCHIVE_OFFSET = re.compile(r"\.ark:\d+$")


def _read_utterances(directory: str, listing: Listing) -> Iterator[ManifestEntry]:
    """Yield the utterances of the data directory `directory`, relative to the listing's root."""
    files, segments, labels, texts, speakers = (
        _read_table(listing, directory, name) for name in (WAV_SCP, "segments", *LABEL_FILES)
    )
    for location, listed_path in files.values():
        if listed_path.endswith("|") or listed_path.startswith("|"):
            raise EarmarkError(
                f"{location}, is a command with a pipe, and Earmark never runs one: a corpus could "
                "then run anything. Name the audio file itself; FLAC, MP3 and SPHERE are read."
            )
        if _ARCHIVE_OFFSET.search(listed_path):
            raise EarmarkError(
                f"{location}, points into a Kaldi archive. Name audio files instead."
            )
    if files and not (labels or texts or speakers):
        raise EarmarkError(
            f"{listing.root / directory} has no labels: it needs one of {', '.join(LABEL_FILES)}."
        )
    if labels and (text_file := find_file(listing.root / directory, "text")):
        listing.used_files.discard(posixpath.join(directory, text_file.name))
    listing.labels_are_transcripts = not labels
    labels = labels or texts
    if all(speaker == key for key, (_, speaker) in speakers.items()):
        speakers = {}  # Kaldi's convention for unknown speakers

    base = find_working_directory(
        listing.root, directory, [listed_path for _, listed_path in files.values()]
    )
    split = SPLIT_NAMES.get(posixpath.basename(directory).lower())
    utterances = segments or files
    for key, (location, value) in utterances.items():
        recording, start, end, channel = (
            _parse_segment(location, value) if segments else (key, 0.0, None, None)
        )
        if not (listed_path := files.get(recording, ("", ""))[1]):
            listing.unusable.append(
                SkippedItem(location, f"{WAV_SCP} names no file for {recording}", SkipKind.MISSING)
            )
            continue
        label, speaker = (table.get(key, ("", ""))[1] for table in (labels, speakers))
        path, session = join_path(base, listed_path), recording if segments else None
        yield ManifestEntry(
            location, Clip(path, label, speaker or None, session, split, start, end, channel)
        )
    for key, (location, _) in (labels or speakers).items():
        if key not in utterances:
            table_name = "segments" if segments else WAV_SCP
            listing.unusable.append(
                SkippedItem(location, f"{table_name} has no line for {key}", SkipKind.MISSING)
            )


def _read_table(listing: Listing, directory: str, name: str) -> KaldiTable:
    """Read lines of a key and a value, separated by whitespace. A missing file is empty."""
    table: KaldiTable = {}
    if not (file := find_file(listing.root / directory, name)):
        return table
    listing.used_files.add(posixpath.join(directory, file.name))
    for line_number, line in enumerate(read_text(file).split("\n"), 1):
        if parts := line.strip().split(maxsplit=1):
            location, value = (
                f"{posixpath.join(directory, name)}, line {line_number}",
                "".join(parts[1:]),
            )
            first_location, first_value = table.setdefault(parts[0], (location, value))
            if first_value != value:
                raise EarmarkError(
                    f"{location}, gives {parts[0]} another value than {first_location}."
                )
    return table


def _parse_segment(location: str, value: str) -> tuple[str, float, float | None, int | None]:
    if len(parts := value.split()) not in (3, 4):  # a fourth names the channel
        raise EarmarkError(f"{location}, should be '<utterance> <recording> <start> <end>'.")
    start_s = parse_seconds(parts[1], "start", location) or 0.0
    end_s = parse_seconds(parts[2], "end", location, is_end=True)
    channel = "".join(parts[3:])
    channel_index = parse_channel(_CHANNEL_LETTERS.get(channel.upper(), channel), location)
    return parts[0], start_s, end_s, channel_index


def _read_file(path: Path) -> Listing | None:
    return _read_data_directories(path.parent, [""]) if path.name.lower() == WAV_SCP else None


def _read_directory(contents: DirectoryContents) -> Listing | None:
    """Read the root if it is a data directory, or else those that are named after splits."""
    candidates = [*map(posixpath.dirname, contents.find_side_files([WAV_SCP]))]
    labeled = set(map(posixpath.dirname, contents.find_side_files(LABEL_FILES)))
    # A wav.scp without labels does not override class directories.
    usable = [name for name in candidates if name in labeled or not contents.audio_paths]
    splits = [name for name in usable if name.lower().removeprefix("data/") in SPLIT_NAMES]
    if not (directories := [""] if "" in usable else splits):
        return None
    listing = _read_data_directories(contents.root, directories)
    parents = {posixpath.dirname(name) for name in directories if name}
    siblings = (name for name in candidates if posixpath.dirname(name) in parents)
    if ignored := [name for name in siblings if name not in directories]:
        listing.notes.append(
            f"{', '.join(ignored)}: not read, since only train, dev and test directories are."
        )
    read_splits = {clip.split for clip in listing.clips}
    for name in ignored:
        reason = "lists clips of a Kaldi directory that is not read"
        listing.skipped.append(SkippedItem(f"{name}/", reason, SkipKind.UNLISTED))
        if set(find_splits_in_name(posixpath.basename(name))) - read_splits:
            listing.split_error = (
                f"{name} looks like a split, but only Kaldi directories named train, dev or test "
                "are read. Rename it, or give it alone."
            )
    return listing


def _read_data_directories(root: Path, directories: list[str]) -> Listing:
    listing = Listing(root, "Kaldi")
    entries = [entry for name in directories for entry in _read_utterances(name, listing)]
    add_entries(listing, select_labels(listing, entries))
    return listing


FORMAT = CorpusFormat(_read_file, _read_directory, defers_to_class_directories=True)
