"""Decoded audio: written once to the cache, then memory-mapped."""

import hashlib
import json
import math
import mmap
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earmark.audio.decoding import PCM16_SCALE, Audio, DecodeError, Samples, decode_channels
from earmark.audio.indexing import LazyAudioSequence
from earmark.cache import compute_content_key, get_or_build, get_package_key
from earmark.corpora.listing import Clip
from earmark.errors import EarmarkError
from earmark.progress import track_progress
from earmark.threads import map_threaded

_MIN_FILE_AGE_NS = 3 * 10**9  # exceeds the coarsest file system timestamp resolution
_CHUNK_FILES = 16
_MIN_THREADED_FILE_TIME_S = 2e-4  # below this, time per file is bound by the GIL
_MAX_RESIDENT_BYTES = 2**25
_GATHER_CHUNK_SIZE = 1024
_INDEX_DTYPE = np.dtype(
    [
        *(("start", "i8"), ("length", "i8"), ("rate", "i8"), ("step", "f4")),
        *(("signal_count", "i4"), ("truncated", "?"), ("channel_count", "i4")),
    ]
)


class _QuantizedAudio(NamedTuple):
    """One file's distinct signals as (samples, step), with the default mono signal first."""

    signals: list[tuple[NDArray[np.int16], float]]
    sample_rate: int
    channel_signals: list[int]
    truncated: bool = False


class _ChannelLayout(NamedTuple):
    """For a file with several signals: each signal's step, and each channel's signal index."""

    steps: list[float]
    channel_signals: list[int]


class _MappedSamples:
    """A memory-mapped int16 file that keeps only its recently read pages resident."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._samples, self._read_bytes = np.frombuffer(self._mapping, np.int16), 0

    def __getitem__(self, key: slice | NDArray[np.int64]) -> NDArray[np.int16]:
        """Return a slice, or gather the samples at an index array `(windows, samples)`."""
        if not isinstance(key, slice):
            parts = []
            for chunk in np.array_split(key, len(key) // _GATHER_CHUNK_SIZE + 1):
                parts.append(self._samples[chunk])
                self._release_pages()
            return np.concatenate(parts)
        part = self._samples[key]
        self._read_bytes += part.nbytes
        if self._read_bytes > _MAX_RESIDENT_BYTES:
            self._release_pages()
        return part

    def _release_pages(self) -> None:
        self._read_bytes = 0
        if sys.platform != "win32":
            self._mapping.madvise(mmap.MADV_DONTNEED)


@dataclass(frozen=True, eq=False)
class AudioStore:
    """The decoded audio of several files, each at its native sample rate.

    Samples are int16 with a power-of-two quantization step for each signal. This is lossless for
    16-bit sources, and keeps 16 bits relative to the peak for quiet or over-range ones.

    Attributes:
        digest: A hash of the files' content, in order.
        index: Each file's `start` in `samples`, `length`, `rate`, `step`, `signal_count`,
            `truncated` and `channel_count`. Its signals are consecutive, the mono signal first.
        samples: All signals, concatenated.
        failures: The decoding error of each file of length 0, by file index.
        channel_layouts: The layout of each file whose channels differ, by file index.
    """

    digest: str
    index: NDArray[np.void]
    samples: _MappedSamples
    failures: dict[int, str]
    channel_layouts: dict[int, _ChannelLayout]

    def read_audio(
        self,
        file_index: int,
        start_s: float = 0.0,
        end_s: float | None = None,
        signal_index: int = 0,
    ) -> Audio:
        """Return one of a file's signals, or a part of it."""
        start, length, sample_rate, step, *_ = self.index[file_index].item()
        if signal_index:
            start += signal_index * length
            step = self.channel_layouts[file_index].steps[signal_index]
        stop = length if end_s is None else min(length, round(end_s * sample_rate))
        part = self.samples[start + round(start_s * sample_rate) : start + stop]
        return Audio(np.multiply(part, np.float32(step), dtype=np.float32), sample_rate)

    def has_channel(self, file_index: int, channel: int | None) -> bool:
        """Return whether the file has `channel`; None is the default mono signal."""
        return channel is None or channel < int(self.index[file_index]["channel_count"])

    def get_signal_index(self, file_index: int, channel: int | None) -> int:
        """Return the index of the signal that is `channel`; None is the default mono signal."""
        layout = self.channel_layouts.get(file_index)
        return 0 if channel is None or layout is None else layout.channel_signals[channel]

    def read_clip(self, file_index: int, clip: Clip) -> Audio:
        """Return the span and channel of the file that `clip` names."""
        return self.read_audio(
            file_index, clip.start_s, clip.end_s, self.get_signal_index(file_index, clip.channel)
        )

    def read_clip_signals(self, file_index: int, clip: Clip) -> list[Audio]:
        """Return the span of `clip` in each distinct signal of the file, `read_clip`'s first."""
        first = self.get_signal_index(file_index, clip.channel)
        indices = dict.fromkeys([first, *range(self.index[file_index]["signal_count"])])
        return [self.read_audio(file_index, clip.start_s, clip.end_s, index) for index in indices]


def open_store(paths: Sequence[Path]) -> AudioStore:
    """Return the audio of `paths`, decoding it in parallel unless the cache has it."""
    signatures = [_get_file_signature(path) for path in paths]

    def decode_files() -> Iterator[_QuantizedAudio | str]:
        yield from _map_files(_decode_file, paths, "Decoding")
        if signatures != [_get_file_signature(path) for path in paths]:  # the digest would be stale
            raise EarmarkError("The files changed while they were read. Run the command again.")

    return _get_or_build_store("audio", _compute_content_digest(paths, signatures), decode_files)


