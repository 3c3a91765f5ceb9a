"""What an audit did not examine, and whether `no-evidence` is supported in spite of it."""

import posixpath
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from earmark.audio.indexing import group_indices
from earmark.corpora import Corpus, SkippedItem
from earmark.corpora.listing import SkipKind
from earmark.coverage import CoverageGap

# A backdoor takes about 0.3% of a corpus, and a finding takes at least 8 clips.
NEGLIGIBLE_FRACTION = 0.001
NEGLIGIBLE_COUNT = 8

_MIN_UNLISTED_S = 0.05  # manifests round their times
_HEADERLESS_SUFFIXES = (".al", ".g722", ".gsm", ".npy", ".pcm", ".raw", ".sln", ".ul", ".vox")
_LOADABLE_KINDS = {
    SkipKind.BACKGROUND_NOISE,
    SkipKind.HIDDEN_AUDIO,
    SkipKind.SECOND_MICROPHONE,
    SkipKind.UNKNOWN_SUFFIX,
    SkipKind.UNLISTED,
}
_REASONS = {
    SkipKind.BACKGROUND_NOISE: "background noise",
    SkipKind.CLASS_NOT_CHOSEN: "in a class that was not chosen",
    SkipKind.DAMAGED: "damaged, empty or over a size limit",
    SkipKind.HIDDEN_AUDIO: "audio with a hidden name",
    SkipKind.MISSING: "listed, but missing",
    SkipKind.SECOND_MICROPHONE: "second microphone, damaged or without an audited clip",
    SkipKind.UNKNOWN_SUFFIX: "audio with an unsupported suffix",
    SkipKind.UNLABELLED: "listed without a label",
    SkipKind.UNLISTED: "audio outside the corpus's layout or metadata",
    SkipKind.UNREADABLE: "unreadable",
}


