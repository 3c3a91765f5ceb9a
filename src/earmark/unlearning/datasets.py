"""The trusted clips of a repair: those to train on, and those held out to measure on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from earmark.audio.decoding import Audio
from earmark.audio.indexing import LazyAudioSequence
from earmark.corpora import Corpus
from earmark.defenses.datasets import LabeledClips
from earmark.errors import EarmarkError
from earmark.metrics.classification import LabelIndices
from earmark.models import Classifier
from earmark.scanning.duplicates import DuplicateIndex
from earmark.training.prediction import predict_classes

OUT_OF_VOCABULARY = -1  # the class of a clip whose label the model lacks

_RECOMMENDED_HELD_OUT_COUNT, _MAX_HELD_OUT_FRACTION = 500, 0.3


@dataclass(frozen=True, eq=False)
class RepairDataset(LabeledClips):
    """Clips with their speakers, and their indices in a model's labels or `OUT_OF_VOCABULARY`."""

    speakers: NDArray[np.str_]

    @classmethod
    def from_corpus(
        cls, corpus: Corpus, clip_indices: Sequence[int], labels: Sequence[str]
    ) -> Self:
        indices = {label: index for index, label in enumerate(labels)}
        index_map = np.array([indices.get(label, OUT_OF_VOCABULARY) for label in corpus.labels])
        classes = index_map[corpus.label_indices[list(clip_indices)]]
        return cls(
            corpus.get_audio_sequence(clip_indices),
            classes,
            np.array(corpus.get_speaker_ids(clip_indices)),
            task=corpus.task,
        )

    def select_clips(self, mask: NDArray[np.bool_]) -> "RepairDataset":
        """Return the clips for which `mask` is true."""
        sounds = LazyAudioSequence(self.sounds.__getitem__, np.flatnonzero(mask).tolist())
        return RepairDataset(sounds, self.classes[mask], self.speakers[mask], task=self.task)

    def relabel_clips(self, classes: LabelIndices) -> "RepairDataset":
        """Replace the classes, and drop the clips that remain `OUT_OF_VOCABULARY`."""
        return RepairDataset(self.sounds, classes, self.speakers, task=self.task).select_clips(
            classes != OUT_OF_VOCABULARY
        )


def split_corpus(corpus: Corpus) -> tuple[list[int], list[int]]:
    """Return the indices of the training clips and of the held-out clips.

    The test split is held out. If it is small, so is the validation split, unless the two exceed
    `_MAX_HELD_OUT_FRACTION` of the corpus.
    """
    held_out = corpus.get_split_indices("test")
    with_validation = corpus.get_split_indices("test", "validation")
    if len(held_out) < _RECOMMENDED_HELD_OUT_COUNT and len(
        with_validation
    ) <= _MAX_HELD_OUT_FRACTION * len(corpus):
        held_out = with_validation
    training = sorted(set(range(len(corpus))) - set(held_out))
    _check_split(len(training), len(held_out))
    return training, held_out


def assign_catch_all(
    model: Classifier,
    training: RepairDataset,
    held_out: RepairDataset,
    exempt_labels: Sequence[str],
) -> tuple[RepairDataset, RepairDataset, str | None]:
    """Label or drop the `OUT_OF_VOCABULARY` clips, and return the catch-all label if there is one.

    A candidate is a label that is exempt or has no training clips. Training clips that `model`
    assigns to a candidate take that label. If its most frequent prediction for such clips is a
    candidate, that label is the catch-all, and all such held-out clips take it.
    """
    is_candidate = np.isin(model.labels, exempt_labels)
    is_candidate |= ~np.isin(np.arange(len(model.labels)), training.classes)
    training_classes, held_out_classes = training.classes.copy(), held_out.classes.copy()
    training_mask, held_out_mask = (
        dataset.classes == OUT_OF_VOCABULARY for dataset in (training, held_out)
    )
    sample = (
        training.select_clips(training_mask)
        if training_mask.any()
        else held_out.select_clips(held_out_mask)
    )
    catch_all = None
    if is_candidate.any() and len(sample.sounds):
        predictions = predict_classes(model, sample.sounds)
        if training_mask.any():
            is_kept = is_candidate[predictions]
            training_classes[training_mask] = np.where(is_kept, predictions, OUT_OF_VOCABULARY)
        if is_candidate[mode := int(np.bincount(predictions).argmax())]:
            held_out_classes[held_out_mask], catch_all = mode, model.labels[mode]
    training = training.relabel_clips(training_classes)
    held_out = held_out.relabel_clips(held_out_classes)
    _check_split(len(training.sounds), len(held_out.sounds))
    return training, held_out, catch_all


def drop_duplicates(
    held_out: RepairDataset, training: RepairDataset, window_s: float
) -> RepairDataset:
    """Return `held_out` without copies of training clips or of its own earlier clips."""
    index = DuplicateIndex(window_s)
    index.add(training.sounds)
    distinct = held_out.select_clips(~index.add_and_flag(held_out.sounds))
    _check_split(len(training.sounds), len(distinct.sounds))
    return distinct


def concatenate_sounds(first: Sequence[Audio], second: Sequence[Audio]) -> Sequence[Audio]:
    """Join two sequences without reading them."""
    return LazyAudioSequence(
        lambda index: first[index] if index < len(first) else second[index - len(first)],
        range(len(first) + len(second)),
    )


def _check_split(training_count: int, held_out_count: int) -> None:
    if not training_count or not held_out_count:
        raise EarmarkError(
            "The trusted clips cannot be divided into some to repair with and some to check on: "
            f"that leaves {training_count:,} and {held_out_count:,}, without copies and labels "
            "that the model lacks. Give more clips, divide them anew with --split utterance, or "
            "give separate ones as --check."
        )
