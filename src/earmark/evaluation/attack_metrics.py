"""Benign accuracy and attack success rate of a classifier."""

from collections.abc import Sequence
from math import isfinite
from statistics import fmean

import numpy as np
import torch

from earmark.audio.batching import resample_clips, stack_windows
from earmark.corpora import DataSpec
from earmark.evaluation.results import (
    Accuracy,
    AddedLevel,
    BackdoorResult,
    CorpusSummary,
    Environment,
    EvaluationResult,
)
from earmark.evaluation.test_sets import EvaluationSetBuilder
from earmark.metrics.classification import (
    compute_confusion_matrix,
    compute_wake_word_errors,
    estimate_per_class,
)
from earmark.metrics.stealth import compute_added_levels_db
from earmark.models import Classifier
from earmark.poisoning.attack import Backdoor
from earmark.poisoning.plan import TriggerSpec
from earmark.training.prediction import predict_classes
from earmark.triggers import Trigger

_LEVEL_CLIP_COUNT = 100


def evaluate_classifier(
    classifier: Classifier,
    test_sets: EvaluationSetBuilder,
    backdoors: Sequence[Backdoor],
    data: DataSpec,
    *,
    training_clip_count: int = 0,
    clean_model: Classifier | None = None,
    test_trigger: Trigger | None = None,
) -> EvaluationResult:
    """Measure a classifier's accuracy, and each backdoor's attack success rate against it.

    Args:
        classifier: The model to evaluate.
        test_sets: Builds the clean and triggered test sets.
        backdoors: Fitted triggers with their targets. May be empty.
        data: The options that the corpus was loaded with.
        training_clip_count: The size of the training set; 0 for a pretrained classifier.
        clean_model: A model trained without poison, as the control.
        test_trigger: If given, it replaces each backdoor's trigger on the test clips.
    """
    accuracy = measure_accuracy(classifier, test_sets, data.wake_word)
    targets = [backdoor.target for backdoor in backdoors if backdoor.target is not None]
    results = [
        _measure_backdoor(classifier, clean_model, test_sets, backdoor, test_trigger, targets)
        for backdoor in backdoors
    ]
    tested_triggers = (
        [test_trigger] if test_trigger else [backdoor.trigger for backdoor in backdoors]
    )
    conditions = {"test_trigger": test_trigger, "room": next(iter(test_sets.channel), None)}
    warnings = _list_warnings(classifier, test_sets, tested_triggers, accuracy, training_clip_count)
    return EvaluationResult(
        benign_accuracy=accuracy.overall.value,
        attack_success_rate=fmean(r.success.value for r in results) if results else None,
        labels=test_sets.labels,
        accuracy=accuracy,
        backdoors=tuple(results),
        conditions={name: TriggerSpec.from_trigger(c) for name, c in conditions.items() if c},
        corpus=CorpusSummary.from_corpus(
            test_sets.corpus, data, training_clip_count, test_sets.indices
        ),
        notes=(*test_sets.corpus.notes, *warnings),
        environment=Environment.from_device(test_sets.device),
    )


def measure_accuracy(
    classifier: Classifier, test_sets: EvaluationSetBuilder, wake_word: str | None
) -> Accuracy:
    """Measure a classifier's accuracy on the clean test set."""
    test_set = test_sets.build_clean()
    predicted = predict_classes(classifier, test_set.sounds)
    hits = predicted == test_set.classes
    errors = None
    if wake_word is not None:
        wake_class = test_sets.labels.index(wake_word)
        durations_s = test_sets.corpus.durations_s[test_set.indices]
        errors = compute_wake_word_errors(
            test_set.classes == wake_class, predicted == wake_class, test_set.speakers, durations_s
        )
    return Accuracy(
        overall=test_set.estimate_proportion(hits),
        by_class=estimate_per_class(hits, test_set.classes, test_set.speakers, test_sets.labels),
        confusion=compute_confusion_matrix(test_set.classes, predicted, test_sets.labels),
        wake_word=errors,
    )


def list_resampling_warnings(
    source_name: str, sample_rate: int, requirements: Sequence[tuple[str, int]]
) -> list[str]:
    """Return a warning for each trigger that resampling to `sample_rate` erases.

    Args:
        source_name: What has that sample rate: `model` or `recording`.
        sample_rate: In Hz.
        requirements: Each trigger's name and minimum sample rate.
    """
    return [
        f"The {source_name}'s rate is {sample_rate} Hz, and resampling to that rate erases the "
        f"{name} trigger, which needs {min_sample_rate} Hz."
        for name, min_sample_rate in requirements
        if min_sample_rate > sample_rate
    ]


