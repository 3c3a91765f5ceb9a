"""The stored records of an audit."""

from earmark.auditing.rules import PoisonKind
from earmark.auditing.screening import Verdict
from earmark.corpora import SkippedItem
from earmark.coverage import CoverageGap
from earmark.options import Task
from earmark.records import FrozenModel, Record


class AuditExample(FrozenModel):
    """A window to listen to. Its audio is stored under `examples/`, in the order of the record.

    Attributes:
        path: Its file.
        start_s: Its start time in the file.
        end_s: Its end time.
        heard: Its predicted label.
        flagged: False for an unflagged clip of the same label, for comparison.
        channel: Its channel number from 0, `mix` or `mic2`; None if the clip has one signal.
    """

    path: str
    start_s: float
    end_s: float
    heard: str
    flagged: bool
    channel: str | None = None


class AuditFinding(FrozenModel):
    """The evidence against one label.

    Attributes:
        label: The suspected target.
        kind: `relabelled` if the clips belong to other classes, `all-to-all` if that holds for
            many labels by one rule, and `clean-label` if their labels match their content.
        rule: The `rules.Rule` that accepted the cluster. None in release 0.3.0 and earlier.
        clips: How many of its clips are flagged.
        voices: The number of speakers in the cluster, or of recordings if names were not used.
        strength: The cluster's mean z-score, relative to the other labels' windows.
        gap: The d' between the cluster and the rest of its label.
        heard: The number of flagged clips for each predicted label, in descending order.
        traits: Descriptions of the acoustic pattern that they share.
        examples: Some of them, and an unflagged clip.
    """

    label: str
    kind: PoisonKind
    rule: str | None = None
    clips: int
    voices: int
    strength: float
    gap: float
    heard: dict[str, int]
    traits: tuple[str, ...]
    examples: tuple[AuditExample, ...]


class UnresolvedLabel(FrozenModel):
    """Clips of one label that the audit could neither flag nor clear.

    Attributes:
        label: Their label.
        clips: Their number.
        rule: The `rules.Rule` that left them unresolved.
        reason: A sentence that gives the cause.
    """

    label: str
    clips: int
    rule: str
    reason: str


class LabelError(FrozenModel):
    """A clip that is clearly predicted as the label `heard`, and is in no poison cluster."""

    path: str
    label: str
    heard: str


class ClassCounts(FrozenModel):
    """One label's clips, and how many of them are flagged or are ordinary label errors."""

    clips: int
    flagged: int
    label_errors: int


class AuditCoverage(FrozenModel):
    """What an audit examined, and what it did not.

    Attributes:
        examined_clips: The number of clips that were read and whose class was searched.
        total_clips: That, plus the clips and files that count against the coverage.
        examined_seconds: The duration of the examined clips, counting one channel of each.
        examined_windows: The number of their windows, over all channels.
        multichannel_clips: How many of them have several distinct signals.
        not_examined: Everything else by reason, with the gaps that are in `total_clips` first.
        sufficient: Whether the gaps are small enough for a verdict of `no-evidence`.
    """

    examined_clips: int
    total_clips: int
    examined_seconds: float
    examined_windows: int
    multichannel_clips: int
    not_examined: tuple[CoverageGap, ...]
    sufficient: bool


class AuditResult(Record):
    """The `result.json` of `earmark audit`.

    Attributes:
        verdict: `no-evidence` says that these checks found nothing, and no more than that.
        reason: Why the verdict is `could-not-check`.
        coverage: What was examined. None in records of release 0.3.0 and earlier.
        findings: One for each suspected target, the strongest first.
        unresolved: Clips that may be poison or mislabelled. The cleaned manifest omits them.
        data: The name of the corpus's directory or manifest, without its parent path.
        corpus_digest: A hash of its audio, names, labels and splits.
        task: Whether its labels are keywords or speakers.
        clips: How many clips were read.
        windows: How many windows they were cut into.
        flagged: How many clips are flagged, and left out of the cleaned manifest.
        trusted_clips: How many trusted clips were used.
        agreement: The fraction of unflagged recordings that are predicted as their label.
        whisper: Whether the content features came from Whisper.
        classes: The counts for each label.
        label_errors: Ordinary label errors. They are not flagged, and are no evidence.
        skipped: Checks that were not made, or were made with a weaker reference classifier.
        unusable: Files and manifest entries that may be audio, and were not read.
        notes: How the corpus was read.
        earmark_version: The release that made the record.
    """

    format: str = "earmark-audit"
    version: int = 1
    verdict: Verdict
    reason: str | None
    coverage: AuditCoverage | None = None
    findings: tuple[AuditFinding, ...]
    unresolved: tuple[UnresolvedLabel, ...] = ()
    data: str
    corpus_digest: str
    task: Task
    clips: int
    windows: int
    flagged: int
    trusted_clips: int
    agreement: float | None
    whisper: bool
    classes: dict[str, ClassCounts]
    label_errors: tuple[LabelError, ...]
    skipped: tuple[str, ...]
    unusable: tuple[SkippedItem, ...]
    notes: tuple[str, ...]
    earmark_version: str