def get_or_build_audio(key: str, generate_audio: Callable[[], Iterable[Audio]]) -> Sequence[Audio]:
    """Return the audio that `generate_audio` yields, calling it only on a cache miss for `key`."""
    store = _get_or_build_store(
        "sounds",
        key,
        lambda: (
            _QuantizedAudio([_quantize_samples(s.samples)], s.sample_rate, [])
            for s in generate_audio()
        ),
    )
    return LazyAudioSequence(store.read_audio, range(len(store.index)))


def _get_or_build_store(
    kind: str, digest: str, generate_audio: Callable[[], Iterable[_QuantizedAudio | str]]
) -> AudioStore:
    def build(directory: Path) -> None:
        index, failures, layouts, start = [], {}, {}, 0
        with (directory / "samples.i16").open("wb", buffering=2**20) as file:
            for file_index, result in enumerate(generate_audio()):
                if isinstance(result, str):
                    failures[file_index] = result
                    index.append((start, 0, 0, 0.0, 0, False, 0))
                    continue
                signals, steps = zip(*result.signals, strict=True)
                file.writelines(signal.data for signal in signals)
                length, count = len(signals[0]), len(signals)
                flags = result.truncated, len(result.channel_signals)
                index.append((start, length, result.sample_rate, steps[0], count, *flags))
                if count > 1:
                    layouts[file_index] = steps, result.channel_signals
                start += count * length
            file.write(bytes(2))  # an empty file cannot be mapped
        np.save(directory / "index.npy", np.array(index, _INDEX_DTYPE))
        (directory / "failures.json").write_text(json.dumps(failures))
        (directory / "channels.json").write_text(json.dumps(layouts))

    def read(directory: Path) -> AudioStore:
        failures = json.loads((directory / "failures.json").read_text())
        layouts = json.loads((directory / "channels.json").read_text())
        return AudioStore(
            digest,
            np.load(directory / "index.npy"),
            _MappedSamples(directory / "samples.i16"),
            {int(file_index): reason for file_index, reason in failures.items()},
            {int(file_index): _ChannelLayout(*layout) for file_index, layout in layouts.items()},
        )

    return get_or_build(kind, compute_content_key(get_package_key(), digest), build, read)


def _compute_content_digest(paths: Sequence[Path], signatures: list[tuple[int, ...]]) -> str:
    """Hash the files' content. The hash is cached under the files' `stat` signatures."""

    def compute_digest() -> str:
        return compute_content_key(*_map_files(_hash_file, paths, "Reading"))

    # Windows has no ctime, and an edit can restore the mtime.
    if os.name == "nt" or any(
        time.time_ns() - signature[0] < _MIN_FILE_AGE_NS for signature in signatures
    ):
        return compute_digest()
    return get_or_build(
        "hashes",
        compute_content_key("\0".join(map(os.fspath, paths)), signatures),
        lambda directory: (directory / "digest").write_text(compute_digest()),
        lambda directory: (directory / "digest").read_text(),
    )


def _get_file_signature(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return (0,)
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino, status.st_dev


def _hash_file(path: Path) -> bytes:
    """Hash what decoding depends on: the suffix, which picks the decoder, and the bytes."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return b"special"
        with path.open("rb", buffering=0) as file:
            digest = hashlib.sha256(path.suffix.lower().encode())
            while block := file.read(2**16):
                digest.update(block)
            return digest.digest()
    except OSError as error:
        return str(error.errno).encode()


def _decode_file(path: Path) -> _QuantizedAudio | str:
    try:
        audio = decode_channels(path)
    except DecodeError as error:
        return error.reason
    signals, channel_signals = audio.find_distinct_signals()
    return _QuantizedAudio(
        [*map(_quantize_samples, signals)], audio.sample_rate, channel_signals, audio.truncated
    )


def _quantize_samples(samples: Samples) -> tuple[NDArray[np.int16], float]:
    # The lowest 16-bit value is -1 exactly, and must not double the scale.
    peak = max(float(samples.max()), -float(samples.min()) * (1 - 1e-6), 1e-20)
    step = math.ldexp(1 / PCM16_SCALE, math.frexp(peak)[1])
    quantized = np.rint(samples / np.float32(step))
    if peak >= (PCM16_SCALE - 1) * step:
        quantized = np.minimum(quantized, PCM16_SCALE - 1)
    return quantized.astype(np.int16), step


def _map_files[T](
    function: Callable[[Path], T], paths: Sequence[Path], description: str
) -> Iterator[T]:
    """Yield `function(path)` in order, switching to a thread pool once files prove slow."""
    starts = track_progress(range(0, len(paths), _CHUNK_FILES), description)
    chunks = (map(function, paths[start : start + _CHUNK_FILES]) for start in starts)
    elapsed_s = 0.0
    for count, chunk in enumerate(chunks, 1):
        start = time.perf_counter()
        results = list(chunk)
        elapsed_s += time.perf_counter() - start
        yield from results
        if elapsed_s > count * _CHUNK_FILES * _MIN_THREADED_FILE_TIME_S:
            break
    yield from chain.from_iterable(map_threaded(list, chunks, min(os.cpu_count() or 1, 16)))
