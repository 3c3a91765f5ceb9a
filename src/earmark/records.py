"""Base classes for validated settings and versioned JSON records."""

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from earmark.errors import EarmarkError, UsageError
from earmark.files import PathLike, check_input_file, write_atomically

OTHER_LABEL = "(other)"  # the label that replaces all but the wake word
MAX_RECORD_BYTES = 2**30

type Migration = Callable[[dict[str, Any]], None]


def format_validation_error(error: ValidationError) -> str:
    """Format pydantic's error as one line that names the first five invalid keys."""
    messages = []
    for detail in error.errors()[:5]:
        message = detail["msg"].removeprefix("Value error, ")
        key = ".".join(map(str, detail["loc"]))
        messages.append(f"{key}: {message}" if key else message)
    return "; ".join(messages)


class FrozenModel(BaseModel):
    """An immutable pydantic model that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def from_options(cls, **values: Any) -> Self:
        """Build from user options, where None is the default. Raise `UsageError` if invalid."""
        try:
            return cls(**{key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            raise UsageError(format_validation_error(error)) from None

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with the fields in `changes` replaced."""
        return type(self)(**{**dict(self), **changes})


class _NewerVersionError(EarmarkError):
    """A record's `version` is above the latest that this release reads."""


class Record(FrozenModel):
    """A versioned JSON file. A subclass sets the defaults of `format` and `version`.

    Attributes:
        migrations: For each earlier version N, a function that edits version N's JSON content, in
            place, into version N + 1's. They also run on a record that is nested in another.
    """

    migrations: ClassVar[Mapping[int, Migration]] = {}

    format: str
    version: int

    @model_validator(mode="before")
    @classmethod
    def _migrate_content(cls, content: Any) -> Any:
        name, latest_version = (cls.model_fields[key].default for key in ("format", "version"))
        if not isinstance(content, dict) or content.get("format") != name:
            return content
        if (stored_version := content.get("version", latest_version)) == latest_version:
            return content
        if not isinstance(stored_version, int) or stored_version < 1:
            raise ValueError(f"version must be a positive integer, not {stored_version!r}")
        if stored_version > latest_version:
            raise _NewerVersionError(
                f"version {stored_version} of the format {name}, and this release reads up to "
                f"version {latest_version}"
            )
        migrations = [cls.migrations[version] for version in range(stored_version, latest_version)]
        try:
            content = deepcopy(content)  # a union may validate the same input twice
            for migrate in migrations:
                migrate(content)
        except (AttributeError, LookupError, RecursionError, TypeError) as error:
            raise ValueError(f"not valid as version {stored_version} ({error!r})") from None
        return {**content, "version": latest_version}

    def save(self, path: Path) -> None:
        """Write the record, atomically."""
        write_atomically(path, self.model_dump_json(indent=1) + "\n")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a record, migrating an earlier version. Refuse another format or a newer version."""
        name = cls.model_fields["format"].default
        content = read_json(Path(path))
        if content.get("format") != name:
            raise EarmarkError(f"{path} is not a file of the format {name}.")
        try:
            return cls.model_validate(content)
        except _NewerVersionError as error:
            raise EarmarkError(f"{path} has {error}. Upgrade Earmark.") from None
        except ValidationError as error:
            raise EarmarkError(f"{path} is damaged: {format_validation_error(error)}") from None


def keep_content(content: dict[str, Any]) -> None:
    """Migrate to a version that differs only in nested records, which migrate themselves."""


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    try:
        check_input_file(path, MAX_RECORD_BYTES)
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise EarmarkError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise EarmarkError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise EarmarkError(f"{path} does not hold a JSON object.")
    return content
