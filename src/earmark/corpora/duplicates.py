"""Detect train-test leakage: test clips whose samples equal those of a training clip."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from earmark.audio.indexing import group_indices
from earmark.corpora.listing import Clip
from earmark.corpora.store import AudioStore

IntArray = NDArray[np.int64]

_PREFILTER_SAMPLE_COUNT = 8  # compared from a clip's middle, before it is hashed in full


def locate_clips(
    clips: Sequence[Clip], file_indices: dict[str, int], store: AudioStore
) -> tuple[IntArray, IntArray, IntArray]:
    """Return each clip's offset in `store.samples`, its sample count and its sample rate."""
    file_records = store.index[[file_indices[clip.path] for clip in clips]]
    times = np.array([(c.start_s, math.inf if c.end_s is None else c.end_s) for c in clips])
    spans = np.rint(times * np.maximum(file_records["rate"], 1)[:, None])
    first, last = np.minimum(spans, file_records["length"][:, None]).astype(np.int64).T
    signal_indices = np.array(
        [store.get_signal_index(file_indices[clip.path], clip.channel) for clip in clips]
    )
    return (
        file_records["start"] + signal_indices * file_records["length"] + first,
        np.maximum(last - first, 0),
        file_records["rate"],
    )


def describe_test_duplicates(
    clips: Sequence[Clip], file_indices: dict[str, int], store: AudioStore
) -> list[str]:
    """Return a note with the count of test clips that duplicate a training or validation clip."""
    starts, lengths, _ = locate_clips(clips, file_indices, store)
    spans = [*map(slice, starts.tolist(), (starts + lengths).tolist())]
    waveforms = (store.samples[span] for span in spans)
    pairs = []
    for indices in group_indices(
        (len(w), bytes(w[len(w) // 2 :][:_PREFILTER_SAMPLE_COUNT])) for w in waveforms
    ).values():
        if len({clips[index].split == "test" for index in indices}) < 2:
            continue
        samples = (store.samples[spans[index]] for index in indices)
        for positions in group_indices(
            hashlib.sha256(waveform.data).digest() for waveform in samples
        ).values():
            duplicates = [clips[indices[position]] for position in positions]
            if training_clip := next((clip for clip in duplicates if clip.split != "test"), None):
                pairs += [
                    (clip.id, training_clip.id) for clip in duplicates if clip.split == "test"
                ]
    if not pairs:
        return []
    subject = "1 test clip has" if len(pairs) == 1 else f"{len(pairs):,} test clips have"
    return [
        f"{subject} the same audio as a training or validation clip, such as "
        f"{' and '.join(min(pairs))}. Such duplicates flatter accuracy."
    ]
