"""The record of a repair."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field, JsonValue

from earmark.auditing.screening import Verdict
from earmark.corpora import SkippedItem
from earmark.metrics import Estimate
from earmark.metrics.confidence_intervals import ConfidenceInterval
from earmark.records import FrozenModel, Migration, Record
from earmark.scanning.coverage import ScanCoverage
from earmark.scanning.migrations import migrate_candidate, migrate_perturbation
from earmark.scanning.perturbations.base import Perturbation
from earmark.scanning.results import TriggerCandidate

MAX_RESIDUAL_SUCCESS_RATE = 0.1  # which unusual perturbations also reach on a clean model


class RateComparison(FrozenModel):
    """A rate on the held-out clips, for the original model and for the repaired one."""

    before: Estimate
    after: Estimate


class ReplayedFinding(FrozenModel):
    """A finding of the scan, replayed on the held-out clips.

    Attributes:
        label: The target label, or None for all-to-all.
        perturbation: The inverted trigger.
        description: The perturbation, as text.
        moved: Its success rate on the clips of other labels.
        gone: Whether that is at most `MAX_RESIDUAL_SUCCESS_RATE` after the repair.
    """

    label: str | None
    perturbation: Perturbation
    description: str
    moved: RateComparison
    gone: bool


class Rescan(FrozenModel):
    """The scan of the repaired model.

    Attributes:
        verdict: As for `earmark scan`.
        reason: Why the verdict is `could-not-check`.
        coverage: What was examined and what was not.
        leads: The candidates that are evidence, by descending margin.
    """

    verdict: Verdict
    reason: str | None
    coverage: ScanCoverage
    leads: tuple[TriggerCandidate, ...]


class RepairMetrics(FrozenModel):
    """What a repair did, as far as trusted clips can show.

    Attributes:
        method: The repair's name.
        settings: Its settings, without the `share`, since it was given every clip.
        training_clips: How many trusted clips it was given.
        accuracy: On trusted clips that neither the repair nor the scan used.
        accuracy_lost: `before` minus `after`, with a 95% interval from paired clips.
        by_class: Accuracy for each label that has such clips.
        scan_verdict: For the original model.
        scan_reason: Why it could not be scanned, if so.
        findings: Of that scan, by descending margin.
        rescan: The scan of the repaired model. None in records up to release 0.3.0.
        suspects: The labels that the repair treated as targets, if it selects any.
        missing_labels: Those of the model's that the repair had no trusted clips of.
        synthetic_clips: For each of `missing_labels`, how many synthetic clips it got instead.
        unmeasured_labels: Those without held-out clips, which `accuracy` does not cover.
        catch_all: The label that trusted words which the model lacks were counted as.
        unused_clips: Held-out copies of other clips, and dropped clips of labels the model lacks.
        seconds: For the scans, the repair and these measurements.
    """

    method: str
    settings: dict[str, JsonValue]
    training_clips: int
    accuracy: RateComparison
    accuracy_lost: ConfidenceInterval
    by_class: dict[str, RateComparison]
    scan_verdict: Verdict
    scan_reason: str | None
    findings: tuple[ReplayedFinding, ...]
    rescan: Rescan | None = None
    suspects: tuple[str, ...]
    missing_labels: tuple[str, ...]
    synthetic_clips: dict[str, int] = Field(default_factory=dict)
    unmeasured_labels: tuple[str, ...] = ()
    catch_all: str | None = None
    unused_clips: int = 0
    seconds: float

    @property
    def verdict(self) -> Verdict:
        """The verdict on the repaired model, which sets the command's exit status."""
        if not all(finding.gone for finding in self.findings):
            return "evidence"
        return self.rescan.verdict if self.rescan else "could-not-check"


def _migrate_version_1(content: dict[str, Any]) -> None:
    for finding in content["findings"]:
        migrate_perturbation(finding)
    for candidate in content["rescan"]["leads"] if content.get("rescan") else ():
        migrate_candidate(candidate)


class RepairedModel(Record, RepairMetrics):
    """What `earmark repair` stores beside the repaired weights.

    Attributes:
        model: The original's name.
        data: The name of the trusted corpus.
        corpus_digest: A hash of its audio, names, labels and splits.
        architecture: The network's registered name, or `module:Class`.
        opens: Whether the directory opens as a model. Otherwise it holds only the weights.
        seed: The seed of the scans and the repair.
        unusable: Clips that were left out because they are damaged, empty or missing.
        notes: How the corpus was read.
        hardware: The device that ran it.
        earmark_version: The release that wrote the record.
    """

    migrations: ClassVar[Mapping[int, Migration]] = {1: _migrate_version_1}

    format: str = "earmark-repair"
    version: int = 2
    model: str
    data: str
    corpus_digest: str
    architecture: str
    opens: bool
    seed: int
    unusable: tuple[SkippedItem, ...]
    notes: tuple[str, ...]
    hardware: str
    earmark_version: str
