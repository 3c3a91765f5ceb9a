"""Hugging Face's audiofolder format: `metadata.csv` or `metadata.jsonl` beside the audio."""

import posixpath

from earmark.corpora.class_directories import apply_split_lists
from earmark.corpora.discovery import NOISE_DIRECTORY
from earmark.corpora.entries import add_entries
from earmark.corpora.formats import CorpusFormat, DirectoryContents, select_top_level
from earmark.corpora.listing import Listing
from earmark.corpora.manifests import read_manifest
from earmark.corpora.side_files import check_side_splits
from earmark.corpora.tables import read_head
from earmark.errors import EarmarkError

_METADATA_FILES = "metadata.csv", "metadata.jsonl"


def _read_directory(contents: DirectoryContents) -> Listing | None:
    root, candidates = contents.root, contents.find_side_files(_METADATA_FILES)
    top_level = set(select_top_level(candidates))
    # A nested file needs the `file_name` column that the `datasets` library requires.
    names = [
        name
        for name in candidates
        if name in top_level
        or (NOISE_DIRECTORY not in name.split("/") and "file_name" in read_head(root / name))
    ]
    if not names:
        return None
    if not top_level:
        _check_coverage(contents, names)
    listing = Listing(root, "audiofolder")
    add_entries(listing, (entry for name in names for entry in read_manifest(root / name, listing)))
    top_directories = {name.partition("/")[0] for name in names}
    if not top_level and listing.task == "speaker" and len(top_directories) > 1:
        return None  # class directories, each with a table of speakers
    _merge_split_lists(listing)
    check_side_splits(listing, contents)
    return listing


def _check_coverage(contents: DirectoryContents, names: list[str]) -> None:
    """Refuse nested metadata files that describe only some of the audio directories."""
    prefixes = tuple(f"{posixpath.dirname(name)}/" for name in names)
    for path in contents.audio_paths:
        if "/" in path and not path.startswith(prefixes):
            raise EarmarkError(
                f"{names[0]} describes only part of {contents.root}: no metadata file covers "
                f"{path}. Add one for every directory, or remove it if the directories are the "
                "classes."
            )


def _merge_split_lists(listing: Listing) -> None:
    """Apply Speech Commands' split lists to the clips that the metadata gives no split."""
    metadata_clips = listing.clips
    if apply_split_lists(listing, ""):
        pairs = [*zip(metadata_clips, listing.clips, strict=True)]
        listing.clips = [clip if clip.split else listed for clip, listed in pairs]
        for clip, listed in pairs:
            if clip.split and listed.split not in ("train", clip.split):
                listing.split_error = f"The metadata and the split lists disagree on {clip.path}."


FORMAT = CorpusFormat(read_directory=_read_directory)
