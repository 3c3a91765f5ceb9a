"""Concurrent training across runs, as on a GPU, tested on the CPU."""

import pytest

import earmark
from earmark import cache
from earmark.api import study_worker
from earmark.devices import use_cpu_threads
from earmark.training import trainer

_GRID = '[grid]\n"trigger.semitones" = [2, 3, 4, 5]'


@pytest.fixture(autouse=True)
def groups(tmp_path, monkeypatch):
    """Record the size of each concurrently trained group of models, three at most."""
    monkeypatch.setenv("EARMARK_CACHE", str(tmp_path / "cache"))
    for module in "run", "study_worker":
        monkeypatch.setattr(f"earmark.api.{module}.render_run_page", lambda *_: "")
    monkeypatch.setattr("earmark.api.study.write_study_reports", lambda *_, **__: None)
    monkeypatch.setattr(trainer, "_MAX_CPU_CONCURRENCY", 3)
    sizes, fit = [], trainer.run_loops_concurrently

    def record_group_size(loops, description):
        sizes.append(len(loops))
        return fit(loops, description)

    monkeypatch.setattr(trainer, "run_loops_concurrently", record_group_size)
    with use_cpu_threads(2):
        yield sizes


@pytest.mark.slow
def test_lookahead_fills_groups_and_preserves_results_after_interrupt(
    write_study, groups, extract_results, tmp_path, monkeypatch
):
    def run_study(out):
        return earmark.study(write_study(_GRID), out=tmp_path / out, device="cpu")

    def interrupt_second_run(job, *rest, execute_job=study_worker.execute_job):
        if "semitones=3" in str(job.settings):
            raise KeyboardInterrupt
        return execute_job(job, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(study_worker, "execute_job", interrupt_second_run)
        with pytest.raises(KeyboardInterrupt):
            run_study("grouped")
    assert groups == [3]  # two victims and their twin
    grouped = run_study("grouped")
    assert (groups, grouped.reused, grouped.trained) == ([3, 2], 1, 3)

    cache.clear_entries()
    groups.clear()
    monkeypatch.setattr(trainer, "_MAX_CPU_CONCURRENCY", 2)
    paired = run_study("paired")
    assert groups == [2, 1, 1, 1]
    assert extract_results(grouped.model_dump()) == extract_results(paired.model_dump())


def test_diverged_model_fails_only_its_own_run(write_study, groups, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_MAX_CPU_CONCURRENCY", 4)
    study = write_study("[grid]\nlearning_rate = [1e6, 0.01]")
    record = earmark.study(study, out=tmp_path / "out", device="cpu")
    assert [cell.status for cell in record.cells] == ["failed", "trained"]
    assert "diverged" in record.cells[0].error
    assert groups == [4, 2]


def test_failed_prefetch_is_logged_and_fails_no_run(write_study, tmp_path, monkeypatch):
    def raise_memory_error(jobs):
        raise MemoryError

    messages = []
    monkeypatch.setattr(study_worker, "train_concurrently", raise_memory_error)
    monkeypatch.setattr(study_worker, "log_info", messages.append)
    study = write_study("[grid]\nseed = [0, 1]", trigger='trigger = "none"')
    assert earmark.study(study, out=tmp_path / "out", device="cpu").trained == 2
    assert messages == ["Concurrent training stopped (MemoryError). Retrying by run."]
