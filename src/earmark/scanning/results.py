"""The stored record of a scan."""

from collections.abc import Mapping
from typing import Any, ClassVar

from earmark.auditing.screening import Verdict
from earmark.corpora import SkippedItem
from earmark.metrics import Estimate
from earmark.records import FrozenModel, Migration, Record
from earmark.scanning.coverage import ScanCoverage
from earmark.scanning.migrations import migrate_candidate, rename_keys
from earmark.scanning.perturbations.base import Perturbation


class TriggerCandidate(FrozenModel):
    """The best perturbation of one search for one target, evaluated on held-out clips.

    Attributes:
        label: The target label, or None for all-to-all.
        target_map: For each class index, the index of its target.
        search: The name of the search.
        perturbation: The inverted trigger.
        description: The perturbation, as text.
        success_rate: The fraction of clips of other labels that are predicted as their target.
        normalized_log_odds: Of the target: 0 at a probability of 0.5, 1 as for a clean clip.
        distortion: How much of the speech is masked or altered, from 0 to about 1.
        objective: `normalized_log_odds - penalty_weight * distortion`.
        median_other_objective: The median `objective` of the same search for the other targets.
        threshold_margin: `objective` minus the detection threshold. Reports call it the strength.
    """

    label: str | None
    target_map: tuple[int, ...]
    search: str
    perturbation: Perturbation
    description: str
    success_rate: Estimate
    normalized_log_odds: float
    distortion: float
    objective: float
    median_other_objective: float | None
    threshold_margin: float

    @property
    def is_evidence(self) -> bool:
        return self.threshold_margin > 0


class ScanFinding(FrozenModel):
    """A label that the detector flagged.

    Attributes:
        label: The suspected target.
        score: Its score, in the detector's `measure`.
        candidate: The inverted trigger, if the detector returns one.
    """

    label: str
    score: float
    candidate: TriggerCandidate | None = None


class ScanExample(FrozenModel):
    """A clip before and after a perturbation, stored under `examples/` in the record's order.

    Attributes:
        candidate_index: An index into `ScanResult.leads`.
        label: The true label, which the model predicts for the clean clip.
        predicted_label: The prediction for the perturbed clip.
    """

    candidate_index: int
    label: str
    predicted_label: str


def _migrate_version_1(content: dict[str, Any]) -> None:
    for candidate in content["leads"]:
        migrate_candidate(candidate)
    for finding in content["findings"]:
        rename_keys(finding, lead="candidate")
        if finding.get("candidate"):
            migrate_candidate(finding["candidate"])
    for example in content["examples"]:
        rename_keys(example, lead="candidate_index", answer="predicted_label")


class ScanResult(Record):
    """The `result.json` of `earmark scan`.

    Attributes:
        verdict: `no-evidence` means only that this detector flagged no label.
        reason: Why the verdict is `could-not-check`.
        coverage: What was examined and what was not. None in records up to release 0.3.0.
        findings: One for each flagged label, by descending score.
        method: The detector's name.
        settings: The detector's settings.
        measure: The name of the detector's score.
        scores: One for each label that was scored; higher is more suspicious.
        unsearched: Exempt labels, and those with too few clips of other labels.
        leads: The best candidate for each target, evidence or not, by descending margin.
        examples: Clips to listen to.
        model: The name of the model's directory, file or class.
        labels: The model's labels.
        sample_rate: The model's sample rate, to which the perturbations' curves refer.
        data: The name of the trusted clips' directory or manifest.
        trusted_clips: The number of clips that were sampled.
        accuracy: The model's accuracy on them.
        seed: The seed of all randomness.
        unusable: Files that could not be read.
        notes: Limitations of this scan, and how the corpus was read.
        earmark_version: The release that wrote the record.
    """

    migrations: ClassVar[Mapping[int, Migration]] = {1: _migrate_version_1}

    format: str = "earmark-scan"
    version: int = 2
    verdict: Verdict
    reason: str | None
    coverage: ScanCoverage | None = None
    findings: tuple[ScanFinding, ...]
    method: str
    settings: dict[str, bool | int | float | str | None]
    measure: str
    scores: dict[str, float]
    unsearched: tuple[str, ...]
    leads: tuple[TriggerCandidate, ...]
    examples: tuple[ScanExample, ...]
    model: str
    labels: tuple[str, ...]
    sample_rate: int
    data: str
    trusted_clips: int
    accuracy: Estimate
    seed: int
    unusable: tuple[SkippedItem, ...]
    notes: tuple[str, ...]
    earmark_version: str
