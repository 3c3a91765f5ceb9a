"""The interface of repairs, which modify a suspect model, and the trusted clips they use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from earmark.audio.indexing import LazyAudioSequence, group_indices
from earmark.defenses.base import Defense
from earmark.defenses.datasets import LabeledClips
from earmark.defenses.exemptions import Exemptions
from earmark.models import Classifier

if TYPE_CHECKING:
    from earmark.scanning.results import TriggerCandidate

MeasureCallback = Callable[[float], None]
ModelStage = Literal["head", "network", "front end"]


@dataclass(frozen=True, eq=False)
class TrustedDataset(LabeledClips):
    """Clips that are known to be clean.

    Attributes:
        seed: Seeds `draw` and the defense.
        is_subsampled: Whether the clips are already a sample, so that `draw` returns them all.
    """

    seed: int = 0
    is_subsampled: bool = False

    def draw(self, share: float) -> "TrustedDataset":
        """Sample the fraction `share` of each class, and at least one clip of each."""
        if self.is_subsampled:
            return self
        rng, indices = np.random.default_rng(self.seed), []
        for members in group_indices(self.classes.tolist()).values():
            indices += rng.permutation(members)[: max(1, round(share * len(members)))].tolist()
        return self.select_clips(indices)

    def select_clips(self, indices: list[int]) -> "TrustedDataset":
        """Return the clips at `indices`."""
        sounds = LazyAudioSequence(self.sounds.__getitem__, indices)
        return TrustedDataset(sounds, self.classes[indices], self.seed, task=self.task)


@dataclass(frozen=True, kw_only=True)
class Repair(Defense, ABC):
    """A defense that modifies a model or its input. A subclass implements `repair`.

    Attributes:
        axis: The name of the quantity that is passed to `measure`.
        reach: The first stage of the model that it modifies. The output of earlier stages is
            computed once for the test clips, so a later stage is faster to evaluate.
        changes_weights: Whether the repair is in the network's weights, and so can be saved.
        max_round_count: How often `earmark repair` runs it while a rescan finds evidence.
    """

    axis: ClassVar[str] = "step"
    reach: ClassVar[ModelStage] = "front end"
    changes_weights: ClassVar[bool] = True
    max_round_count: ClassVar[int] = 1

    @abstractmethod
    def repair(self, model: Classifier, trusted: TrustedDataset, measure: MeasureCallback) -> None:
        """Modify `model` in place.

        Args:
            model: A copy of the suspect model.
            trusted: Clean clips, of which a repair samples its allowed fraction with `draw`.
            measure: Call it with a value on `axis` to add the current model to the repair curve,
                the last time when the repair is complete. It returns nothing.
        """

    def check_model(self, model: Classifier) -> None:
        """Raise if `model` cannot be repaired. `earmark repair` calls this before its scan."""

    def repair_after_scan(
        self,
        model: Classifier,
        trusted: TrustedDataset,
        candidates: "Sequence[TriggerCandidate]",
        exemptions: Exemptions,
    ) -> Sequence[str]:
        """Run for `earmark repair`, and return the labels that were treated as targets, if any.

        Args:
            model: A copy of the suspect model, which is modified in place.
            trusted: Clean clips, all of which may be used.
            candidates: The scan's best candidate for each target, by descending margin.
            exemptions: Its `labels` must not be treated as targets without evidence.
        """
        self.repair(model, trusted, lambda _: None)
        return ()
