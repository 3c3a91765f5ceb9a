"""The base type of every labeled dataset that a defense or an evaluation receives."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from earmark.audio.decoding import Audio
from earmark.metrics.classification import LabelIndices
from earmark.options import Task


@dataclass(frozen=True, eq=False)
class LabeledClips:
    """Clips with their labels. Subclasses add the fields that their consumers need.

    Attributes:
        sounds: Each clip's audio.
        classes: Each clip's label, as an index into the model's labels.
        task: Whether the labels are keywords or speakers. Required, and keyword-only.
    """

    sounds: Sequence[Audio]
    classes: LabelIndices
    task: Task = field(kw_only=True)
