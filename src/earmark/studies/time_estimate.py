"""Estimating the duration of a study's runs, by timing a few steps of each on this machine."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import torch

from earmark.devices import get_batch_size
from earmark.progress import suppress_info, track_progress
from earmark.studies.planner import GridPoint
from earmark.training.loop import TrainingLoop, fork_seeded_rng
from earmark.training.prediction import extract_features, predict_classes
from earmark.training.trainer import Trainer
from earmark.triggers import Trigger

_MIN_TIMING_S = 0.3
_MAX_STEP_COUNT = 1_000


class _StageDurations(NamedTuple):
    training_s: float
    features_s: float
    prediction_s: float


def estimate_durations(points: Sequence[GridPoint]) -> dict[str, float]:
    """Return the seconds of each run by its key, if they are run in this order.

    It counts features, training, applying triggers and measuring, and whatever the runs share
    only once. It does not count fitting a trigger, defenses or judges, nor what the cache saves.
    """
    durations_by_model: dict[str, _StageDurations] = {}
    per_clip_s: dict[str, float] = {}
    counted: set[str] = set()

    def count_once(seconds: float, *key: object) -> float:
        is_new = repr(key) not in counted
        counted.add(repr(key))
        return seconds * is_new

    estimates = {}
    for point in track_progress(points, "Timing a few steps"):
        trainer, attack = point.trainer, point.config.attack
        corpus, test_clip_count = trainer.corpus.digest, len(trainer.test_indices)
        if (model_key := repr((corpus, trainer.card, trainer.recipe))) not in durations_by_model:
            durations_by_model[model_key] = _measure_stage_durations(trainer)
        durations = durations_by_model[model_key]
        seconds = count_once(
            durations.features_s, corpus, trainer.card.front_end, trainer.card.window_s
        )
        seconds += count_once(durations.training_s, point.clean_model_key) + durations.prediction_s
        if attack.backdoors:
            seconds += count_once(
                durations.training_s, point.clean_model_key, attack.backdoors, attack.spec
            )
            seconds += durations.prediction_s
            counts = attack.compute_poison_counts(len(trainer.train_indices))
            for (trigger, target), count in zip(attack.backdoors, counts, strict=True):
                if (name := repr((corpus, trigger))) not in per_clip_s:
                    per_clip_s[name] = _measure_trigger_s(trigger, trainer)
                test_set_count = 1 + len(trigger.controls())
                seconds += per_clip_s[name] * (
                    count + count_once(test_set_count * test_clip_count, name, target)
                )
                seconds += (1 + test_set_count) * durations.prediction_s
        estimates[point.job.key] = seconds
    return estimates


def _measure_stage_durations(trainer: Trainer) -> _StageDurations:
    indices, recipe = trainer.train_indices, trainer.recipe
    batch = min(recipe.batch, len(indices))
    sample_indices = indices[:: len(indices) // batch][:batch]
    clips = list(trainer.corpus.get_audio_sequence(sample_indices))
    with fork_seeded_rng(0), suppress_info():
        classifier = trainer.card.build_classifier(trainer.architecture).to(trainer.device).eval()
        features_s = _measure_mean_s(lambda: extract_features(classifier, clips)) / batch
        prediction_s = _measure_mean_s(lambda: predict_classes(classifier, clips)) / batch
        # At a learning rate of zero nothing can diverge, and a step costs the same.
        timing_recipe = dataclasses.replace(recipe, epochs=_MAX_STEP_COUNT, learning_rate=0.0)
        features = extract_features(classifier, clips).repeat(8, 1, 1)
        label_indices = torch.from_numpy(trainer.corpus.label_indices[sample_indices]).repeat(8)
        capturable = trainer.architecture.is_capturable
        steps = TrainingLoop(
            classifier, features, label_indices, timing_recipe, capturable=capturable
        ).run_steps()
        steps_per_call = 8 if trainer.device.type == "cuda" else 1  # an epoch's end synchronizes
        step_s = _measure_mean_s(lambda: list(islice(steps, steps_per_call))) / steps_per_call
        steps.close()
    return _StageDurations(
        training_s=step_s * recipe.epochs * (len(indices) // batch),
        features_s=features_s * len(indices),
        prediction_s=prediction_s * len(trainer.test_indices),
    )


def _measure_trigger_s(trigger: Trigger, trainer: Trainer) -> float:
    """Return the seconds per clip of `trigger`, or 0 if it cannot be applied unfitted."""
    clips = list(
        trainer.corpus.get_audio_sequence(trainer.test_indices[: get_batch_size(trainer.device)])
    )
    with suppress(Exception):
        seeds = range(len(clips))
        batch_s = _measure_mean_s(lambda: trigger.apply_to_audio(clips, seeds, trainer.device))
        return batch_s / len(clips)
    return 0.0


def _measure_mean_s(function: Callable[[], object]) -> float:
    """Return the mean duration of `function` in seconds, after one warm-up call."""
    function()
    start, call_count = time.perf_counter(), 0
    while call_count < _MAX_STEP_COUNT // 2 and time.perf_counter() - start < _MIN_TIMING_S:
        function()
        call_count += 1
    return (time.perf_counter() - start) / call_count
