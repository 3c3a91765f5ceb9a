"""The registry of corpus formats, and format detection."""

import os
from contextlib import suppress
from pathlib import Path

from earmark.corpora import audiofolder, kaldi, lhotse, manifests, speakers, unsupported
from earmark.corpora.class_directories import read_class_directories
from earmark.corpora.discovery import discover_files
from earmark.corpora.formats import CorpusFormat, DirectoryContents
from earmark.corpora.listing import Listing, SkipKind, SkippedItem
from earmark.corpora.side_files import select_unused_files
from earmark.corpora.tables import get_format_suffix
from earmark.errors import EarmarkError

# In order of precedence. A directory that matches none is read as class directories.
FORMATS = (
    audiofolder.FORMAT,
    kaldi.FORMAT,
    lhotse.FORMAT,
    unsupported.FORMAT,
    manifests.FORMAT,
    speakers.FORMAT,
)

_HINTS_BY_SUFFIX = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".xz", ".bz2", ".7z", ".rar"), "Unpack it first. "),
    **dict.fromkeys(unsupported.WORKBOOK_SUFFIXES, "Save it as CSV. "),
}


def read_listing(path: Path) -> Listing:
    """List the clips of a corpus directory or manifest, and account for every other file."""
    if path.is_file():
        for corpus_format in FORMATS:
            if listing := corpus_format.read_file(path):
                return listing
        raise EarmarkError(
            f"{path} is not a corpus. {_HINTS_BY_SUFFIX.get(get_format_suffix(path), '')}Give a "
            "directory, or a CSV, TSV or JSONL manifest."
        )
    if not path.is_dir():
        raise EarmarkError(f"There is no directory or manifest at {path.absolute()}.")

    audio_paths, skipped = discover_files(path)
    side_files = [item.path for item in skipped if item.kind is SkipKind.NOT_AUDIO]
    contents = DirectoryContents(path, audio_paths, side_files)
    listings = (_read_directory(corpus_format, contents) for corpus_format in FORMATS)
    listing = next(filter(None, listings), None) or read_class_directories(contents)
    listing.skipped += _find_unlisted_audio(listing, audio_paths)
    listing.skipped += select_unused_files(listing, skipped)
    return listing


def _read_directory(corpus_format: CorpusFormat, contents: DirectoryContents) -> Listing | None:
    """Read `contents` in `corpus_format`, or as class directories if the format defers to them."""
    if not corpus_format.defers_to_class_directories:
        return corpus_format.read_directory(contents)
    try:
        if not (listing := corpus_format.read_directory(contents)):
            return None
    except EarmarkError as error:
        if not (fallback := _try_read_class_directories(contents)):
            raise
        fallback.notes.append(f"The directories are the classes. A manifest was ignored: {error}")
        return fallback
    fallback = _try_read_class_directories(contents)
    if not fallback or not _normalize_clips(listing) <= _normalize_clips(fallback):
        return listing
    fallback.notes.append(
        f"The directories are the classes. To read the {listing.layout} files instead, give one of "
        "them, or a directory that holds only them."
    )
    return fallback


def _try_read_class_directories(contents: DirectoryContents) -> Listing | None:
    """Read the audio paths alone, if they give several classes in several top directories."""
    if len({path.partition("/")[0] for path in contents.audio_paths if "/" in path}) > 1:
        contents = contents._replace(side_files=[])
        with suppress(EarmarkError):
            listing = speakers.FORMAT.read_directory(contents) or read_class_directories(contents)
            if len({clip.label for clip in listing.clips}) > 1:
                return listing
    return None


def _normalize_clips(listing: Listing) -> set[tuple[str, ...]]:
    """Return (absolute clip ID, task, case-folded label) for each clip, to compare listings."""
    root, task = os.path.realpath(listing.root), listing.task
    return {
        (
            _make_absolute(root, clip.id),
            task,
            ((task == "speaker" and clip.speaker) or clip.label).casefold(),
        )
        for clip in listing.clips
    }


def _find_unlisted_audio(listing: Listing, audio_paths: list[str]) -> list[SkippedItem]:
    """Return the `audio_paths` that the reader neither listed nor skipped."""
    root = os.path.realpath(listing.root)
    listed = {clip.path for clip in listing.clips} | listing.unusable_paths
    listed |= {item.path for item in listing.skipped}
    # A manifest may name a file by an absolute path, or by one that contains `..`.
    aliases = {_make_absolute(root, path) for path in listed.difference(audio_paths)}
    return [
        SkippedItem(path, "not in the metadata", SkipKind.UNLISTED)
        for path in audio_paths
        if path not in listed and _make_absolute(root, path) not in aliases
    ]


def _make_absolute(root: str, path: str) -> str:
    return os.path.normpath(Path(root, path))
