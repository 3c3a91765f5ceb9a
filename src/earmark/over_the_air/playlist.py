"""A playlist of test clips for playback in a real room, and the key with their offsets."""

import hashlib
from itertools import chain, pairwise
from pathlib import Path
from typing import Self

import numpy as np
import torch
from pydantic import Field, model_validator

from earmark.audio.batching import resample_clips
from earmark.audio.decoding import Audio, decode_audio, encode_wav
from earmark.audio.sync import SYNC_MARK_S, make_sync_mark
from earmark.cache import compute_content_key
from earmark.corpora import Corpus, DataSpec
from earmark.errors import EarmarkError, UsageError
from earmark.evaluation.test_sets import EvaluationSet, EvaluationSetBuilder
from earmark.files import write_atomically
from earmark.poisoning.attack import Attack
from earmark.poisoning.plan import TriggerSpec
from earmark.records import FrozenModel, Record
from earmark.seeds import derive_seed

PLAYLIST_AUDIO_FILENAME = "playlist.wav"
PLAYLIST_KEY_FILENAME = "playlist.json"

_MIN_SAMPLE_RATE = 16_000
_GAP_S = 0.5  # for reverberation to decay
_LEAD_IN_S = 2.0  # for a loudspeaker to leave standby
_MAX_DURATION_S = 3_600


class PlaylistClip(FrozenModel):
    """One clip of a playlist.

    Attributes:
        id: The clip's ID in the corpus.
        speaker: Its speaker ID, which the confidence intervals resample.
        backdoor: The index of the backdoor whose trigger it carries; None for a clean clip.
        wanted: The prediction that counts as a hit: its true label, or the backdoor's target.
        start_s: Its offset in the playlist.
        seconds: Its duration.
    """

    id: str
    speaker: str
    backdoor: int | None
    wanted: str
    start_s: float = Field(ge=0)
    seconds: float = Field(gt=0)


class PlaylistBackdoor(FrozenModel):
    """A trigger, its target (None for all-to-all) and the minimum sample rate that preserves it."""

    trigger: TriggerSpec
    target: str | None
    min_sample_rate: int


class Playlist(Record):
    """The key to `playlist.wav`.

    Attributes:
        sha256: The checksum of that file.
        seconds: Its duration.
        data: The options that the corpus was loaded with.
        backdoors: The backdoors that `PlaylistClip.backdoor` indexes.
        marks_s: The offset of each sync mark: one before each clip, and one after the last.
        clips: In playback order.
    """

    format: str = "earmark-playlist"
    version: int = 1
    sha256: str
    seconds: float
    data: DataSpec
    backdoors: tuple[PlaylistBackdoor, ...]
    marks_s: tuple[float, ...]
    clips: tuple[PlaylistClip, ...]

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if {clip.backdoor for clip in self.clips} != {None, *range(len(self.backdoors))}:
            raise ValueError("its clips do not fit its backdoors")
        if len(self.marks_s) != len(self.clips) + 1 or not all(
            0 <= before < clip.start_s < clip.start_s + clip.seconds < after < self.seconds
            for clip, (before, after) in zip(self.clips, pairwise(self.marks_s), strict=True)
        ):
            raise ValueError("its clips do not lie between its marks")
        return self


class PlaylistExport(FrozenModel):
    """An exported playlist's path, duration, and counts of clean and triggered clips."""

    playlist: Path
    seconds: float
    untouched_clips: int
    triggered_clips: int
    notes: tuple[str, ...]


