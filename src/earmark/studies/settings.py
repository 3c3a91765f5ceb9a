"""The settings of one run as plain data: validation, merging, and the paths in them."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from earmark.errors import UsageError, format_unknown_name
from earmark.options import ATTACK_OPTIONS, MAX_SEED, collect_options
from earmark.registry import split_settings, to_list
from earmark.studies.schema import (
    NONE,
    PARAMETERIZED_KEYS,
    RUN_DECLARATIONS,
    SETTING_KEYS,
    Settings,
)
from earmark.triggers import TRIGGERS

_OPTIONS = {key: declaration.option for key, declaration in RUN_DECLARATIONS.items()}

UNSET = ""
PATH_SETTINGS = ("data", *(key for key, option in _OPTIONS.items() if option.is_path))
PATH_PARAMETERS = ("impulses", "converter")
MUTUALLY_EXCLUSIVE = {key: option.excludes for key, option in _OPTIONS.items() if option.excludes}

_COMPONENT_KEYS = (*PARAMETERIZED_KEYS, "model", "judge")
_LABEL_KEYS = [key for key, option in _OPTIONS.items() if option.is_label]
_SEQUENCE_KEYS = ["trigger", *(key for key, item in RUN_DECLARATIONS.items() if item.is_sequence)]
_FLAG_KEYS = [key for key, item in RUN_DECLARATIONS.items() if item.annotation is bool]
_ATTACK_KEYS = ("trigger", "test_trigger", "defense", "judge", *collect_options(*ATTACK_OPTIONS))
_CODE_REFERENCE = re.compile(r"[\w.]+:[\w.]*")


def validate_key(key: str, axes: Sequence[str] = ()) -> str:
    """Return the normalized `key`, or raise `UsageError`, suggesting the settings and `axes`."""
    base_key, dot, parameter = key.partition(".")
    if base_key in TRIGGERS.builtins and parameter.isidentifier():
        return key
    if base_key not in SETTING_KEYS:
        raise UsageError(format_unknown_name("setting", base_key, [*axes, *sorted(SETTING_KEYS)]))
    if dot and (base_key not in PARAMETERIZED_KEYS or not parameter.isidentifier()):
        raise UsageError(
            f"{key} is no setting. Only {', '.join(PARAMETERIZED_KEYS)} have parameters."
        )
    return base_key if parameter == "name" else key


def validate_value(key: str, value: Any) -> Any:
    """Return `value` as plain data, or raise `UsageError` if its type does not suit `key`."""
    if not isinstance(value, list | tuple):
        return _validate_item(key, value)
    if key not in _SEQUENCE_KEYS:
        raise UsageError("A run has only one. To compare several, list them in [grid].")
    return [_validate_item(key, item) for item in value]


def _validate_item(key: str, value: Any) -> Any:
    if value in (None, UNSET) or (value == NONE and key in ("room", "defense", "judge")):
        return UNSET
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if key in _LABEL_KEYS and type(value) is int:  # LibriSpeech's speakers are numbers
        value = str(value)
    if key in (*PATH_SETTINGS, *_COMPONENT_KEYS, *_LABEL_KEYS):
        if not isinstance(value, str) or "\0" in value:
            raise UsageError(f"Give text in quotes, not {value!r}.")
    elif key == "seed":
        if not (str(value).isdecimal() and len(str(value)) <= 10 and int(value) <= MAX_SEED):
            raise UsageError(f"A seed is a whole number from 0 to {MAX_SEED}, not {value!r}.")
        return int(value)
    elif isinstance(value, bool) and key not in _FLAG_KEYS and "." not in key:
        raise UsageError("It is neither true nor false. `earmark run --help` says what it takes.")
    elif not (isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))):
        raise UsageError(f"Give a finite number or text, not {value!r}.")
    if "." in key and "," in str(value):
        raise UsageError(f"A parameter cannot hold a comma, as {value!r} does.")
    return value


def format_axis_label(key: str, value: Any) -> str:
    """Format a setting's value as its label on an axis."""
    if value in (UNSET, []):
        return _OPTIONS[key].unset_label if key in _OPTIONS else "default"
    items = (str(item).lower() if isinstance(item, bool) else str(item) for item in to_list(value))
    return " + ".join(items)


def merge_settings(base: Settings, overrides: Settings) -> Settings:
    """Return `base` updated by `overrides`, which also remove the keys that they exclude."""
    displaced = {MUTUALLY_EXCLUSIVE.get(key) for key, value in overrides.items() if value != UNSET}
    return {key: value for key, value in base.items() if key not in displaced} | overrides


