"""The verdict of any detector: the preconditions, the coverage and the findings."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from earmark.audio.indexing import group_indices
from earmark.auditing.screening import Verdict
from earmark.defenses import DEFENSES, Detector, TrustedDataset
from earmark.defenses.detectors import DetectorReport
from earmark.defenses.exemptions import NO_EXEMPTIONS, Exemptions
from earmark.errors import NotApplicableError
from earmark.metrics import Estimate, estimate_proportion
from earmark.metrics.classification import LabelIndices
from earmark.models import Classifier
from earmark.scanning.coverage import (
    MIN_SOURCE_CLIPS,
    SOURCE_SHORTAGE,
    ScanCoverage,
    ScanGap,
    build_gaps,
    build_source_gaps,
    format_source_shortage,
)
from earmark.scanning.perturbations.base import Perturbation
from earmark.scanning.preparation import find_accuracy_problem, sample_distinct_clips
from earmark.scanning.results import ScanFinding, TriggerCandidate
from earmark.training.prediction import predict_classes

MIN_CORRECT_CLIPS = 20


@dataclass(frozen=True, eq=False)
class ScanOutput:
    """The outcome of one detector on one model.

    Attributes:
        accuracy: The model's accuracy on the clean clips.
        coverage: What was examined and what was not.
        reason: Why the verdict is `could-not-check`, or None.
        report: The detector's output, which is empty if it did not run.
    """

    accuracy: Estimate
    coverage: ScanCoverage
    reason: str | None = None
    report: DetectorReport = field(default_factory=DetectorReport)

    @property
    def verdict(self) -> Verdict:
        if self.report.flagged_labels:
            return "evidence"
        return "no-evidence" if self.coverage.sufficient else "could-not-check"

    @property
    def best_candidates(self) -> tuple[TriggerCandidate, ...]:
        """The best candidate for each target, evidence or not."""
        candidates = self.report.candidates
        groups = group_indices(candidate.label for candidate in candidates)
        return tuple(candidates[indices[0]] for indices in groups.values())

    @property
    def findings(self) -> tuple[ScanFinding, ...]:
        scores = self.report.scores
        candidates = select_best_per_label(self.report.candidates, list(scores))
        return tuple(
            ScanFinding(label=label, score=scores[label], candidate=candidates.get(label))
            for label in self.report.flagged_labels
        )


def select_best_per_label(
    candidates: Sequence[TriggerCandidate], labels: Sequence[str]
) -> dict[str, TriggerCandidate]:
    """Map labels to their first candidate. All-to-all evidence counts for each of `labels`."""
    best: dict[str, TriggerCandidate] = {}
    for candidate in candidates:
        if candidate.label is not None:
            best.setdefault(candidate.label, candidate)
        elif candidate.is_evidence:
            best |= {label: candidate for label in labels if label not in best}
    return best


@torch.inference_mode(False)
def run_detector(
    detector: Detector,
    model: Classifier,
    trusted: TrustedDataset,
    hints: Sequence[Perturbation] = (),
    exemptions: Exemptions = NO_EXEMPTIONS,
) -> ScanOutput:
    """Sample distinct clips from `trusted`, check the accuracy of `model`, and run `detector`."""
    labels = model.labels
    exemptions.check_labels(labels)
    sample, duplicate_count = sample_distinct_clips(
        trusted, detector.max_clip_count, model.window_s
    )
    is_correct = predict_classes(model, sample.sounds) == sample.classes
    accuracy, correct_indices = estimate_proportion(is_correct), sample.classes[is_correct]
    gap = ScanGap(reason="a copy of another trusted clip", count=duplicate_count, unit="clip")
    duplicate_gaps = [gap] if duplicate_count else []
    try:
        if reason := find_accuracy_problem(is_correct, sample.classes):
            raise NotApplicableError(reason)
        if len(correct_indices) < MIN_CORRECT_CLIPS:
            raise NotApplicableError(
                f"The scan needs {MIN_CORRECT_CLIPS} trusted clips that the model classifies "
                f"correctly, and has {len(correct_indices)}. Copies of one recording count once."
            )
        report = detector.examine_model(model, sample, hints, exemptions)
    except NotApplicableError as error:
        gaps = (*build_gaps("label", "the scan could not run", labels), *duplicate_gaps)
        coverage = ScanCoverage(clip_count=accuracy.total, not_examined=gaps, sufficient=False)
        return ScanOutput(accuracy, coverage, str(error))

    if report.coverage is None:
        coverage, reason = _infer_coverage(detector, labels, correct_indices, accuracy.total)
    else:
        coverage, reason = report.coverage, report.shortfall or "The coverage is insufficient."
    coverage = coverage.add_gaps(*build_source_gaps(labels, correct_indices), *duplicate_gaps)
    is_conclusive = report.flagged_labels or coverage.sufficient
    return ScanOutput(accuracy, coverage, None if is_conclusive else reason, report)


def _infer_coverage(
    detector: Detector, labels: Sequence[str], correct_indices: LabelIndices, clip_count: int
) -> tuple[ScanCoverage, str]:
    """Return the coverage of a detector that reports none, and the reason if it is insufficient."""
    source_counts = len(correct_indices) - np.bincount(correct_indices, minlength=len(labels))
    unsupported = [labels[i] for i in np.flatnonzero(source_counts < MIN_SOURCE_CLIPS).tolist()]
    coverage = ScanCoverage(
        labels=tuple(label for label in labels if label not in unsupported),
        searches=(DEFENSES.get_name(type(detector)),),
        clip_count=clip_count,
        not_examined=tuple(build_gaps("label", SOURCE_SHORTAGE, unsupported)),
        sufficient=not unsupported,
    )
    return coverage, format_source_shortage(unsupported)