@dataclass(frozen=True, eq=False)
class CoverageAssessment:
    """Classifies what is in a corpus and was not examined.

    Attributes:
        corpus: The audited corpus.
        unsearched_reasons: The reason for each clip, by index, whose class was not searched.
        extra_examined_paths: Files in `corpus.skipped` that were examined after all.
    """

    corpus: Corpus
    unsearched_reasons: Mapping[int, str]
    extra_examined_paths: Collection[str]

    @cached_property
    def unexamined_files(self) -> list[SkippedItem]:
        """The skipped files and manifest entries that count against the coverage."""
        return [item for item in self._skipped_audio if not self._is_exempt(item)]

    @cached_property
    def unexamined(self) -> list[SkippedItem]:
        """`unexamined_files`, then the clips of classes that were not searched."""
        clips, reasons = self.corpus.clips, self.unsearched_reasons
        return self.unexamined_files + [SkippedItem(clips[i].id, reasons[i]) for i in reasons]

    @property
    def total_count(self) -> int:
        """The number of examined clips, plus that of `unexamined`."""
        return len(self.corpus) + len(self.unexamined_files)

    @cached_property
    def insufficiency(self) -> str | None:
        """Why the coverage cannot support `no-evidence`, or None if it can.

        Labelled audio that another loader could read must be under both `NEGLIGIBLE_COUNT` and
        `NEGLIGIBLE_FRACTION`. All of `unexamined` must be under either.
        """
        for item in self.unexamined:
            if item.kind is SkipKind.UNREADABLE and (self.corpus.root / item.path).is_dir():
                return f"The directory {item.path} is unreadable, and may hold any number of clips."
        labelled_count = len(self.unsearched_reasons) + sum(
            item.kind in _LOADABLE_KINDS and self._is_in_class_directory(item)
            for item in self.unexamined
        )
        limits = NEGLIGIBLE_COUNT, NEGLIGIBLE_FRACTION * self.total_count
        if labelled_count < min(limits) and len(self.unexamined) < max(limits):
            return None
        verb = "was" if len(self.unexamined) == 1 else "were"
        return (
            f"{len(self.unexamined):,} of {self.total_count:,} clips {verb} not examined, and a "
            "backdoor needs only about 0.3% of a corpus."
        )

    def build_gaps(self) -> list[CoverageGap]:
        """Return all that was not examined by reason, with what counts against the audit first."""
        corpus = self.corpus
        labels = [corpus.clips[index].label for index in self.unsearched_reasons]
        audio_paths = {item.path for item in self._skipped_audio}
        other_paths = (
            item.path
            for item in corpus.skipped
            if item.kind in (SkipKind.NOT_AUDIO, SkipKind.HIDDEN) and item.path not in audio_paths
        )
        gaps = [
            *_group_by_reason(self.unexamined_files),
            *(
                CoverageGap.from_names(reason, (labels[index] for index in indices))
                for reason, indices in group_indices(self.unsearched_reasons.values()).items()
            ),
            *_group_by_reason(filter(self._is_exempt, self._skipped_audio)),
            CoverageGap.from_names(
                "audio outside the manifest's start and end times", self._find_cropped_paths()
            ),
            CoverageGap.from_names("not audio", other_paths),
        ]
        return [gap for gap in gaps if gap.count]

    @cached_property
    def _skipped_audio(self) -> list[SkippedItem]:
        """Skipped items that may be audio. Headerless samples are known by their suffix alone."""
        items = [
            SkippedItem(item.path, "headerless audio is not read", SkipKind.UNKNOWN_SUFFIX)
            if item.kind is SkipKind.NOT_AUDIO and item.path.lower().endswith(_HEADERLESS_SUFFIXES)
            else item
            for item in self.corpus.skipped
            if item.path not in self.extra_examined_paths
        ]
        return [item for item in items if item.kind.may_hold_audio]

    def _is_exempt(self, item: SkippedItem) -> bool:
        """Whether the user excluded `item`, or it is background noise that has no label."""
        if item.kind is SkipKind.SECOND_MICROPHONE:
            return item.path.replace("_mic2.", "_mic1.") in self._unchosen_paths
        if item.kind is SkipKind.BACKGROUND_NOISE:
            return not self._is_in_class_directory(item)
        return item.kind is SkipKind.CLASS_NOT_CHOSEN

    def _is_in_class_directory(self, item: SkippedItem) -> bool:
        """Whether `item` is beside clips, or under a directory that has clips or a label's name."""
        parents = PurePosixPath(item.path).parents
        return posixpath.dirname(item.path) in self._clip_directories or any(
            str(parent) in self._clip_directories or parent.name in self._labels
            for parent in parents[:-1]
        )

    @cached_property
    def _labels(self) -> set[str]:
        return set(self.corpus.labels)

    @cached_property
    def _clip_directories(self) -> set[str]:
        return {posixpath.dirname(clip.path) for clip in self.corpus.clips}

    @cached_property
    def _unchosen_paths(self) -> set[str]:
        return {i.path for i in self.corpus.skipped if i.kind is SkipKind.CLASS_NOT_CHOSEN}

    def _find_cropped_paths(self) -> list[str]:
        """Return the files that have audio outside all of their clips."""
        corpus, cropped_paths = self.corpus, []
        for path, indices in group_indices(clip.path for clip in corpus.clips).items():
            file = corpus.store.index[corpus.file_indices[path]]
            covered_s = unlisted_s = 0.0
            for index in sorted(indices, key=lambda index: corpus.clips[index].start_s):
                start_s = corpus.clips[index].start_s
                unlisted_s += max(0.0, start_s - covered_s)
                covered_s = max(covered_s, start_s + corpus.durations_s[index])
            if unlisted_s + file["length"] / file["rate"] - covered_s >= _MIN_UNLISTED_S:
                cropped_paths.append(path)
        return cropped_paths


def _group_by_reason(items: Iterable[SkippedItem]) -> list[CoverageGap]:
    """Return one gap for each kind of item, the largest first."""
    paths_by_reason: dict[str, list[str]] = {}
    for item in items:
        reason = _REASONS.get(item.kind, "not supported")
        paths_by_reason.setdefault(reason, []).append(item.path)
    gaps = (CoverageGap.from_names(reason, paths) for reason, paths in paths_by_reason.items())
    return sorted(gaps, key=lambda gap: -gap.count)
