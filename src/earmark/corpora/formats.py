"""The interface of a corpus format. `earmark.corpora.reading.FORMATS` is the registry."""

import posixpath
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from earmark.corpora.listing import SPLIT_NAMES, Listing


class DirectoryContents(NamedTuple):
    """The files under a corpus directory, as sorted paths relative to `root`."""

    root: Path
    audio_paths: list[str]
    side_files: list[str]

    def find_side_files(self, file_names: Collection[str]) -> list[str]:
        """Return the side files, at any depth, whose lowercase name is in `file_names`."""
        return [path for path in self.side_files if posixpath.basename(path).lower() in file_names]


class CorpusFormat(NamedTuple):
    """A format's readers. Each returns None if its input is not in this format.

    Attributes:
        read_file: Reads a corpus that is given as one file.
        read_directory: Reads a corpus that is given as a directory. It adds the side files that it
            reads to `Listing.used_files`; the caller accounts for all other files.
        defers_to_class_directories: Whether class directories take precedence if this format's
            files are invalid, or give no other clips or labels.
    """

    read_file: Callable[[Path], Listing | None] = lambda _: None
    read_directory: Callable[[DirectoryContents], Listing | None] = lambda _: None
    defers_to_class_directories: bool = False


def select_top_level(paths: Iterable[str]) -> list[str]:
    """Return the `paths` that are directly in the root, or in a split directory under it."""
    return [path for path in paths if posixpath.dirname(path).lower() in ("", *SPLIT_NAMES)]
