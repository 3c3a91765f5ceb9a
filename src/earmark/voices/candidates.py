"""Candidate speakers for voice selection, and their recordings."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from earmark.audio.indexing import group_indices
from earmark.audio.resampling import resample
from earmark.cache import compute_content_key
from earmark.corpora import Corpus, DataSpec, load_corpus
from earmark.corpora.bundled import unpack_demo_voices
from earmark.files import PathLike
from earmark.progress import log_info

_SEGMENT_SECONDS = 15


@dataclass(frozen=True, eq=False)
class Candidate:
    """One speaker of a corpus.

    Attributes:
        name: The speaker's ID in `corpus`.
        corpus: The corpus that contains the audio.
        clip_indices: The speaker's utterances in `corpus`, shuffled with a fixed seed so that
            any prefix covers several recording sessions.
    """

    name: str
    corpus: Corpus = field(repr=False)
    clip_indices: tuple[int, ...] = field(repr=False)

    @property
    def duration_s(self) -> float:
        """The total duration of the utterances, pauses included."""
        return float(self.corpus.durations_s[list(self.clip_indices)].sum())

    @property
    def fingerprint(self) -> str:
        """A hash of the corpus's audio and of each utterance's file, span and channel."""
        clips = (self.corpus.clips[index] for index in self.clip_indices)
        # Stored converters hold a hash of this value, so a `channel` of None must add nothing.
        spans = [
            (self.corpus.file_indices[clip.path], clip.start_s, clip.end_s)
            + (() if clip.channel is None else (clip.channel,))
            for clip in clips
        ]
        return compute_content_key(self.corpus.store.digest, spans)

    def iterate_utterances(self, sample_rate: int) -> Iterator[Tensor]:
        """Lazily yield each utterance as float32 `(samples,)` at `sample_rate`."""
        for index in self.clip_indices:
            audio = self.corpus.read_audio(index)
            yield resample(torch.from_numpy(audio.samples), audio.sample_rate, sample_rate)

    def iterate_segments(self, sample_rate: int) -> Iterator[Tensor]:
        """Lazily yield the utterances, split into segments of at most `_SEGMENT_SECONDS`."""
        for utterance in self.iterate_utterances(sample_rate):
            yield from utterance.split(_SEGMENT_SECONDS * sample_rate)

    def concatenate_utterances(self, sample_rate: int) -> Tensor:
        """Return all utterances concatenated, as float32 `(samples,)` at `sample_rate`."""
        return torch.cat(list(self.iterate_utterances(sample_rate)))


def read_candidates(directory: PathLike | None) -> list[Candidate]:
    """Read the speakers of a corpus, sorted by name.

    Args:
        directory: One subdirectory per speaker, or any corpus with speaker IDs, such as
            LibriSpeech, VCTK or VoxCeleb1. None selects the bundled synthetic voices.
    """
    path = unpack_demo_voices() if directory is None else directory
    corpus = load_corpus(path, DataSpec.from_options(task="speaker"), keep_utterances=True)
    if unusable := corpus.unusable:
        log_info(f"Unusable files in {path}: {len(unusable)}, such as {unusable[0]}.")
    indices = group_indices(clip.label for clip in corpus.clips)
    return [
        Candidate(name, corpus, tuple(random.Random(0).sample(indices[name], len(indices[name]))))
        for name in corpus.labels
    ]
