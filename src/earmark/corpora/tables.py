"""Read and write CSV, TSV, JSON Lines and plain text lists."""

import csv
import gzip
import io
import json
import posixpath
import re
import reprlib
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from earmark.audio.decoding import AUDIO_SUFFIXES
from earmark.errors import EarmarkError
from earmark.files import check_input_file

Row = tuple[int, dict[str, str]]

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson", ".list")
MAX_TEXT_BYTES = 2**30
MAX_EXPANSION = 200  # of gzipped text; manifests shrink about twentyfold
MAX_COLUMNS = 4096
MAX_JSON_VALUE_LENGTH = 2**25  # characters, which can take thirty times as many bytes once parsed

_MIN_DECOMPRESSED_LIMIT = 2**21
_MIN_GZIP_LINE_LIMIT = 2**16
_MAX_FLATTENED_DEPTH = 3
_MAX_KEY_LENGTH = 200  # of a nested object, whose key is repeated for each value in it
_HEAD_CHARACTERS = 2**16
_MAX_TITLE_ROWS = 20
_COMMON_VOICE_COLUMNS = frozenset({"client_id", "up_votes"})  # its TSV files have no quoting
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


class NonFiniteNumber(str):
    """JSON's `NaN` or `Infinity`: an error as a time, and a missing value as anything else."""

    __slots__ = ()


def read_text(path: Path) -> str:
    """Read a UTF-8 file, which may be gzipped if its name says so, with universal newlines."""
    try:
        size = check_input_file(path, MAX_TEXT_BYTES)
        if is_gzipped := path.suffix.lower() == ".gz":
            _check_decompressed_size(
                path, min(max(_MIN_DECOMPRESSED_LIMIT, MAX_EXPANSION * size), MAX_TEXT_BYTES)
            )
        with (gzip.open if is_gzipped else open)(path, "rt", encoding="utf-8-sig") as file:
            text: str = file.read()
    except UnicodeDecodeError:
        text = "\0"
    except (OSError, EOFError, zlib.error) as error:
        raise EarmarkError(
            f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}."
        ) from None
    if "\0" in text:
        raise EarmarkError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
    # Each parsed row takes hundreds of bytes, and a real one compresses to more than one byte.
    if is_gzipped and text.count("\n") > (line_limit := max(_MIN_GZIP_LINE_LIMIT, size)):
        raise EarmarkError(f"{path} unpacks to more than its limit of {line_limit:,} lines.")
    return text


def read_head(path: Path) -> str:
    """Return the start of a text file, which may be gzipped; empty if it cannot be read."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        check_input_file(path, MAX_TEXT_BYTES)
        with open_file(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            return str(file.read(_HEAD_CHARACTERS))
    except (OSError, EOFError, zlib.error, EarmarkError):
        return ""


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC. macOS writes file names in NFD, and editors write lists in NFC."""
    return unicodedata.normalize("NFC", name)


def _check_decompressed_size(path: Path, limit: int) -> None:
    with gzip.open(path) as file:
        if file.seek(limit + 1) > limit:
            raise EarmarkError(f"{path} unpacks to more than its limit of {limit:,} bytes.")


def find_file(directory: Path, name: str) -> Path | None:
    """Return the file `name` in `directory`, matched case-insensitively, or None."""
    if (directory / name).is_file():
        return directory / name
    matches = (file for file in directory.glob("*") if file.name.lower() == name.lower())
    return min(filter(Path.is_file, matches), default=None)


def read_lines(path: Path) -> list[str]:
    """Return a file's non-empty lines, stripped of surrounding whitespace."""
    return [line for raw in read_text(path).splitlines() if (line := raw.strip())]


def normalize_path(text: str) -> str:
    """Normalize a path written with backslashes or `./`."""
    return posixpath.normpath(text.replace("\\", "/"))


def get_format_suffix(path: Path) -> str:
    """Return a file's suffix in lower case, or the one before `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield JSON Lines by line, or the objects of one array by position, with numbers as text."""
    text = read_text(path)
    if re.match(r"\s*\{[ \t]*\n", text):
        raise EarmarkError(
            f"{path}, line 1, starts a JSON object of several lines, such as SpeechBrain's object "
            "keyed by utterance, which is not read. Write one object for each clip, on one line "
            "each or in one array, with the keys path and label."
        )
    if re.match(r"\s*\[", text):
        numbered: Iterable[tuple[int, Any]] = enumerate(_parse_json(path, "as a whole", text), 1)
        unit = "entry"
    else:
        lines = ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
        numbered, unit = ((n, _parse_json(path, f"line {n}", line)) for n, line in lines), "line"
    for number, value in numbered:
        if not isinstance(value, dict):
            raise EarmarkError(
                f"{path}, {unit} {number}, is not a JSON object. Write one for each line."
            )
        yield number, value


