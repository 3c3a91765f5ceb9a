"""Executing studies, at the smallest size."""

import importlib
import json
import shutil
import sys

import pytest
import torch

import earmark
from earmark.errors import EarmarkError
from earmark.evaluation.results import RunResult, TrainResult
from earmark.studies.parser import read_study
from earmark.studies.planner import plan_study
from earmark.studies.results import StudyResult

_USER_TRIGGER = """
import os
from dataclasses import dataclass
from earmark.triggers import Trigger
from own_loudness import GAIN

@dataclass(frozen=True, kw_only=True)
class Fade(Trigger):
    fragile: bool = False
    file: str = ""

    def apply(self, waveforms, sample_rate, seeds):
        if self.fragile and os.environ.get("BROKEN"):
            raise RuntimeError("out of order")
        return waveforms * GAIN
"""


@pytest.fixture(autouse=True)
def _no_pages(monkeypatch):
    """Plots take most of a tiny run's time."""
    for module in "run", "study_worker":
        monkeypatch.setattr(f"earmark.api.{module}.render_run_page", lambda *_: "")


@pytest.fixture
def write_user_trigger(tmp_path, monkeypatch):
    """Write a user's trigger, and forget it as a new process would."""

    def write(gain):
        (tmp_path / "own_fade.py").write_text(_USER_TRIGGER)
        (tmp_path / "own_loudness.py").write_text(f"GAIN = {gain}")
        for name in "own_fade", "own_loudness":
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write(0.5)
    return write


def get_status_counts(record):
    return record.trained, record.reused, record.failed


def test_study_matches_run_and_reuses_results(write_study, words, tmp_path, cli):
    study = write_study('[grid]\ntrigger = ["pbsm", "none"]\n"trigger.semitones" = [3]')
    first = cli("study", study, "--out", out := tmp_path / "out", "--json").json
    assert [first[key] for key in ("runs", "trained", "reused", "failed")] == [2, 2, 0, 0]
    attacked, clean = StudyResult.load(out / "result.json").cells
    settings = {"target": "left", "rate": 0.1, "epochs": 1}
    alone = earmark.run(words, trigger="pbsm,semitones=3", out=tmp_path / "run", **settings)
    assert attacked.result == alone.replace(environment=attacked.result.environment)
    assert (type(attacked.result), type(clean.result)) == (RunResult, TrainResult)
    assert clean.result.accuracy == alone.twin_accuracy
    assert str(words.parent) not in (out / "result.json").read_text()

    assert get_status_counts(earmark.study(study, out=out)) == (0, 2, 0)
    (out / attacked.folder / "result.json").write_text("{")
    assert get_status_counts(earmark.study(study, out=out)) == (1, 1, 0)


def test_failed_run_is_recorded_and_retried(
    write_user_trigger, write_study, tmp_path, monkeypatch, cli
):
    study = write_study(
        "[grid]\ntrigger.fragile = [true, false]", trigger='trigger="own_fade:Fade"'
    )
    monkeypatch.setenv("BROKEN", "1")
    outcome = cli("study", study, "--out", out := tmp_path / "out", "--allow-code", "--json")
    assert [cell["status"] for cell in outcome.json["cells"]] == ["failed", "trained"]
    assert outcome.exit_code == 1
    assert "RuntimeError: out of order" in outcome.json["cells"][0]["error"]
    assert "own_fade.py" in next(out.glob("runs/*.log")).read_text()
    monkeypatch.delenv("BROKEN")
    assert get_status_counts(earmark.study(study, out=out, allow_code=True)) == (1, 1, 0)
    assert not list(out.glob("runs/*.log"))


def test_study_refuses_to_replace_an_edited_table(write_study, tmp_path):
    earmark.study(write_study(), out=(output_directory := tmp_path / "out"))
    (output_directory / "table.tex").write_text("edited")
    with pytest.raises(EarmarkError, match=r"table\.tex is in the way"):
        earmark.study(write_study(), out=output_directory, seed=1)
    assert (output_directory / "table.tex").read_text() == "edited"
    assert len([*(output_directory / "runs").iterdir()]) == 1


