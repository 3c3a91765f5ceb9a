"""Lhotse manifests: cuts, or recordings beside their supervisions. Each supervision is a clip."""

import math
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from earmark.corpora.columns import LABEL_COLUMNS, PATH_COLUMNS
from earmark.corpora.entries import (
    ManifestEntry,
    add_entries,
    find_working_directory,
    join_path,
    select_labels,
)
from earmark.corpora.formats import CorpusFormat, DirectoryContents, select_top_level
from earmark.corpora.listing import Clip, Listing, SkipKind, SkippedItem, Split, find_splits_in_name
from earmark.corpora.tables import JSON_SUFFIXES, find_file, get_format_suffix, read_objects
from earmark.errors import EarmarkError
from earmark.records import format_validation_error

_Seconds = Annotated[float, Field(gt=-1e7, lt=1e7)]
_Channels = int | list[int]

_KEYS_BY_KIND = {"cuts": {"supervisions", "tracks"}, "recordings": {"sources"}}
_KEYS_BY_KIND["supervisions"] = {"recording_id"}
_TIME_TOLERANCE_S = 0.001  # times are rounded


class _LhotseModel(BaseModel):
    model_config = ConfigDict(defer_build=True)


class _AudioSource(_LhotseModel):
    type: str
    channels: list[int] = [0]
    source: str


class _Recording(_LhotseModel):
    id: str
    sources: list[_AudioSource] = Field(min_length=1)
    duration: _Seconds
    transforms: list[dict[str, Any]] | None = None

    @property
    def is_transformed(self) -> bool:
        return any(transform.get("name") != "Resample" for transform in self.transforms or ())


class _Supervision(_LhotseModel):
    recording_id: str
    start: _Seconds
    duration: _Seconds
    channel: _Channels = 0
    text: str | None = None
    speaker: str | None = None
    custom: dict[str, Any] | None = None


class _Cut(_LhotseModel):
    start: _Seconds = 0
    duration: _Seconds = math.inf
    supervisions: list[_Supervision] = []
    recording: _Recording | None = None


def _detect_manifest_kind(path: Path) -> str | None:
    """Return `cuts`, `recordings` or `supervisions` if a file's first object is one of these."""
    if get_format_suffix(path) not in JSON_SUFFIXES:
        return None
    _, first_record = next(read_objects(path), (0, {}))
    if "id" not in first_record or first_record.keys() & set(PATH_COLUMNS):
        return None
    return next((kind for kind, keys in _KEYS_BY_KIND.items() if first_record.keys() & keys), None)


def _read_supervisions(
    name: str, listing: Listing, split: Split | None = None
) -> Iterator[ManifestEntry]:
    """Yield the supervisions of the manifest `name`, relative to the listing's root."""
    kind = _detect_manifest_kind(listing.root / name) or "cuts"
    cuts = list(
        _read_models(listing, name, _Cut)
        if kind == "cuts"
        else _pair_manifests(listing, name, kind)
    )
    source_paths = [cut.recording.sources[0].source for _, cut in cuts if cut.recording]
    base = find_working_directory(listing.root, posixpath.dirname(name), source_paths)
    for location, cut in cuts:
        if not (recording := cut.recording) or recording.is_transformed:
            listing.unusable.append(
                SkippedItem(
                    location, "is not a plain stretch of one recording", SkipKind.UNSUPPORTED
                )
            )
            continue
        if not cut.supervisions:
            listing.unusable.append(
                SkippedItem(location, "has no supervision", SkipKind.UNLABELLED)
            )
        for supervision in cut.supervisions:
            start = round(max(0, cut.start + max(0, supervision.start)), 6)
            end = round(
                max(start, cut.start + min(cut.duration, supervision.start + supervision.duration)),
                6,
            )
            span = start, None if end > recording.duration - _TIME_TOLERANCE_S else end
            source, channel = _find_source(location, recording, supervision.channel)
            path, label = join_path(base, source), _get_label(supervision)
            listing.labels_are_transcripts |= label == supervision.text
            yield ManifestEntry(
                location,
                Clip(path, label, supervision.speaker, recording.id, split, *span, channel),
            )


