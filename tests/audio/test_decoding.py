import csv
import os
import struct

import av
import numpy as np
import pytest
import soundfile

from earmark.audio.batching import stack_windows
from earmark.audio.decoding import Audio, DecodeError, contains_audio, decode_audio, encode_wav


def compute_rms(audio):
    return np.sqrt(np.mean(np.square(audio.samples, dtype=np.float64)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.wav", {"subtype": "PCM_U8"}),
        ("a.WAV", {"subtype": "PCM_24"}),
        ("a.wav", {"subtype": "FLOAT"}),
        ("a.wav", {"subtype": "ALAW"}),
        ("a.wav", {"format": "RF64"}),
        ("a.sph", {"format": "NIST"}),
        ("a.flac", {}),
        ("a.mp3", {}),
        ("a.ogg", {}),
        ("a.opus", {"format": "OGG", "subtype": "OPUS"}),
    ],
)
def test_decode_reads_each_libsndfile_format(tmp_path, write_tone, name, options):
    audio = decode_audio(write_tone(tmp_path / name, seconds=1, **options))
    assert (audio.sample_rate, audio.duration_s) == (16_000, 1)
    assert compute_rms(audio) == pytest.approx(0.5 / np.sqrt(2), rel=0.06)


@pytest.mark.parametrize("title", [b"a title", b"caf\xe9 \xff!"], ids=["utf-8", "latin-1"])
def test_decode_reads_m4a_with_any_tag_encoding(tmp_path, write_tone, title):
    tone = decode_audio(write_tone(tmp_path / "a.wav", seconds=1)).samples
    with av.open(tmp_path / "a.m4a", "w") as container:
        container.metadata["title"] = "a title"
        stream = container.add_stream("aac", rate=16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone[None], "fltp", "mono")
        frame.sample_rate, frame.pts = 16_000, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    (tmp_path / "a.m4a").write_bytes((tmp_path / "a.m4a").read_bytes().replace(b"a title", title))
    audio = decode_audio(tmp_path / "a.m4a")
    assert audio.duration_s == pytest.approx(1, abs=0.07)
    assert np.abs(np.fft.rfft(audio.samples, 16_000)).argmax() == 440


def write_container(path, container_format, codec, stream_count=1):
    samples = np.arange(-2000, 2000, dtype=np.int16)
    with av.open(path, "w", container_format) as container:
        streams = [container.add_stream(codec, 16_000, layout="mono") for _ in range(stream_count)]
        for stream in streams:
            frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
            frame.sample_rate, frame.pts = 16_000, 0
            container.mux([*stream.encode(frame), *stream.encode()])
    return samples


@pytest.mark.parametrize("name", ["a.ogg", "a.oga"])
def test_decode_reads_ogg_flac_exactly(tmp_path, name):
    expected = write_container(tmp_path / name, "ogg", "flac")
    np.testing.assert_array_equal(decode_audio(tmp_path / name).samples * 32_768, expected)


def test_decode_rejects_second_audio_stream(tmp_path):
    write_container(tmp_path / "a.mka", "matroska", "flac", stream_count=2)
    with pytest.raises(DecodeError, match="2 audio streams"):
        decode_audio(tmp_path / "a.mka")


def test_contains_audio_recognizes_renamed_container(tmp_path):
    write_container(tmp_path / "a.txt", "mp4", "aac")
    assert contains_audio(tmp_path / "a.txt")


def test_decode_opens_no_file_that_a_playlist_names(tmp_path, write_tone, monkeypatch):
    monkeypatch.chdir(write_tone(tmp_path / "b.wav").parent)
    (tmp_path / "a.aac").write_text("ffconcat version 1.0\nfile b.wav\n")
    with pytest.raises(DecodeError, match="damaged or not audio"):
        decode_audio(tmp_path / "a.aac")


