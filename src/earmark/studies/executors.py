"""The executor interface, and the executors that run a study's jobs on this machine."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import NamedTuple, Protocol

import torch

from earmark.corpora import Corpus
from earmark.errors import UsageError
from earmark.progress import console
from earmark.studies.planner import RunJob


class JobOutcome(NamedTuple):
    """A run's files by relative path; or its error message, with a traceback if unexpected."""

    files: dict[str, bytes]
    error: str | None = None
    traceback: str | None = None


JobFunction = Callable[[RunJob, Corpus | None, str], JobOutcome]
"""Executes a job on a named device. If the corpus is None, it loads that of the job's settings."""


class Executor(Protocol):
    """Executes jobs. It never accesses the study's directory."""

    @property
    def slot_count(self) -> int:
        """The maximum number of unfinished jobs that it accepts."""

    def submit(self, job: RunJob, corpus: Corpus) -> Future[JobOutcome]:
        """Start a job. The future raises only if the job's process was lost."""

    def poll(self) -> None:
        """Do the work that needs the caller's thread. At least one job is unfinished."""

    def close(self) -> None:
        """Stop whatever is still running."""


class InProcessExecutor:
    """Executes one job at a time in this process, with progress bars.

    Args:
        execute_first_job: Takes the queue, and may also prefetch models for its later jobs.
        slot_count: The queue's maximum length.
    """

    def __init__(
        self,
        execute_first_job: Callable[[Sequence[tuple[RunJob, Corpus]]], JobOutcome],
        slot_count: int,
    ) -> None:
        self.execute_first_job, self.slot_count = execute_first_job, slot_count
        self.queue: dict[Future[JobOutcome], tuple[RunJob, Corpus]] = {}

    def submit(self, job: RunJob, corpus: Corpus) -> Future[JobOutcome]:
        future: Future[JobOutcome] = Future()
        self.queue[future] = job, corpus
        return future

    def poll(self) -> None:
        first = next(iter(self.queue))
        first.set_result(self.execute_first_job([*self.queue.values()]))
        del self.queue[first]

    def close(self) -> None:
        """Do nothing: no job outlives `poll`."""


class SubprocessExecutor:
    """Runs several jobs at once, in processes that share this one's cores, GPU and cache.

    Each process has a pool of its own, because a pool fails all its jobs when one process dies.
    """

    def __init__(self, execute_job: JobFunction, device: str, slot_count: int) -> None:
        # A spawned process imports the main script, under a name of its own but with no parent yet.
        is_spawned = multiprocessing.current_process().name != "MainProcess"
        if is_spawned and multiprocessing.parent_process() is None:
            raise UsageError('Put the call of earmark.study under `if __name__ == "__main__":`.')
        self.execute_job, self.device, self.slot_count = execute_job, device, slot_count
        self.latest_futures: dict[ProcessPoolExecutor, Future[JobOutcome]] = {}
        # Workers end when this pipe closes, which it also does if this process is killed.
        self.pipe_reader, self.pipe_writer = multiprocessing.Pipe(duplex=False)

    def submit(self, job: RunJob, corpus: Corpus) -> Future[JobOutcome]:
        for pool in [pool for pool, future in self.latest_futures.items() if future.done()]:
            try:
                return self._submit_to_pool(pool, job)
            except BrokenProcessPool:
                del self.latest_futures[pool]
        thread_count = max(1, torch.get_num_threads() // self.slot_count)
        context = multiprocessing.get_context("spawn")
        return self._submit_to_pool(
            ProcessPoolExecutor(1, context, _initialize_worker, (thread_count, self.pipe_reader)),
            job,
        )

    def poll(self) -> None:
        """Do nothing: jobs run in their own processes."""

    def close(self) -> None:
        if not all(future.done() for future in self.latest_futures.values()):
            self.pipe_writer.close()
        for pool in self.latest_futures:
            pool.shutdown()
        self.pipe_writer.close()
        self.pipe_reader.close()

    def _submit_to_pool(self, pool: ProcessPoolExecutor, job: RunJob) -> Future[JobOutcome]:
        self.latest_futures[pool] = pool.submit(self.execute_job, job, None, self.device)
        return self.latest_futures[pool]


def _initialize_worker(thread_count: int, parent: Connection) -> None:
    def exit_with_parent() -> None:
        parent.poll(None)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(thread_count)
    console.quiet = True
