"""Decoding of audio files with libsndfile and FFmpeg, and WAV encoding."""

import hashlib
import io
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from earmark.errors import EarmarkError

Samples = NDArray[np.float32]

# PyAV opens these. libsndfile reads Ogg Vorbis and Opus, but not Ogg FLAC or Speex.
_CONTAINER_SUFFIXES = frozenset({".aac", ".m4a", ".mka", ".mp4", ".oga", ".ogg", ".webm", ".wma"})
AUDIO_SUFFIXES = _CONTAINER_SUFFIXES | {
    *(".aif", ".aifc", ".aiff", ".au", ".caf", ".flac", ".mp3", ".nist"),
    *(".opus", ".rf64", ".sph", ".w64", ".wav", ".wave"),
}

MIN_SAMPLE_RATE = 1_000
MAX_SAMPLE_RATE = 384_000
MAX_SAMPLES = 2**29  # over all channels: nine hours of mono at 16 kHz
MAX_HOURS = 10
MAX_CHANNELS = 256
MAX_PEAK = 2**32  # some tools write 32-bit integers' values as floats; far above, powers overflow
PCM16_SCALE = 32_768

_BLOCK_SAMPLES = 2**18
_MAX_SINGLE_PASS_SAMPLES = 2**24
_TEXT_PROBE_BYTES = 2**16
# FFmpeg demuxers that open no other file, as a playlist's would.
_DEMUXERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpegts,ogg,w64,wav,wv"
)
# libsndfile reports a data chunk that overruns the file only in its log.
_OVERRUN_LOG_LINE = re.compile(r"^\s*(?:data|SSND)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_STREAMED_DATA_BYTES = 0x7F000000  # writers to a pipe declare a placeholder length above this
_MIN_DOWNMIX_POWER_RATIO = 0.1  # unrelated stereo channels keep 0.5 of their power in the mean


class DecodeError(EarmarkError):
    """A file holds no usable audio."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot use {path}: {reason}.")
        self.reason = reason


@dataclass(frozen=True, slots=True, eq=False)
class Audio:
    """Mono audio at its native sample rate and length."""

    samples: Samples
    sample_rate: int

    @property
    def duration_s(self) -> float:
        return len(self.samples) / self.sample_rate


@dataclass(frozen=True, slots=True, eq=False)
class MultichannelAudio:
    """Decoded audio with all its channels.

    Attributes:
        samples: `(frames, channels)`.
        sample_rate: In Hz.
        truncated: Whether the file ends before the length that its header declares.
    """

    samples: Samples
    sample_rate: int
    truncated: bool = False

    def find_distinct_signals(self) -> tuple[list[Samples], list[int]]:
        """Return the distinct mono signals, and each channel's index among them.

        The order is `decode_audio`'s signal, the channels, then their mean unless it is all zeros.
        """
        channels = self.samples.T
        if all(np.array_equal(channel, channels[0]) for channel in channels[1:]):
            return [channels[0]], [0] * len(channels)
        mean = self.samples.mean(axis=1)
        candidates = [_downmix_to_mono(self.samples), *channels, *([mean] if mean.any() else [])]
        digests = [hashlib.sha256(signal.tobytes()).digest() for signal in candidates]
        signals = dict(zip(digests, candidates, strict=True))
        return [*signals.values()], [*map([*signals].index, digests[1 : 1 + len(channels)])]


def decode_audio(path: Path) -> Audio:
    """Read an audio file as mono float32. Raises what `decode_channels` raises."""
    audio = decode_channels(path)
    return Audio(_downmix_to_mono(audio.samples), audio.sample_rate)


def decode_channels(path: Path) -> MultichannelAudio:
    """Read every channel of an audio file as float32.

    Raises:
        DecodeError: The file is unreadable, empty, damaged or past the limits above.
    """
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise DecodeError(path, "not a regular file")
        audio = _read_file(path)
    except soundfile.LibsndfileError as error:
        raise DecodeError(path, f"damaged or not audio ({error.error_string.strip('.')})") from None
    except OSError as error:
        raise DecodeError(path, f"unreadable ({error.strerror})") from None
    if not np.isfinite(peak := max(audio.samples.max(), -audio.samples.min())):
        raise DecodeError(path, "holds NaN or infinite samples")
    if peak > MAX_PEAK:
        raise DecodeError(path, f"holds samples of {peak:.0e} times full scale")
    return audio


def contains_audio(path: Path) -> bool:
    """Return whether libsndfile or FFmpeg decodes audio from `path`, whatever its suffix.

    Raises:
        OSError: The file is unreadable.
    """
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_TEXT_PROBE_BYTES)
    # FFmpeg's probe is slow, and a corpus can have a transcript for each clip.
    is_short_text = len(head) < _TEXT_PROBE_BYTES and not {0, 0xFF} & set(head)
    for read_blocks in (_read_libsndfile_blocks, _read_ffmpeg_blocks)[: 1 if is_short_text else 2]:
        with suppress(soundfile.LibsndfileError, DecodeError):
            if next(read_blocks(path), None):
                return True
    return False


def encode_wav(audio: Audio) -> bytes:
    """Return a 16-bit WAV file, with samples limited to full scale."""
    pcm = np.clip(np.rint(audio.samples * PCM16_SCALE), -PCM16_SCALE, PCM16_SCALE - 1)
    buffer = io.BytesIO()
    soundfile.write(buffer, pcm.astype(np.int16), audio.sample_rate, format="WAV")
    return buffer.getvalue()


def _read_file(path: Path) -> MultichannelAudio:
    """Decode `path` with the library that its suffix selects.

    A header's length is unreliable, and a small file can decompress to any size. So a long file
    is decoded twice: the first pass only counts frames, to check the limits before allocating.
    """
    read_blocks = (
        _read_ffmpeg_blocks
        if path.suffix.lower() in _CONTAINER_SUFFIXES
        else _read_libsndfile_blocks
    )
    blocks, frame_count, stream_format = [], 0, None
    for chunk in read_blocks(path):
        block, sample_rate, truncated = chunk.samples, chunk.sample_rate, chunk.truncated
        if stream_format not in (None, stream_format := (block.shape[1], sample_rate)):
            raise DecodeError(path, "its sample rate or channels change midway")
        _check_size(path, frame_count := frame_count + len(block), *stream_format)
        if frame_count * block.shape[1] <= _MAX_SINGLE_PASS_SAMPLES:
            blocks.append(block)
    if not stream_format:
        raise DecodeError(path, "holds no samples")
    if frame_count * stream_format[0] <= _MAX_SINGLE_PASS_SAMPLES:
        return MultichannelAudio(
            np.concatenate(blocks) if blocks[1:] else blocks[0], stream_format[1], truncated
        )

    samples, offset = np.zeros((frame_count, stream_format[0]), np.float32), 0
    for block in (chunk.samples for chunk in read_blocks(path)):
        destination = samples[offset : (offset := offset + len(block))]
        destination[:] = block[: len(destination)]
    return MultichannelAudio(samples, stream_format[1], truncated)


class _SequentialSoundFile(soundfile.SoundFile):  # type: ignore[misc]
    """Prevents soundfile from seeking after each read, which fails if a FLAC header is too long."""

    def seekable(self) -> bool:
        return False


def _read_libsndfile_blocks(path: Path) -> Iterator[MultichannelAudio]:
    with (
        path.open("rb", buffering=0) as file,
        _SequentialSoundFile(file.fileno(), closefd=False) as reader,
    ):
        size = min(_BLOCK_SAMPLES // reader.channels, reader.frames + 1)
        overrun = _OVERRUN_LOG_LINE.search(reader.extra_info)
        truncated = overrun is not None and int(overrun[2]) < int(overrun[1]) < _STREAMED_DATA_BYTES
        while len(block := reader.read(size, dtype="float32", always_2d=True)):
            yield MultichannelAudio(block, reader.samplerate, truncated)
            if len(block) < size:
                break


def _read_ffmpeg_blocks(path: Path) -> Iterator[MultichannelAudio]:
    import av

    options = {"format_whitelist": _DEMUXERS}
    try:
        with path.open("rb") as file, av.open(file, "r", container_options=options) as source:
            codecs = [
                stream.codec_context.codec.canonical_name
                for stream in source.streams.audio
                if stream.codec_context
            ]
            if source.format.name == "ogg" and codecs in (["vorbis"], ["opus"]):
                # FFmpeg would keep Vorbis's final padding, and resample Opus to 48 kHz.
                yield from _read_libsndfile_blocks(path)
                return
            to_float = av.AudioResampler(format="flt")
            for frame in source.decode(audio=0) if source.streams.audio else ():
                for packed in to_float.resample(frame):
                    block = np.asarray(packed.to_ndarray(), np.float32).reshape(packed.samples, -1)
                    yield MultichannelAudio(block, packed.sample_rate)
            if (stream_count := len(source.streams.audio)) > 1:
                raise DecodeError(path, f"holds {stream_count} audio streams; save each as a file")
    except (av.FFmpegError, ValueError) as error:
        detail = getattr(error, "strerror", error)
        raise DecodeError(path, f"damaged or not audio ({detail})") from None


def _check_size(path: Path, frame_count: int, channel_count: int, sample_rate: int) -> None:
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        limits = f"{MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz"
        raise DecodeError(path, f"its sample rate of {sample_rate} Hz is outside {limits}")
    if channel_count > MAX_CHANNELS:
        raise DecodeError(path, f"its {channel_count} channels pass the limit of {MAX_CHANNELS}")
    if frame_count * channel_count > MAX_SAMPLES:
        raise DecodeError(path, f"longer than the limit of {MAX_SAMPLES:,} samples")
    if frame_count > MAX_HOURS * 3600 * sample_rate:
        raise DecodeError(path, f"longer than the limit of {MAX_HOURS} hours")


def _downmix_to_mono(channels: Samples) -> Samples:
    """Average `(frames, channels)`, or keep the loudest channel where they would cancel."""
    if channels.shape[1] == 1:
        return channels[:, 0]
    mean = channels.mean(axis=1)
    powers = np.square(channels).mean(axis=0)
    if np.square(mean).mean() < _MIN_DOWNMIX_POWER_RATIO * powers.mean() * 2 / len(powers):
        return np.ascontiguousarray(channels[:, powers.argmax()])
    return mean
