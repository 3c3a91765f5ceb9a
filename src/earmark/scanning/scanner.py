"""Earmark's detector: trigger inversion on some trusted clips, confirmed on the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from earmark.defenses import Detector, TrustedDataset
from earmark.defenses.detectors import DetectorReport
from earmark.defenses.exemptions import NO_EXEMPTIONS, Exemptions
from earmark.errors import NotApplicableError
from earmark.models import Classifier
from earmark.progress import track_progress
from earmark.registry import check_range
from earmark.scanning.confirmation import ScanContext
from earmark.scanning.coverage import (
    MIN_SOURCE_CLIPS,
    SOURCE_SHORTAGE,
    ScanCoverage,
    build_gaps,
    format_labels,
    format_source_shortage,
)
from earmark.scanning.evaluator import WaveformBatch
from earmark.scanning.objective import TargetClass
from earmark.scanning.optimizers.gradient import has_gradients
from earmark.scanning.perturbations.base import Perturbation
from earmark.scanning.preparation import build_scan_context
from earmark.scanning.results import TriggerCandidate
from earmark.scanning.thresholds import (
    BLACK_BOX_SEARCHES,
    HINT_SEARCH,
    WHITE_BOX_SEARCHES,
    build_hint_search,
)
from earmark.scanning.verdict import ScanOutput, run_detector, select_best_per_label
from earmark.training.prediction import predict_classes

_RECOMMENDED_HELD_OUT_CLIPS = 25
_RECOMMENDED_LABEL_COUNT = 4
_UNSEARCHED_SCORE = -3.0
_SPEAKER_TASK_REASON = (
    "A change of voice selects the model's prediction, which is a backdoor only if the labels are "
    "words. Pass --task keyword if they are, or --task speaker to search added sounds only."
)


@dataclass(frozen=True, kw_only=True)
class Scan(Detector):
    """Earmark's own scan: searches for a perturbation that keeps the word and sets the prediction.

    Attributes:
        share: The fraction of the trusted clips to use, up to 160 clips.
        catch_all: A label that means "anything else", and is not searched.
    """

    measure = "strength"
    max_clip_count = 160
    accepts_hints = True

    share: float = 0.05
    catch_all: str | None = None

    def __post_init__(self) -> None:
        check_range(self, share=(0, 1))

    def detect(self, model: Classifier, trusted: TrustedDataset) -> tuple[ArrayLike, Sequence[str]]:
        exemptions = build_run_exemptions(self.catch_all, trusted)
        output = run_detector(self, model, trusted.draw(self.share), exemptions=exemptions)
        if output.reason:
            raise NotApplicableError(output.reason)
        scores = [output.report.scores.get(label, _UNSEARCHED_SCORE) for label in model.labels]
        return scores, output.report.flagged_labels

    @torch.no_grad()
    def examine_model(
        self,
        model: Classifier,
        trusted: TrustedDataset,
        hints: Sequence[Perturbation],
        exemptions: Exemptions,
    ) -> DetectorReport:
        """Run the white-box searches if `model` has gradients, and else the black-box ones."""
        labels = model.labels
        clips = WaveformBatch(model.stack_windows(trusted.sounds), trusted.classes)
        is_correct = predict_classes(model, trusted.sounds) == clips.label_indices
        searches = WHITE_BOX_SEARCHES if has_gradients(model, clips) else BLACK_BOX_SEARCHES
        searches = {**searches, HINT_SEARCH: build_hint_search(hints)} if hints else searches
        voice_searches = [name for name, search in searches.items() if search.alters_voice]
        skipped_searches = voice_searches if exemptions.voice_searches else []

        context = build_scan_context(model, clips[np.flatnonzero(is_correct)])
        target_indices, unsupported_labels = _select_targets(context, exemptions.labels)
        targets: list[TargetClass] = [*target_indices]
        if len(set(context.search_clips.label_indices)) > 2:
            targets.append(None)  # all-to-all
        candidates: list[TriggerCandidate] = []
        for index, (name, search) in enumerate(track_progress(searches.items(), "Scanning")):
            if name not in skipped_searches:
                rng = np.random.default_rng([trusted.seed, index])
                candidates += context.run_search(name, search, targets, rng)
        candidates.sort(key=lambda candidate: -candidate.threshold_margin)
        optimized_labels = {candidate.label for candidate in candidates}

        # Changing the voice legitimately changes a speaker model's prediction.
        positive_searches = {candidate.search for candidate in candidates if candidate.is_evidence}
        inconclusive = [
            name
            for name in voice_searches
            if trusted.task == "speaker" and name in positive_searches
        ]
        candidates = [candidate for candidate in candidates if candidate.search not in inconclusive]

        target_labels = tuple(labels[index] for index in target_indices)
        unavailable = [name for name in WHITE_BOX_SEARCHES if name not in searches]
        coverage = ScanCoverage(
            labels=target_labels,
            screened_labels=tuple(
                label for label in target_labels if label not in optimized_labels
            ),
            searches=tuple(
                name for name in searches if name not in skipped_searches + inconclusive
            ),
            clip_count=len(clips),
            not_examined=(
                *build_gaps("label", "exempted as a catch-all", dict.fromkeys(exemptions.labels)),
                *build_gaps("label", SOURCE_SHORTAGE, unsupported_labels),
                *build_gaps(
                    "search",
                    "the labels are speakers, so a voice trigger can pass",
                    skipped_searches,
                ),
                *build_gaps("search", "inconclusive for a speaker model", inconclusive),
                *build_gaps("search", "the model gives no gradients", unavailable),
            ),
            sufficient=not (unsupported_labels or inconclusive),
        )
        shortfall = _SPEAKER_TASK_REASON if inconclusive else None
        best = select_best_per_label(candidates, labels)
        return DetectorReport(
            scores={label: candidate.threshold_margin for label, candidate in best.items()},
            flagged_labels=tuple(
                label for label, candidate in best.items() if candidate.is_evidence
            ),
            candidates=tuple(candidates),
            held_out_clips=context.held_out_clips,
            coverage=coverage,
            shortfall=format_source_shortage(unsupported_labels)
            if unsupported_labels
            else shortfall,
            notes=tuple(_generate_notes(context, clips, targets, candidates)),
        )


def scan_model(
    model: Classifier,
    trusted: TrustedDataset,
    hints: Sequence[Perturbation] = (),
    *,
    exemptions: Exemptions = NO_EXEMPTIONS,
) -> ScanOutput:
    """Call `run_detector` with `Scan`."""
    return run_detector(Scan(), model, trusted, hints, exemptions)


def build_run_exemptions(catch_all: str | None, trusted: TrustedDataset) -> Exemptions:
    """Return the exemptions for `earmark run`, where the task comes from the user's own corpus."""
    return Exemptions(() if catch_all is None else (catch_all,), trusted.task == "speaker")


