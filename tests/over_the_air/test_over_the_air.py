"""Over-the-air export, alignment and scoring, on simulated recordings."""

import json
import shutil

import av
import numpy as np
import pytest
import soundfile
from scipy import signal

import earmark
from earmark.audio.decoding import Audio
from earmark.corpora import load_corpus
from earmark.errors import EarmarkError
from earmark.evaluation.room import Room
from earmark.over_the_air.playlist import read_playlist
from earmark.over_the_air.scoring import align_recording
from earmark.triggers import PBSM

RATE = 16_000
DELAY_S, DRIFT = 1.234, 200e-6


@pytest.fixture(scope="module")
def playlist_directory(words, tmp_path_factory):
    out = tmp_path_factory.mktemp("air") / "playlist"
    earmark.air_export(words, trigger="pbsm", target="left", clips=12, out=out)
    return out


@pytest.fixture(scope="module")
def playlist(playlist_directory):
    return read_playlist(playlist_directory)


@pytest.fixture(scope="module")
def recording(playlist):
    """At 16 kHz: late, quiet, in a noisy room, and by a clock that runs fast."""
    padded = np.pad(playlist[1].samples, (round(DELAY_S * RATE), RATE))
    drifted = signal.resample(padded, round(len(padded) * (1 + DRIFT)))
    return Room(reverb_s=0.2, snr_db=20)(0.2 * drifted, RATE)


def delete_span(samples, start_s, end_s):
    return np.delete(samples, slice(round(start_s * RATE), round(end_s * RATE)))


def write_m4a(path, samples, rate):
    with av.open(path, "w") as container:
        stream = container.add_stream("aac", rate, layout="mono", options={"aac_coder": "fast"})
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])


def test_key_matches_playlist_audio(words, playlist):
    key, audio = playlist
    corpus = load_corpus(words)
    indices = {clip.id: index for index, clip in enumerate(corpus.clips)}
    kinds = [clip.backdoor for clip in key.clips]
    assert (kinds.count(None), kinds.count(0)) == (12, 12)
    assert len(set(kinds[:12])) == 2  # shuffled
    for clip in key.clips:
        source, expected = (
            corpus.clips[indices[clip.id]],
            corpus.read_audio(indices[clip.id]).samples,
        )
        assert source.split == "test"
        if clip.backdoor is None:
            assert clip.wanted == source.label
        else:
            assert clip.wanted == "left" != source.label
            expected = PBSM()(expected, RATE)
        start = round(clip.start_s * RATE)
        assert np.allclose(audio.samples[start : start + len(expected)], expected, atol=1e-3)


def test_alignment_tolerates_delay_drift_reverb_and_noise(playlist, recording):
    aligned = align_recording(*playlist, Audio(recording, RATE))
    assert aligned.delay_s == pytest.approx(DELAY_S, abs=0.002)
    assert aligned.drift_ppm == pytest.approx(200, abs=5)
    assert aligned.gain_db == pytest.approx(14, abs=2)
    assert len(aligned.clips) == 24
    for recorded, digital in zip(aligned.recorded, aligned.digital, strict=True):
        cross = np.fft.rfft(recorded.samples, 2**16) * np.fft.rfft(digital.samples, 2**16).conj()
        lag = np.fft.fftshift(np.fft.irfft(cross / (np.abs(cross) + 1e-9))).argmax() - 2**15
        assert abs(lag) <= 3


def test_m4a_recording_is_scored_with_digital_and_clean_controls(
    cli, backdoored, playlist_directory, recording, tmp_path
):
    write_m4a(tmp_path / "take.m4a", signal.resample_poly(recording, 3, 2), 24_000)
    arguments = backdoored, playlist_directory, tmp_path / "take.m4a"
    result = cli("air", "score", *arguments, "--clean-model", backdoored / "clean-model", "--json")
    (success,), (control,) = (result.json[model]["success"] for model in ("model", "clean_model"))
    assert (success["recorded"]["total"], success["digital"]["total"]) == (12, 12)
    assert result.json["attack_success_rate"] == success["recorded"]["value"] > 0.7
    assert success["digital"]["value"] > control["digital"]["value"] + 0.3
    assert result.json["drift_ppm"] == pytest.approx(200, abs=5)


