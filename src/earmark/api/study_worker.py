"""The functions that executors call for each run of a study, in any process."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from earmark.api.run import execute_run
from earmark.cache import get_package_key
from earmark.corpora import Corpus, load_corpus
from earmark.devices import resolve_device
from earmark.errors import EarmarkError
from earmark.evaluation.attack_run import build_training_jobs, train_and_evaluate
from earmark.evaluation.results import RESULT_FILENAME
from earmark.evaluation.run_config import RunConfig
from earmark.files import write_atomically
from earmark.models.storage import save_classifier
from earmark.poisoning.injection import PoisonedData, poison_corpus
from earmark.progress import log_info
from earmark.reports.page import REPORT_FILENAME
from earmark.reports.run import render_run_page
from earmark.studies.executors import JobOutcome
from earmark.studies.planner import RunJob
from earmark.training.trainer import (
    Trainer,
    TrainingJob,
    find_uncached_jobs,
    get_max_concurrency,
    train_concurrently,
)


def execute_job(
    job: RunJob, corpus: Corpus | None, device: str, poison: PoisonedData | None = None
) -> JobOutcome:
    """Execute `job` and return its files. An exception is returned in the outcome, not raised."""
    try:
        with TemporaryDirectory(prefix="earmark-") as name:
            directory = Path(name)
            config, trainer = _prepare_job(job, corpus, device)
            if not config.attack.backdoors:
                _execute_clean_run(config, trainer, directory)
            elif failure := execute_run(config, trainer, directory, poison)[1]:
                raise failure
            files = (file for file in directory.rglob("*") if file.is_file())
            return JobOutcome({f.relative_to(directory).as_posix(): f.read_bytes() for f in files})
    except EarmarkError as error:
        return JobOutcome({}, str(error))
    except Exception as error:  # a user's own code may raise anything
        first_line = str(error).partition("\n")[0].rstrip(".")
        return JobOutcome({}, f"{type(error).__name__}: {first_line}.", traceback.format_exc())


class LookaheadWorker:
    """Executes the first queued job, and trains the next jobs' models concurrently with its own.

    Those jobs then find their models in the cache, under the keys that they would have had alone.
    """

    def __init__(self, device: str) -> None:
        self.device = device
        self.max_concurrency = get_max_concurrency(resolve_device(device))
        self.poisons: dict[str, PoisonedData] = {}
        self.prefetched_keys: set[str] = set()

    @property
    def slot_count(self) -> int:
        """The queue length that it needs: 1 if a victim and its clean model fill the device."""
        return self.max_concurrency if self.max_concurrency > 2 else 1

    def __call__(self, queue: Sequence[tuple[RunJob, Corpus]]) -> JobOutcome:
        job, corpus = queue[0]
        if len(queue) > 1 and job.key not in self.prefetched_keys:
            try:
                self._prefetch_models(queue)
            except Exception as error:  # such as divergence, lack of memory, or a user's code
                # Each job then trains its missing models, so only a job at fault fails.
                log_info(f"Concurrent training stopped ({type(error).__name__}). Retrying by run.")
        return execute_job(job, corpus, self.device, self.poisons.pop(job.key, None))

    def _prefetch_models(self, queue: Sequence[tuple[RunJob, Corpus]]) -> None:
        """Train the uncached models of the first jobs in `queue`, `max_concurrency` at most."""
        group: dict[str, TrainingJob] = {}
        for job, corpus in queue:
            self.prefetched_keys.add(job.key)  # first, so that a job that raises is not tried again
            extended_group = group | self._find_missing_models(job, corpus)
            if len(extended_group) > self.max_concurrency:
                self.prefetched_keys.remove(job.key)
                break
            group = extended_group
        if len(group) > 1:
            train_concurrently([*group.values()])

    def _find_missing_models(self, job: RunJob, corpus: Corpus) -> dict[str, TrainingJob]:
        config, trainer = _prepare_job(job, corpus, self.device)
        if not trainer.supports_concurrency:
            return {}
        if not config.attack.backdoors:
            return find_uncached_jobs([TrainingJob(trainer, config.seed)])
        if job.key not in self.poisons:
            self.poisons[job.key] = poison_corpus(config.attack, trainer, config.seed)
        return find_uncached_jobs(build_training_jobs(trainer, config.seed, self.poisons[job.key]))


def _prepare_job(job: RunJob, corpus: Corpus | None, device: str) -> tuple[RunConfig, Trainer]:
    if job.package_key != get_package_key():
        raise EarmarkError(
            "The worker has other code of Earmark's than the process that started the study. "
            "Install the same version everywhere, and run the study again."
        )
    config = RunConfig.from_options(job.settings)
    corpus = corpus or load_corpus(job.settings["data"], config.data)
    if corpus.digest != job.corpus_digest:
        raise EarmarkError("The corpus changed while the study ran. Run the study again.")
    return config, config.build_trainer(corpus, resolve_device(device))


def _execute_clean_run(config: RunConfig, trainer: Trainer, directory: Path) -> None:
    result, classifier = train_and_evaluate(trainer, config.seed, config.channel)
    save_classifier(classifier, trainer.card, directory)
    result.save(directory / RESULT_FILENAME)
    write_atomically(directory / REPORT_FILENAME, render_run_page(result, directory))
