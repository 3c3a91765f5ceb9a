"""Clean and triggered test sets, which any number of classifiers can be evaluated on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from earmark.audio.batching import resample_clips
from earmark.audio.decoding import Audio
from earmark.cache import compute_content_key
from earmark.corpora import Corpus
from earmark.corpora.store import get_or_build_audio
from earmark.defenses.datasets import LabeledClips
from earmark.devices import get_batch_size
from earmark.errors import EarmarkError
from earmark.metrics import Estimate, estimate_proportion
from earmark.metrics.classification import LabelIndices
from earmark.models import Classifier
from earmark.poisoning.attack import Backdoor
from earmark.poisoning.trigger_cache import compute_trigger_key
from earmark.progress import track_batches
from earmark.seeds import derive_seed
from earmark.training.prediction import predict_classes
from earmark.triggers import Trigger


@dataclass(frozen=True, eq=False)
class EvaluationSet(LabeledClips):
    """Test clips, with any trigger applied, and the predictions that count as hits.

    Attributes:
        indices: Each clip's index in the corpus.
        targets: Equal to `classes` in a clean set; the backdoor's targets in a triggered set.
        speakers: Each clip's speaker ID, which the confidence intervals resample.
    """

    indices: list[int]
    targets: LabelIndices
    speakers: NDArray[np.str_]

    def estimate_proportion(self, hits: NDArray[np.bool_]) -> Estimate:
        """Return the fraction of true `hits`, one per clip, with its confidence interval."""
        return estimate_proportion(hits, self.speakers)

    def measure_hit_rate(self, classifier: Classifier) -> Estimate:
        """Return the accuracy on a clean set, or the attack success rate on a triggered set."""
        return self.estimate_proportion(predict_classes(classifier, self.sounds) == self.targets)


@dataclass(frozen=True, eq=False)
class EvaluationSetBuilder:
    """Builds evaluation sets from a corpus's test clips.

    Attributes:
        corpus: The clean corpus.
        indices: The test clips' indices in `corpus`.
        labels: The classifiers' labels, a superset of the clips' labels.
        device: The device on which triggers are applied.
        channel: Effects applied last to every clip, such as a simulated room.
        channel_sample_rate: The model's sample rate. `channel` runs at it, so that its noise has
            the same bandwidth in clean clips as in clips that a trigger upsampled.
        cycle: The label order of an all-to-all backdoor, if it differs from `labels`.
    """

    corpus: Corpus
    indices: list[int]
    labels: tuple[str, ...]
    device: torch.device
    channel: Sequence[Trigger] = ()
    channel_sample_rate: int = 16_000
    cycle: tuple[str, ...] | None = None

    def build_clean(self) -> EvaluationSet:
        """Return all test clips, with no trigger."""
        return self._build(self.indices, (), None)

    def build_triggered(self, backdoor: Backdoor, trigger: Trigger | None = None) -> EvaluationSet:
        """Return the clips outside the target class, with `trigger` or else the backdoor's."""
        if not (indices := backdoor.filter_non_target(self.corpus, self.indices)):
            raise EarmarkError(f"Every test clip has the target label {backdoor.target!r}.")
        return self._build(indices, [(trigger or backdoor.trigger).for_testing()], backdoor)

    def _build(
        self, indices: list[int], triggers: Sequence[Trigger], backdoor: Backdoor | None
    ) -> EvaluationSet:
        class_indices = {label: class_index for class_index, label in enumerate(self.labels)}
        classes = targets = np.array(
            [class_indices[self.corpus.clips[index].label] for index in indices]
        )
        if backdoor:
            targets = np.array(
                [class_indices[self._get_target_label(backdoor, index)] for index in indices]
            )
        sounds = self._apply_effects(indices, [*triggers, *self.channel])
        speakers = np.array(self.corpus.get_speaker_ids(indices))
        return EvaluationSet(sounds, classes, indices, targets, speakers, task=self.corpus.task)

    def _get_target_label(self, backdoor: Backdoor, index: int) -> str:
        if backdoor.target is not None:
            return backdoor.target
        cycle, label = self.cycle or self.labels, self.corpus.clips[index].label
        if (
            label in cycle
            and (target := cycle[(cycle.index(label) + 1) % len(cycle)]) in self.labels
        ):
            return target
        raise EarmarkError(f"The all-to-all plan sends {label!r} to no label of the model's.")

    def _apply_effects(self, indices: list[int], effects: list[Trigger]) -> Sequence[Audio]:
        def generate_audio() -> Iterator[Audio]:
            for batch in track_batches(
                indices, 4 * get_batch_size(self.device), type(effects[0]).__name__
            ):
                # Seeds depend only on the clip's ID, so every run is tested on the same audio.
                seeds = [derive_seed("test", self.corpus.clips[index].id) for index in batch]
                sounds = self.corpus.get_audio_sequence(batch)
                for effect in effects:
                    if effect in self.channel:
                        sounds = resample_clips(sounds, self.channel_sample_rate)
                    sounds = effect.apply_to_audio(sounds, seeds, self.device)
                yield from sounds

        if not effects:
            return self.corpus.get_audio_sequence(indices)
        keys = [
            compute_trigger_key(effect, self.corpus.read_audio(indices[0]), self.device)
            for effect in effects
        ]
        if None in keys:
            return list(generate_audio())
        key = compute_content_key(
            self.corpus.digest, indices, keys, self.channel and self.channel_sample_rate
        )
        return get_or_build_audio(key, generate_audio)
