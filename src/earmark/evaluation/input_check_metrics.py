"""Detection metrics of an input check on clean and triggered test clips."""

import time
from collections.abc import Sequence

import numpy as np

from earmark.defenses import InputCheck, TrustedDataset
from earmark.evaluation.defense_results import InputCheckResult, describe_defense
from earmark.evaluation.test_sets import EvaluationSet
from earmark.metrics.detection import detection, find_threshold_at_fpr
from earmark.models import Classifier


def evaluate_input_check(
    check: InputCheck,
    model: Classifier,
    trusted: TrustedDataset,
    test_sets: Sequence[EvaluationSet],
) -> InputCheckResult:
    """Calibrate a threshold on the clean test set, and measure detection on each triggered set.

    Training clips score higher than unseen ones under STRIP, so a threshold calibrated on them
    would be stricter than `false_alarms` and would understate recall.

    Args:
        check: The input check to evaluate.
        model: The victim.
        trusted: The clean clips that `check` may use.
        test_sets: The clean test set, followed by each backdoor's triggered set.
    """
    clean, *triggered = test_sets
    start = time.perf_counter()
    clean_scores = check(model, trusted, clean.sounds)
    seconds_per_clip = (time.perf_counter() - start) / len(clean_scores)
    threshold, detections = find_threshold_at_fpr(clean_scores, check.false_alarms), []
    for test_set in triggered:
        scores = np.concatenate([clean_scores, check(model, trusted, test_set.sounds)])
        is_triggered = np.arange(len(scores)) >= len(clean_scores)
        speakers = np.concatenate([clean.speakers, test_set.speakers])
        detections.append(detection(scores, scores > threshold, is_triggered, speakers))
    base = describe_defense(check)
    return InputCheckResult(
        name=base.name,
        settings=base.settings,
        false_alarms=check.false_alarms,
        threshold=threshold,
        detections=tuple(detections),
        seconds_per_clip=seconds_per_clip,
        calibration_split="test",
    )