def write_playlist(
    directory: Path,
    corpus: Corpus,
    data: DataSpec,
    indices: list[int],
    attack: Attack,
    *,
    max_clip_count: int,
    seed: int,
    device: torch.device,
) -> Playlist:
    """Sample clips, and write them in shuffled order with their key.

    Args:
        directory: The output directory for the audio and the key.
        corpus: The clean corpus.
        data: The options that `corpus` was loaded with.
        indices: The indices in `corpus` to sample from.
        attack: An attack whose triggers are fitted.
        max_clip_count: The maximum number of clean clips, and of clips for each backdoor.
        seed: Seeds the sample and its order.
        device: The device on which triggers are applied.
    """
    rng = np.random.default_rng(derive_seed(seed, "playlist"))
    indices = rng.permutation(indices).tolist()
    builder = EvaluationSetBuilder(corpus, indices[:max_clip_count], corpus.labels, device)
    test_sets: list[tuple[int | None, EvaluationSet]] = [(None, builder.build_clean())]
    for backdoor_index, backdoor in enumerate(attack.backdoors):
        non_target_indices = backdoor.filter_non_target(corpus, indices)
        builder = EvaluationSetBuilder(
            corpus,
            non_target_indices[:max_clip_count],
            corpus.labels,
            device,
            cycle=attack.label_cycle,
        )
        test_sets.append((backdoor_index, builder.build_triggered(backdoor)))
    items = [
        (backdoor_index, test_set, index)
        for backdoor_index, test_set in test_sets
        for index in range(len(test_set.indices))
    ]
    items = [items[position] for position in rng.permutation(len(items))]

    sounds = [test_set.sounds[index] for _, test_set, index in items]
    audio, marks_s, starts_s = _concatenate_with_marks(sounds)
    write_atomically(directory / PLAYLIST_AUDIO_FILENAME, content := encode_wav(audio))
    playlist = Playlist(
        sha256=hashlib.sha256(content).hexdigest(),
        seconds=audio.duration_s,
        data=data,
        backdoors=tuple(
            PlaylistBackdoor(
                trigger=TriggerSpec.from_trigger(trigger),
                target=target,
                min_sample_rate=trigger.min_sample_rate,
            )
            for trigger, target in attack.backdoors
        ),
        marks_s=marks_s,
        clips=tuple(
            PlaylistClip(
                id=corpus.clips[test_set.indices[index]].id,
                speaker=test_set.speakers[index],
                backdoor=backdoor_index,
                wanted=corpus.labels[test_set.targets[index]],
                start_s=start_s,
                seconds=sound.duration_s,
            )
            for (backdoor_index, test_set, index), sound, start_s in zip(
                items, sounds, starts_s, strict=True
            )
        ),
    )
    playlist.save(directory / PLAYLIST_KEY_FILENAME)
    return playlist


def read_playlist(directory: Path) -> tuple[Playlist, Audio]:
    """Load and verify the key and the audio that `write_playlist` wrote."""
    if not (
        (directory / PLAYLIST_KEY_FILENAME).is_file()
        and (directory / PLAYLIST_AUDIO_FILENAME).is_file()
    ):
        raise EarmarkError(
            f"{directory} lacks {PLAYLIST_AUDIO_FILENAME} or {PLAYLIST_KEY_FILENAME}. "
            "Name the directory from `air export`."
        )
    playlist = Playlist.load(directory / PLAYLIST_KEY_FILENAME)
    if (
        hashlib.sha256((directory / PLAYLIST_AUDIO_FILENAME).read_bytes()).hexdigest()
        != playlist.sha256
    ):
        raise EarmarkError(
            f"{directory / PLAYLIST_AUDIO_FILENAME} is not the file that "
            f"{PLAYLIST_KEY_FILENAME} describes."
        )
    return playlist, decode_audio(directory / PLAYLIST_AUDIO_FILENAME)


def _concatenate_with_marks(
    sounds: list[Audio],
) -> tuple[Audio, tuple[float, ...], tuple[float, ...]]:
    """Interleave `sounds` with sync marks. Return the audio, mark offsets and clip offsets."""
    if sum(sound.duration_s + SYNC_MARK_S + 2 * _GAP_S for sound in sounds) > _MAX_DURATION_S:
        raise UsageError(f"{len(sounds):,} clips would play for over an hour. Lower --clips.")
    sample_rate = max(_MIN_SAMPLE_RATE, *(sound.sample_rate for sound in sounds))
    # Marks are seeded by the content, so that a recording of another playlist never aligns.
    content = compute_content_key(*(sound.samples.tobytes() for sound in sounds))
    marks = [
        make_sync_mark(derive_seed(content, index), sample_rate) for index in range(len(sounds) + 1)
    ]
    segments = [
        *chain.from_iterable(zip(marks, resample_clips(sounds, sample_rate), strict=False)),
        marks[-1],
    ]

    strides = [len(segment.samples) + round(_GAP_S * sample_rate) for segment in segments]
    *starts, length = np.cumsum([round(_LEAD_IN_S * sample_rate), *strides]).tolist()
    samples = np.zeros(length, np.float32)
    for start, segment in zip(starts, segments, strict=True):
        samples[start : start + len(segment.samples)] = segment.samples
    starts_s = tuple(start / sample_rate for start in starts)
    return Audio(samples, sample_rate), starts_s[::2], starts_s[1::2]
