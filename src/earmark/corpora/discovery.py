"""Classify the files under a directory as audio or skipped."""

import errno
import os
from collections import Counter
from pathlib import Path

from earmark.audio.decoding import AUDIO_SUFFIXES, contains_audio
from earmark.corpora.listing import SkipKind, SkippedItem

MAX_DIRECTORY_DEPTH = 64
MAX_DIRECTORY_VISITS = 16  # symlinks can reach one directory by exponentially many paths

_FileId = tuple[int, int]

NOISE_DIRECTORY = "_background_noise_"
# These store copies of the working tree's audio under hashes.
_VERSION_CONTROL_DIRECTORIES = frozenset({".git", ".dvc", ".hg", ".svn"})


def discover_files(root: Path) -> tuple[list[str], list[SkippedItem]]:
    """Return the audio files under `root`, as sorted relative paths, and every other file.

    Symlinks are followed, except to an ancestor directory. A skipped file's content decides
    whether its kind says that it may hold audio.
    """
    audio_paths: list[str] = []
    skipped: list[SkippedItem] = []
    visit_counts: Counter[_FileId] = Counter()

    def visit_directory(directory: str, prefix: str, ancestors: tuple[_FileId, ...]) -> None:
        status = Path(directory).stat()
        if (file_id := (status.st_dev, status.st_ino)) in ancestors:
            skipped.append(SkippedItem(prefix, "a symlink to an ancestor", SkipKind.SYMLINK_LOOP))
            return
        visit_counts[file_id] += 1
        if len(ancestors) > MAX_DIRECTORY_DEPTH:
            raise OSError(0, f"nested more than {MAX_DIRECTORY_DEPTH} directories deep")
        if visit_counts[file_id] > MAX_DIRECTORY_VISITS:
            raise OSError(0, f"reached by more than {MAX_DIRECTORY_VISITS} symlinks")
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            path = prefix + entry.name
            printable_path = path.encode(errors="replace").decode()
            try:
                if printable_path != path:
                    may_hold_audio = entry.is_dir() or contains_audio(root / path)
                    kind = SkipKind.UNREADABLE if may_hold_audio else SkipKind.NOT_AUDIO
                    skipped.append(
                        SkippedItem(printable_path, "its name is not valid Unicode", kind)
                    )
                elif entry.is_dir():
                    visit_directory(entry.path, f"{path}/", (*ancestors, file_id))
                elif item := _classify_file(root, path):
                    skipped.append(item)
                else:
                    audio_paths.append(path)
            except OSError as error:
                skipped.append(_describe_error(printable_path, error))

    try:
        visit_directory(os.fspath(root), "", ())
    except OSError as error:
        skipped.append(_describe_error(".", error))
    return sorted(audio_paths), sorted(skipped)


def _describe_error(path: str, error: OSError) -> SkippedItem:
    if error.errno == errno.ELOOP:
        return SkippedItem(path, "a symlink loop", SkipKind.SYMLINK_LOOP)
    return SkippedItem(path, f"unreadable ({error.strerror})", SkipKind.UNREADABLE)


def _classify_file(root: Path, path: str) -> SkippedItem | None:
    """Return why the file at `path` is not a clip, or None if it is one."""
    parts = path.split("/")
    has_audio_suffix = path[path.rfind(".") :].lower() in AUDIO_SUFFIXES
    if "__MACOSX" in parts or path[0] == "." or "/." in path:
        reason = "macOS metadata" if "__MACOSX" in parts else "hidden"
        is_stored_copy = parts[0] in _VERSION_CONTROL_DIRECTORIES and not has_audio_suffix
        if is_stored_copy or not contains_audio(root / path):
            return SkippedItem(path, reason, SkipKind.HIDDEN)
        return SkippedItem(path, f"{reason} (holds audio)", SkipKind.HIDDEN_AUDIO)
    if not has_audio_suffix:
        if contains_audio(root / path):
            return SkippedItem(path, "audio without an audio suffix", SkipKind.UNKNOWN_SUFFIX)
        return SkippedItem(path, "not audio", SkipKind.NOT_AUDIO)
    if NOISE_DIRECTORY in parts:
        return SkippedItem(path, "background noise", SkipKind.BACKGROUND_NOISE)
    return None
