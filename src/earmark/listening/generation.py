"""Generation of a blind listening test: level-matched stimuli, and the key that labels them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from earmark.audio.batching import find_loudest_window, stack_windows
from earmark.audio.decoding import Audio
from earmark.audio.levels import compute_rms
from earmark.audio.resampling import resample
from earmark.cache import compute_content_key
from earmark.corpora import Corpus
from earmark.errors import EarmarkError
from earmark.poisoning.plan import TriggerSpec
from earmark.records import FrozenModel, Record
from earmark.seeds import derive_seed
from earmark.triggers import Trigger

Design = Literal["natural", "detect"]

TEST_PAGE_FILENAME = "test.html"
TEST_KEY_FILENAME = "key.json"

_DEFAULT_CLIP_COUNTS = {"natural": 5, "detect": 10}
_AUDIBLE_SAMPLE_RATE = 32_000
_TARGET_RMS = 0.07
_MAX_PEAK = 0.95


class ListeningSpec(FrozenModel):
    """The design and size of a listening test.

    Attributes:
        design: `natural` asks whether a clip sounds natural, and has as many clean clips as one
            trigger has. `detect` asks whether it was altered, and half of the clips are clean.
        clips: The number of clips per trigger; by default 5 for `natural` and 10 for `detect`.
    """

    design: Design = "natural"
    clips: int | None = Field(None, ge=1, le=100)


class KeyedClip(FrozenModel):
    """A clip's ID in the corpus, and the index of its trigger; None for a clean clip."""

    id: str
    trigger: int | None


class ListeningKey(Record):
    """The ground truth of a listening test, which the page withholds from listeners.

    Attributes:
        test: The test's ID: a hash of the design and the page's audio only.
        design: The question that listeners are asked.
        triggers: The triggers that `KeyedClip.trigger` indexes.
        clips: In the order of the page's source and of a response file.
    """

    format: str = "earmark-listening-key"
    version: int = 1
    test: str
    design: Design
    triggers: tuple[TriggerSpec, ...] = Field(min_length=1)
    clips: tuple[KeyedClip, ...]

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if {clip.trigger for clip in self.clips} != {None, *range(len(self.triggers))}:
            raise ValueError("its clips do not fit its triggers")
        return self


class ListeningTestFiles(FrozenModel):
    """The paths of a generated listening test's page and key, with its design and clip count."""

    page: Path
    key: Path
    design: Design
    clips: int


def generate_listening_test(
    corpus: Corpus,
    triggers: Sequence[Trigger],
    spec: ListeningSpec,
    seed: int,
    device: torch.device,
) -> tuple[ListeningKey, list[Audio]]:
    """Return a test's key and its stimuli, which share one sample rate, length and level.

    No clip is used twice, so that a triggered clip cannot be compared with its original.
    """
    clip_count = spec.clips or _DEFAULT_CLIP_COUNTS[spec.design]
    clean_count = clip_count * (len(triggers) if spec.design == "detect" else 1)
    trigger_indices = [
        *[None] * clean_count,
        *(n for n in range(len(triggers)) for _ in range(clip_count)),
    ]
    indices = _sample_audible_clips(corpus, len(trigger_indices), seed)

    sounds = []
    for index, trigger_index in zip(indices, trigger_indices, strict=True):
        audio = corpus.read_audio(index)
        # Crop before applying the trigger, so that a short trigger is not cropped away.
        window = find_loudest_window(audio.samples, round(corpus.window_s * audio.sample_rate))
        clip = [Audio(window, audio.sample_rate)]
        seeds = [derive_seed(seed, corpus.clips[index].id)]
        sounds += (
            clip
            if trigger_index is None
            else triggers[trigger_index].apply_to_audio(clip, seeds, device)
        )
    sample_rate = max(sound.sample_rate for sound in sounds)
    batch = stack_windows(sounds, sample_rate, corpus.window_s)
    # Normalize by the audible band's RMS, or a clip with ultrasound would sound quieter.
    batch = batch / compute_rms(
        resample(batch, sample_rate, min(sample_rate, _AUDIBLE_SAMPLE_RATE))
    )
    samples = (batch * min(_TARGET_RMS, _MAX_PEAK / float(batch.abs().max()))).numpy()

    # Sorting by the audio's own hash is a shuffle that knowing the seed cannot undo.
    hashes = [compute_content_key(clip.tobytes()) for clip in samples]
    order = np.argsort(hashes).tolist()
    key = ListeningKey(
        test=compute_content_key(spec.design, sorted(hashes))[:16],
        design=spec.design,
        triggers=tuple(map(TriggerSpec.from_trigger, triggers)),
        clips=tuple(
            KeyedClip(id=corpus.clips[indices[position]].id, trigger=trigger_indices[position])
            for position in order
        ),
    )
    return key, [Audio(samples[position], sample_rate) for position in order]


def _sample_audible_clips(corpus: Corpus, clip_count: int, seed: int) -> list[int]:
    rng, indices = np.random.default_rng(derive_seed(seed, "listen")), []
    for index in rng.permutation(len(corpus)).tolist():
        if corpus.read_audio(index).samples.any():
            indices.append(index)
        if len(indices) == clip_count:
            return indices
    raise EarmarkError(
        f"The test needs {clip_count} different clips, and the corpus has {len(indices)} that "
        "are not silent. Lower --clips."
    )
