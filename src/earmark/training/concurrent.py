"""Concurrent training loops: one small network saturates neither a GPU nor two cores."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import zip_longest
from queue import SimpleQueue
from threading import Event

import torch

from earmark.errors import DivergedError
from earmark.progress import track_progress
from earmark.training.loop import TrainingLoop, fork_seeded_rng

Failures = dict[TrainingLoop, DivergedError]


def run_loops_concurrently(loops: Sequence[TrainingLoop], description: str) -> Failures:
    """Run `loops` to completion on one device, each with the result that it would have alone.

    On a GPU they enqueue steps round-robin, each on its own stream. On a CPU each has a thread,
    with torch's current intra-op thread count. Threads share torch's default generator, so a
    network with dropout must be the only loop on a CPU.

    Returns:
        The error of each loop that diverged, which does not stop the others.
    """
    failures: Failures = {}
    runs = [_run_until_divergence(loop, failures) for loop in loops]
    is_threaded = len(runs) > 1 and loops[0].classifier.device.type == "cpu"
    remaining_steps = sum(loop.step_count - loop.completed_steps for loop in loops)
    with (
        fork_seeded_rng(0),
        _run_in_threads(runs) if is_threaded else _run_round_robin(runs) as steps,
    ):
        for _ in track_progress(steps, description, remaining_steps):
            pass
    return failures


def _run_until_divergence(loop: TrainingLoop, failures: Failures) -> Iterator[bool]:
    try:
        yield from loop.run_steps()
    except DivergedError as error:
        # Its traceback would keep a CUDA graph alive until a later garbage collection.
        failures[loop] = error.with_traceback(None)


def _run_round_robin(runs: list[Iterator[bool]]) -> AbstractContextManager[Iterator[object]]:
    return nullcontext(
        step for round_steps in zip_longest(*runs) for step in round_steps if step is not None
    )


@contextmanager
def _run_in_threads(runs: list[Iterator[bool]]) -> Iterator[Iterator[object]]:
    """Yield an item for each step of any run. Leaving early, as Ctrl-C does, stops them all."""
    events: SimpleQueue[Future[None] | None] = SimpleQueue()
    stop_event = Event()

    def run_worker(run: Iterator[bool]) -> None:
        for _ in run:
            events.put(None)
            if stop_event.is_set():
                return

    def iterate_steps() -> Iterator[None]:
        for _ in runs:
            while (future := events.get()) is None:
                yield None
            future.result()

    initargs = (torch.get_num_threads(),)
    with ThreadPoolExecutor(
        len(runs), initializer=torch.set_num_threads, initargs=initargs
    ) as pool:
        try:
            for run in runs:
                pool.submit(run_worker, run).add_done_callback(events.put)
            yield iterate_steps()
        finally:
            stop_event.set()
