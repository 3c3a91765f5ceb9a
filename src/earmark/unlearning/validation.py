"""Execution of any repair on a user's model, and its validation on held-out clips."""

import copy
import math
import time
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from earmark.audio.decoding import Audio
from earmark.defenses import DEFENSES, Repair, TrustedDataset
from earmark.defenses.exemptions import Exemptions
from earmark.devices import get_batch_size
from earmark.errors import EarmarkError
from earmark.metrics import estimate_proportion
from earmark.metrics.classification import estimate_per_class
from earmark.metrics.confidence_intervals import ConfidenceInterval, bootstrap_mean
from earmark.models import Classifier
from earmark.progress import log_info, track_batches
from earmark.registry import get_settings
from earmark.scanning.preparation import find_accuracy_problem, sample_stratified
from earmark.scanning.results import TriggerCandidate
from earmark.scanning.scanner import Scan, scan_model
from earmark.training.loop import fork_seeded_rng
from earmark.training.prediction import predict_classes
from earmark.unlearning.datasets import (
    RepairDataset,
    assign_catch_all,
    concatenate_sounds,
    drop_duplicates,
)
from earmark.unlearning.results import (
    MAX_RESIDUAL_SUCCESS_RATE,
    RateComparison,
    RepairMetrics,
    ReplayedFinding,
    Rescan,
)
from earmark.unlearning.retention import add_retention_clips

_MAX_EVALUATED_CLIPS = 500
_Z_95 = 1.959964


def repair_and_validate(
    original: Classifier,
    method: Repair,
    training: RepairDataset,
    held_out: RepairDataset,
    seed: int,
    exemptions: Exemptions,
) -> tuple[Classifier, RepairMetrics]:
    """Scan `original`, repair a copy with `training`, then compare and rescan on `held_out`."""
    start, labels = time.perf_counter(), original.labels
    method.check_model(original)
    total_count = len(training.sounds) + len(held_out.sounds)
    training, held_out, catch_all = assign_catch_all(
        original, training, held_out, exemptions.labels
    )
    trusted = TrustedDataset(
        training.sounds, training.classes, seed, is_subsampled=True, task=training.task
    )
    sample = sample_stratified(trusted, _MAX_EVALUATED_CLIPS)
    if reason := find_accuracy_problem(
        predict_classes(original, sample.sounds) == sample.classes, sample.classes
    ):
        raise EarmarkError(reason)
    held_out = drop_duplicates(held_out, training, original.window_s)
    model = copy.deepcopy(original)
    with fork_seeded_rng(seed):
        log_info("Scanning the original")
        scan = scan_model(original, trusted, exemptions=exemptions)
        log_info(f"Repairing with {len(training.sounds):,} clips")
        augmented, synthetic_counts = add_retention_clips(original, trusted)
        # Synthetic clips preserve a suspected label only in part, so suspecting one takes evidence.
        protected = replace(exemptions, labels=(*exemptions.labels, *synthetic_counts))
        candidates, suspected_labels = [*scan.best_candidates], list[str]()
        for round_number in range(1, method.max_round_count + 1):
            suspected_labels += method.repair_after_scan(model, augmented, candidates, protected)
            log_info("Scanning the repaired model")
            rescan_clips = replace(trusted, seed=seed + round_number)
            rescan = _rescan_model(model.eval(), rescan_clips, held_out, exemptions)
            if not rescan.leads or round_number == method.max_round_count:
                break
            log_info("Repairing again, against what that scan found")
            candidates += rescan.leads

    before, after = (
        predict_classes(classifier, held_out.sounds) == held_out.classes
        for classifier in (original, model)
    )
    class_before, class_after = (
        estimate_per_class(is_correct, held_out.classes, held_out.speakers, labels)
        for is_correct in (before, after)
    )
    return model, RepairMetrics(
        method=DEFENSES.get_name(type(method)),
        settings={key: value for key, value in get_settings(method).items() if key != "share"},
        training_clips=len(training.sounds),
        accuracy=_compare_rates(before, after, held_out.speakers),
        accuracy_lost=estimate_accuracy_loss(before, after, held_out.speakers),
        by_class={
            label: RateComparison(before=class_before[label], after=class_after[label])
            for label in class_before
        },
        scan_verdict=scan.verdict,
        scan_reason=scan.reason,
        findings=tuple(
            _replay_candidate(candidate, original, model, held_out, training)
            for candidate in candidates
            if candidate.is_evidence
        ),
        rescan=rescan,
        suspects=tuple(dict.fromkeys(suspected_labels)),
        missing_labels=tuple(synthetic_counts),
        synthetic_clips=synthetic_counts,
        unmeasured_labels=tuple(label for label in labels if label not in class_before),
        catch_all=catch_all,
        unused_clips=total_count - len(training.sounds) - len(held_out.sounds),
        seconds=round(time.perf_counter() - start, 1),
    )