def _pair_manifests(listing: Listing, name: str, kind: str) -> Iterator[tuple[str, _Cut]]:
    """Join a recordings manifest and a supervisions manifest into one cut per supervision."""
    paired_kind = "recordings" if kind == "supervisions" else "supervisions"
    directory, file = posixpath.split(name)
    paired_file = find_file(
        listing.root / directory, paired_kind.join(file.lower().rsplit(kind, 1))
    )
    if not paired_file or kind not in file.lower():
        raise EarmarkError(
            f"{listing.root / name} holds Lhotse {kind}. Put its {paired_kind} beside it, "
            f"under the same name with '{paired_kind}' for '{kind}'."
        )
    names = {kind: name, paired_kind: posixpath.join(directory, paired_file.name)}
    recordings = {r.id: r for _, r in _read_models(listing, names["recordings"], _Recording)}
    for location, supervision in _read_models(listing, names["supervisions"], _Supervision):
        if recording := recordings.get(supervision.recording_id):
            yield location, _Cut(supervisions=[supervision], recording=recording)
        else:
            listing.unusable.append(
                SkippedItem(
                    location, f"there is no recording {supervision.recording_id}", SkipKind.MISSING
                )
            )


def _read_models[Model: _LhotseModel](
    listing: Listing, name: str, model: type[Model]
) -> Iterator[tuple[str, Model]]:
    listing.used_files.add(name)
    for number, record in read_objects(listing.root / name):
        location = f"{name}, line {number}"
        try:
            yield location, model.model_validate(record)
        except ValidationError as error:
            raise EarmarkError(
                f"{location}, is not as Lhotse writes it: {format_validation_error(error)}."
            ) from None


def _find_source(
    location: str, recording: _Recording, channel: _Channels
) -> tuple[str, int | None]:
    """Return the file that holds `channel`, and its index there if it is one of several."""
    channels = {channel} if isinstance(channel, int) else set(channel)
    source = max(recording.sources, key=lambda source: bool(channels & set(source.channels)))
    if source.type != "file":
        raise EarmarkError(
            f"{location}, takes its audio from a source of the type {source.type!r}. Earmark never "
            "runs a corpus's commands or opens its URLs: save the audio as files."
        )
    indices = [index for index, number in enumerate(source.channels) if number in channels]
    return source.source, indices[0] if len(indices) == 1 < len(source.channels) else None


def _get_label(supervision: _Supervision) -> str:
    choices = (*map((supervision.custom or {}).get, LABEL_COLUMNS), supervision.text)
    return next((label.strip() for label in choices if isinstance(label, str)), "")


def _read_file(path: Path) -> Listing | None:
    return _read_manifests(path.parent, {path.name: None}) if _detect_manifest_kind(path) else None


def _read_directory(contents: DirectoryContents) -> Listing | None:
    """Read the top-level cuts, or else the supervisions. Each file's name gives its split."""
    for kind in "cuts", "supervisions":
        if splits_by_name := {
            name: next(reversed(find_splits_in_name(name)), None)
            for name in select_top_level(contents.side_files)
            if kind in re.findall("[a-z]+", name.lower())
            and _detect_manifest_kind(contents.root / name) == kind
        }:
            return _read_manifests(contents.root, splits_by_name)
    return None


def _read_manifests(root: Path, splits_by_name: dict[str, Split | None]) -> Listing:
    listing = Listing(root, "Lhotse")
    entries = [
        entry
        for name, split in splits_by_name.items()
        for entry in _read_supervisions(name, listing, split)
    ]
    add_entries(listing, select_labels(listing, entries))
    return listing


FORMAT = CorpusFormat(_read_file, _read_directory, defers_to_class_directories=True)