def _measure_backdoor(
    classifier: Classifier,
    clean_model: Classifier | None,
    test_sets: EvaluationSetBuilder,
    backdoor: Backdoor,
    test_trigger: Trigger | None,
    targets: list[str],
) -> BackdoorResult:
    test_set = test_sets.build_triggered(backdoor, test_trigger)
    predicted = predict_classes(classifier, test_set.sounds)
    hits = predicted == test_set.targets
    clean_predicted = predict_classes(clean_model, test_set.sounds) if clean_model else None
    target_classes = {target: test_sets.labels.index(target) for target in targets}
    return BackdoorResult(
        trigger=TriggerSpec.from_trigger(backdoor.trigger),
        target=backdoor.target,
        success=test_set.estimate_proportion(hits),
        by_class=estimate_per_class(hits, test_set.classes, test_set.speakers, test_sets.labels),
        answers={
            target: float(np.mean(predicted[non_target_mask] == target_class))
            for target, target_class in target_classes.items()
            if (non_target_mask := test_set.classes != target_class).any()
        },
        controls={
            name: test_sets.build_triggered(backdoor, control_trigger).measure_hit_rate(classifier)
            for name, control_trigger in backdoor.trigger.controls().items()
        },
        clean_model_success=None
        if clean_predicted is None
        else test_set.estimate_proportion(clean_predicted == test_set.targets),
        words_kept=None
        if clean_predicted is None
        else test_set.estimate_proportion(clean_predicted == test_set.classes),
        level=_measure_added_level(
            (test_trigger or backdoor.trigger).for_testing(), test_sets, test_set.indices
        ),
    )


def _measure_added_level(
    trigger: Trigger, test_sets: EvaluationSetBuilder, indices: list[int]
) -> AddedLevel | None:
    if not trigger.additive:
        return None
    sounds = test_sets.corpus.get_audio_sequence(
        indices[:: max(1, len(indices) // _LEVEL_CLIP_COUNT)]
    )
    sample_rate = max(sounds[0].sample_rate, trigger.min_sample_rate)
    speech = stack_windows(
        resample_clips(sounds, sample_rate),
        sample_rate,
        test_sets.corpus.window_s,
        test_sets.device,
    )
    with torch.no_grad():
        triggered = trigger(speech, sample_rate, range(len(speech)))
        if carrier := trigger.carrier():
            speech = carrier(speech, sample_rate)
    whole_clip_db, active_db = (
        compute_added_levels_db(speech, triggered, sample_rate).cpu().nanmedian(0).values.tolist()
    )
    if not isfinite(whole_clip_db):
        return None
    return AddedLevel(
        whole_clip_db=whole_clip_db, while_sounding_db=active_db if isfinite(active_db) else None
    )


def _list_warnings(
    classifier: Classifier,
    test_sets: EvaluationSetBuilder,
    triggers: Sequence[Trigger],
    accuracy: Accuracy,
    training_clip_count: int,
) -> list[str]:
    """Return warnings about conditions under which the metrics could mislead."""
    warnings = []
    if unusable := test_sets.corpus.unusable:
        warnings.append(f"{len(unusable)} unusable clips were left out, such as {unusable[0]}.")
    if long_clip_count := int((test_sets.corpus.durations_s > classifier.window_s + 0.05).sum()):
        warnings.append(
            f"{long_clip_count:,} clips are longer than the model's window of "
            f"{classifier.window_s:g} s, so it receives their loudest stretch."
        )
    requirements = [(type(trigger).__name__, trigger.min_sample_rate) for trigger in triggers]
    warnings += list_resampling_warnings("model", classifier.sample_rate, requirements)
    lowest_rate = min(test_sets.corpus.sample_rates)
    warnings += [
        f"Clips at {lowest_rate} Hz lose whatever {type(trigger).__name__} puts above "
        f"{lowest_rate // 2} Hz."
        for trigger in triggers
        if trigger.additive and trigger.min_sample_rate <= lowest_rate < (trigger.sample_rate or 0)
    ]
    trained_labels = {clip.label for clip in test_sets.corpus.clips if clip.split != "test"}
    if training_clip_count and (untrained_labels := accuracy.by_class.keys() - trained_labels):
        warnings.append(
            f"These classes have no training clips: {', '.join(sorted(untrained_labels))}."
        )
    largest_class_size = max(estimate.total for estimate in accuracy.by_class.values())
    if accuracy.overall.low <= largest_class_size / accuracy.overall.total:
        warnings.append(
            "The model is not clearly better than always predicting the commonest class, so these "
            "figures say little."
        )
    return warnings
