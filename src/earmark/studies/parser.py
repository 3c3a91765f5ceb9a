"""Parsing a TOML file into a `Study`. Every error names the key that causes it."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from earmark.errors import EarmarkError, UsageError, format_unknown_name
from earmark.records import format_validation_error
from earmark.studies.presets.presentation import BREAKDOWN_DIMENSIONS, METRIC_DIMENSION, ReportSpec
from earmark.studies.schema import MAX_RUNS, SETTING_KEYS, VERSION, Settings, Study
from earmark.studies.settings import (
    find_code_references,
    format_axis_label,
    map_paths,
    strip_directories,
    validate_key,
    validate_value,
)
from earmark.triggers import TRIGGERS

NAMED_CORPUS_PREFIX = "@"

_TOP_LEVEL_KEYS = ("version", "title", "description", "settings", "grid", "report")
_MAX_BYTES = 2**20
_SYNTAX_HINTS = {
    "[\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb]": 'It has curly quotes: use straight ones (").',
    "[\u00a0\u2000-\u200f\u202f\u2060\u3000\ufeff]": "It has a special space: type it again.",
    r"\\": "Write a path with forward slashes, or in single quotes.",
    r"^\s*(trigger|test_trigger|room|defense)\.": 'Put the whole key in quotes: "trigger.x".',
    r"[\d\s]%": "Write a rate as a fraction: 0.01 for 1%.",
    r"=\s*\[?\s*[^\W\d]": "Text needs quotes, and true and false are in lower case.",
}


def read_study(path: Path, *, allow_code: bool = False) -> Study:
    """Read a study file. Paths in it are relative to its directory.

    Args:
        path: The file.
        allow_code: Whether it may name classes as `module:Class`, which imports the module.
    """
    content = _read_toml(path)
    with prefix_errors(str(path)):
        study = _parse_study(content, path)
        cases = (case for axis in study.axes.values() for case in axis.values())
        for settings in () if allow_code else (study.settings, *cases):
            for key, name in find_code_references(settings):
                raise UsageError(
                    f"{key}: {name} would run Python code. If you trust it, pass --allow-code."
                )
    return study


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prefix the message of any `EarmarkError` with `location`, such as a file or a key."""
    try:
        yield
    except EarmarkError as error:
        raise type(error)(f"{location}: {error}") from None


def build_axis(key: str, values: Sequence[Any], base_directory: Path) -> dict[str, Settings]:
    """Turn the `values` of the setting `key` into cases, with paths under `base_directory`."""
    if not values:
        raise UsageError("The list is empty, so there would be no runs.")
    if len(values) > MAX_RUNS:
        raise UsageError(
            f"{len(values):,} values are too many: a study has {MAX_RUNS:,} runs at most."
        )
    raw_cases = [{key: validate_value(key, value)} for value in values]
    cases = [_resolve_paths(case, base_directory) for case in raw_cases]
    labels = [format_axis_label(key, strip_directories(case)[key]) for case in cases]
    if len(set(labels)) < len(labels):  # two directories of one name
        labels = [format_axis_label(key, case[key]) for case in raw_cases]
    axis: dict[str, Settings] = {}
    for label, case in zip(labels, cases, strict=True):
        if axis.setdefault(label, case) is not case:
            raise UsageError(f"{label} is listed twice.")
    return axis


def _read_toml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{path} is no study file: it is larger than 1 MB.")
    try:
        return tomllib.loads(text := data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
    except (ValueError, RecursionError) as error:
        line_match = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(line_match[1]) - 1] if line_match else ""
        hint = next(
            (hint for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, line)), ""
        )
        if "\0" in text or ("\r" in text and "\n" not in text):
            line, hint = "", "Save it as UTF-8, with Unix or Windows line endings."
        quoted_line = f" The line is {line.strip()[:100]!r}." if line else ""
        raise UsageError(
            f"{path} is not valid TOML: {error}.{quoted_line} {hint}".strip()
        ) from None


