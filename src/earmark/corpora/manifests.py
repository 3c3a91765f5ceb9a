"""Corpora described by a CSV, TSV or JSON Lines manifest."""

import math
import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from earmark.corpora.columns import (
    CHANNEL_COLUMN,
    LABEL_COLUMNS,
    PATH_COLUMNS,
    SPEAKER_COLUMNS,
    TRANSCRIPT_COLUMNS,
    Cells,
    ManifestSchema,
    TimeRole,
    get_cell,
    infer_schema,
)
from earmark.corpora.entries import (
    ManifestEntry,
    add_entries,
    find_working_directory,
    join_path,
    parse_channel,
    parse_seconds,
    select_base_directory,
)
from earmark.corpora.formats import CorpusFormat
from earmark.corpora.listing import SPLIT_NAMES, Clip, Listing, SkipKind, SkippedItem, Split
from earmark.corpora.tables import (
    JSON_SUFFIXES,
    format_csv,
    get_format_suffix,
    normalize_column_name,
    read_table,
)
from earmark.errors import EarmarkError, format_unknown_name

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES)

_MAX_NAMED_COLUMNS = 20


def read_manifest(
    manifest: Path, listing: Listing, *, require_labels: bool = True
) -> Iterator[ManifestEntry]:
    """Yield a manifest's rows, and record in `listing` how its columns were read."""
    name = manifest.relative_to(listing.root).as_posix()
    directory = posixpath.dirname(name)
    listing.used_files.add(name)
    table = read_table(
        manifest, PATH_COLUMNS, (*LABEL_COLUMNS, *SPEAKER_COLUMNS, *TRANSCRIPT_COLUMNS)
    )
    rows = {line: row for line, row in table if any(row.values()) and not _is_header(row)}
    if not rows:
        return
    schema = infer_schema(
        name, [*rows.values()], is_json=get_format_suffix(manifest) in JSON_SUFFIXES
    )
    directory_split = next(filter(None, map(SPLIT_NAMES.get, directory.lower().split("/"))), None)
    if directory_split and "split" not in schema.unread_splits:
        schema = replace(schema, unread_splits=[])  # a `fold` or `subset` only subdivides it
    _record_schema(name, schema, listing, require_labels=require_labels)
    listed_paths = {line: get_cell(row, schema.paths) for line, row in rows.items()}
    base = _find_base_directory(name, schema, [*filter(None, listed_paths.values())], listing)

    for line, row in rows.items():
        location = f"{name}, line {line}"
        if not (listed_path := listed_paths[line]):
            listing.unusable.append(SkippedItem(location, "names no file", SkipKind.MISSING))
            continue
        speaker, transcript = get_cell(row, schema.speakers), get_cell(row, schema.transcripts)
        if schema.labels:
            label = get_cell(row, schema.labels)
        else:  # `load_corpus` picks the speaker or the transcript by task
            label = speaker and (transcript or speaker) if schema.speakers else transcript
        start_s, end_s, duration_s = (
            _read_time(row, schema, role, location) for role in ("start", "end", "duration")
        )
        if is_derived_end := end_s is None and (start_s is not None or schema.is_nemo):
            end_s = (start_s or 0.0) + duration_s if duration_s else None
        clip = Clip(
            join_path(base, listed_path),
            label or "",
            speaker,
            get_cell(row, ["recording"]),
            _read_split(row, schema, location, listing) or directory_split,
            start_s or 0.0,
            end_s,
            parse_channel(row.get(CHANNEL_COLUMN), location),
        )
        yield ManifestEntry(location, clip, end_is_file_duration=is_derived_end and start_s is None)


def format_manifest(clips: Sequence[Clip], root: Path, directory: Path) -> str:
    """Return a CSV manifest of `clips` under `root`, with paths relative to `directory`."""
    root, directory = root.resolve(), directory.resolve()
    base = Path(os.path.relpath(root, directory)) if root.drive == directory.drive else root
    header = ["path", "label", "speaker", "recording", "split", "start", "end"]
    if any(clip.channel is not None for clip in clips):
        header.append(CHANNEL_COLUMN)
    rows = (((base / clip.path).as_posix(), *clip[1 : len(header)]) for clip in clips)
    return format_csv(header, rows)


