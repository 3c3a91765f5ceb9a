"""Registries of triggers, models and defenses: built-in, plug-in and user-defined classes."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from numbers import Real
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from earmark.errors import UsageError, format_unknown_name


class Registry[T]:
    """Maps names to classes, which are imported lazily.

    Other packages add names through the entry-point group `earmark.<kind>s`.

    Args:
        kind: What the classes are, in the singular.
        builtins: Each name's class, as `module:Class`.
    """

    def __init__(self, kind: str, builtins: Mapping[str, str]) -> None:
        self.kind = kind
        self.builtins = builtins

    def get_import_paths(self) -> dict[str, str]:
        """Return `module:Class` for each name. A plug-in cannot override a built-in name."""
        plugins = {
            entry_point.name: entry_point.value
            for entry_point in entry_points(group=f"earmark.{self.kind}s")
        }
        return {**self.builtins, **plugins, **self.builtins}

    def get_class(self, name: str) -> type[T]:
        """Return a registered class. Safe for names read from files: nothing else is imported."""
        import_paths = self.builtins if name in self.builtins else self.get_import_paths()
        if name not in import_paths:
            raise UsageError(format_unknown_name(self.kind, name, import_paths))
        return resolve_name(import_paths[name])

    def resolve_class(self, name: str) -> type[T]:
        """Return the class for a user-supplied name, which may be `module:Class`."""
        if ":" not in name:
            return self.get_class(name)
        if (working_directory := str(Path.cwd())) not in sys.path:
            sys.path.append(working_directory)
        try:
            return resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"Cannot import the {self.kind} {name}: {error}.") from None

    def get_name(self, cls: type[T]) -> str:
        """Return a class's registered name, or else `module:Class`."""
        import_path = f"{cls.__module__}:{cls.__qualname__}"
        names = {path: name for name, path in self.get_import_paths().items()}
        return names.get(import_path, import_path)

    def parse_instance(self, text: str) -> T:
        """Build a dataclass from text such as `pbsm` or `pbsm,semitones=7,pip_ms=20`."""
        name, settings = split_settings(text)
        if not dataclasses.is_dataclass(cls := self.resolve_class(name)):
            raise UsageError(f"{name} is not a {self.kind}: it is not a dataclass.")
        try:
            return build_from_settings(cls, settings)
        except TypeError as error:  # it is abstract, or has a setting with no default
            raise UsageError(f"Cannot build the {self.kind} {text}: {error}.") from None


def split_settings(text: str) -> tuple[str, dict[str, str]]:
    """Split `name,key=value,key=value` into the name and the settings."""
    name, *pairs = (part.strip() for part in text.split(","))
    settings = {}
    for pair in pairs:
        key, separator, value = pair.partition("=")
        if not separator:
            raise UsageError(f"Write the settings of {name} as key=value, not {pair!r}.")
        settings[key.strip()] = value.strip()
    return name, settings


def to_list(items: object) -> list[Any]:
    """Return a sequence as a list, and a string or any other value as a list of one item."""
    return list(items) if isinstance(items, Sequence) and not isinstance(items, str) else [items]


def get_settings(instance: Any) -> dict[str, Any]:
    """Return the `repr` fields of a dataclass instance, or their defaults for a class."""
    fields = dataclasses.fields(instance) if dataclasses.is_dataclass(instance) else ()
    return {field.name: getattr(instance, field.name, None) for field in fields if field.repr}


def build_from_settings[T](cls: type[T], settings: Mapping[str, Any]) -> T:
    """Build a dataclass, converting each setting to its field's type."""
    values = {}
    for key, value in settings.items():
        if key not in (defaults := get_settings(cls)):
            raise UsageError(format_unknown_name(f"{cls.__name__} setting", key, defaults))
        try:
            values[key] = TypeAdapter(get_type_hints(cls)[key]).validate_python(value)
        except ValidationError as error:
            raise UsageError(f"{cls.__name__} setting {key}: {error.errors()[0]['msg']}.") from None
    return cls(**values)


def check_range(owner: object, **ranges: tuple[float, float]) -> None:
    """Raise `UsageError` if a named attribute of `owner` is outside its inclusive range."""
    for key, (low, high) in ranges.items():
        value = getattr(owner, key)
        if value is not None and not (isinstance(value, Real) and low <= float(value) <= high):
            raise UsageError(
                f"{type(owner).__name__} setting {key} must be from {low:g} to {high:g}, "
                f"not {value!r}."
            )
