"""Applying the caller's overrides to a study, and recording them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from earmark.corpora.bundled import unpack_demo_words
from earmark.errors import UsageError, format_unknown_name
from earmark.studies.parser import NAMED_CORPUS_PREFIX, build_axis, prefix_errors
from earmark.studies.results import Override
from earmark.studies.schema import SETTING_KEYS, Settings, Study
from earmark.studies.settings import (
    MUTUALLY_EXCLUSIVE,
    PATH_SETTINGS,
    UNSET,
    format_axis_label,
    merge_settings,
    strip_directories,
    validate_key,
)

_DEMO_CORPUS = f"{NAMED_CORPUS_PREFIX}demo"
# An override of one of these spares the cases that set it, unless all of them do.
_CASE_DEFINING_KEYS = ("target", "rate", "count", "mode", "wake_word")


def apply_overrides(
    study: Study, overrides: Mapping[str, Sequence[Any]]
) -> tuple[Study, list[Override]]:
    """Return `study` with `overrides` applied, and its differences from the file.

    Args:
        study: The parsed study file.
        overrides: For a setting, the values to use; several make an axis. For an axis of cases,
            the labels to keep. For `data`, also `NAME=DIR` for the file's corpus `@NAME`.
    """
    study, overrides = _resolve_named_corpora(study, dict(overrides))
    if "voices" in overrides and study.settings.get("converter") == "stargan":
        overrides.setdefault("converter", [UNSET])  # the bundled converter cannot use other voices
    changes = []
    for key in sorted(overrides, key=lambda key: key not in study.cased):
        labels = [format_axis_label(key, value) for value in overrides[key]]
        with prefix_errors(key):
            if key in study.cased and (
                key not in SETTING_KEYS or {*labels} <= study.axes[key].keys()
            ):
                study, change = _select_cases(study, key, labels)
            else:
                study, change = _override_setting(
                    study, validate_key(key, study.cased), overrides[key]
                )
        # Supplying a path that the file leaves unset does not count as a difference.
        if change.was != change.now and (change.was or key not in PATH_SETTINGS):
            changes.append(change)
    if _DEMO_CORPUS in _list_corpora(study):
        study = _bind_corpora(study, {_DEMO_CORPUS: str(unpack_demo_words())})
    return study, changes


def _select_cases(study: Study, name: str, labels: list[str]) -> tuple[Study, Override]:
    axis = study.axes[name]
    for label in (label for label in labels if label not in axis):
        raise UsageError(format_unknown_name("case", label, axis))
    if not (selected := {label: case for label, case in axis.items() if label in labels}):
        raise UsageError("Name at least one case.")
    change = Override(key=name, was=tuple(axis), now=tuple(selected))
    return study.replace(axes=study.axes | {name: selected}), change


def _override_setting(study: Study, key: str, values: Sequence[Any]) -> tuple[Study, Override]:
    new_axis = build_axis(key, values, Path.cwd())
    old_labels = dict.fromkeys(
        _format_setting(settings, key)
        for settings in _list_setting_tables(study)
        if key in settings
    )
    change = Override(key=key, was=tuple(old_labels), now=tuple(new_axis))
    is_unset = all(case[key] == UNSET for case in new_axis.values())
    removed_keys = {key} if is_unset else {key, MUTUALLY_EXCLUSIVE.get(key, key)}

    axes = dict(study.axes)
    settings = {k: v for k, v in study.settings.items() if k not in removed_keys}
    for name, axis in study.axes.items():
        if name == key and name not in study.cased:
            continue
        if name != key and not any(removed_keys & case.keys() for case in axis.values()):
            continue
        if name not in study.cased:
            raise UsageError(f"The study compares values of {name}. Set {name} instead.")
        overriding_cases = [label for label, case in axis.items() if removed_keys & case.keys()]
        if key in _CASE_DEFINING_KEYS and name != key and len(overriding_cases) < len(axis):
            change = change.replace(
                was=(_format_setting(study.settings, key),), spared=tuple(overriding_cases)
            )
            continue
        stripped_axis = {
            label: {k: v for k, v in case.items() if k not in removed_keys}
            for label, case in axis.items()
        }
        # Overriding the key that distinguishes the cases would mislabel their results.
        has_duplicates = len(set(map(repr, stripped_axis.values()))) < len(axis)
        if key in ("trigger", name) or has_duplicates:
            value_by_case = {
                n: _format_setting(merge_settings(study.settings, case), key)
                for n, case in axis.items()
            }
            if set(new_axis) <= set(value_by_case.values()):
                return _select_cases(
                    study, name, [label for label in axis if value_by_case[label] in new_axis]
                )
            raise UsageError(
                f"It is what the cases of {name} compare. Choose among them with "
                f"--set {name}=CASE: {', '.join(axis)}."
            )
        axes[name] = stripped_axis
    if key in axes or len(new_axis) > 1:
        axes[key] = new_axis
    else:
        settings |= next(iter(new_axis.values()))
    return study.replace(settings=settings, axes=axes), change


def _format_setting(settings: Settings, key: str) -> str:
    return format_axis_label(key, strip_directories(settings).get(key, UNSET))


def _list_setting_tables(study: Study) -> list[Settings]:
    return [study.settings, *(case for axis in study.axes.values() for case in axis.values())]


def _list_corpora(study: Study) -> set[str]:
    return {str(settings["data"]) for settings in _list_setting_tables(study) if "data" in settings}


def _resolve_named_corpora(
    study: Study, overrides: dict[str, Sequence[Any]]
) -> tuple[Study, dict[str, Sequence[Any]]]:
    """Bind each `@NAME` to its override `NAME=DIR`, and return the remaining overrides."""
    corpora = _list_corpora(study) - {_DEMO_CORPUS}
    names = {name for name in corpora if name.startswith(NAMED_CORPUS_PREFIX)}
    paths, unnamed = {}, []
    for value in overrides.pop("data", ()):
        name, _, path = f"{NAMED_CORPUS_PREFIX}{value}".partition("=")
        if name in names and path:
            paths[name] = str(Path(path).expanduser().absolute())
        else:
            unnamed.append(value)
    if len(names) == len(unnamed) == 1 and not paths:
        paths = {names.pop(): str(Path(unnamed.pop()).absolute())}
    return _bind_corpora(study, paths), overrides | ({"data": unnamed} if unnamed else {})


def _bind_corpora(study: Study, paths: Mapping[str, str]) -> Study:
    def bind_corpus(settings: Settings) -> Settings:
        data = str(settings.get("data"))
        return settings | {"data": paths[data]} if data in paths else settings

    axes = {
        name: {k: bind_corpus(case) for k, case in axis.items()}
        for name, axis in study.axes.items()
    }
    return study.replace(settings=bind_corpus(study.settings), axes=axes)
