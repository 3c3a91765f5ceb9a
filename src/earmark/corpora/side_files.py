"""Detect files beside the audio that hold labels, times or splits that no reader used."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from earmark.corpora.entries import ManifestEntry
from earmark.corpora.formats import DirectoryContents
from earmark.corpora.listing import Clip, Listing, SkipKind, SkippedItem, find_splits_in_name
from earmark.corpora.manifests import MANIFEST_SUFFIXES, read_manifest
from earmark.corpora.tables import get_format_suffix, normalize_unicode, read_head
from earmark.corpora.unsupported import (
    ANNOTATION_FORMATS,
    COLUMNAR_FORMATS,
    MANIFEST_DESCRIPTION,
    WORKBOOK_SUFFIXES,
    describe_unsupported_file,
)
from earmark.errors import EarmarkError

_LIST_SUFFIXES = (*MANIFEST_SUFFIXES, ".lst", ".yaml", ".yml")
_SIDE_SUFFIXES = frozenset(
    {*_LIST_SUFFIXES, *COLUMNAR_FORMATS, *WORKBOOK_SUFFIXES, *ANNOTATION_FORMATS, ".lab", ".scp"}
)
_DOCUMENT_NAME = re.compile(r"readme|licen[cs]e|credits|citation|changelog|copying", re.IGNORECASE)
_LABEL_FILE_NAME = re.compile(r"label|annot|segment|meta|truth|target", re.IGNORECASE)
_LABEL_OR_TIME_HEADER = re.compile(r"label|\b(?:start|begin|onset|offset|tmin)[\W_]", re.IGNORECASE)
_SPLIT_FILE_NAME = re.compile(r"split|fold(?!er)|partition", re.IGNORECASE)
_LHOTSE_NAME = re.compile(r"cuts|supervisions|recordings", re.IGNORECASE)
_MAX_CHECKED_LISTS = 50


class _SideList(NamedTuple):
    """An unused file that names some of the audio files.

    Attributes:
        name: Its path relative to the corpus root.
        manifest: How its columns were read as a manifest.
        pairs: Each entry whose file exists, with the corpus's clip of that file, if any. Empty if
            the list is not a valid manifest.
    """

    name: str
    manifest: Listing
    pairs: list[tuple[ManifestEntry, Clip | None]]


def check_side_files(listing: Listing, contents: DirectoryContents) -> None:
    """Set `label_error` or `split_error` if a side file says more than class directories do."""
    stems = {posixpath.splitext(path)[0] for path in contents.audio_paths}
    for name in contents.side_files:
        path = listing.root / name
        is_sidecar = posixpath.splitext(name)[0] in stems or name.lower().endswith(".rttm")
        if is_sidecar and (message := describe_unsupported_file(path, name)):
            listing.label_error = message
            return
        if get_format_suffix(path) in WORKBOOK_SUFFIXES and _LABEL_FILE_NAME.search(path.name):
            listing.label_error = (
                f"{name} looks like a table of labels, and workbooks are not read. Save it as CSV "
                "and give that file, or move it out if the directories are the classes."
            )
    for side_list in _read_side_lists(listing, contents):
        _check_split(listing, side_list)
        if not listing.label_error and _has_other_labels_or_times(listing, side_list):
            listing.label_error = (
                f"{side_list.name} lists the clips with labels or times that the directories do "
                f"not give. Give {listing.root / side_list.name} itself, as "
                f"{MANIFEST_DESCRIPTION}; or move it out if the directories are the classes."
            )


def check_side_splits(listing: Listing, contents: DirectoryContents) -> None:
    """Set `split_error` if an unused side file gives a split that `listing` does not."""
    for side_list in _read_side_lists(listing, contents):
        _check_split(listing, side_list)


def select_unused_files(listing: Listing, skipped: list[SkippedItem]) -> list[SkippedItem]:
    """Return `skipped` without the files that a reader used, with side files marked as such."""
    return [
        replace(item, reason="unused side file", kind=SkipKind.UNUSED_SIDE_FILE)
        if item.kind is SkipKind.NOT_AUDIO
        and get_format_suffix(Path(item.path)) in _SIDE_SUFFIXES
        and not _DOCUMENT_NAME.match(posixpath.basename(item.path))
        else item
        for item in skipped
        if item.path not in listing.used_files
    ]


def _read_side_lists(listing: Listing, contents: DirectoryContents) -> Iterator[_SideList]:
    stems = {posixpath.splitext(path)[0] for path in contents.audio_paths}
    # A list may name a clip with or without its suffix, but a bare number is not evidence.
    file_names = {normalize_unicode(posixpath.basename(path)) for path in contents.audio_paths}
    file_names |= {stem for n in file_names if not (stem := posixpath.splitext(n)[0]).isdigit()}
    file_names -= {clip.label for clip in listing.clips}
    names = [
        name
        for name in sorted(contents.side_files, key=lambda name: name.count("/"))
        if name not in listing.used_files
        and get_format_suffix(Path(name)) in _LIST_SUFFIXES
        and posixpath.splitext(name)[0] not in stems
        and not _DOCUMENT_NAME.match(posixpath.basename(name))
        and not _LHOTSE_NAME.search(posixpath.basename(name))
    ]
    for name in names[:_MAX_CHECKED_LISTS]:
        head = normalize_unicode(read_head(listing.root / name))
        tokens = {*re.split(r"""[,;\t\r\n"'/\\|]""", head), *re.split(r"[\s/\\]", head)}
        if not file_names.isdisjoint(map(str.strip, tokens)):
            yield _read_side_list(listing, name)


