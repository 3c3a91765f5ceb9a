"""The names in the registries and presets, for `earmark list`."""

import inspect
import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import JsonValue

from earmark.defenses import DEFENSES
from earmark.models import MODELS
from earmark.records import FrozenModel
from earmark.registry import Registry, get_settings
from earmark.studies.presets import PRESETS
from earmark.triggers import TRIGGERS


class RegistryEntry(FrozenModel):
    """The first line of a class's docstring or a preset's title, and any default settings."""

    summary: str
    settings: dict[str, JsonValue]


class RegistryListing(FrozenModel):
    """The names of each kind, plug-ins included, and `details` by kind and name."""

    triggers: tuple[str, ...]
    models: tuple[str, ...]
    defenses: tuple[str, ...]
    presets: tuple[str, ...]
    details: dict[str, dict[str, RegistryEntry]]

    @classmethod
    def from_registries(cls) -> Self:
        """Read the registries."""
        registries: list[Registry[Any]] = [TRIGGERS, MODELS, DEFENSES]
        details = {
            f"{registry.kind}s": {
                name: _describe_class(registry.get_class(name))
                for name in registry.get_import_paths()
            }
            for registry in registries
        }
        details["presets"] = {name: _describe_preset(path) for name, path in PRESETS.items()}
        return cls.from_options(
            **{kind: tuple(entries) for kind, entries in details.items()}, details=details
        )


def _describe_class(cls: type) -> RegistryEntry:
    return RegistryEntry(
        summary=(inspect.getdoc(cls) or "").partition("\n")[0], settings=get_settings(cls)
    )


def _describe_preset(path: Path) -> RegistryEntry:
    return RegistryEntry(summary=tomllib.loads(path.read_text("utf-8"))["title"], settings={})