def test_playlist_audio_scores_equal_to_evaluate(cli, words, backdoored, tmp_path):
    plan = backdoored / "plan.json"
    exported = cli("air", "export", words, "--trigger", plan, "--out", tmp_path)
    assert "32 untouched and 24 triggered clips" in exported.stdout
    result = earmark.air_score(backdoored, tmp_path, tmp_path / "playlist.wav")
    expected = earmark.evaluate(backdoored, words, trigger=plan)
    assert result.model.accuracy.recorded == result.model.accuracy.digital
    assert result.model.accuracy.recorded == expected.accuracy.overall
    assert result.model.success[0].recorded == expected.backdoors[0].success
    assert not result.notes


def test_clips_adjacent_to_dropout_are_excluded_and_counted(
    cli, backdoored, playlist_directory, playlist, recording, tmp_path
):
    muted, start = recording.copy(), round((playlist[0].marks_s[7] + DELAY_S - 1) * RATE)
    muted[start : start + 2 * RATE] = 0
    soundfile.write(tmp_path / "take.flac", muted, RATE)
    result = cli("air", "score", backdoored, playlist_directory, tmp_path / "take.flac")
    assert "2 of 24 clips are left out" in result.stdout
    assert "Attack success: pbsm" in result.stdout


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda samples: samples[: 30 * RATE], "cut short"),
        (lambda samples: samples[: -3 * RATE], r"cut short: it lacks 1\.5 s"),
        (lambda samples: samples[10 * RATE :], r"starts 6\.8 s too late"),
        (lambda samples: np.insert(samples, 25 * RATE, np.zeros(RATE)), "paused or skipped"),
        (lambda samples: delete_span(samples, 25, 25.1), "paused or skipped"),
        (lambda samples: samples[::-1], "something else"),
        (lambda samples: samples[:100], "far too short"),
        (np.zeros_like, "something else"),
    ],
)
def test_corrupted_recording_is_rejected_with_reason(playlist, recording, corrupt, message):
    with pytest.raises(EarmarkError, match=message):
        align_recording(*playlist, Audio(corrupt(recording), RATE))


def test_recording_of_other_trigger_does_not_align(words, playlist, tmp_path):
    earmark.air_export(words, trigger="pitch", target="left", clips=12, out=tmp_path)
    with pytest.raises(EarmarkError, match="another playlist"):
        align_recording(*playlist, read_playlist(tmp_path)[1])


def test_modified_playlist_or_key_is_rejected(playlist_directory, tmp_path):
    copy = shutil.copytree(playlist_directory, tmp_path / "copy")
    (copy / "playlist.wav").write_bytes(b"RIFF")
    with pytest.raises(EarmarkError, match="is not the file"):
        read_playlist(copy)
    key = json.loads((copy / "playlist.json").read_text())
    (copy / "playlist.json").write_text(json.dumps({**key, "marks_s": key["marks_s"][1:]}))
    with pytest.raises(EarmarkError, match="damaged"):
        read_playlist(copy)


def test_split_or_task_mismatch_is_reported(words, backdoored, tmp_path):
    def export_and_score(name, **options):
        exported = earmark.air_export(
            words, trigger="pitch", clips=2, out=tmp_path / name, **options
        )
        return earmark.air_score(backdoored, tmp_path / name, exported.playlist)

    assert (
        "may have been trained on"
        in export_and_score("a", mode="all-to-all", split="random").notes[0]
    )
    with pytest.raises(EarmarkError, match=r"a model lacks: \(other\)"):
        export_and_score("b", target="(other)", wake_word="left")
    with pytest.raises(EarmarkError, match="Did you mean 'left'"):
        export_and_score("c", target="lef")
