"""Assign a role to each column of a manifest, and refuse the ambiguous ones."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from earmark.corpora.listing import SPLIT_NAMES
from earmark.corpora.tables import NonFiniteNumber
from earmark.errors import EarmarkError

Cells = Mapping[str, str]
TimeRole = Literal["start", "end", "duration"]

# Each role's column names, in order of precedence.
PATH_COLUMNS = (
    *("path", "file_name", "audio_filepath", "audio_filename", "filename", "file_path", "filepath"),
    *("file", "audio", "audio_path", "audio_file", "audio_file_name", "wav", "wav_filename"),
)
LABEL_COLUMNS = ("label", "class", "command", "keyword", "word", "category")
SPEAKER_COLUMNS = ("speaker", "speaker_id", "client_id", "spk_id", "spk")
TRANSCRIPT_COLUMNS = ("text", "transcription", "transcript", "sentence", "txt")
CHANNEL_COLUMN = "channel_index"

_NEMO_PATH_COLUMNS = frozenset({"audio_filepath", "audio_filename"})
_NEMO_LABEL_COLUMNS = ("command", "target", "label")
_LABEL_SUFFIX = r"(?:e?s)?[_.]?(?:id|idx|index|name|str|\d+)?"
_LABEL_NAME = re.compile(
    rf"(?:.+[_.])?(?:label|class|intent|emotion){_LABEL_SUFFIX}|ground_truth|target"
)
# Unlike `emotion` or `age_class`, these cannot name a second attribute of a clip.
_LABEL_SYNONYM = re.compile(
    rf"(?:(?:true|gold|correct|corrected|new)_)?(?:label|class){_LABEL_SUFFIX}|ground_truth"
)
_SPLIT_NAME = re.compile(r"(?:.+[_.])?(?:split|partition)(?:_.+|\d+)?|subset|set")
# These names are a split only if their values look like one.
_WEAK_SPLIT_NAME = re.compile(r"(?:.+[_.])?(?:category|usage|stage|phase|subset|set)")
_SPLIT_LIKE_VALUE = re.compile(r"train|test|val|dev|hold|held", re.IGNORECASE)
_FOLD_NAME = re.compile(
    r"(?:.+[_.])?k?fold(?:_id)?|(?:is|in|for)_?(?:train|val|dev|test|eval)\w*|train|test|holdout"
)
# Matched against a name without its punctuation, so that `Start Time (s)` is `starttimes`.
_TIME_NAME = re.compile(
    r"(?:t|time|segment|seg|clip)?(?P<anchor>start|begin|onset|end|stop|offset|duration|dur)"
    r"(?:time)?(?:in)?(?:s|secs?|seconds?|(?P<milliseconds>ms|msecs?|millis|milliseconds?))?"
)
_TIME_LIKE_NAME = re.compile(
    r"(?:.*[\W_])?(?:start|beg|begin|onset|end|stop|offset|finish)(?:[\W_].*|\d+)?"
    r"|(?:start|begin|end|stop)(?:sample|frame|index|idx|pos|point|offset|time|ts|at)\w*"
    r"|(?:clip|word|keyword|utt|utterance|speech|audio|event|region|seg|segment|sample|frame)"
    r"(?:start|begin|onset|end|stop|offset)\w*"
    r"|(?:time_?)?(?:from|to|until)(?:_.*)?"
    r"|(?:time|timestamp|position|[tx]_?(?:min|max)|t[012])s?(?:[\W_]+m?s\W*)?"
)
_LENGTH_NAME = re.compile(r"dur|length|\blen|_len\b|(?:n|num)_?(?:samples|frames)")
_CLOCK_COLUMNS = ("time", "timestamp")
_TIME_OF_DAY = re.compile(r"0?[1-9]\d?:\d\d")
_TRUE_VALUES = frozenset({"1", "1.0", "true"})
_FALSE_VALUES = frozenset({"0", "0.0", "false"})
# Seconds, samples or a clock time, but no date and no Unix time.
_TIME_VALUE = re.compile(r"\d{1,9}(?:[.,]\d+)?\s*m?s?|\d+(?::\d\d)+(?:[.,]\d+)?")
_REGION_COLUMNS = ("segments", "regions", "events", "annotations", "timestamps", "span", "interval")
_NESTED_VALUE = re.compile(r"""\[\s*[\[{"'\d]|\{\s*["']""")
_ROLE_OF_ANCHOR: dict[str, TimeRole] = {
    **dict.fromkeys(("start", "begin", "onset", "offset"), "start"),
    **dict.fromkeys(("end", "stop"), "end"),
    **dict.fromkeys(("duration", "dur"), "duration"),
}


class TimeColumn(NamedTuple):
    """A column of times, whose values divided by `units_per_second` are seconds."""

    name: str
    role: TimeRole
    units_per_second: int


@dataclass(frozen=True)
class ManifestSchema:
    """The columns of one manifest by role. A row's first column of a role is the one read.

    Attributes:
        is_nemo: Whether NeMo's rules for paths, label keys and `duration` apply.
        unread_splits: Columns that look like a split, but whose values name none.
        unused: Every column without a role.
    """

    is_nemo: bool
    paths: list[str]
    labels: list[str]
    speakers: list[str]
    transcripts: list[str]
    splits: list[str]
    times: list[TimeColumn]
    unread_splits: list[str]
    unused: list[str]


def get_cell(row: Cells, columns: Sequence[str]) -> str | None:
    """Return the value of the first of `columns` that `row` has; None if it is empty or NaN."""
    value = next((row[column] for column in columns if column in row), None)
    return None if isinstance(value, NonFiniteNumber) else value or None


def infer_schema(manifest_name: str, rows: Sequence[Cells], *, is_json: bool) -> ManifestSchema:
    """Assign roles by column name and content.

    Raises:
        EarmarkError: A column looks like a time or a label and cannot be read as one.
    """
    values: dict[str, dict[str, None]] = {}  # each column's distinct values, in order
    for row in rows:
        for column, value in row.items():
            values.setdefault(column, {}).update({value: None} if value else {})

    def select_present(columns: Sequence[str]) -> list[str]:
        return [column for column in columns if column in values]

    paths, speakers, transcripts = map(
        select_present, (PATH_COLUMNS, SPEAKER_COLUMNS, TRANSCRIPT_COLUMNS)
    )
    is_nemo = is_json and bool(_NEMO_PATH_COLUMNS & values.keys())
    known_labels = select_present((*(_NEMO_LABEL_COLUMNS if is_nemo else ()), *LABEL_COLUMNS))
    labels = [*dict.fromkeys([*known_labels, *filter(_LABEL_NAME.fullmatch, values)])]
    # Edge Impulse's `category` is the split.
    labels = [column for column in labels if not _are_split_names(values[column])] or labels
    _check_flat_values(
        manifest_name, values, [*paths[:1], *labels[:1], *speakers[:1], *_REGION_COLUMNS]
    )
    if not paths:
        raise EarmarkError(
            f"{manifest_name} has no key that names an audio file ({', '.join(PATH_COLUMNS[:4])}, "
            "...). Write one JSON object for each clip, with the keys path and label. One object "
            "keyed by utterance, as SpeechBrain writes it, is not read."
        )
    if not labels and (nested := [column for column in values if column.startswith("label.")]):
        raise EarmarkError(
            f"{manifest_name}: label is an object ({', '.join(nested[:5])}). Write it as a string."
        )
    _check_labels_agree(manifest_name, rows, labels, is_first_known=bool(known_labels))

    used_columns = {"recording", CHANNEL_COLUMN}
    for columns in paths, labels, speakers, () if labels else transcripts:
        used_columns.update(next((c for c in columns if c in row), "") for row in rows)
    remaining = {
        column: cells
        for column, cells in values.items()
        if column not in used_columns
        and column not in transcripts
        and not _is_one_hot(column, cells, rows, labels)
    }
    splits, unread_splits = _find_split_columns(rows, remaining)
    has_repeated_files = len({get_cell(row, paths) for row in rows}) < len(rows)
    times = _find_time_columns(
        manifest_name, remaining, is_nemo=is_nemo, has_repeated_files=has_repeated_files
    )
    used_columns.update(splits, (column.name for column in times))
    unused = [column for column in values if column not in used_columns and values[column]]
    return ManifestSchema(
        is_nemo, paths, labels, speakers, transcripts, splits, times, unread_splits, unused
    )


def _are_split_names(cells: Collection[str]) -> bool:
    return bool(cells) and all(cell.lower() in SPLIT_NAMES for cell in cells)


def _is_one_hot(
    column: str, cells: Collection[str], rows: Sequence[Cells], labels: list[str]
) -> bool:
    """Return whether `column` is a class indicator, such as `stop` for the keyword "stop"."""
    flags = {cell.lower() for cell in cells}
    if not flags <= _TRUE_VALUES | _FALSE_VALUES or flags <= _TRUE_VALUES:
        return False
    if column in ("stop", "end"):  # no clip ends at 0
        return True
    is_set = [row.get(column, "").lower() in _TRUE_VALUES for row in rows]
    is_class = [(get_cell(row, labels) or "").lower() == column for row in rows]
    return any(is_class) and is_set == is_class


def _find_split_columns(
    rows: Sequence[Cells], values: Mapping[str, Collection[str]]
) -> tuple[list[str], list[str]]:
    """Return the columns that give the split, and those that look like one but cannot be read.

    A column named `split` excludes all others. One without a split-like name counts only if every
    row has a value, and there are several distinct values that all look like splits.
    """
    candidates = []
    for column, cells in ({"split": values["split"]} if values.get("split") else values).items():
        if not cells:
            continue
        if _SPLIT_NAME.fullmatch(column) or _FOLD_NAME.fullmatch(column):
            candidates.append(column)
        elif all(map(_SPLIT_LIKE_VALUE.search, cells)) and any(
            cell.lower() in SPLIT_NAMES for cell in cells
        ):
            is_filled = len(cells) > 1 and all(row.get(column) for row in rows)
            if is_filled or _WEAK_SPLIT_NAME.fullmatch(column):
                candidates.append(column)
    splits = [column for column in candidates if _are_split_names(values[column])]
    return splits, [] if splits else candidates


def _check_flat_values(
    manifest_name: str, values: Mapping[str, Collection[str]], columns: Sequence[str]
) -> None:
    for column in columns:
        for value in filter(_NESTED_VALUE.match, values.get(column, ())):
            if value.endswith(("]", "}")) and (":" in value or "," in value or "'" in value):
                raise EarmarkError(
                    f"{manifest_name}: the column {column} holds regions or several values "
                    f"({value[:60]}), as in a Label Studio export, and these are not read. Write "
                    "a manifest with a row for each region and the columns path, label, start "
                    "and end."
                )


def _check_labels_agree(
    manifest_name: str, rows: Sequence[Cells], columns: list[str], *, is_first_known: bool
) -> None:
    """Refuse a second label column, unless it renames, merges or subdivides the first's classes."""
    for other in columns[1:]:
        pairs = {(row.get(columns[0]), row.get(other)) for row in rows}
        pairs = {pair for pair in pairs if all(pair)}
        firsts, seconds = ({pair[side] for pair in pairs} for side in (0, 1))
        reassigns = any(a != b and b in firsts and a in seconds for a, b in pairs)
        is_other_attribute = is_first_known and not _LABEL_SYNONYM.fullmatch(other)
        if is_other_attribute and firsts != seconds:
            continue
        if reassigns or len(pairs) > max(len(firsts), len(seconds)):
            raise EarmarkError(
                f"{manifest_name}: the columns {columns[0]} and {other} both look like labels, "
                "and they disagree. Remove the one that is not the label, or rename it to note."
            )


def _find_time_columns(
    manifest_name: str,
    values: Mapping[str, Collection[str]],
    *,
    is_nemo: bool,
    has_repeated_files: bool,
) -> list[TimeColumn]:
    matches = {column: _TIME_NAME.fullmatch(re.sub(r"[\W_]", "", column)) for column in values}
    anchors = {match["anchor"] for match in matches.values() if match}
    times = []
    for column, match in matches.items():
        if match:
            is_event_end = match["anchor"] == "offset" and "onset" in anchors
            role = "end" if is_event_end else _ROLE_OF_ANCHOR[match["anchor"]]
            times.append(TimeColumn(column, role, 1000 if match["milliseconds"] else 1))
    roles = {column.role for column in times}
    for column, cells in values.items():
        # With one row per file, these are a microphone's position and the time of recording.
        is_file_attribute = not has_repeated_files and (
            column == "position"
            or (column in _CLOCK_COLUMNS and any(map(_TIME_OF_DAY.match, cells)))
        )
        is_time_like = _TIME_LIKE_NAME.fullmatch(column) or (
            roles == {"start"} and _LENGTH_NAME.search(column)
        )
        example = next(filter(_TIME_VALUE.fullmatch, cells), None) if is_time_like else None
        if example and not matches[column] and not is_file_attribute:
            raise EarmarkError(
                f"{manifest_name}: the column {column} looks like a time (such as {example}), but "
                "its meaning or unit is unknown. Give a clip's span in seconds as start and end, "
                "or in milliseconds as start_ms and end_ms; otherwise remove the column."
            )
    # Without a start, a duration only describes the file. NeMo alone cuts the file to it.
    return [column for column in times if column.role != "duration" or "start" in roles or is_nemo]
