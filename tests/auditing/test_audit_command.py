import csv
import json
import re
import shutil

import numpy as np
import pytest
import soundfile

import earmark
from earmark.audio.decoding import decode_audio
from earmark.auditing import corpus as auditing_corpus
from earmark.corpora import load_corpus
from earmark.corpora.bundled import unpack_demo_voices, unpack_demo_words
from earmark.errors import EarmarkError
from earmark.models.whisper import WhisperUnavailableError

ATTACK = {"trigger": "pbsm", "target": "left", "count": 20, "classes": "left,no,stop"}


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_poisoned_paths(directory):
    plan = json.loads((directory / "earmark-poison.json").read_text())
    return {clip["path"] for clip in plan["backdoors"][0]["clips"]}


def read_flagged_paths(out):
    return {row["path"] for row in read_rows(out / "clips.csv") if row["flagged"] == "true"}


@pytest.fixture(scope="module")
def poisoned_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audit") / "poisoned"
    earmark.poison(unpack_demo_words(), directory, **ATTACK)
    return directory


def test_audit_flags_explains_and_removes_poison(poisoned_root, cli, tmp_path):
    out = tmp_path / "audit"
    result = cli("audit", poisoned_root, "--out", out, "--no-whisper", "--json")
    assert result.exit_code == 3
    assert result.json["verdict"] == "evidence"
    assert [finding["label"] for finding in result.json["findings"]] == ["left"]
    assert result.json == json.loads((out / "result.json").read_text())

    rows = read_rows(out / "clips.csv")
    assert list(rows[0])[:4] == ["path", "label", "score", "flagged"]
    files = sorted(
        file.relative_to(poisoned_root).as_posix() for file in poisoned_root.rglob("*.wav")
    )
    assert sorted(row["path"] for row in rows) == files
    assert read_flagged_paths(out) == read_poisoned_paths(poisoned_root)

    before, after = load_corpus(poisoned_root), load_corpus(out / "cleaned.csv")
    expected = {
        (poisoned_root / c.path, c.split)
        for c in before.clips
        if c.path not in read_poisoned_paths(poisoned_root)
    }
    assert {((out / c.path).resolve(), c.split) for c in after.clips} == expected

    page = (out / "report.html").read_text()
    assert "7.4 kHz" in page
    assert page.count("<audio") == 4
    (out / "report.html").unlink()
    assert f"Evidence of poison: 20 of {len(files)} clips" in cli("report", out).stdout
    assert (out / "report.html").read_text() == page


def test_audit_reports_that_whisper_is_unavailable(words, cli, tmp_path, monkeypatch):
    def fail_download():
        raise WhisperUnavailableError("There is no network.")

    monkeypatch.setattr(auditing_corpus, "load_whisper_encoder", fail_download)
    result = cli("audit", words, "--out", tmp_path / "audit")
    assert result.exit_code == 0
    assert "No evidence" in result.stdout
    assert "Whisper was skipped: There is no network." in result.stdout
    page = (tmp_path / "audit" / "report.html").read_text()
    assert not re.search(r"\bsafe\b", result.stdout + page)


def test_audit_cannot_check_a_tiny_corpus_and_escapes_labels(write_tone, cli, tmp_path):
    for label in "=1+1", "<b>":
        write_tone(tmp_path / "data" / label / "0.wav")
    (tmp_path / "data" / "<b>" / "broken.wav").write_bytes(b"RIFF")
    result = cli("audit", tmp_path / "data", "--out", tmp_path / "audit", "--json")
    assert (result.exit_code, result.json["verdict"]) == (1, "could-not-check")
    assert [file["path"] for file in result.json["unusable"]] == ["<b>/broken.wav"]
    assert {row["label"] for row in read_rows(tmp_path / "audit" / "clips.csv")} == {"'=1+1", "<b>"}
    assert "<th>&lt;b&gt;</th>" in (tmp_path / "audit" / "report.html").read_text()


def test_audit_uses_trusted_clips_without_listing_them(poisoned_root, words, tmp_path, write_tone):
    result = earmark.audit(poisoned_root, out=tmp_path / "a", trusted=words, whisper=False)
    assert result.trusted_clips == 120
    assert (
        result.clips
        == len(read_rows(tmp_path / "a" / "clips.csv"))
        == len(load_corpus(poisoned_root))
    )
    assert read_flagged_paths(tmp_path / "a") == read_poisoned_paths(poisoned_root)
    write_tone(tmp_path / "other" / "cat" / "0.wav")
    with pytest.raises(EarmarkError, match="none of the corpus's labels"):
        earmark.audit(poisoned_root, out=tmp_path / "b", trusted=tmp_path / "other", whisper=False)


def test_audit_reports_the_time_of_poison_in_a_long_recording(poisoned_root, tmp_path):
    data = shutil.copytree(poisoned_root, tmp_path / "data")
    long_path = data / min(read_poisoned_paths(poisoned_root))
    samples = np.concatenate(
        [np.zeros(9 * 16_000), decode_audio(long_path).samples, np.zeros(16_000)]
    )
    soundfile.write(long_path, samples, 16_000)
    earmark.audit(data, out=tmp_path / "audit", whisper=False)
    (row,) = (
        r for r in read_rows(tmp_path / "audit" / "clips.csv") if data / r["path"] == long_path
    )
    assert row["flagged"] == "true"
    assert 6 < float(row["start"]) <= 9
    assert float(row["end"]) >= 10


@pytest.mark.slow
def test_audit_flags_poison_in_the_speaker_task(tmp_path):
    directory = tmp_path / "poisoned"
    earmark.poison(
        unpack_demo_voices(),
        directory,
        trigger="pbsm",
        target="synthetic-3",
        count=20,
        task="speaker",
    )
    result = earmark.audit(directory, out=tmp_path / "audit", task="speaker")
    assert [finding.label for finding in result.findings] == ["synthetic-3"]
    assert read_flagged_paths(tmp_path / "audit") == read_poisoned_paths(directory)
    clean = earmark.audit(unpack_demo_voices(), out=tmp_path / "clean", task="speaker")
    assert not clean.findings


def test_audit_filter_runs_as_a_defense(tmp_path):
    result = earmark.run(
        unpack_demo_words(), out=tmp_path / "run", defense="audit,whisper=false", epochs=1, **ATTACK
    )
    (defense,) = result.defenses
    assert defense.detection.recall.hits == 20
    assert defense.detection.false_alarms.hits <= 1