def build_run_keywords(settings: Mapping[str, Any]) -> Settings:
    """Return `settings` as keywords of `earmark.run`, with dotted parameters joined to names."""
    keywords = {key: value for key, value in settings.items() if value not in (UNSET, [])}
    if "trigger" not in keywords:
        raise UsageError(f'trigger is missing. For a run with no attack, give it as "{NONE}".')
    if keywords["trigger"] == NONE:
        keywords = {k: v for k, v in keywords.items() if k.partition(".")[0] not in _ATTACK_KEYS}
    triggers = (
        text for key in ("trigger", "test_trigger") for text in to_list(keywords.get(key, ()))
    )
    names = {text.partition(",")[0].strip() for text in triggers}
    for key, option in _OPTIONS.items():
        is_unused = option.trigger is not None and option.trigger not in names
        # A user's trigger may read `voices` or `sounds` too.
        if is_unused and (key == "converter" or names <= TRIGGERS.builtins.keys()):
            keywords.pop(key, None)
    for key in [key for key in keywords if "." in key]:
        base_key, _, parameter = key.partition(".")
        value = format_axis_label(key, keywords.pop(key))
        if base_key in TRIGGERS.builtins:
            for role in keywords.keys() & {"trigger", "test_trigger"}:
                keywords[role] = _map_items(
                    keywords[role], _add_trigger_default, base_key, parameter, value
                )
            continue
        if base_key == "room" and base_key not in settings:
            keywords.setdefault(base_key, "default")
        if base_key in keywords:
            keywords[base_key] = _map_items(
                keywords[base_key], _set_parameter, base_key, parameter, value
            )
        elif base_key not in settings:
            raise UsageError(f"{key} is set, but there is no {base_key}.")
    return keywords


def _set_parameter(text: str, base_key: str, parameter: str, value: str) -> str:
    if _is_plan(base_key, text):
        raise UsageError(f"{base_key}.{parameter} cannot change the plan {Path(text).name}.")
    name, parameters = _split_parameters(base_key, text)
    return _join_parameters(name, parameters | {parameter: value})


def _add_trigger_default(text: str, trigger_name: str, parameter: str, value: str) -> str:
    """Give `parameter` to a trigger of that name, unless `text` sets it."""
    if text.partition(",")[0].strip() != trigger_name:
        return text
    name, parameters = split_settings(text)
    return _join_parameters(name, {parameter: value} | parameters)


def map_paths(settings: Mapping[str, Any], transform: Callable[[str, str], str]) -> Settings:
    """Return `settings` with every path, nested ones too, replaced by `transform(key, path)`."""

    def transform_value(value: Any, key: str) -> Any:
        if not isinstance(value, str) or value == UNSET or _is_bundled(key, value):
            return value
        if key in PATH_SETTINGS or key.partition(".")[2] in PATH_PARAMETERS or _is_plan(key, value):
            return transform(key, value)
        if key in PARAMETERIZED_KEYS:
            name, parameters = _split_parameters(key, value)
            if paths := [p for p in parameters if p in PATH_PARAMETERS]:
                new_paths = {p: transform_value(parameters[p], f"{key}.{p}") for p in paths}
                return _join_parameters(name, parameters | new_paths)
        return value

    return {key: _map_items(value, transform_value, key) for key, value in settings.items()}


def find_paths(settings: Mapping[str, Any]) -> dict[str, str]:
    """Map every path in `settings` to a key that names it."""
    key_by_path: dict[str, str] = {}

    def record_path(key: str, path: str) -> str:
        if key_by_path.get(path, "data") == "data":  # a path may be both `data` and `voices`
            key_by_path[path] = key
        return path

    map_paths(settings, record_path)
    return key_by_path


def strip_directories(settings: Mapping[str, Any]) -> Settings:
    """Reduce each path to its last component, so that a shared record reveals no location."""
    return map_paths(settings, lambda _, path: Path(path).name)


def find_code_references(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each key whose value would import a module, with that value."""
    for key, value in settings.items():
        for text in to_list(value):
            if not isinstance(text, str) or text == UNSET or _is_plan(key, text):
                continue
            if key in _COMPONENT_KEYS:
                name, parameters = _split_parameters(key, text)
                if ":" in (text if key == "model" else name):
                    yield key, text
                yield from ((key, v) for v in parameters.values() if _CODE_REFERENCE.fullmatch(v))
            elif "." in key and _CODE_REFERENCE.fullmatch(text.strip()):
                yield key, text


def _is_bundled(key: str, text: str) -> bool:
    return key.endswith("converter") and text == "stargan"


def _is_plan(key: str, text: str) -> bool:
    return key in ("trigger", "test_trigger") and text.lower().endswith(".json")


def _split_parameters(key: str, text: str) -> tuple[str, dict[str, str]]:
    nameless = key == "room" and not text.startswith("default")
    return split_settings(f"default,{text}" if nameless else text)


def _join_parameters(name: str, parameters: Mapping[str, str]) -> str:
    return ",".join([name, *(f"{key}={value}" for key, value in parameters.items())])


def _map_items(value: Any, transform: Callable[..., Any], *arguments: str) -> Any:
    if isinstance(value, list):
        return [transform(item, *arguments) for item in value]
    return transform(value, *arguments)
