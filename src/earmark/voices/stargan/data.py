"""The converter's training data, reference utterances and validation inputs."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from earmark.cache import compute_content_key
from earmark.corpora import Corpus
from earmark.errors import EarmarkError
from earmark.progress import track_progress
from earmark.voices.candidates import Candidate
from earmark.voices.stargan.crops import extract_speaker_features, find_speech_frames
from earmark.voices.stargan.features import FEATURE_HOP_SECONDS, FEATURE_SIZE, SAMPLE_RATE

_MAX_VOICE_SECONDS = 1800
_MAX_POOL_SECONDS = 3600
_MAX_SPEAKER_SECONDS = 60  # Per unselected candidate.
_MIN_VOICED_SECONDS = 2.0
_MAX_HELD_OUT_UTTERANCES = 4  # Per voice, and at most a fifth of its utterances.
_TEST_INPUT_COUNT = 4  # From the candidates, and from each source corpus.
_TEST_INPUT_SECONDS = 3


@dataclass(frozen=True)
class TrainingData:
    """The speech for one training run.

    Attributes:
        voices: The features of each target voice, `(frames, FEATURE_SIZE)`.
        pools: The features of all other candidates together, then of each source corpus.
        references: Each voice's last utterances, held out of `voices` if it has at least five.
        test_inputs: Short validation utterances, `(samples,)` at `SAMPLE_RATE`.
        digest: A hash of the training audio.
    """

    voices: list[Tensor]
    pools: list[Tensor]
    references: list[Candidate]
    test_inputs: list[Tensor]
    digest: str

    @classmethod
    def from_candidates(
        cls, chosen: Sequence[Candidate], candidates: Sequence[Candidate], sources: Sequence[Corpus]
    ) -> Self:
        """Extract features of `chosen`, the other `candidates`, and the sources' training clips."""
        held_out_counts = [
            min(_MAX_HELD_OUT_UTTERANCES, len(voice.clip_indices) // 5) for voice in chosen
        ]
        pairs = list(zip(chosen, held_out_counts, strict=True))
        training_voices = [
            replace(voice, clip_indices=voice.clip_indices[: len(voice.clip_indices) - n])
            for voice, n in pairs
        ]
        references = [replace(voice, clip_indices=voice.clip_indices[-n:]) for voice, n in pairs]
        others = [candidate for candidate in candidates if candidate not in chosen]
        others = random.Random(0).sample(others, min(len(others), _MAX_POOL_SECONDS // 10))
        corpora = [
            _make_shuffled_candidate(corpus, corpus.get_split_indices("train"))
            for corpus in sources
        ]

        jobs = [(voice, _MAX_VOICE_SECONDS) for voice in training_voices]
        jobs += [(corpus, _MAX_POOL_SECONDS) for corpus in corpora]
        jobs += [
            (other, min(_MAX_SPEAKER_SECONDS, _MAX_POOL_SECONDS // len(others))) for other in others
        ]
        all_features = [
            extract_speaker_features(*job) for job in track_progress(jobs, "Extracting features")
        ]
        voices, pool_features = all_features[: len(chosen)], all_features[len(chosen) :]
        for voice, features in zip(chosen, voices, strict=True):
            if len(find_speech_frames(features)) * FEATURE_HOP_SECONDS < _MIN_VOICED_SECONDS:
                raise EarmarkError(
                    f"The selected voice {voice.name!r} is noise or whispering, with hardly a "
                    "voiced sound. Remove it from the corpus."
                )
        pools = [torch.cat([torch.empty(0, FEATURE_SIZE).half(), *pool_features[len(corpora) :]])]

        test_speakers = [
            replace(c, clip_indices=c.clip_indices[-1:])
            for c in [*others, *references][:_TEST_INPUT_COUNT]
        ]
        test_speakers += [
            _make_shuffled_candidate(
                corpus, corpus.get_split_indices("validation"), _TEST_INPUT_COUNT
            )
            for corpus in sources
        ]
        test_inputs = [
            u[: _TEST_INPUT_SECONDS * SAMPLE_RATE]
            for c in test_speakers
            for u in c.iterate_utterances(SAMPLE_RATE)
        ]
        digest = compute_content_key([speaker.fingerprint for speaker, _ in jobs])
        return cls(voices, pools + pool_features[: len(corpora)], references, test_inputs, digest)


def _make_shuffled_candidate(
    corpus: Corpus, indices: list[int], max_count: int | None = None
) -> Candidate:
    return Candidate("", corpus, tuple(random.Random(0).sample(indices, len(indices))[:max_count]))