def _read_side_list(listing: Listing, name: str) -> _SideList:
    """Parse the list `name`, and match its entries to clips by path, or else by file name."""
    manifest = Listing(listing.root, "manifest")
    try:
        entries = list(read_manifest(listing.root / name, manifest, require_labels=False))
    except EarmarkError:
        return _SideList(name, manifest, [])
    clips_by_key: defaultdict[str, list[Clip]] = defaultdict(list)
    for clip in listing.clips:
        file_name = posixpath.basename(clip.path)
        for key in {f"/{clip.path}", file_name, posixpath.splitext(file_name)[0]}:
            clips_by_key[normalize_unicode(key)].append(clip)
    pairs: list[tuple[ManifestEntry, Clip | None]] = []
    for entry in entries:
        path = normalize_unicode(manifest.make_relative(entry.clip.path))
        if clips := clips_by_key.get(f"/{path}") or clips_by_key.get(posixpath.basename(path)):
            # Classes may share file names, as in Speech Commands.
            same_label = (clip for clip in clips if clip.label == entry.clip.label)
            pairs.append((entry, next(same_label, clips[0])))
        elif os.path.isfile(listing.root / path):  # noqa: PTH113 (Path.is_file can raise)
            pairs.append((entry, None))
    return _SideList(name, manifest, pairs)


def _has_other_labels_or_times(listing: Listing, side_list: _SideList) -> bool:
    name, manifest, pairs = side_list
    labels = {clip.label for clip in listing.clips}
    if len(labels) < 2 and not listing.used_files:
        return True
    if not pairs:
        header = read_head(listing.root / name).partition("\n")[0]
        has_label_name = _LABEL_FILE_NAME.search(posixpath.basename(name))
        return bool(has_label_name or _LABEL_OR_TIME_HEADER.search(header))
    for entry, clip in pairs:
        has_span = entry.clip.id != entry.clip.path and not entry.end_is_file_duration
        if has_span or (entry.clip.label and not clip):
            return True
    if manifest.task == "speaker" or manifest.labels_are_transcripts:
        return False
    # Labels agree if they map one to one, as 0 and 1 do to no and yes, and are not permuted.
    mapping = {(entry.clip.label, clip.label) for entry, clip in pairs if clip and entry.clip.label}
    is_permuted = any(listed != actual and listed in labels for listed, actual in mapping)
    return is_permuted or any(len(set(side)) < len(mapping) for side in zip(*mapping, strict=True))


def _check_split(listing: Listing, side_list: _SideList) -> None:
    name, manifest, pairs = side_list
    file_name = posixpath.basename(name)
    has_own_split = any(clip.split for clip in listing.clips) and not listing.split_notes
    is_split_list = find_splits_in_name(file_name) or _SPLIT_FILE_NAME.search(file_name)
    if any(clip and entry.clip.split not in (None, clip.split) for entry, clip in pairs) or (
        not has_own_split and (is_split_list or manifest.split_error)
    ):
        listing.split_error = (
            f"{name} looks like a split, and is not read. Give a manifest with a split column, or "
            "list the held-out files in testing_list.txt and validation_list.txt."
        )
