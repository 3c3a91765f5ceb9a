"""Submitting a study's runs to an executor, and storing each as it finishes."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing

from earmark.progress import log_info
from earmark.studies.executors import Executor, JobOutcome
from earmark.studies.planner import GridPoint
from earmark.studies.result_store import ResultStore
from earmark.studies.run_tracker import RunTracker

_POLL_INTERVAL_S = 0.5
_SAVE_INTERVAL_FACTOR = 20  # saving a large record takes no more than a twentieth of the time


class Scheduler:
    """Drives every pending run to success or failure, in this process or another."""

    def __init__(self, tracker: RunTracker, store: ResultStore) -> None:
        self.tracker, self.store = tracker, store
        self.pending = tracker.list_pending()
        self.running: dict[Future[JobOutcome], tuple[GridPoint, ExitStack]] = {}
        self.trained_clean_models: set[str] = set()
        self.has_unsaved_changes, self.next_save_time = True, 0.0

    def run_pending(self, start_executor: Callable[[], Executor]) -> None:
        """Execute the pending runs. The executor is started only if there are any."""
        if not self.pending:
            return
        with ExitStack() as stack:
            stack.callback(self._release_locks)
            log_info(f"Runs to do: {len(self.pending):,}. With --dry-run, their time is estimated.")
            executor = stack.enter_context(closing(start_executor()))
            has_logged_wait = False
            while self.pending or self.running:
                self._save_record_if_due()
                while len(self.running) < executor.slot_count and (
                    locked_run := self._lock_next_run()
                ):
                    self._start_run(executor, *locked_run)
                if self.running:
                    executor.poll()
                    for future in wait(self.running, _POLL_INTERVAL_S, FIRST_COMPLETED).done:
                        self._finish_run(future)
                elif self.pending:
                    if not has_logged_wait:
                        log_info("Waiting for runs that another process is working on.")
                    has_logged_wait = True
                    time.sleep(_POLL_INTERVAL_S)

    def _lock_next_run(self) -> tuple[GridPoint, ExitStack] | None:
        """Lock the next run, preferring one whose clean model is not already in training."""
        in_training = {
            point.clean_model_key for point, _ in self.running.values()
        } - self.trained_clean_models
        for point in sorted(self.pending, key=lambda point: point.clean_model_key in in_training):
            with ExitStack() as lock:
                if lock.enter_context(self.store.try_lock_run(point.job.key)):
                    self.pending.remove(point)
                    if not self.tracker.check_finished(point):
                        return point, lock.pop_all()
        return None

    def _start_run(self, executor: Executor, point: GridPoint, lock: ExitStack) -> None:
        run_count = self.tracker.distinct_run_count
        log_info(f"Run {run_count - len(self.pending)} of {run_count}: {point.name}")
        with lock:
            future = executor.submit(point.job, point.trainer.corpus)
            self.running[future] = point, lock.pop_all()

    def _finish_run(self, future: Future[JobOutcome]) -> None:
        point, lock = self.running[future]
        key = point.job.key
        if (exception := future.exception()) is None:
            files, error, traceback = future.result()
        else:
            error = (
                f"Its process was lost ({type(exception).__name__}), perhaps for lack of memory."
            )
            files, traceback = {}, str(exception)
        if error is None and (changed_input := point.find_changed_input()):
            error = f"{changed_input} changed while the study ran. Run the study again."
        if error is None:
            self.store.save_run(key, files)
            self.tracker.mark_trained(point)
            self.trained_clean_models.add(point.clean_model_key)
        else:
            error += f" See {self.store.save_traceback(key, traceback)}." if traceback else ""
            self.tracker.mark_failed(point, error)
            log_info(f"Failed: {point.name}. {error}")
        self.running.pop(future)
        lock.close()
        self.has_unsaved_changes = True

    def _release_locks(self) -> None:
        for _, lock in self.running.values():
            lock.close()

    def _save_record_if_due(self) -> None:
        if self.has_unsaved_changes and (start := time.monotonic()) >= self.next_save_time:
            with self.store.lock_reports():
                self.store.save_record(self.tracker.build_record())
            self.has_unsaved_changes = False
            self.next_save_time = start + _SAVE_INTERVAL_FACTOR * (time.monotonic() - start)
