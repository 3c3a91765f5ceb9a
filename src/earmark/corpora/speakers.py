"""The speaker corpora LibriSpeech, VCTK and VoxCeleb1, detected by their file names."""

import re
from pathlib import Path

from earmark.corpora.formats import CorpusFormat, DirectoryContents
from earmark.corpora.listing import Clip, Listing, SkipKind, SkippedItem, Split
from earmark.corpora.tables import find_file, normalize_path, normalize_unicode, read_lines
from earmark.errors import EarmarkError

_LAYOUTS = {
    "LibriSpeech": r"(?P<speaker>\d+)/(?P<session>\d+)/(?P=speaker)-(?P=session)-\d+",
    "VoxCeleb1": r"(?P<speaker>id1\d{4})/(?P<session>[^/]+)/\d{5}",
    "VCTK": r"(?P<speaker>p\d{3}|s5)/(?P=speaker)_\d{3}(?:_mic[12])?",
}
_IDEN_SPLIT = "iden_split.txt"
_IDEN_SPLITS: dict[str, Split] = {"1": "train", "2": "validation", "3": "test"}


def _read_directory(contents: DirectoryContents) -> Listing | None:
    """Read the layout that most of the files follow, or return None if there is none."""
    root, paths = contents.root, contents.audio_paths
    for layout, pattern in _LAYOUTS.items():
        search = re.compile(rf"(?:^|/){pattern}\.\w+$").search
        matches = [search(path) for path in paths]
        if 2 * sum(map(bool, matches)) <= len(paths):
            continue
        listing = Listing(root, layout, "speaker")
        path_set = set(paths)
        for path, match in zip(paths, matches, strict=True):
            if not match:
                listing.skipped.append(
                    SkippedItem(path, f"not named as {layout} names its files", SkipKind.UNLISTED)
                )
            elif "_mic2." in path and path.replace("_mic2.", "_mic1.") in path_set:
                listing.skipped.append(
                    SkippedItem(path, "the second microphone", SkipKind.SECOND_MICROPHONE)
                )
            else:
                speaker, session = match["speaker"], match.groupdict().get("session")
                listing.clips.append(
                    Clip(path, speaker, speaker, session and f"{speaker}/{session}")
                )
        if layout == "VoxCeleb1" and (file := _find_iden_split(root, listing.clips[0].path)):
            listing.used_files.add(file.relative_to(root).as_posix())
            _apply_iden_split(listing, read_lines(file))
        return listing
    return None


def _find_iden_split(root: Path, clip: str) -> Path | None:
    """Search each directory from `root` down to the parent of the speaker directories."""
    directories = Path(clip).parents[2:][::-1]
    return next(
        filter(None, (find_file(root / directory, _IDEN_SPLIT) for directory in directories)), None
    )


def _apply_iden_split(listing: Listing, lines: list[str]) -> None:
    splits: dict[str, Split] = {}
    for line in lines:
        number, *rest = line.split(maxsplit=1)
        if number not in _IDEN_SPLITS or not rest:
            raise EarmarkError(f"{_IDEN_SPLIT} has the line {line!r}; expected '<1|2|3> <path>'.")
        if (
            splits.setdefault(_get_utterance_key(rest[0]), _IDEN_SPLITS[number])
            != _IDEN_SPLITS[number]
        ):
            raise EarmarkError(f"{_IDEN_SPLIT} puts {rest[0]} in two splits.")
    clips = [
        clip._replace(split=splits.get(_get_utterance_key(clip.path))) for clip in listing.clips
    ]
    listing.clips = [clip for clip in clips if clip.split]
    listing.skipped += [
        SkippedItem(c.path, f"not in {_IDEN_SPLIT}", SkipKind.UNLISTED)
        for c in clips
        if not c.split
    ]
    if missing := splits.keys() - {_get_utterance_key(clip.path) for clip in clips}:
        listing.notes.append(
            f"{len(missing)} of the {len(splits)} entries of {_IDEN_SPLIT} match no file, "
            f"such as {min(missing)}."
        )


def _get_utterance_key(path: str) -> str:
    """Return `speaker/video/number`, without leading directories or the file suffix."""
    return "/".join(normalize_unicode(normalize_path(path)).split("/")[-3:]).rpartition(".")[0]


FORMAT = CorpusFormat(read_directory=_read_directory)
