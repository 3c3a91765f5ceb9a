"""Studies in subprocesses that are killed or run concurrently."""

import json
import time

import pytest

pytestmark = pytest.mark.slow


def list_entries(directory):
    """Identify the finished entries of a directory by inode, so that a rebuilt one differs."""
    found = (e for e in directory.glob("[0-9a-f]*") if e.is_dir())
    return {(entry.name, entry.stat().st_ino) for entry in found}


def test_repeatedly_killed_study_gives_same_results(
    start_study, reference_record, extract_results, tmp_path
):
    out, cache = tmp_path / "out", tmp_path / "cache"
    kill_conditions = {
        "before any training": (out / "result.json").exists,
        "in a training": lambda: list_entries(cache / "checkpoints"),
        "between victim and twin": lambda: list_entries(cache / "models"),
        "as a run is stored": lambda: any((out / "runs").glob("*")),
        "midway": lambda: len(list_entries(out / "runs")) >= 2,
        "before the reports": lambda: len(list_entries(out / "runs")) == 4,
    }
    models, runs, messages = set(), set(), ""
    for name, condition in kill_conditions.items():
        command = start_study("smoke", "--out", out, cache=cache, directory=tmp_path)
        command.wait_until(condition)
        command.kill()
        assert command.process.returncode == -9, name
        before, models = models, list_entries(cache / "models")
        assert before <= models, name
        assert command.training_count <= len(models - before) + 1, name  # one may have been cut off
        assert runs <= (runs := list_entries(out / "runs")), name
        assert json.loads((out / "result.json").read_bytes())["runs"] == 4
        messages += command.messages.read_text()

    last = start_study("smoke", "--out", out, cache=cache, directory=tmp_path)
    record = last.finish()
    assert "Resuming from a checkpoint" in messages
    assert (record["trained"], record["reused"], last.training_count) == (0, 4, 0)
    assert extract_results(record) == extract_results(reference_record)
    assert {entry.name for entry in (out / "runs").iterdir()} == {name for name, _ in runs}
    assert (out / "report.html").is_file()


def test_two_processes_share_runs_of_one_directory(
    start_study, reference_record, extract_results, tmp_path
):
    paths = {"cache": tmp_path / "cache", "directory": tmp_path}
    alone, pooled = (
        start_study("smoke", "--out", "out", *extra_arguments, **paths)
        for extra_arguments in ((), ("--jobs", 2))
    )
    first, second = alone.finish(), pooled.finish()
    assert first["trained"] + second["trained"] == 4
    assert min(first["trained"], second["trained"]) >= 1
    stored = json.loads((tmp_path / "out" / "result.json").read_bytes())
    assert (
        extract_results(first)
        == extract_results(second)
        == extract_results(stored)
        == extract_results(reference_record)
    )
    assert not (tmp_path / "out" / "earlier").exists()


_FRAGILE = """
import os, time
from dataclasses import dataclass
from pathlib import Path
from earmark.triggers import Trigger

@dataclass(frozen=True, kw_only=True)
class Fragile(Trigger):
    fate: str = ""

    def fit(self, materials):
        if self.fate == "dies":
            os._exit(9)
        while self.fate == "hangs":
            Path("pulse").write_text(str(time.time_ns()))
            time.sleep(0.01)
        return self

    def apply(self, waveforms, sample_rate, seeds):
        return waveforms / 2
"""


def test_dead_worker_fails_one_run_and_workers_exit_with_parent(start_study, write_study, tmp_path):
    (tmp_path / "fragile.py").write_text(_FRAGILE)
    grid = '[grid]\n"trigger.fate" = ["dies", "hangs", "lives"]'
    study = write_study(grid, trigger='trigger = "fragile:Fragile"')
    arguments = study, "--out", "out", "--allow-code", "--jobs", 2
    command = start_study(*arguments, cache=tmp_path / "cache", directory=tmp_path)

    def read_statuses():
        record = tmp_path / "out" / "result.json"
        return record.exists() and [c["status"] for c in json.loads(record.read_bytes())["cells"]]

    command.wait_until(lambda: read_statuses() == ["failed", "pending", "trained"])
    command.wait_until((heartbeat := tmp_path / "pulse").exists)
    command.kill()
    resumed = start_study(
        *arguments, "--set", "trigger.fate=lives", cache=tmp_path, directory=tmp_path
    )
    assert resumed.finish()["reused"] == 1
    heartbeat.unlink()
    time.sleep(0.2)
    assert not heartbeat.exists()
