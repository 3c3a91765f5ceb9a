"""The errors that Earmark reports to its users."""

from collections.abc import Iterable
from difflib import get_close_matches
from unicodedata import normalize

_MAX_DISPLAYED_CHOICES = 40


class EarmarkError(Exception):
    """A problem that the user can fix. The message names its cause."""


class UsageError(EarmarkError):
    """An option is invalid, independently of the data."""


class UnknownClassError(EarmarkError):
    """The `classes` option names a label that the corpus lacks."""


class UnknownWakeWordError(EarmarkError):
    """The `wake_word` option names a label that the corpus, or `classes`, lacks."""


class DivergedError(EarmarkError):
    """Training diverged numerically, so there is no model to evaluate."""


class NotApplicableError(EarmarkError):
    """A defense does not support this model. The verdict is `could-not-check`."""


def format_unknown_name(kind: str, name: str, known_names: Iterable[str]) -> str:
    """Return the message for an unknown `name`, with the closest match and the choices."""
    choices = list(known_names)
    closest_matches = get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {closest_matches[0]!r}?" if closest_matches else ""
    for choice in choices:
        if choice != name and normalize("NFKC", choice) == normalize("NFKC", name):
            hint = f" It is spelled {name!a}, and the one that looks like it {choice!a}."
    suffix = (
        f" and {len(choices) - _MAX_DISPLAYED_CHOICES} more"
        if len(choices) > _MAX_DISPLAYED_CHOICES
        else ""
    )
    names = ", ".join(choices[:_MAX_DISPLAYED_CHOICES])
    return f"Unknown {kind} {name!r}.{hint} Choose from: {names}{suffix}."
