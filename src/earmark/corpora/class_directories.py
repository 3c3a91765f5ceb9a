"""Corpora with one directory per class, including Speech Commands."""

import hashlib
import re
from collections import defaultdict
from pathlib import Path

from earmark.corpora.formats import DirectoryContents
from earmark.corpora.listing import (
    SPLIT_NAMES,
    Clip,
    Listing,
    SkipKind,
    SkippedItem,
    Split,
    find_splits_in_name,
)
from earmark.corpora.manifests import MANIFEST_SUFFIXES
from earmark.corpora.side_files import check_side_files
from earmark.corpora.tables import (
    find_file,
    get_format_suffix,
    normalize_path,
    normalize_unicode,
    read_lines,
)
from earmark.errors import EarmarkError

SPEAKER_SEPARATOR = "_nohash_"
SPLIT_LISTS: dict[Split, str] = {"validation": "validation_list.txt", "test": "testing_list.txt"}

_GROUP_DIRECTORY = re.compile(r"(?:actor|fold|session|batch|part|shard)[ _-]?\d+", re.IGNORECASE)
_LAYOUT_HINT = "Lay clips out as train/<label>/<file> and test/<label>/<file>, or use a manifest."


def read_class_directories(contents: DirectoryContents) -> Listing:
    """Read class directories, and check them against the side files."""
    listing = _read_paths(contents.root, contents.audio_paths)
    check_side_files(listing, contents)
    if not listing.clips and not listing.label_error:
        suffixes = {*MANIFEST_SUFFIXES, ".scp"} - {".txt"}
        for name in contents.side_files:
            if get_format_suffix(Path(name)) in suffixes:
                raise EarmarkError(
                    f"{listing.root} has no directory of audio for each class. If "
                    f"{listing.root / name} lists its clips, give that file instead."
                )
    return listing


def _read_paths(root: Path, paths: list[str]) -> Listing:
    """Read `[<split>/]<label>/[<recording>/]<file>`, below any common parent directories."""
    listing = Listing(root, "a folder for each class")
    nested = [path.split("/") for path in paths if "/" in path]
    depth = _compute_common_depth(nested)
    prefix = "".join(f"{directory}/" for directory in nested[0][:depth]) if nested else ""
    has_lists = any(find_file(root / prefix, name) for name in SPLIT_LISTS.values())
    relative = [parts[depth:] for parts in nested]
    has_splits = _has_split_directories(root, relative, has_lists=has_lists)
    training_classes = _find_classes_beside_splits(root, relative) if has_splits else set()
    if not has_splits:
        _check_nested_classes(root, relative)
    inner_splits = {parts[1].lower() if parts[2:] else "" for parts in relative}
    has_inner_splits = not has_splits and not has_lists and inner_splits <= SPLIT_NAMES.keys()

    for path in paths:
        *directories, name = path.split("/")
        directories = directories[depth:]
        split: Split | None = None
        if directories and directories[0] in training_classes:
            split = "train"
        elif directories and (has_splits or has_inner_splits):
            split = SPLIT_NAMES.get(directories.pop(0 if has_splits else 1).lower())
        if not directories or (has_splits and not split):
            location = "a train, validation or test" if directories else "a class's"
            listing.skipped.append(
                SkippedItem(path, f"not in {location} folder", SkipKind.UNLISTED)
            )
            continue
        speaker, separator, _ = name.partition(SPEAKER_SEPARATOR)
        recording = "/".join(directories) if directories[1:] else None
        listing.clips.append(
            Clip(path, directories[0], speaker if separator else None, recording, split)
        )

    has_speakers = bool(listing.clips) and all(clip.speaker for clip in listing.clips)
    if has_speakers:
        listing.layout = "Speech Commands"
    has_splits = has_splits or has_inner_splits
    if not has_splits and not has_lists and (names := inner_splits & SPLIT_NAMES.keys()):
        listing.split_error = (
            f"Only some clips in {root} lie in <label>/{min(names)}/, which looks like a split. "
            f"{_LAYOUT_HINT}"
        )
    _check_class_names(listing, has_lists=has_lists)
    if not has_splits and not apply_split_lists(listing, prefix) and has_speakers:
        listing.clips = [
            c._replace(split=compute_official_split(c.speaker or "")) for c in listing.clips
        ]
        listing.split_notes.append(
            "There are no split lists, so Speech Commands' rule split the speakers."
        )
    return listing


def compute_official_split(speaker: str) -> Split:
    """Return the split that Speech Commands' published rule gives a speaker."""
    percent = int(hashlib.sha1(speaker.encode()).hexdigest(), 16) % 2**27 * 100 / (2**27 - 1)
    return "validation" if percent < 10 else "test" if percent < 20 else "train"


def _check_class_names(listing: Listing, *, has_lists: bool) -> None:
    labels = sorted({clip.label for clip in listing.clips})
    hint = "If the labels are in the file names, list them in a manifest with path and label."
    if len(labels) == 1:
        listing.notes.append(f"There is only one class, the directory {labels[0]}. {hint}")
    elif labels and not has_lists and all(map(_GROUP_DIRECTORY.fullmatch, labels)):
        listing.label_error = (
            f"The directories {', '.join(labels[:3])} in {listing.root} look like speakers or "
            f"batches, not classes. {hint} If speakers are the classes, pass --task speaker."
        )