def test_decode_matches_reference_rate_length_and_rms(real_speech):
    root = real_speech("formats")
    for row in csv.DictReader((root / "expected.csv").read_text().splitlines()):
        audio = decode_audio(root / row["file"])
        assert (audio.sample_rate, len(audio.samples)) == (
            int(row["sample_rate"]),
            int(row["frames"]),
        )
        if plain_mean := float(row["rms_mono"]):
            assert compute_rms(audio) == pytest.approx(plain_mean, rel=0.01), row["file"]


def test_decode_tolerates_overlong_header(tmp_path, write_tone):
    content = bytearray(write_tone(tmp_path / "a.wav").read_bytes())
    struct.pack_into("<I", content, content.index(b"data") + 4, 2**31 - 1)
    (tmp_path / "a.wav").write_bytes(content)
    assert len(decode_audio(tmp_path / "a.wav").samples) == 4000


def test_downmix_avoids_phase_cancellation(tmp_path):
    left = np.linspace(-0.5, 0.5, 800, dtype=np.float32)
    soundfile.write(tmp_path / "a.wav", np.stack([left, -left], 1), 8000, "FLOAT")
    np.testing.assert_array_equal(decode_audio(tmp_path / "a.wav").samples, left)


@pytest.mark.parametrize(
    ("name", "make", "reason"),
    [
        ("a.wav", lambda path: path.write_bytes(b""), "damaged"),
        ("a.wav", lambda path: path.write_bytes(b"RIFFnonsense" * 9), "damaged"),
        ("a.m4a", lambda path: path.write_bytes(b"#EXTM3U\n" * 9), "damaged"),
        ("a.wav", lambda path: soundfile.write(path, [], 8000), "no samples"),
        ("a.wav", lambda path: soundfile.write(path, [0, np.nan], 8000, "FLOAT"), "NaN"),
        ("a.wav", lambda path: soundfile.write(path, [0.1], 7), "7 Hz"),
        ("a.wav", lambda path: None, "unreadable"),
        ("a.wav", lambda path: getattr(os, "mkfifo", os.mkdir)(path), "not a regular file"),
    ],
)
def test_decode_error_names_file_and_reason(tmp_path, name, make, reason):
    make(tmp_path / name)
    with pytest.raises(DecodeError, match=f"{name}.*{reason}"):
        decode_audio(tmp_path / name)


def test_encode_wav_clips_above_full_scale(tmp_path):
    (tmp_path / "a.wav").write_bytes(encode_wav(Audio(np.float32([1.5, -1.5, 0.25]), 8000)))
    assert decode_audio(tmp_path / "a.wav").samples.tolist() == [32_767 / 32_768, -1, 0.25]


def test_stack_windows_centers_loudest_segment():
    samples = np.zeros(5 * 8000, np.float32)
    samples[30_000:32_000] = 0.5
    (window,) = stack_windows([Audio(samples, 8000)], 8000, 1.0)
    assert window.nonzero()[[0, -1], 0].tolist() == pytest.approx([3000, 4999], abs=2)


def test_stack_windows_pads_and_resamples():
    stacked = stack_windows(
        [Audio(np.ones(220, np.float32), 16_000), Audio(np.ones(4000, np.float32), 8000)], 16_000, 1
    )
    assert stacked.sum(1).tolist() == pytest.approx([220, 8000], abs=1)


@pytest.mark.parametrize("declared", [0, 2**31 - 1])
def test_decode_ignores_streamed_flac_length(tmp_path, write_tone, declared):
    content = bytearray(write_tone(tmp_path / "a.flac").read_bytes())
    struct.pack_into(">I", content, 22, declared)
    (tmp_path / "a.flac").write_bytes(content)
    assert len(decode_audio(tmp_path / "a.flac").samples) == 4000


def test_two_pass_decoding_matches_single_pass(tmp_path, write_tone, monkeypatch):
    path = write_tone(tmp_path / "a.flac")
    expected = decode_audio(path).samples
    monkeypatch.setattr("earmark.audio.decoding._BLOCK_SAMPLES", 300)
    monkeypatch.setattr("earmark.audio.decoding._MAX_SINGLE_PASS_SAMPLES", 1000)
    np.testing.assert_array_equal(decode_audio(path).samples, expected)
