"""Formats that are recognized but not read. Each is refused with instructions to convert it."""

import posixpath
import re
from pathlib import Path

from earmark.corpora.formats import CorpusFormat, DirectoryContents
from earmark.corpora.tables import get_format_suffix, read_head
from earmark.errors import EarmarkError

MANIFEST_DESCRIPTION = "a CSV manifest with the columns path and label"
COLUMNAR_FORMATS = {".parquet": "Parquet", ".arrow": "Arrow"}
ANNOTATION_FORMATS = {".textgrid": "a Praat TextGrid", ".eaf": "an ELAN file", ".rttm": "RTTM"}
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")

_REGION_HINT = "Write a CSV manifest with a row for each region: path, label, start and end."
_TRACK_SUFFIXES = (".txt", ".lab", ".tsv", ".csv")
_LABEL_TRACK_LINE = re.compile(r"\d+(?:[.,]\d+)?[\t ]\d+(?:[.,]\d+)?[\t ]")


def describe_unsupported_file(path: Path, name: str) -> str | None:
    """Return the error message for `path`, displayed as `name`, if its format is unsupported."""
    suffix = get_format_suffix(path)
    if format_name := COLUMNAR_FORMATS.get(suffix):
        if path.stem.lower() == "metadata":
            return f"{name} is {format_name}, which is not read. Save it as metadata.csv."
        return (
            f"{name} is {format_name}, which is not read. Write the audio that it holds out as "
            f"files, and list them in {MANIFEST_DESCRIPTION}."
        )
    if path.name.lower() == "info.labels":
        return (
            f"{name} belongs to an Edge Impulse export, which is not read. Write "
            f"{MANIFEST_DESCRIPTION}, and its category as split."
        )
    if format_name := ANNOTATION_FORMATS.get(suffix):
        return f"{name} is {format_name}, which is not read. {_REGION_HINT}"
    if suffix in _TRACK_SUFFIXES and _LABEL_TRACK_LINE.match(read_head(path)):
        return (
            f"{name} is a label track (start, end, label), as Audacity exports it, which is not "
            f"read. {_REGION_HINT}"
        )
    return None


def _check_file(path: Path) -> None:
    if message := describe_unsupported_file(path, str(path)):
        raise EarmarkError(message)


def _check_directory(contents: DirectoryContents) -> None:
    root = contents.root
    for name in contents.side_files:
        file_name = posixpath.basename(name).lower()
        if file_name in ("metadata.parquet", "info.labels") or (
            not contents.audio_paths and get_format_suffix(Path(name)) in COLUMNAR_FORMATS
        ):
            raise EarmarkError(describe_unsupported_file(root / name, name))
        if file_name == "validated.tsv" and "client_id" in read_head(root / name):
            raise EarmarkError(
                f"{root} is a Common Voice release, whose clips are listed in TSV files. Give one "
                f"of them, such as {root / name}."
            )


FORMAT = CorpusFormat(_check_file, _check_directory)