def _has_split_directories(root: Path, paths: list[list[str]], *, has_lists: bool) -> bool:
    """Return whether the top directories are splits. `train` may also be a spoken keyword."""
    top_directories = {parts[0] for parts in paths}
    splits = {directory for directory in top_directories if directory.lower() in SPLIT_NAMES}
    with_classes = {parts[0] for parts in paths if parts[2:]}
    if len(with_classes & splits) > 1 or (with_classes and with_classes <= splits):
        return True
    if any(
        parts[0] in splits and parts[1] in top_directories - splits for parts in paths if parts[2:]
    ):
        return True
    if has_lists and not with_classes:  # the lists give the split, as in a poisoned copy
        return False
    # As `train_set` and `test_set`.
    candidates = top_directories if all(map(find_splits_in_name, top_directories)) else with_classes
    is_split_like = (
        len({split for directory in candidates for split in find_splits_in_name(directory)[:1]}) > 1
    )
    if (is_split_like and not has_lists) or (
        splits
        and (top_directories == splits or (splits <= with_classes and len(top_directories) <= 3))
    ):
        raise EarmarkError(
            f"Cannot tell whether {', '.join(sorted(top_directories)[:20])} in {root} are "
            f"splits or classes. {_LAYOUT_HINT}"
        )
    return False


def _check_nested_classes(root: Path, paths: list[list[str]]) -> None:
    """Refuse a top directory that mostly repeats the other classes, as `holdout/<label>/` does."""
    children: defaultdict[str, set[str]] = defaultdict(set)
    for parts in paths:
        children[parts[0]].add(parts[1])
    for directory, names in children.items():
        # Numbered speakers often hold numbered sessions.
        class_count = sum(name != directory and name in children for name in names)
        if not directory.isdigit() and 2 * class_count > len(names):
            raise EarmarkError(
                f"{root}: the directory {directory} contains the other classes, so it looks like "
                f"a split. {_LAYOUT_HINT}"
            )


def _find_classes_beside_splits(root: Path, paths: list[list[str]]) -> set[str]:
    """Return the top directories that are training classes, as in Mycroft Precise's layout.

    Raises:
        EarmarkError: A top directory is a split of unknown name, or a class beside `train`.
    """
    split_paths = [parts for parts in paths if parts[0].lower() in SPLIT_NAMES]
    labels = {parts[1] for parts in split_paths if parts[2:]}
    other_paths = [parts for parts in paths if parts[0].lower() not in SPLIT_NAMES]
    others = {parts[0] for parts in other_paths}
    ambiguous = {parts[0] for parts in other_paths if parts[2:] and parts[1] in labels} - labels
    ambiguous |= {name for name in others - labels if find_splits_in_name(name)}
    if any(SPLIT_NAMES[parts[0].lower()] == "train" for parts in split_paths):
        ambiguous |= others & labels
    if ambiguous:
        raise EarmarkError(
            f"{root}: the directory {min(ambiguous)} looks like a split or a class, but is not one "
            f"of train, validation and test, nor inside one. {_LAYOUT_HINT}"
        )
    return others if others & labels else set()


def _compute_common_depth(paths: list[list[str]]) -> int:
    """Count the leading directories that all `paths` share, such as an extracted archive's."""
    depth = 0
    while (
        len({parts[depth] for parts in paths}) == 1 and paths[0][depth].lower() not in SPLIT_NAMES
    ):
        if any(len(parts) < depth + 3 for parts in paths):
            break
        depth += 1
    return depth


def apply_split_lists(listing: Listing, prefix: str) -> bool:
    """Assign splits from the `SPLIT_LISTS` under `prefix`, and return whether any exists."""
    files = {split: find_file(listing.root / prefix, name) for split, name in SPLIT_LISTS.items()}
    lists = {split: file.name for split, file in files.items() if file}
    if not lists:
        return False
    listing.used_files.update(prefix + name for name in lists.values())
    # Match without suffixes, since a transcoded corpus keeps lists that name .wav files.
    stems = [_get_normalized_stem(clip.path) for clip in listing.clips]
    clip_stems = set(stems)
    splits: dict[str, Split] = {}
    for split, name in lists.items():
        entries = [
            prefix + normalize_path(line) for line in read_lines(listing.root / prefix / name)
        ]
        for entry in entries:
            if splits.setdefault(_get_normalized_stem(entry), split) != split:
                raise EarmarkError(f"{entry} is in both {' and '.join(lists.values())}.")
        if missing := [entry for entry in entries if _get_normalized_stem(entry) not in clip_stems]:
            listing.notes.append(
                f"{len(missing)} of the {len(entries)} entries of {name} match no file, "
                f"such as {missing[0]}."
            )
    listing.clips = [
        clip._replace(split=splits.get(stem, "train"))
        for clip, stem in zip(listing.clips, stems, strict=True)
    ]
    return True


def _get_normalized_stem(path: str) -> str:
    return normalize_unicode(path.rpartition(".")[0])
