import os

import numpy as np
import pytest
import soundfile

import earmark
from earmark.cache import get_cache_root
from earmark.corpora import store
from earmark.corpora.store import open_store


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("pcm", [[-32_768, 32_767, 1], [3, -4, 0], [0, 0], [16_384, -1]])
def test_store_keeps_16_bit_audio_exactly(tmp_path, pcm):
    soundfile.write(tmp_path / "a.wav", np.int16(pcm), 8000)
    assert (open_store([tmp_path / "a.wav"]).read_audio(0).samples * 32_768).tolist() == pcm


@pytest.mark.parametrize("peak", [1e-6, 3.0])
def test_store_keeps_precision_of_quiet_and_over_range_audio(tmp_path, peak):
    samples = np.linspace(-peak, peak, 99)
    soundfile.write(tmp_path / "a.wav", samples, 8000, "FLOAT")
    np.testing.assert_allclose(
        open_store([tmp_path / "a.wav"]).read_audio(0).samples, samples, atol=peak * 1e-4
    )


def test_store_decodes_once(tmp_path, write_tone, monkeypatch):
    paths = [write_tone(tmp_path / "a.wav")]
    first = open_store(paths).read_audio(0).samples
    monkeypatch.setattr(store, "decode_channels", None)
    np.testing.assert_array_equal(open_store(paths).read_audio(0).samples, first)


@pytest.mark.parametrize("min_age_ns", [0, store._MIN_FILE_AGE_NS])
def test_digest_detects_edit_with_same_size_and_mtime(
    tmp_path, write_tone, monkeypatch, min_age_ns
):
    monkeypatch.setattr(store, "_MIN_FILE_AGE_NS", min_age_ns)
    path = write_tone(tmp_path / "a.wav", hz=400)
    before, digest = path.stat(), open_store([path]).digest
    write_tone(tmp_path / "b.wav", hz=800).replace(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert open_store([path]).digest != digest


def test_truncated_store_is_rebuilt(tmp_path, write_tone):
    paths = [write_tone(tmp_path / "a.wav")]
    first = open_store(paths).read_audio(0).samples
    next(get_cache_root().glob("audio/*/samples.i16")).write_bytes(b"xx")
    np.testing.assert_array_equal(open_store(paths).read_audio(0).samples, first)


def test_cache_clear_keeps_user_files(tmp_path, write_tone):
    open_store([write_tone(tmp_path / "a.wav")])
    user_file = write_tone(get_cache_root() / "audio" / "mine" / "keep.wav")
    assert earmark.cache_show().bytes["audio"] > 8000
    assert earmark.cache_clear().bytes == {}
    assert user_file.exists()


def test_file_modified_during_decoding_is_rejected(tmp_path, write_tone, monkeypatch):
    def modify_and_decode(path):
        return decode(write_tone(path, seconds=0.5))

    path, decode = write_tone(tmp_path / "a.wav"), store.decode_channels
    monkeypatch.setattr(store, "decode_channels", modify_and_decode)
    with pytest.raises(earmark.EarmarkError, match="changed while they were read"):
        open_store([path])
    assert not list(get_cache_root().glob("audio/*/"))


def test_released_pages_are_read_again_unchanged(tmp_path, write_tone, monkeypatch):
    monkeypatch.setattr(store, "_MAX_RESIDENT_BYTES", 1)
    monkeypatch.setattr(store, "_GATHER_CHUNK_SIZE", 3)
    path = write_tone(tmp_path / "a.wav")
    audio_store, expected = open_store([path]), soundfile.read(path, dtype="float32")[0]
    for _ in range(2):
        np.testing.assert_array_equal(audio_store.read_audio(0).samples, expected)
    sample_indices = np.arange(4000).reshape(10, 400)[::-1, :5]
    np.testing.assert_array_equal(
        audio_store.samples[sample_indices], audio_store.samples[:4000][sample_indices]
    )


@pytest.mark.parametrize("threshold_s", [-1, 10**6])
def test_store_keeps_file_order_with_and_without_threads(tmp_path, monkeypatch, threshold_s):
    monkeypatch.setattr(store, "_MIN_THREADED_FILE_TIME_S", threshold_s)
    paths = [tmp_path / f"{index}.wav" for index in range(50)]
    for length, path in enumerate(paths):
        soundfile.write(path, np.full(length, 0.5 if threshold_s > 0 else 0.25), 8000)
    audio_store = open_store(paths)
    assert audio_store.index["length"].tolist() == list(range(50))
    assert audio_store.failures == {0: "holds no samples"}


def test_quantization_clamps_at_full_scale(tmp_path):
    soundfile.write(tmp_path / "a.wav", [1 - 1e-6, -1], 8000, "FLOAT")
    assert open_store([tmp_path / "a.wav"]).read_audio(0).samples.tolist() == [32_767 / 32_768, -1]
