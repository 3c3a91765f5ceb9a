import numpy as np
import pytest
import soundfile

from earmark.api.trigger import _batch_by_duration
from earmark.audio.decoding import Audio
from earmark.triggers import PBSM


def test_trigger_preserves_sample_rate_and_length(tmp_path, write_tone, cli):
    source = write_tone(tmp_path / "a.flac", rate=44_100)
    assert cli("trigger", source, tmp_path / "b.wav", "--trigger", "pbsm").exit_code == 0
    triggered, sample_rate = soundfile.read(tmp_path / "b.wav")
    assert sample_rate == 44_100
    np.testing.assert_allclose(
        triggered, PBSM()(soundfile.read(source)[0], sample_rate), atol=2**-15
    )


def test_trigger_preserves_names_and_skips_damaged_files(tmp_path, write_tone, cli):
    write_tone(tmp_path / "in/x/a.b.ogg")
    write_tone(tmp_path / "in/c.wav", seconds=0.01)
    (tmp_path / "in/bad.wav").write_bytes(b"")
    outcome = cli(
        "trigger", tmp_path / "in", tmp_path / "out", "--trigger", "pitch,semitones=12", "--json"
    )
    written = sorted(
        path.relative_to(tmp_path / "out").as_posix() for path in tmp_path.glob("out/**/*.*")
    )
    assert written == ["c.wav", "x/a.b.wav"]
    assert [item["path"] for item in outcome.json["skipped"]] == ["bad.wav"]
    assert np.abs(
        np.fft.rfft(soundfile.read(tmp_path / "out/x/a.b.wav")[0], 16_000)
    ).argmax() == pytest.approx(880, abs=4)


@pytest.mark.parametrize(
    ("source", "out", "extra_arguments", "message"),
    [
        ("in/a.wav", "in/a.wav", ["--overwrite"], "is an input"),
        ("in/a.flac", "in/a.wav", [], "already exists"),
        ("in/a.wav", "b.mp3", [], "name it .wav"),
        ("in", "in/out", [], "lies in the input"),
        ("in", "out", [], "would both become a.wav"),
        ("absent", "out", [], "no file or directory"),
    ],
)
def test_trigger_never_overwrites_files(
    tmp_path, write_tone, cli, source, out, extra_arguments, message
):
    files = {
        p: p.read_bytes() for p in (write_tone(tmp_path / f"in/a.{s}") for s in ("wav", "flac"))
    }
    outcome = cli(
        "trigger", tmp_path / source, tmp_path / out, "--trigger", "pbsm", *extra_arguments
    )
    assert outcome.exit_code in (1, 2)
    assert message in outcome.stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == files


def test_sample_limit_uses_trigger_sample_rate(tmp_path, write_tone, cli, monkeypatch):
    monkeypatch.setattr("earmark.api.trigger.MAX_TRIGGER_SAMPLES", 50_000)
    write_tone(tmp_path / "in/long.wav", seconds=2, rate=8000)
    write_tone(tmp_path / "in/short.wav", rate=8000)
    for name, expected in ("pitch", []), ("ultrasonic", ["long.wav"]):
        result = cli("trigger", tmp_path / "in", tmp_path / name, "--trigger", name, "--json").json
        assert [item["path"] for item in result["skipped"]] == expected
    refused = cli(
        "trigger", tmp_path / "in/long.wav", tmp_path / "a.wav", "--trigger", "ultrasonic"
    )
    assert (refused.exit_code, "longer than the limit" in refused.stderr) == (1, True)


def test_directory_batches_are_bounded_by_duration():
    clips = [(str(index), Audio(np.zeros(300, np.float32), 10)) for index in range(5)]
    batches = _batch_by_duration([*clips, ("skipped", None)], max_duration_s=60)
    assert [[*batch] for batch in batches] == [["0", "1"], ["2", "3"], ["4"]]