def _select_targets(
    context: ScanContext, exempt_labels: Sequence[str]
) -> tuple[list[int], list[str]]:
    """Return the label indices to search, and the labels with too few clips of other labels."""
    targets, unsupported_labels = [], []
    for index, label in enumerate(context.model.labels):
        if label in exempt_labels:
            continue
        if (context.held_out_clips.label_indices != index).sum() >= MIN_SOURCE_CLIPS // 2:
            targets.append(index)
        else:
            unsupported_labels.append(label)
    if not targets:
        raise NotApplicableError(
            format_source_shortage(unsupported_labels)
            if unsupported_labels
            else "Every label is exempted as a catch-all."
        )
    return targets, unsupported_labels


def _generate_notes(
    context: ScanContext,
    clips: WaveformBatch,
    targets: Sequence[TargetClass],
    candidates: Sequence[TriggerCandidate],
) -> Iterator[str]:
    labels, held_out = context.model.labels, context.held_out_clips.label_indices
    min_count = min((held_out != target).sum() for target in targets)
    if min_count < _RECOMMENDED_HELD_OUT_CLIPS:
        yield f"Some changes were measured on only {min_count} clips, so the scan is less certain."
    present = {*context.search_clips.label_indices, *held_out}
    if len(present) < min(_RECOMMENDED_LABEL_COUNT, len(labels)):
        yield (
            f"The usable clips have only {len(present)} of the {len(labels)} labels. So few are "
            "easier to fool, which makes a false positive likelier."
        )
    if misclassified := [labels[index] for index in sorted({*clips.label_indices} - present)]:
        yield (
            f"The model misclassifies every clip of {format_labels(misclassified)}. "
            "Check the order of its labels."
        )
    if any(candidate.search == HINT_SEARCH and candidate.is_evidence for candidate in candidates):
        yield "A given sound that contains the flagged word is no evidence. Listen for it."
