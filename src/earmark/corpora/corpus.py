"""`Corpus`, the in-memory dataset: immutable clips with memory-mapped audio."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from earmark.audio.decoding import Audio
from earmark.audio.indexing import LazyAudioSequence
from earmark.cache import compute_content_key
from earmark.corpora.listing import Clip, SkippedItem, Split
from earmark.corpora.store import AudioStore
from earmark.errors import EarmarkError, format_unknown_name
from earmark.options import Task

_MAX_WINDOW_S = 4.0


@dataclass(frozen=True, eq=False)
class Corpus:
    """Clips with their decoded audio. A clip is addressed by its index in `clips`.

    Attributes:
        root: The directory that clip paths are relative to.
        layout: The name of the detected layout.
        task: Whether labels are keywords or speakers.
        labels: The class names, in the order of a model's outputs.
        clips: Every usable clip, each with a split.
        skipped: Every unused file or entry, with the reason.
        unusable: The subset of `skipped` that should have been clips: damaged, empty or missing.
        reading_notes: Warnings from reading the corpus.
        split_notes: Warnings from splitting it.
        store: The decoded audio.
        file_indices: Each path's file index in `store`.
    """

    root: Path
    layout: str
    task: Task
    labels: tuple[str, ...]
    clips: tuple[Clip, ...]
    skipped: tuple[SkippedItem, ...]
    unusable: tuple[SkippedItem, ...]
    reading_notes: tuple[str, ...]
    split_notes: tuple[str, ...]
    store: AudioStore
    file_indices: dict[str, int]

    def __len__(self) -> int:
        return len(self.clips)

    def read_audio(self, index: int) -> Audio:
        """Return a clip's audio at its native sample rate and length."""
        clip = self.clips[index]
        return self.store.read_clip(self.file_indices[clip.path], clip)

    def read_channel_signals(self, index: int) -> list[Audio]:
        """Return every distinct mono signal that a trainer could take from `clips[index]`.

        `read_audio(index)` comes first, then each channel that differs from it anywhere in the
        file, then the channel mean if it differs. All have the same sample rate and length.
        """
        clip = self.clips[index]
        return self.store.read_clip_signals(self.file_indices[clip.path], clip)

    @cached_property
    def channel_signal_counts(self) -> NDArray[np.int64]:
        """`len(read_channel_signals(index))` for each clip, computed without reading audio."""
        return self._file_records["signal_count"].astype(np.int64)

    def get_audio_sequence(self, indices: Iterable[int]) -> Sequence[Audio]:
        """Return the audio of the clips at `indices`, as a sequence that reads on access."""
        return LazyAudioSequence(self.read_audio, list(indices))

    @property
    def notes(self) -> tuple[str, ...]:
        """`reading_notes`, then `split_notes`."""
        return *self.reading_notes, *self.split_notes

    def get_split_indices(self, *splits: Split) -> list[int]:
        """Return the indices of the clips in any of `splits`."""
        return [index for index, clip in enumerate(self.clips) if clip.split in splits]

    def get_training_indices(self, evaluate_on_validation: bool = False) -> list[int]:
        """Return the training clips' indices, with validation clips unless they are held out."""
        return (
            self.get_split_indices("train")
            if evaluate_on_validation
            else self.get_split_indices("train", "validation")
        )

    def get_speaker_ids(self, indices: Iterable[int]) -> list[str]:
        """Return each clip's speaker, else its recording or path: the bootstrap resampling unit."""
        clips = (self.clips[index] for index in indices)
        return [clip.speaker or clip.recording or clip.path for clip in clips]

    def get_label_index(self, label: str) -> int:
        """Return the index of `label` in `labels`, or raise `EarmarkError`."""
        if label not in self.labels:
            raise EarmarkError(format_unknown_name("label", label, self.labels))
        return self.labels.index(label)

    @cached_property
    def label_indices(self) -> NDArray[np.int64]:
        """Each clip's label, as an index into `labels`."""
        indices_by_label = {label: index for index, label in enumerate(self.labels)}
        return np.array([indices_by_label[clip.label] for clip in self.clips], np.int64)

    @cached_property
    def sample_rates(self) -> Counter[int]:
        """The clip count for each sample rate."""
        return Counter(self._file_records["rate"].tolist())

    @cached_property
    def durations_s(self) -> NDArray[np.float64]:
        """Each clip's duration."""
        ends = [np.inf if clip.end_s is None else clip.end_s for clip in self.clips]
        starts = [clip.start_s for clip in self.clips]
        return np.minimum(self._file_records["length"] / self._file_records["rate"], ends) - starts

    @property
    def window_s(self) -> float:
        """The default model input length: the median clip's, in half seconds from 1 to 4."""
        median_s = np.median(self.durations_s) - 0.1
        return float(np.clip(np.ceil(median_s * 2) / 2, 1, _MAX_WINDOW_S))

    @cached_property
    def digest(self) -> str:
        """A hash of the audio, relative paths, labels and splits. It is independent of `root`."""
        return compute_content_key(self.store.digest, self.labels, self.clips)

    @cached_property
    def _file_records(self) -> NDArray[np.void]:
        return self.store.index[[self.file_indices[clip.path] for clip in self.clips]]
