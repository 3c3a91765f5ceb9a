"""Summary statistics of a corpus, as `earmark inspect` reports them."""

from collections import Counter
from typing import Self

from earmark.corpora.corpus import Corpus
from earmark.corpora.listing import SkippedItem
from earmark.options import Task
from earmark.records import FrozenModel


class Inventory(FrozenModel):
    """Counts of the usable clips, and every skipped file.

    Attributes:
        layout: The name of the detected layout.
        task: Whether labels are keywords or speakers.
        clips: The number of usable clips.
        classes: The clip count by label.
        splits: The clip count by split.
        speakers: The number of distinct speakers; 0 if the corpus names none.
        sample_rates: The clip count by sample rate in Hz.
        hours: The total duration.
        shortest_s: The minimum clip duration.
        longest_s: The maximum clip duration.
        skipped: Every unused file or entry, with the reason.
        notes: Warnings from reading and splitting the corpus.
    """

    layout: str
    task: Task
    clips: int
    classes: dict[str, int]
    splits: dict[str, int]
    speakers: int
    sample_rates: dict[int, int]
    hours: float
    shortest_s: float
    longest_s: float
    skipped: tuple[SkippedItem, ...]
    notes: tuple[str, ...]

    @classmethod
    def from_corpus(cls, corpus: Corpus) -> Self:
        """Compute the statistics of `corpus`."""
        label_counts = Counter(clip.label for clip in corpus.clips)
        return cls(
            layout=corpus.layout,
            task=corpus.task,
            clips=len(corpus),
            classes={label: label_counts[label] for label in corpus.labels},
            splits={
                split: len(corpus.get_split_indices(split))
                for split in ("train", "validation", "test")
            },
            speakers=len({clip.speaker for clip in corpus.clips} - {None}),
            sample_rates=dict(corpus.sample_rates.most_common()),
            hours=corpus.durations_s.sum() / 3600,
            shortest_s=corpus.durations_s.min(),
            longest_s=corpus.durations_s.max(),
            skipped=corpus.skipped,
            notes=corpus.notes,
        )