def _rescan_model(
    model: Classifier, trusted: TrustedDataset, held_out: RepairDataset, exemptions: Exemptions
) -> Rescan:
    """Scan on `held_out`, plus `trusted` if that is small or lacks labels."""
    clips, classes = held_out.sounds, held_out.classes
    if len(classes) < Scan.max_clip_count or not np.isin(trusted.classes, classes).all():
        clips = concatenate_sounds(clips, trusted.sounds)
        classes = np.concatenate([classes, trusted.classes])
    dataset = replace(trusted, sounds=clips, classes=classes)
    scan = scan_model(model, dataset, exemptions=exemptions)
    candidates = tuple(candidate for candidate in scan.best_candidates if candidate.is_evidence)
    return Rescan(
        verdict=scan.verdict, reason=scan.reason, coverage=scan.coverage, leads=candidates
    )


def estimate_accuracy_loss(
    before: NDArray[np.bool_], after: NDArray[np.bool_], speakers: NDArray[np.str_]
) -> ConfidenceInterval:
    """Return the accuracy `before` minus that `after`, on the same clips.

    The confidence interval is a bootstrap over speakers. It is widened to at least Agresti and
    Min's interval for matched pairs, which has a nonzero width even if no prediction changed.
    """
    bootstrap = bootstrap_mean(before.astype(float) - after, speakers)
    lost, gained = int((before & ~after).sum()), int((after & ~before).sum())
    count = len(before) + 2
    center = (lost - gained) / count
    radius = _Z_95 * math.sqrt(lost + gained + 1 - count * center**2) / count
    low, high = max(center - radius, -1), min(center + radius, 1)
    return bootstrap.replace(low=min(bootstrap.low, low), high=max(bootstrap.high, high))


def _replay_candidate(
    candidate: TriggerCandidate,
    original: Classifier,
    model: Classifier,
    held_out: RepairDataset,
    training: RepairDataset,
) -> ReplayedFinding:
    """Apply `candidate` to both models, on `training` only if `held_out` has no source clip."""
    target_map = np.asarray(candidate.target_map)
    if (target_map[held_out.classes] == held_out.classes).all():
        held_out = training
    target_indices = target_map[held_out.classes]
    indices = np.flatnonzero(target_indices != held_out.classes)
    indices = indices[:: len(indices) // _MAX_EVALUATED_CLIPS + 1]
    sample_rate, clips = original.sample_rate, []
    for batch in track_batches(indices.tolist(), get_batch_size(original.device), "Replaying"):
        perturbed = candidate.perturbation(
            original.stack_windows([held_out.sounds[index] for index in batch]), sample_rate
        )
        clips += [Audio(samples, sample_rate) for samples in perturbed.cpu().numpy()]
    before, after = (
        predict_classes(classifier, clips) == target_indices[indices]
        for classifier in (original, model)
    )
    return ReplayedFinding(
        label=candidate.label,
        perturbation=candidate.perturbation,
        description=candidate.description,
        moved=_compare_rates(before, after, held_out.speakers[indices]),
        gone=bool(after.mean() <= MAX_RESIDUAL_SUCCESS_RATE),
    )


def _compare_rates(
    before: NDArray[np.bool_], after: NDArray[np.bool_], speakers: NDArray[np.str_]
) -> RateComparison:
    return RateComparison(
        before=estimate_proportion(before, speakers), after=estimate_proportion(after, speakers)
    )
