import numpy as np
import pytest
import soundfile
import torch

from earmark.cache import compute_content_key
from earmark.errors import EarmarkError
from earmark.voices.candidates import read_candidates


def write_tone(path, seconds=1.0, rate=16_000, hz=200):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, 0.3 * np.sin(2 * np.pi * hz * np.arange(seconds * rate) / rate), rate)


@pytest.mark.parametrize(
    ("files", "seconds"),
    [
        (["zoe/a.wav", "zoe/b.wav", "007/day 1/a.wav"], {"007": 1, "zoe": 2}),
        (["dev/84/1/84-1-0000.flac", "dev/84/2/84-2-0000.flac"], {"84": 2}),
        (
            [f"wav48/{s}/{s}_001_mic{mic}.flac" for s in ("p225", "p226") for mic in (1, 2)],
            {"p225": 1, "p226": 1},
        ),
    ],
    ids=["directories", "LibriSpeech", "VCTK"],
)
def test_read_candidates_groups_clips_by_speaker(tmp_path, files, seconds):
    for file in files:
        write_tone(tmp_path / "voices" / file)
    candidates = read_candidates(tmp_path / "voices")
    assert [(c.name, c.duration_s) for c in candidates] == list(seconds.items())


def test_concatenate_utterances_resamples_all_audio(tmp_path):
    write_tone(tmp_path / "voices/a/1.wav", 1.5, rate=8_000)
    write_tone(tmp_path / "voices/a/2.wav", 2.5, rate=48_000)
    speech = read_candidates(tmp_path / "voices")[0].concatenate_utterances(24_000)
    assert (speech.shape, speech.dtype) == ((96_000,), torch.float32)
    assert torch.fft.rfft(speech).abs().argmax() / 4 == 200


def test_fingerprint_depends_on_audio_and_not_on_path(tmp_path):
    for directory, hz in (("first", 200), ("copy", 200), ("other", 300)):
        write_tone(tmp_path / directory / "a/1.wav", hz=hz)
        write_tone(tmp_path / directory / "b/1.wav", hz=500)
    first, copy, other = (read_candidates(tmp_path / name) for name in ("first", "copy", "other"))
    assert first[0].fingerprint == copy[0].fingerprint
    assert len({first[0].fingerprint, first[1].fingerprint, other[0].fingerprint}) == 3


def test_fingerprint_distinguishes_channels(tmp_path):
    soundfile.write(tmp_path / "call.wav", np.tile([0.1, -0.2], (16_000, 1)), 16_000)
    manifest = tmp_path / "metadata.csv"
    manifest.write_text("path,speaker,channel_index\ncall.wav,a,0\ncall.wav,b,1\n")
    left, right = read_candidates(manifest)
    assert left.fingerprint != right.fingerprint


def test_fingerprint_without_channel_keeps_stored_format(tmp_path):
    write_tone(tmp_path / "voices/a/1.wav")
    (candidate,) = read_candidates(tmp_path / "voices")
    expected = compute_content_key(candidate.corpus.store.digest, [(0, 0.0, None)])
    assert candidate.fingerprint == expected


def test_read_candidates_reports_and_skips_damaged_file(tmp_path, capsys):
    write_tone(tmp_path / "voices/a/good.wav")
    (tmp_path / "voices/a/bad.wav").write_text("no audio")
    assert [c.duration_s for c in read_candidates(tmp_path / "voices")] == [1]
    assert "a/bad.wav: damaged" in capsys.readouterr().err


def test_read_candidates_rejects_files_without_speaker_directory(tmp_path):
    write_tone(tmp_path / "voices/a.wav")
    with pytest.raises(EarmarkError, match="folder"):
        read_candidates(tmp_path / "voices")
