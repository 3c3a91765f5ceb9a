import threading

import pytest
import torch

from earmark import cache
from earmark.api.options import build_trainer
from earmark.devices import use_cpu_threads
from earmark.errors import DivergedError
from earmark.training import concurrent
from earmark.training.loop import TrainingLoop
from earmark.training.trainer import TrainingJob, train_concurrently


@pytest.fixture(autouse=True)
def _use_two_threads_and_isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_CACHE", str(tmp_path / "cache"))
    with use_cpu_threads(2):
        yield


def make_job_pair(words, model="tcresnet", device="cpu", epochs=1):
    trainer = build_trainer(words, model, device, {"epochs": epochs})
    replacements = {
        index: (trainer.corpus.read_audio(0), 3) for index in trainer.train_indices[:20]
    }
    return [TrainingJob(trainer, 4, replacements), TrainingJob(trainer, 4)]


def train_separately(job):
    return job.trainer.train(job.seed, job.replacements)


def assert_same_weights(first, second):
    weights = (trained.classifier.state_dict() for trained in (first, second))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("model", ["tcresnet", "lstm"])
def test_concurrent_training_matches_single_thread_training(words, model):
    state, results = torch.get_rng_state(), train_concurrently(make_job_pair(words, model))
    assert torch.get_num_threads() == 2
    assert torch.equal(torch.get_rng_state(), state)
    assert results[0].history != results[1].history
    cache.clear_entries()
    with use_cpu_threads(1):
        for job, trained in zip(make_job_pair(words, model), results, strict=True):
            assert_same_weights(train_separately(job), trained)


def test_victim_weights_do_not_depend_on_cached_clean_model(words):
    victim_job, clean_job = make_job_pair(words)
    first = train_concurrently([victim_job, clean_job])[0]
    cache.clear_entries()
    assert [
        t.reused for t in train_concurrently([clean_job, TrainingJob(clean_job.trainer, 4)])
    ] == [
        True,
        False,
    ]
    again = train_concurrently([victim_job, clean_job])
    assert [trained.reused for trained in again] == [False, True]
    assert_same_weights(first, again[0])


def test_damaged_cache_entry_is_retrained(words):
    first = train_concurrently(make_job_pair(words))
    for file in cache.get_cache_root().glob("models/*/history.json"):
        file.unlink()
    for old, new in zip(first, train_concurrently(make_job_pair(words)), strict=True):
        assert_same_weights(old, new)


def test_dropout_and_large_networks_disable_cpu_concurrency(words):
    names = ("tcresnet", "lstm", "kwt", "eat", "resnet18")
    is_supported = [build_trainer(words, name, "cpu", {}).supports_concurrency for name in names]
    assert is_supported == [True, True, False, False, False]


def test_divergence_keeps_other_model_cached(words):
    diverging_job = TrainingJob(
        build_trainer(words, "tcresnet", "cpu", {"epochs": 1, "learning_rate": 1e6}), 0
    )
    stable_job = make_job_pair(words)[1]
    with pytest.raises(DivergedError):
        train_concurrently([diverging_job, stable_job])
    assert train_concurrently([stable_job, stable_job])[0].reused


def test_interrupt_stops_all_threads(words, monkeypatch):
    def interrupted(steps, *_):
        yield next(steps)
        raise KeyboardInterrupt

    monkeypatch.setattr(concurrent, "track_progress", interrupted)
    before = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        train_concurrently(make_job_pair(words, epochs=10_000))
    assert threading.active_count() == before


def test_thread_error_propagates_to_caller(words, monkeypatch):
    monkeypatch.setattr(TrainingLoop, "_run_step", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_concurrently(make_job_pair(words))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", ["lstm", "kwt", "resnet18"])
def test_concurrent_gpu_training_matches_separate_training(words, model, monkeypatch):
    results = train_concurrently(make_job_pair(words, model, "cuda", epochs=2))
    cache.clear_entries()
    monkeypatch.setattr(
        "earmark.training.features.has_free_memory", lambda *_: False
    )  # so they stream
    for job, trained in zip(make_job_pair(words, model, "cuda", epochs=2), results, strict=True):
        losses = [epoch.loss for epoch in trained.history]
        assert [epoch.loss for epoch in train_separately(job).history] == pytest.approx(
            losses, rel=0.05
        )
