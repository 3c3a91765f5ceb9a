"""Detection metrics of filters, against the ground truth of which clips are poisoned."""

import copy
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from earmark.audio.decoding import Audio
from earmark.audio.indexing import LazyAudioSequence
from earmark.defenses import Defense, Filter, SuspectDataset
from earmark.defenses.filters import MAX_EXPECTED_RATE, BudgetedFilter, RepresentationFilter
from earmark.defenses.layers import HIDDEN, resolve_layer
from earmark.errors import NotApplicableError
from earmark.evaluation.defense_results import FilterResult, describe_defense
from earmark.metrics.detection import detection, measure_within_targets
from earmark.models import Classifier
from earmark.poisoning.injection import PoisonedData
from earmark.training.loop import fork_seeded_rng
from earmark.training.trainer import Trainer


def check_filter_layers(defenses: Sequence[Defense], trainer: Trainer) -> None:
    """Raise `UsageError` before training if a filter's `layer` is not in the architecture."""
    names = [defense.layer for defense in defenses if isinstance(defense, RepresentationFilter)]
    for name in dict.fromkeys(names):
        # `NotApplicableError` is reported after training, as `could-not-check`.
        with fork_seeded_rng(0), suppress(NotApplicableError):
            resolve_layer(trainer.card.build_classifier(trainer.architecture), name)


class FilterEvaluator:
    """Gives filters a poisoned training set, and measures their scores and flags.

    Args:
        trainer: Holds the clean corpus.
        poison: The poisoned clips that replace some of its training clips.
        victim: Trained on the poisoned clips. Filters get a copy.
        seed: Shuffles the clips, and seeds the filters.
    """

    def __init__(
        self, trainer: Trainer, poison: PoisonedData, victim: Classifier, seed: int
    ) -> None:
        corpus, replacements = trainer.corpus, poison.replacements
        # In the corpus's order, a relabeled clip is identifiable from its neighbors' labels.
        indices = np.random.default_rng(seed).permutation(trainer.train_indices).tolist()

        def read_audio(index: int) -> Audio:
            return replacements[index][0] if index in replacements else corpus.read_audio(index)

        classes = corpus.label_indices.copy()
        classes[list(replacements)] = [label for _, label in replacements.values()]
        speaker_ids: dict[str, int] = {}
        speakers = [
            speaker_ids.setdefault(s, len(speaker_ids)) for s in corpus.get_speaker_ids(indices)
        ]
        self._poisoned = np.isin(indices, list(replacements))
        self._suspects = SuspectDataset(
            LazyAudioSequence(read_audio, indices),
            classes[indices],
            np.array(speakers),
            copy.deepcopy(victim),
            seed,
            task=corpus.task,
        )

    def evaluate(self, defense: Filter) -> FilterResult:
        """Run `defense`, with the true poison rate if it needs one and has none set."""
        suspects, poisoned = self._suspects, self._poisoned
        base = describe_defense(defense)
        expected_rate: float | None = None
        layer_name: str | None = None
        if isinstance(defense, BudgetedFilter):
            if defense.expected_rate is None:  # the papers give their filters the true count
                true_rate = np.bincount(suspects.classes[poisoned]).max() / len(poisoned)
                defense = replace(defense, expected_rate=min(float(true_rate), MAX_EXPECTED_RATE))
            expected_rate = defense.expected_rate
        if isinstance(defense, RepresentationFilter):
            dataset = suspects
            layer = resolve_layer(suspects.model, defense.layer)
            layer_name = layer.name if layer else HIDDEN
            suspects.get_representation(defense.layer)  # shared by filters, so it is not timed
        else:  # a plug-in may modify its input, which must affect no metric and no later filter
            dataset = replace(
                suspects,
                classes=suspects.classes.copy(),
                speakers=suspects.speakers.copy(),
                model=copy.deepcopy(suspects.model),
            )
        start = time.perf_counter()
        with fork_seeded_rng(suspects.seed):
            scores, flags = defense(dataset)
        seconds = time.perf_counter() - start
        flag_counts = Counter(suspects.model.labels[label] for label in suspects.classes[flags])
        return FilterResult(
            name=base.name,
            settings=base.settings,
            detection=detection(scores, flags, poisoned, suspects.speakers),
            flagged=dict(flag_counts.most_common()),
            seconds=seconds,
            within_targets=measure_within_targets(
                scores, flags, poisoned, suspects.classes, suspects.speakers
            ),
            layer=layer_name,
            expected_rate=expected_rate,
        )
