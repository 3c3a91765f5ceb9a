from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from earmark.studies.ray_executor import RetriedTask

exceptions = pytest.importorskip("ray.exceptions")

KILLED = exceptions.OutOfMemoryError("killed")
RAISED = exceptions.RayTaskError("work", "traceback", ValueError())


@pytest.mark.parametrize(
    ("outcomes", "expected_attempts"),
    [(["done"], 1), ([KILLED, KILLED, "done"], 3), ([KILLED] * 9, 3), ([RAISED, "done"], 1)],
)
def test_lost_task_is_retried_up_to_max_retries(outcomes, expected_attempts):
    attempts = []

    def submit():
        attempts.append(attempt := Future())
        return SimpleNamespace(future=lambda: attempt)

    task = RetriedTask(submit, max_retries=2)
    for outcome in outcomes[:expected_attempts]:
        task.poll()
        assert not task.future.done()
        (attempts[-1].set_result if outcome == "done" else attempts[-1].set_exception)(outcome)
        task.poll()
    assert len(attempts) == expected_attempts
    assert (task.future.exception(0) or task.future.result()) == outcome