def _is_header(row: Cells) -> bool:
    """Whether `row` repeats the header, as in two concatenated manifests."""
    return all(normalize_column_name(value) == name for name, value in row.items())


def _record_schema(
    name: str, schema: ManifestSchema, listing: Listing, *, require_labels: bool
) -> None:
    if schema.labels:
        if schema.labels[0] not in LABEL_COLUMNS:
            listing.notes.append(f"{name}: the column {schema.labels[0]} is read as the label.")
    elif schema.speakers:
        listing.task, listing.labels_are_transcripts = "speaker", bool(schema.transcripts)
        listing.task_notes.append(f"{name} has no label column, so its speakers are the labels.")
    elif schema.transcripts:
        listing.labels_are_transcripts = True
        listing.notes.append(f"{name} has no label column, so its transcripts are the labels.")
    elif require_labels:
        raise EarmarkError(
            f"{name} has no column named label, or "
            f"{', '.join(LABEL_COLUMNS[1:] + TRANSCRIPT_COLUMNS)}. Rename the column of labels."
        )
    listing.notes += [
        f"{name}: the column {column} is read as the split."
        for column in schema.splits
        if column != "split"
    ]
    if schema.unused:
        extra_count = len(schema.unused) - _MAX_NAMED_COLUMNS
        suffix = f" and {extra_count} more" if extra_count > 0 else ""
        names = ", ".join(column[:40] for column in schema.unused[:_MAX_NAMED_COLUMNS])
        listing.notes.append(f"{name} has unused columns: {names}{suffix}.")
    if time_columns := ", ".join(column.name for column in schema.times):
        listing.time_source = f"{name}, columns {time_columns}"


def _find_base_directory(
    name: str, schema: ManifestSchema, paths: list[str], listing: Listing
) -> str:
    """Return the directory that the manifest's relative `paths` start from."""
    base = directory = posixpath.dirname(name)
    if schema.is_nemo:
        base = find_working_directory(listing.root, directory, paths)
    elif "client_id" in schema.speakers:  # Common Voice lists bare file names
        candidates = [directory, posixpath.join(directory, "clips")]
        base = select_base_directory(listing.root, candidates, paths)
    if join_path(base, ".") != join_path(directory, "."):
        relative_base = os.path.relpath(listing.root / base, listing.root / directory)
        listing.notes.append(f"The paths in {name} start from {Path(relative_base).as_posix()}.")
    return base


def _read_split(
    row: Cells, schema: ManifestSchema, location: str, listing: Listing
) -> Split | None:
    for column in () if listing.split_error else schema.unread_splits:
        if (value := row.get(column, "").lower()) and value not in SPLIT_NAMES:
            listing.split_error = (
                f"{location}: the column {column} looks like a split. "
                f"{format_unknown_name('split', value, SPLIT_NAMES)}"
            )
    splits = {SPLIT_NAMES[row[column].lower()] for column in schema.splits if row.get(column)}
    if len(splits) > 1:
        listing.split_error = f"{location}: the columns {' and '.join(schema.splits)} disagree."
    return min(splits, default=None)


def _read_time(row: Cells, schema: ManifestSchema, role: TimeRole, location: str) -> float | None:
    """Return the row's time of `role` in seconds, refusing two columns that disagree."""
    times = {
        column.name: value / column.units_per_second
        for column in schema.times
        if column.role == role
        and (
            value := parse_seconds(
                row.get(column.name), column.name, location, is_end=role == "end"
            )
        )
        is not None
    }
    if times and not math.isclose(min(times.values()), max(times.values()), abs_tol=0.01):
        raise EarmarkError(
            f"{location}: the columns {' and '.join(times)} both give the clip's {role}, and they "
            "disagree. Name the span's columns start and end, and remove the others."
        )
    return next(iter(times.values()), None)


def _read_file(path: Path) -> Listing | None:
    if get_format_suffix(path) not in MANIFEST_SUFFIXES:
        return None
    listing = Listing(path.parent, "manifest")
    add_entries(listing, read_manifest(path, listing))
    return listing


FORMAT = CorpusFormat(read_file=_read_file)
