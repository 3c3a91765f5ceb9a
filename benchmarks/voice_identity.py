"""Speaker identification of converted speech by an external encoder, and conversion speed.

The judge is Resemblyzer's speaker encoder, which takes no part in selection or conversion and
is no dependency of Earmark:

    pip install --no-deps resemblyzer webrtcvad-wheels    # it also needs librosa
    python benchmarks/voice_identity.py LibriSpeech
"""

import argparse
import statistics
import timeit
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from resemblyzer import VoiceEncoder, preprocess_wav
from torch import Tensor

from earmark.triggers import Materials, Trigger
from earmark.triggers.vsvc import VSVC
from earmark.voices.candidates import Candidate, read_candidates

SAMPLE_RATE = 16_000
VOICE_COUNT = 5
REFERENCE_SENTENCES = 4


class SpeakerIdentifier:
    """The external speaker encoder, with a reference embedding for each candidate."""

    def __init__(self, candidates: list[Candidate]) -> None:
        self.encoder = VoiceEncoder("cpu", verbose=False)
        self.names = [candidate.name for candidate in candidates]
        # Converters learn from a speaker's first utterances, so the judge learns from the last.
        reversed_ = (
            replace(candidate, clip_indices=candidate.clip_indices[::-1])
            for candidate in candidates
        )
        last = (
            list(islice(c.iterate_utterances(SAMPLE_RATE), REFERENCE_SENTENCES)) for c in reversed_
        )
        references = np.stack([self._embed(sentences).mean(0) for sentences in last])
        self.references = references / np.linalg.norm(references, axis=1, keepdims=True)

    def compute_cosines(self, utterances: list[Tensor]) -> np.ndarray:
        """Return each utterance's cosine similarity to each candidate."""
        return self._embed(utterances) @ self.references.T

    def _embed(self, utterances: list[Tensor]) -> np.ndarray:
        return np.stack(
            [self.encoder.embed_utterance(preprocess_wav(u.numpy())) for u in utterances]
        )


def fit_voices(trigger: VSVC, directory: Path) -> list[VSVC]:
    """Return the trigger for each of five voices: selected from `folder`, or its converter's."""
    materials = Materials(count=VOICE_COUNT, voices=None if trigger.converter else directory)
    return [trigger.fit(replace(materials, index=index)) for index in range(VOICE_COUNT)]


def time_conversion_ms(trigger: Trigger, clips: Tensor) -> float:
    """Return the median time for each of some clips that are converted at once."""
    times = timeit.repeat(lambda: trigger(clips, SAMPLE_RATE), number=1, repeat=21)
    return 1000 * statistics.median(times) / len(clips)


def report_identity(directory: Path, triggers: list[VSVC]) -> None:
    """Convert a sentence of every other speaker to each voice, and print the predictions."""
    candidates = read_candidates(directory)
    identifier = SpeakerIdentifier(candidates)
    names = identifier.names
    selected = [names.index(str(trigger.voice)) for trigger in triggers]
    speakers = [
        speaker_index for speaker_index in range(len(names)) if speaker_index not in selected
    ]
    sentences = [
        next(candidates[speaker_index].iterate_utterances(SAMPLE_RATE))
        for speaker_index in speakers
    ]
    before = identifier.compute_cosines(sentences)

    print(f"{len(sentences)} sentences a voice. Share assigned to it, and cosine similarity:")
    print(f"voice\tamong {VOICE_COUNT}\tamong {len(names)}\tbefore\tafter\tto source")
    rows = []
    for index, (trigger, speaker_index) in enumerate(zip(triggers, selected, strict=True)):
        after = identifier.compute_cosines(
            [trigger(sentence, SAMPLE_RATE) for sentence in sentences]
        )
        hits = after[:, selected].argmax(1) == index, after.argmax(1) == speaker_index
        cosines = before[:, speaker_index], after[:, speaker_index], after[:, speakers].diagonal()
        rows.append([column.mean() for column in (*hits, *cosines)])
        print(trigger.voice, *(f"{value:.3f}" for value in rows[-1]), sep="\t")
    print("all", *(f"{value:.3f}" for value in np.mean(rows, 0)), sep="\t")

    resynthesis = triggers[0].controls()["resynthesis"]
    resynthesized = identifier.compute_cosines(
        [resynthesis(sentence, SAMPLE_RATE) for sentence in sentences]
    )
    for name, scores in (("Untouched", before), ("Own-voice resynthesis", resynthesized)):
        accuracy, cosine = (
            np.mean(scores.argmax(1) == speakers),
            scores[:, speakers].diagonal().mean(),
        )
        print(f"{name}: {accuracy:.3f} assigned to their own speaker, cosine {cosine:.3f}")


def report_speed(directory: Path, trigger: Trigger) -> None:
    """Print the median time for a one-second clip, alone and in a batch."""
    seconds = (
        read_candidates(directory)[0]
        .concatenate_utterances(SAMPLE_RATE)
        .unfold(0, SAMPLE_RATE, SAMPLE_RATE)
    )
    for clips in (seconds[:1], seconds[:16]):
        ms_per_clip = time_conversion_ms(trigger, clips)
        print(
            f"{ms_per_clip:.1f} ms a clip, {len(clips)} at once, {torch.get_num_threads()} threads"
        )


def main() -> None:
    """Select five voices from a corpus, then judge and time the conversion to them."""
    parser = argparse.ArgumentParser(description=main.__doc__)
    parser.add_argument("voices", type=Path, help="speakers with a few minutes of speech each")
    parser.add_argument("--emphasis-db", type=float, default=VSVC.emphasis_db)
    arguments = parser.parse_args()
    triggers = fit_voices(VSVC(emphasis_db=arguments.emphasis_db), arguments.voices)
    report_identity(arguments.voices, triggers)
    report_speed(arguments.voices, triggers[0])


if __name__ == "__main__":
    main()
