"""Which files of an output directory Earmark wrote, and so may replace or delete.

A command lists its files with their SHA-256 in `FILE_LIST`. The list is untrusted: an entry counts
only if it names a regular file inside the directory, through no link, whose content has that hash.

A pattern is a relative glob in which `#` stands for a number.
"""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

FILE_LIST = ".earmark-files.json"

_FORMAT = {"format": "earmark-files", "version": 1}
_MAX_JSON_BYTES = 2**30


def _add_prefix(directory: str, patterns: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{directory}/{pattern}" for pattern in patterns)


# What each command may write. Anything else at these paths is refused before the work starts.
_RESULT_FILES = "result.json", "report.html"
_MODEL_FILES = "model.json", "model.safetensors"
TRAINING_FILES = REPAIR_FILES = *_RESULT_FILES, *_MODEL_FILES
RUN_FILES = (
    *(*_RESULT_FILES, "plan.json", "examples/#-clean.wav", "examples/#-triggered.wav"),
    *(*_add_prefix("model", _MODEL_FILES), *_add_prefix("clean-model", _MODEL_FILES)),
)
SCAN_FILES = *_RESULT_FILES, "examples/#.wav"
AUDIT_FILES = (
    *SCAN_FILES,
    *("cleaned.csv", "clips.csv", "label-errors.csv", "unusable.csv", "windows.csv"),
    "unresolved.csv",
)
_DEMO_CORPUS_FILES = (
    *("poisoned/earmark-poison.json", "poisoned/testing_list.txt", "poisoned/validation_list.txt"),
    "poisoned/*/*_nohash_#.wav",
)
DEMO_FILES = (
    *(*_RESULT_FILES, *_DEMO_CORPUS_FILES, *_add_prefix("run", RUN_FILES)),
    *(*_add_prefix("audit", AUDIT_FILES), *_add_prefix("retrained", TRAINING_FILES)),
)
STUDY_REPORT_FILES = (
    *("report.html", "table.csv", "table.md", "table.tex"),
    *("pictures/plot-#.svg", "pictures/spectrograms.png", "pictures/tsne-#.png"),
)
PLAYLIST_FILES = "playlist.json", "playlist.wav"
SELECTION_FILES = "selection.json", "distances.png"
EMBEDDER_FILES = "xvector.json", "xvector.safetensors"
CONVERTER_FILES = "converter.json", "converter.safetensors", "training.safetensors", "report.html"
# Results that have a record of their own, and so can share a directory with a `result.json`.
_INDEPENDENT_FILES = {*PLAYLIST_FILES, *SELECTION_FILES, *EMBEDDER_FILES, *CONVERTER_FILES} - {
    "report.html"
}

# Releases up to 0.3.0 wrote no list, so the name and format of a record identify its files.
_UNLISTED_FILES: dict[str, dict[str, tuple[str, ...]]] = {
    "result.json": {
        "earmark-audit": AUDIT_FILES,
        "earmark-demo": (*_RESULT_FILES, *_DEMO_CORPUS_FILES),
        "earmark-repair": REPAIR_FILES,
        "earmark-run": RUN_FILES,
        "earmark-scan": SCAN_FILES,
        "earmark-study": STUDY_REPORT_FILES,
        "earmark-training": TRAINING_FILES,
    },
    "converter.json": {"earmark-converter": CONVERTER_FILES},
    "playlist.json": {"earmark-playlist": PLAYLIST_FILES},
    "selection.json": {"earmark-voice-selection": SELECTION_FILES},
    "xvector.json": {"earmark-xvector": EMBEDDER_FILES},
}
_DEMO_STEPS = "audit", "retrained", "run"


def find_written_files(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each file that Earmark wrote and nobody changed, by relative path."""
    listed = _read_object(directory, FILE_LIST).get("files")
    if isinstance(listed, dict):
        hashes = hash_files(directory, listed)
        written = {name: digest for name, digest in hashes.items() if digest == listed[name]}
        is_demo = any(f"{step}/{FILE_LIST}" in listed for step in _DEMO_STEPS)
    else:
        written = hash_files(directory, _list_unlisted_files(directory))
        is_demo = bool(written) and _read_format(directory, "result.json") == "earmark-demo"
    for step in _DEMO_STEPS if is_demo else ():  # each is the output directory of its own command
        if is_direct_path(directory, step):
            nested = find_written_files(directory / step)
            nested |= hash_files(directory / step, [FILE_LIST])
            written |= {f"{step}/{name}": digest for name, digest in nested.items()}
    return written


def find_stale_files(
    directory: Path, written: Collection[str], patterns: Collection[str], *, is_input: bool
) -> set[str]:
    """Return the names in `written` that new output at `patterns` supersedes.

    A new `result.json` supersedes all files of the old one, whichever command wrote them, unless
    `is_input` says that the command reads some. Results under another record name stay.
    """
    stale = set(match_patterns(directory, patterns)).intersection(written)
    if _INDEPENDENT_FILES.isdisjoint(patterns) and not is_input:
        stale |= set(written) - _INDEPENDENT_FILES
    return stale


def format_file_list(hashes: Mapping[str, str]) -> str:
    """Return the content of a `FILE_LIST`."""
    return json.dumps({**_FORMAT, "files": dict(sorted(hashes.items()))}, indent=1) + "\n"


def hash_files(directory: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the SHA-256 of those `names` that are readable regular files inside `directory`."""
    hashes = {}
    for name in names:
        with suppress(OSError, ValueError):
            if _is_regular_file(directory, name):
                with (directory / name).open("rb") as file:
                    hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def match_patterns(directory: Path, patterns: Iterable[str]) -> Iterator[str]:
    """Yield the relative path of each existing entry that a pattern matches."""
    for pattern in patterns:
        expression = re.escape(pattern).replace(r"\*", "[^/]*").replace(r"\#", "[0-9]+")
        for path in directory.glob(pattern.replace("#", "*")):
            if re.fullmatch(expression, name := path.relative_to(directory).as_posix(), re.I):
                yield name


def is_direct_path(directory: Path, name: str) -> bool:
    """Whether `name` is a normalized relative path inside `directory` that crosses no link."""
    root = Path(os.path.realpath(directory))
    target = Path(os.path.realpath(root / name))
    return target.is_relative_to(root) and target.relative_to(root).as_posix() == name


def _is_regular_file(directory: Path, name: str) -> bool:
    return is_direct_path(directory, name) and (directory / name).is_file()


def _read_object(directory: Path, name: str) -> dict[str, Any]:
    """Return the JSON object in a regular file, or an empty one if there is none."""
    path = directory / name
    with suppress(OSError, RecursionError, ValueError):
        if _is_regular_file(directory, name) and path.stat().st_size <= _MAX_JSON_BYTES:
            content = json.loads(path.read_bytes())
            return content if isinstance(content, dict) else {}
    return {}


def _read_format(directory: Path, name: str) -> object:
    return _read_object(directory, name).get("format")


def _list_unlisted_files(directory: Path) -> Iterator[str]:
    for record_name, patterns_by_format in _UNLISTED_FILES.items():
        record = _read_object(directory, record_name)
        for pattern in patterns_by_format.get(str(record.get("format")), ()):
            if pattern.startswith("examples/"):
                numbers = range(1, _count_example_files(record) + 1)
                yield from (pattern.replace("#", str(number)) for number in numbers)
            elif record["format"] != "earmark-study" or _is_study_report(record, pattern):
                yield from match_patterns(directory, [pattern])


def _is_study_report(record: dict[str, Any], pattern: str) -> bool:
    """Whether a study's record lists the entry that holds `pattern`. An unfinished one has none."""
    names = record.get("files")
    return isinstance(names, list) and pattern.partition("/")[0] in names


def _count_example_files(record: dict[str, Any]) -> int:
    """Return the highest number under `examples/` that a run, scan or audit record describes."""
    with suppress(KeyError, TypeError):
        if record["format"] == "earmark-audit":
            return sum(len(finding["examples"]) for finding in record["findings"])
        return len(record["examples"]) * (2 if record["format"] == "earmark-scan" else 1)
    return 0
