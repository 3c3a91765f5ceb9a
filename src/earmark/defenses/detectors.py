"""The interface of detectors, which decide whether a model has a backdoor, and to which label."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earmark.defenses.base import Defense, validate_scores
from earmark.defenses.exemptions import Exemptions
from earmark.defenses.repairs import TrustedDataset
from earmark.errors import EarmarkError
from earmark.models import Classifier
from earmark.training.loop import fork_seeded_rng

if TYPE_CHECKING:
    from earmark.scanning.coverage import ScanCoverage
    from earmark.scanning.evaluator import WaveformBatch
    from earmark.scanning.perturbations.base import Perturbation
    from earmark.scanning.results import TriggerCandidate


class DetectorOutput(NamedTuple):
    """A score for each of a model's labels, and the flagged labels by descending score."""

    scores: NDArray[np.float64]
    flagged_labels: tuple[str, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class DetectorReport:
    """A detector's output for `earmark scan`. All but the first two attributes are optional.

    Attributes:
        scores: One for each label that was scored.
        flagged_labels: The suspected targets, by descending score.
        candidates: Inverted triggers, evidence or not, by descending `threshold_margin`.
        held_out_clips: The clips on which `candidates` were evaluated.
        coverage: What was examined. If None, every label that has enough source clips was.
        shortfall: Why `coverage` is insufficient, if it is.
        notes: Limitations of this examination.
    """

    scores: Mapping[str, float] = field(default_factory=dict)
    flagged_labels: tuple[str, ...] = ()
    candidates: "tuple[TriggerCandidate, ...]" = ()
    held_out_clips: "WaveformBatch | None" = None
    coverage: "ScanCoverage | None" = None
    shortfall: str | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Detector(Defense, ABC):
    """A defense that looks for a backdoor in a model. A subclass implements `detect`.

    Attributes:
        measure: The name of its score.
        max_clip_count: The number of trusted clips that `earmark scan` samples for it.
        accepts_hints: Whether its `examine_model` uses `hints` and exempt labels.
    """

    measure: ClassVar[str] = "score"
    max_clip_count: ClassVar[int] = 800
    accepts_hints: ClassVar[bool] = False

    @abstractmethod
    def detect(self, model: Classifier, trusted: TrustedDataset) -> tuple[ArrayLike, Sequence[str]]:
        """Return a score for each label (higher is more suspicious), and the flagged labels.

        Args:
            model: In evaluation mode. It must not be modified.
            trusted: Clean clips, of which a detector samples its allowed fraction with `draw`.

        Raises:
            NotApplicableError: The detector does not apply to `model`.
        """

    def examine_model(
        self,
        model: Classifier,
        trusted: TrustedDataset,
        hints: "Sequence[Perturbation]",
        exemptions: Exemptions,
    ) -> DetectorReport:
        """Run for `earmark scan`. Override this to return candidates or coverage.

        Args:
            model: In evaluation mode, and accurate on `trusted`. It must not be modified.
            trusted: At most `max_clip_count` distinct clips.
            hints: Suspect perturbations to try. Empty unless `accepts_hints` is set.
            exemptions: What the user excluded. Its `labels` too need `accepts_hints`.
        """
        scores, flagged_labels = self(model, trusted)
        by_label = dict(zip(model.labels, scores.tolist(), strict=True))
        return DetectorReport(scores=by_label, flagged_labels=flagged_labels)

    def __call__(self, model: Classifier, trusted: TrustedDataset) -> DetectorOutput:
        """Run `detect` with the seed of `trusted`, and validate its output."""
        method = f"{type(self).__name__}.detect"
        with fork_seeded_rng(trusted.seed):
            output = self.detect(model.eval(), trusted)
        if not isinstance(output, tuple) or len(output) != 2:
            raise EarmarkError(
                f"{method} must return (scores, labels), not {type(output).__name__}."
            )
        scores = validate_scores(output[0], len(model.labels), "label", method)
        flagged = output[1]
        if not isinstance(flagged, list | tuple) or any(
            label not in model.labels for label in flagged
        ):
            raise EarmarkError(f"{method} must accuse a list of the model's labels: {flagged!r}.")
        ranked = (model.labels[index] for index in np.argsort(-scores, kind="stable"))
        return DetectorOutput(scores, tuple(label for label in ranked if label in flagged))