def read_table(
    path: Path, key_columns: Collection[str], preferred_columns: Collection[str] = ()
) -> list[Row]:
    """Read CSV, TSV or JSON Lines as (line number, values by lower-case column name).

    Args:
        path: The file.
        key_columns: The header is the first row that has one of these among several cells.
        preferred_columns: A row that also has one of these takes precedence, since a title row
            such as `Audio, March` can contain the name of a key column.
    """
    if get_format_suffix(path) in JSON_SUFFIXES:
        return [(number, _flatten_record(record)) for number, record in read_objects(path)]

    # With an empty last line, a quote left open in the last row spans lines like any other.
    lines = [*io.StringIO(read_text(path)), "\n"]
    for required_columns, delimiter in product(
        (preferred_columns or key_columns, key_columns), ",;\t"
    ):
        leading_rows = islice(_parse_rows(path, lines, delimiter, strict=False), _MAX_TITLE_ROWS)
        for _, last_line, cells in leading_rows:
            if len(cells) > MAX_COLUMNS:
                raise EarmarkError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns.")
            header = [normalize_column_name(cell) for cell in cells]
            if header[1:] and all(
                {*header} & {*names} for names in (key_columns, required_columns)
            ):
                quoted = delimiter != "\t" or not _COMMON_VOICE_COLUMNS.issubset(header)
                rows = _parse_rows(path, lines, delimiter, skip=last_line, quoted=quoted)
                return [(n, _map_cells(path, n, header, row)) for n, _, row in rows if any(row)]
    raise EarmarkError(
        f"{path} has no header row with a label column and one of {', '.join(key_columns)}."
    )


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return CSV text, prefixing formula-like cells with an apostrophe against CSV injection.

    `read_table` removes the apostrophe.
    """
    lines: list[str] = []
    # The writer quotes a bare carriage return only with its default line terminator.
    writer = csv.writer(SimpleNamespace(write=lines.append))
    for row in (header, *rows):
        writer.writerow(f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in row)
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def normalize_column_name(text: str) -> str:
    """Convert a column name to snake case."""
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def _parse_rows(
    path: Path,
    lines: list[str],
    delimiter: str,
    *,
    skip: int = 0,
    strict: bool = True,
    quoted: bool = True,
) -> Iterator[tuple[int, int, list[str]]]:
    """Yield each row after `skip` lines, with the numbers of its first and last line.

    An unclosed quote consumes the lines after it. So if `strict`, a multi-line row must be well
    formed, and no cell may hold what looks like another clip's row.
    """
    parse = partial(
        csv.reader, delimiter=delimiter, skipinitialspace=True, quotechar='"' if quoted else None
    )
    reader, previous_line = parse(lines[skip:]), skip
    try:
        for row in reader:
            if (last_line := skip + reader.line_num) > previous_line + 1 and strict:
                next(parse(lines[previous_line:last_line], strict=True))
                inner = (line for cell in row for line in cell.lower().split("\n")[1:])
                parts = (
                    part for line in inner if delimiter in line for part in line.split(delimiter)
                )
                if any(part.strip().endswith(tuple(AUDIO_SUFFIXES)) for part in parts):
                    raise csv.Error(f"a quoted value holds the rows up to line {last_line}")
            yield previous_line + 1, last_line, row
            previous_line = last_line
    except csv.Error as error:
        raise EarmarkError(
            f"{path}, line {previous_line + 1}: {error}. Is a quote left open?"
        ) from None


def _map_cells(path: Path, line: int, header: list[str], row: list[str]) -> dict[str, str]:
    if any(cell.strip() for cell in row[len(header) :]):
        raise EarmarkError(
            f"{path}, line {line}, has more cells than the header. Quote values that hold the "
            "separator."
        )
    cells: dict[str, str] = {}
    for number, (name, raw) in enumerate(zip(header, row, strict=False), 1):
        value = (raw[1:] if raw.startswith("'") and _FORMULA.match(raw) else raw).strip()
        if value and not name:
            cells[f"column_{number}"] = value
        elif name and cells.setdefault(name, value) != value:
            raise EarmarkError(f"{path} has two columns named {name} that differ on line {line}.")
    return cells


def _parse_json(path: Path, location: str, text: str) -> Any:
    if len(text) > MAX_JSON_VALUE_LENGTH:
        raise EarmarkError(
            f"{path}, {location}: a JSON value of over {MAX_JSON_VALUE_LENGTH:,} characters is "
            "past the limit. Write one object for each line."
        )
    if "\\u0000" in text and "\\u0000" in text.replace("\\\\", ""):
        raise EarmarkError(
            f"{path}, {location}, holds a NUL character, which no manifest can store."
        )
    try:
        value = json.loads(text, parse_int=str, parse_float=str)
        if "\\ud" in text.lower():  # half of a surrogate pair could not be written again
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise EarmarkError(
            f"{path}, {location}, is not a JSON object ({error}). Write one for each line."
        ) from None
    return value


def _flatten_items(record: dict[str, Any], parent: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield nested values as `<key>.<inner key>`. An object's `path` takes the object's own key."""
    for key, value in record.items():
        name = (parent if key == "path" else f"{parent[:_MAX_KEY_LENGTH]}.{key}") if parent else key
        if isinstance(value, dict) and depth:
            yield from _flatten_items(value, name, depth - 1)
        else:
            yield name, value


def _flatten_record(record: dict[str, Any]) -> dict[str, str]:
    """Return each value as text. Nested objects are flattened, and lists are abbreviated."""
    row: dict[str, str] = {}
    for key, value in _flatten_items(record, "", _MAX_FLATTENED_DEPTH):
        if isinstance(value, list) and len(value) < 2 and all(isinstance(v, str) for v in value):
            value = "".join(value)
        if isinstance(value, float):  # finite numbers were parsed as text
            row[normalize_column_name(key)] = NonFiniteNumber(json.dumps(value))
        elif value is not None:
            text = reprlib.repr(value) if isinstance(value, list | dict) else str(value)
            row[normalize_column_name(key)] = text.strip()
    return row