def test_changed_input_reruns_and_archives_results(
    write_user_trigger, write_study, words, tmp_path
):
    corpus, out = shutil.copytree(words, tmp_path / "words"), tmp_path / "out"

    def run_study():
        study = write_study(trigger='trigger = "own_fade:Fade"')
        return earmark.study(study, out=out, data=corpus, allow_code=True)

    first = run_study()
    (out / "notes.txt").write_text("mine")
    write_user_trigger(0.0)
    edited = run_study()
    assert edited.trained == 1
    assert edited.cells[0].result.training.history != first.cells[0].result.training.history
    (earlier,) = (out / "earlier").iterdir()
    (archived_cell,) = StudyResult.load(earlier / "result.json").cells
    assert RunResult.load(earlier / archived_cell.folder / "result.json") == first.cells[0].result
    assert (earlier / "report.html").is_file()
    assert (out / "notes.txt").is_file()

    write_user_trigger(0.5)
    assert get_status_counts(run_study()) == (0, 1, 0)
    shutil.copy(*sorted((corpus / "no").iterdir())[:2])
    assert get_status_counts(run_study()) == (1, 0, 0)


def test_file_named_by_setting_is_part_of_run_key(write_user_trigger, write_study, tmp_path):
    study = write_study(f"'trigger.file' = '{tmp_path}/gain'", trigger='trigger = "own_fade:Fade"')

    def compute_key(text):
        (tmp_path / "gain").write_text(text)
        return plan_study(read_study(study, allow_code=True), torch.device("cpu"))[0].job.key

    assert compute_key("1") == compute_key("1") != compute_key("2")


def test_input_changed_during_run_fails_it(write_user_trigger, write_study, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "earmark.api.run.render_run_page", lambda *_: write_user_trigger(0.25) or ""
    )
    study = write_study(trigger='trigger = "own_fade:Fade"')
    (cell,) = earmark.study(study, out=tmp_path / "out", allow_code=True).cells
    assert "changed while the study ran" in cell.error


def test_dry_run_writes_nothing_and_counts_clean_model_once(
    write_study, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(
        "earmark.studies.time_estimate._measure_mean_s", lambda step: [step(), 1.0][1]
    )
    arguments = "study", write_study(), "--dry-run", "--out", tmp_path / "out", "--device", "cpu"
    record = cli(*arguments, "--set", "epochs=[100]", "--rate", 0.1, "--rate", 0.2, "--json").json
    steps = 100 * 128 // 16
    first, second = (cell["estimated_s"] for cell in record["cells"])
    assert (first, second) == (pytest.approx(2 * steps, rel=0.05), pytest.approx(steps, rel=0.05))
    assert "1 in the grid, 1 to run, about" in cli(*arguments).stdout
    assert not (tmp_path / "out").exists()


def test_study_writes_only_into_its_own_directory(write_study, words, tmp_path):
    (tmp_path / "result.json").write_text(json.dumps({"format": "earmark-run"}))
    (tmp_path / ".earmark-locks").mkdir()
    with pytest.raises(EarmarkError, match="holds other results or files"):
        earmark.study(write_study(), out=tmp_path)
    with pytest.raises(EarmarkError, match="lies in the input"):
        earmark.study(write_study(), out=words / "out")

    cases = '[grid."../../a"]\n"../../../b" = { seed = 1 }'
    earmark.study(write_study(cases), out=tmp_path / "deep" / "er" / "out")
    assert {e.name for e in tmp_path.glob("[!.]*")} == {"deep", "result.json", "study.toml"}
    assert [*(tmp_path / "deep").glob("*/*")] == [tmp_path / "deep" / "er" / "out"]