def _parse_study(content: dict[str, Any], path: Path) -> Study:
    version = content.get("version", VERSION)
    if type(version) is not int or version < 1:
        raise UsageError(f"version: Write version = {VERSION}, the version of the file's format.")
    if version > VERSION:
        raise UsageError(f"version: This release reads up to version {VERSION}. Upgrade Earmark.")
    for key in (key for key in content if key not in _TOP_LEVEL_KEYS):
        if key.partition(".")[0] in SETTING_KEYS:
            raise UsageError(f"{key} belongs under [settings], or as a list under [grid].")
        raise UsageError(format_unknown_name("key", key, _TOP_LEVEL_KEYS))
    try:
        report = ReportSpec.model_validate(_get_table(content, "report"))
    except ValidationError as error:
        raise UsageError(f"report: {format_validation_error(error)}") from None
    base_directory = path.absolute().parent
    return Study.from_options(
        name=path.stem,
        title=content.get("title") or path.stem,
        description=content.get("description", ""),
        settings=_parse_settings(_get_table(content, "settings"), "settings", base_directory),
        axes=_parse_axes(grid := _get_table(content, "grid"), base_directory),
        cased=tuple(name for name, values in _flatten_keys(grid) if isinstance(values, dict)),
        report=report,
    )


def _get_table(content: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := content.get(key, {}), dict):
        raise UsageError(f"{key} must be a table: write [{key}] on a line of its own.")
    return table


def _flatten_keys(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield `trigger.semitones` as one key, whether or not the file quotes it."""
    for key, value in table.items():
        has_parameters = key in SETTING_KEYS or key in TRIGGERS.builtins
        if has_parameters and isinstance(value, dict) and not _are_cases(value):
            yield from ((f"{key}.{inner}", item) for inner, item in value.items())
        else:
            yield key, value


def _are_cases(table: Mapping[str, Any]) -> bool:
    return all(isinstance(case, dict) for case in table.values())


def _parse_settings(table: Mapping[str, Any], location: str, base_directory: Path) -> Settings:
    settings: Settings = {}
    for raw_key, value in _flatten_keys(table):
        with prefix_errors(f"{location}.{raw_key}"):
            if (key := validate_key(raw_key)) in settings:
                raise UsageError("It is given twice.")
            settings |= _resolve_paths({key: validate_value(key, value)}, base_directory)
    return settings


def _parse_axes(grid: Mapping[str, Any], base_directory: Path) -> dict[str, dict[str, Settings]]:
    axes: dict[str, dict[str, Settings]] = {}
    for name, values in _flatten_keys(grid):
        if name in (METRIC_DIMENSION, *BREAKDOWN_DIMENSIONS) and name not in SETTING_KEYS:
            raise UsageError(f"grid.{name}: The tables use that name. Give the axis another.")
        if isinstance(values, dict):
            if not values or not _are_cases(values):
                raise UsageError(
                    f'grid.{name}: Give named cases, such as small = {{ model = "tcresnet" }}.'
                )
            axis = {
                k: _parse_settings(case, f"grid.{name}.{k}", base_directory)
                for k, case in values.items()
            }
        else:
            with prefix_errors(f"grid.{name}"):
                name = validate_key(name)
                axis = build_axis(
                    name, values if isinstance(values, list) else [values], base_directory
                )
        if axes.setdefault(name, axis) is not axis:
            raise UsageError(f"grid.{name}: It is given twice.")
    return axes


def _resolve_paths(settings: Settings, base_directory: Path) -> Settings:
    def resolve_path(key: str, path: str) -> str:
        if key == "data" and path.startswith(NAMED_CORPUS_PREFIX):
            return path
        return os.path.normpath(
            Path.home() / path[2:] if path[:2] == "~/" else base_directory / path
        )

    return map_paths(settings, resolve_path)
