"""An audit's window scores as findings, coverage and tables about the corpus's files."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version

import numpy as np
from numpy.typing import NDArray

from earmark.audio.decoding import Audio
from earmark.audio.indexing import group_indices
from earmark.auditing.completeness import CoverageAssessment
from earmark.auditing.detection import FLAG_THRESHOLD
from earmark.auditing.explanations import describe_shared_traits
from earmark.auditing.redaction import make_path_relativizer
from earmark.auditing.results import (
    AuditCoverage,
    AuditExample,
    AuditFinding,
    AuditResult,
    ClassCounts,
    LabelError,
    UnresolvedLabel,
)
from earmark.auditing.rules import UNRESOLVED_CAUSES
from earmark.auditing.screening import ClipScores
from earmark.auditing.signals import ClipSignals
from earmark.auditing.whitening import subsample_evenly
from earmark.corpora import Clip, Corpus
from earmark.corpora.tables import format_csv

IndexArray = NDArray[np.int64]

_MAX_EXPLAINED_WINDOWS = 120
_EXAMPLE_COUNT = 3
_MAX_ILLUSTRATED_FINDINGS = 4
_MAX_UNRESOLVED_REASONS = 3


@dataclass(frozen=True, eq=False)
class CorpusAudit:
    """An audited corpus.

    Attributes:
        signals: The audited corpus and its signals.
        clip_scores: The result of `screen`. External trusted clips follow the corpus's clips.
        times_s: Each window's start and end in its clip, `(windows, 2)`.
        signal_indices: Each window's index among its clip's signals.
        is_trusted: Whether each clip of `clip_scores` is trusted.
        whisper: Whether Whisper was used.
        skipped: Checks that were not made, or were made with a weaker reference.
    """

    signals: ClipSignals
    clip_scores: ClipScores
    times_s: NDArray[np.float64]
    signal_indices: IndexArray
    is_trusted: list[bool]
    whisper: bool
    skipped: tuple[str, ...]

    @property
    def corpus(self) -> Corpus:
        return self.signals.corpus

    @cached_property
    def assessment(self) -> CoverageAssessment:
        """What was not examined. A trusted clip needs no search."""
        unsearched = self.clip_scores.unsearched
        reasons = {
            index: f"its class was not searched, because {unsearched[label_index]}"
            for index, label_index in enumerate(self.corpus.label_indices.tolist())
            if label_index in unsearched and not self.is_trusted[index]
        }
        return CoverageAssessment(self.corpus, reasons, self.signals.second_microphone_paths)

    @cached_property
    def unresolved(self) -> list[tuple[UnresolvedLabel, list[int]]]:
        """Each label that has unresolved, unflagged clips, with the indices of those clips."""
        items, flags = [], self.clip_scores.flags
        for rule, windows in self.clip_scores.unresolved:
            indices = np.unique(self.clip_scores.clip_indices[windows])
            if not (clip_indices := indices[~flags[indices]].tolist()):
                continue
            label, count = self.corpus.clips[clip_indices[0]].label, len(clip_indices)
            reason = (
                f"{count:,} clips labelled “{label}” {UNRESOLVED_CAUSES[rule]}: they may be "
                "poisoned or mislabelled."
            )
            record = UnresolvedLabel(label=label, clips=count, rule=rule.value, reason=reason)
            items.append((record, clip_indices))
        return items

    def build_result(self, data: str) -> AuditResult:
        """Return the record for a corpus named `data`. All of its paths are relative."""
        corpus, clip_scores, relativize = self.corpus, self.clip_scores, self._relativize
        errors = [e.replace(path=relativize(e.path)) for e in self.find_label_errors()]
        flagged_clips = (corpus.clips[i] for i in np.flatnonzero(clip_scores.flags[: len(corpus)]))
        sizes, flagged, error_counts = (
            Counter(item.label for item in items) for items in (corpus.clips, flagged_clips, errors)
        )
        unresolved = tuple(record for record, _ in self.unresolved)
        reasons = [clip_scores.inconclusive_reason, self._describe_insufficiency()]
        reasons += [record.reason for record in unresolved[:_MAX_UNRESOLVED_REASONS]]
        reason = None if clip_scores.poison_clusters else " ".join(filter(None, reasons)) or None
        return AuditResult(
            verdict="could-not-check" if reason else clip_scores.verdict,
            reason=reason,
            coverage=self._build_coverage(),
            findings=tuple(finding for finding, _ in self._findings),
            unresolved=unresolved,
            data=data,
            corpus_digest=corpus.digest,
            task=corpus.task,
            clips=len(corpus),
            windows=sum(map(len, self._windows_by_clip)),
            flagged=flagged.total(),
            trusted_clips=sum(self.is_trusted),
            agreement=clip_scores.agreement,
            whisper=self.whisper,
            classes={
                label: ClassCounts(
                    clips=sizes[label], flagged=flagged[label], label_errors=error_counts[label]
                )
                for label in corpus.labels
            },
            label_errors=tuple(errors),
            skipped=self.skipped,
            unusable=tuple(
                replace(item, path=relativize(item.path), reason=relativize(item.reason))
                for item in self.assessment.unexamined_files
            ),
            notes=tuple(map(relativize, corpus.reading_notes)),
            earmark_version=version("earmark"),
        )

    def find_label_errors(self) -> list[LabelError]:
        """Return the clips whose windows are all in `ClipScores.label_error_mask`."""
        return [
            LabelError(path=clip.id, label=clip.label, heard=self._get_predicted_label(windows[0]))
            for clip, windows in zip(self.corpus.clips, self._windows_by_clip, strict=True)
            if self.clip_scores.label_error_mask[windows].all()
        ]

    def select_cleaned_clips(self) -> list[Clip]:
        """Return the clips that were examined, and are neither flagged nor unresolved."""
        excluded: set[int] = set(np.flatnonzero(self.clip_scores.flags).tolist())
        excluded.update(
            self.assessment.unsearched_reasons, *(indices for _, indices in self.unresolved)
        )
        return [clip for index, clip in enumerate(self.corpus.clips) if index not in excluded]

    def read_example_audio(self) -> list[Audio]:
        """Return the audio of every finding's examples, in order."""
        return [self._read_window(window) for _, windows in self._findings for window in windows]

    def format_score_table(self, *, by_file: bool) -> str:
        """Return a CSV row for each window, or with `by_file` for each file's highest score."""
        clips, scores = self.corpus.clips, self.clip_scores.window_scores
        windows = [window for windows in self._windows_by_clip for window in windows]
        paths = [clips[index].path for index in self.clip_scores.clip_indices[windows]]
        if by_file:
            windows = [
                max(group, key=scores.__getitem__) for group in group_indices(paths).values()
            ]
        rows = (
            (
                paths[window],
                clips[self.clip_scores.clip_indices[window]].label,
                np.floor(scores[window] * 1e4) / 1e4,
                "true" if scores[window] >= FLAG_THRESHOLD else "false",
                self._get_predicted_label(window),
                *self._get_span_s(window),
                *(() if by_file else (self._get_channel_name(window),)),
            )
            for window in windows
        )
        header = "path", "label", "score", "flagged", "heard", "start", "end"
        return format_csv(header if by_file else (*header, "channel"), rows)

    def _describe_insufficiency(self) -> str | None:
        """Return why coverage is insufficient, unless no search ran at all."""
        if self.clip_scores.agreement is None or not self.assessment.insufficiency:
            return None
        return self._relativize(self.assessment.insufficiency)

    def _build_coverage(self) -> AuditCoverage:
        assessment = self.assessment
        indices = [i for i in range(len(self.corpus)) if i not in assessment.unsearched_reasons]
        windows = [self._windows_by_clip[index] for index in indices]
        return AuditCoverage(
            examined_clips=len(indices),
            total_clips=assessment.total_count,
            examined_seconds=round(float(self.corpus.durations_s[indices].sum()), 3),
            examined_windows=sum(map(len, windows)),
            multichannel_clips=sum(bool(self.signal_indices[w].any()) for w in windows),
            not_examined=tuple(
                gap.replace(names=tuple(map(self._relativize, gap.names)))
                for gap in assessment.build_gaps()
            ),
            sufficient=assessment.insufficiency is None,
        )

    @cached_property
    def _relativize(self) -> Callable[[str], str]:
        return make_path_relativizer(self.corpus.root)

    @cached_property
    def _windows_by_clip(self) -> list[list[int]]:
        """The window indices of each clip of the corpus."""
        windows_by_clip = group_indices(self.clip_scores.clip_indices.tolist())
        return [windows_by_clip[index] for index in range(len(self.corpus))]

    @cached_property
    def _findings(self) -> list[tuple[AuditFinding, list[int]]]:
        """Each suspected label's finding, with the window indices of its examples."""
        clip_scores, count = self.clip_scores, sum(map(len, self._windows_by_clip))
        labels = self.corpus.label_indices[clip_scores.clip_indices[:count]]
        is_flagged = clip_scores.window_scores[:count] >= FLAG_THRESHOLD
        clean = np.flatnonzero(~is_flagged & (clip_scores.predicted_labels[:count] == labels))
        findings: dict[int, tuple[AuditFinding, list[int]]] = {}
        for cluster in clip_scores.poison_clusters:
            members = cluster.window_indices
            traits = self._describe_traits(members, clean, labels)
            for label, _ in Counter(labels[members].tolist()).most_common():
                if label in findings:
                    continue
                examples = [
                    *subsample_evenly(members[labels[members] == label], _EXAMPLE_COUNT),
                    *clean[labels[clean] == label][:1],
                ]
                examples = examples if len(findings) < _MAX_ILLUSTRATED_FINDINGS else []
                windows = np.flatnonzero(is_flagged & (labels == label))
                one_per_clip = windows[np.unique(clip_scores.clip_indices[windows], True)[1]]
                finding = AuditFinding(
                    label=self.corpus.labels[label],
                    kind=cluster.kind,
                    rule=cluster.rule.value,
                    clips=len(one_per_clip),
                    voices=cluster.speaker_count,
                    strength=round(cluster.mean_z_score, 2),
                    gap=round(cluster.d_prime, 2),
                    heard=dict(Counter(map(self._get_predicted_label, one_per_clip)).most_common()),
                    traits=tuple(traits),
                    examples=tuple(map(self._build_example, examples)),
                )
                findings[label] = finding, examples
        return list(findings.values())

    def _describe_traits(
        self, windows: IndexArray, clean: IndexArray, labels: IndexArray
    ) -> list[str]:
        """Compare `windows` with `clean` ones of their speakers, or else of their predictions."""
        clip_scores, rng = self.clip_scores, np.random.default_rng(0)
        windows = subsample_evenly(windows, _MAX_EXPLAINED_WINDOWS)
        speakers = [self.corpus.clips[i].speaker for i in clip_scores.clip_indices[: len(labels)]]
        is_keyword = self.corpus.task == "keyword"
        by_speaker = {speakers[i]: i for i in rng.permutation(clean) if is_keyword and speakers[i]}
        controls = [by_speaker[speakers[i]] for i in windows if speakers[i] in by_speaker]
        if 2 * len(controls) < len(windows):
            unmatched = [i for i in windows if speakers[i] not in by_speaker]
            controls_per_window = -(-_MAX_EXPLAINED_WINDOWS // len(windows))
            for label, count in Counter(clip_scores.predicted_labels[unmatched].tolist()).items():
                candidates = rng.permutation(clean[labels[clean] == label])
                controls += candidates[: count * controls_per_window].tolist()
        is_unflagged = clip_scores.window_scores[: len(labels)] < FLAG_THRESHOLD
        controls = controls or np.flatnonzero(is_unflagged)[:1].tolist()
        return describe_shared_traits(
            [*map(self._read_window, windows)], [*map(self._read_window, controls)]
        )

    def _build_example(self, window: int) -> AuditExample:
        start_s, end_s = self._get_span_s(window)
        return AuditExample(
            path=self._relativize(self.corpus.clips[self.clip_scores.clip_indices[window]].path),
            start_s=start_s,
            end_s=end_s,
            heard=self._get_predicted_label(window),
            flagged=bool(self.clip_scores.window_scores[window] >= FLAG_THRESHOLD),
            channel=self._get_channel_name(window),
        )

    def _get_channel_name(self, window: int) -> str | None:
        clip_index = int(self.clip_scores.clip_indices[window])
        return self.signals.get_channel_name(clip_index, int(self.signal_indices[window]))

    def _get_predicted_label(self, window: int) -> str:
        return self.corpus.labels[self.clip_scores.predicted_labels[window]]

    def _get_span_s(self, window: int) -> list[float]:
        clip = self.corpus.clips[self.clip_scores.clip_indices[window]]
        return (clip.start_s + self.times_s[window]).round(3).tolist()

    def _read_window(self, window: int) -> Audio:
        signals = self.signals.read_signals(self.clip_scores.clip_indices[window])
        audio = signals[self.signal_indices[window]]
        start, end = (round(time_s * audio.sample_rate) for time_s in self.times_s[window])
        return Audio(audio.samples[start:end], audio.sample_rate)
