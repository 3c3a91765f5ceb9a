"""What the user excludes from a detector or a repair."""

from collections.abc import Sequence
from dataclasses import dataclass

from earmark.errors import UsageError, format_unknown_name


@dataclass(frozen=True)
class Exemptions:
    """What the user excluded from a scan. Nothing that comes with the model sets these.

    Attributes:
        labels: Catch-all labels, which are not searched as targets.
        voice_searches: Whether the searches that alter the voice are skipped, because the user
            stated that the labels are speakers.
    """

    labels: tuple[str, ...] = ()
    voice_searches: bool = False

    def check_labels(self, model_labels: Sequence[str]) -> None:
        """Raise `UsageError` if an exempt label is not in `model_labels`."""
        for label in self.labels:
            if label not in model_labels:
                raise UsageError(format_unknown_name("label", label, model_labels))


NO_EXEMPTIONS = Exemptions()
