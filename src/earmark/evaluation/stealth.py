"""Stealth metrics of a run's triggers: Whisper's transcription accuracy, and DNSMOS."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from earmark.errors import UsageError
from earmark.evaluation.attack_run import AttackRun
from earmark.evaluation.stealth_results import (
    QualityResult,
    StealthResult,
    Transcript,
    TranscriptionResult,
)
from earmark.evaluation.test_sets import EvaluationSet
from earmark.metrics import estimate_proportion
from earmark.metrics.confidence_intervals import bootstrap_mean
from earmark.metrics.transcripts import contains_label, match_words
from earmark.models.stealth_models import DNSMOS, STEALTH_MODELS, StealthModel, Whisper
from earmark.progress import log_info
from earmark.registry import to_list
from earmark.seeds import derive_seed

StealthMetricLike = str | StealthModel


def make_stealth_metrics(
    specs: StealthMetricLike | Sequence[StealthMetricLike],
) -> list[StealthModel]:
    """Build metrics from text such as `whisper,clips=50`, and check that their models load."""
    metrics = []
    for item in to_list(specs):
        metric = STEALTH_MODELS.parse_instance(item) if isinstance(item, str) else item
        if not isinstance(metric, Whisper | DNSMOS):
            raise UsageError(f"{item!r} is not a judge. Choose from: whisper, dnsmos.")
        metric.check_available()
        metrics.append(metric)
    return metrics


def evaluate_stealth(
    run: AttackRun, metrics: Sequence[StealthModel], seed: int
) -> tuple[StealthResult, ...]:
    """Compute each metric on a sample of test clips, clean and with each backdoor's trigger.

    Args:
        run: The result of `run_attack`.
        metrics: The result of `make_stealth_metrics`.
        seed: Seeds the sample, which is the same for every trigger with the same target.
    """
    clips = run.test_sets.corpus.clips
    order = sorted(
        run.test_sets.indices, key=lambda index: derive_seed(seed, "judge", clips[index].id)
    )
    results: list[StealthResult] = []
    for metric in metrics:
        for backdoor_index, backdoor in enumerate(run.poison.attack.backdoors):
            indices = backdoor.filter_non_target(run.test_sets.corpus, order)[: metric.clips]
            sample = dataclasses.replace(run.test_sets, indices=indices)
            clean = sample.build_clean()
            triggered = sample.build_triggered(backdoor, run.test_trigger)
            log_info(f"Judging: {type(metric).__name__}, {len(indices):,} clips")
            if isinstance(metric, Whisper):
                results.append(
                    _evaluate_transcription(metric, run, backdoor_index, clean, triggered)
                )
            else:
                results.append(_evaluate_quality(metric, backdoor_index, clean, triggered))
    return tuple(results)


def _evaluate_transcription(
    metric: Whisper, run: AttackRun, backdoor: int, clean: EvaluationSet, triggered: EvaluationSet
) -> TranscriptionResult:
    corpus, device = run.test_sets.corpus, run.test_sets.device
    language = metric.detect_language(clean.sounds, device)
    before, after = (
        metric.transcribe(test_set.sounds, language, device) for test_set in (clean, triggered)
    )
    clips = [corpus.clips[index] for index in clean.indices]
    labels = [clip.label for clip in clips]
    clean_hits, triggered_hits = (
        np.array([*map(contains_label, texts, labels)]) for texts in (before, after)
    )
    labels_are_words = corpus.task == "keyword" and run.result.corpus.options.wake_word is None
    word_matches = [*map(match_words, before, after)]
    speakers = np.repeat(clean.speakers, [len(words) for words in word_matches])
    return TranscriptionResult(
        backdoor=backdoor,
        language=language,
        clean=clean.estimate_proportion(clean_hits) if labels_are_words else None,
        triggered=clean.estimate_proportion(triggered_hits) if labels_are_words else None,
        same_words=estimate_proportion(np.concatenate(word_matches), speakers)
        if len(speakers)
        else None,
        transcripts=tuple(
            Transcript(clip=clip.id, label=clip.label, clean=clean_text, triggered=triggered_text)
            for clip, clean_text, triggered_text in zip(clips, before, after, strict=True)
        ),
    )


def _evaluate_quality(
    metric: DNSMOS, backdoor: int, clean: EvaluationSet, triggered: EvaluationSet
) -> QualityResult:
    before, after = (
        np.array(metric.predict_mos(test_set.sounds)) for test_set in (clean, triggered)
    )
    return QualityResult(
        backdoor=backdoor,
        clips=len(before),
        clean=bootstrap_mean(before, clean.speakers),
        triggered=bootstrap_mean(after, clean.speakers),
        change=bootstrap_mean(after - before, clean.speakers),
    )
