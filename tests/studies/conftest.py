import json
import os
import subprocess
import sys
import time

import pytest

_COMMAND = """
import earmark.cli, earmark.training.checkpoints
earmark.training.checkpoints.SAVE_INTERVAL_S = 0.3
if __name__ == "__main__":
    earmark.cli.main()
"""


@pytest.fixture
def write_study(tmp_path, words):
    """Write a study of PBSM on the small corpus, with further lines under its [settings]."""

    def write(text="", *, trigger='trigger = "pbsm"', name="study.toml"):
        head = f"version = 1\n[settings]\ndata = '{words}'\ntarget = \"left\"\nrate = 0.1\n"
        (tmp_path / name).write_text(f"{head}epochs = 1\n{trigger}\n{text}\n", "utf-8")
        return tmp_path / name

    return write


class StudyProcess:
    """`earmark study` in a process of its own, on one thread, with a cache of the test's choice."""

    def __init__(self, *arguments, cache, directory, env=None):
        directory.mkdir(parents=True, exist_ok=True)
        self.output, self.messages = (directory / f"{time.time_ns()}.{n}" for n in ("out", "err"))
        env = {**os.environ, **(env or {}), "EARMARK_CACHE": str(cache), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-c", _COMMAND, "study", *map(str, arguments)]
        with self.output.open("w") as out, self.messages.open("w") as err:
            self.process = subprocess.Popen(
                [*command, "--device", "cpu", "--json"],
                stdout=out,
                stderr=err,
                env=env,
                cwd=directory,
            )

    def wait_until(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert self.process.poll() is None, self.messages.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def finish(self):
        assert self.process.wait(600) == 0, self.messages.read_text() + self.output.read_text()
        return json.loads(self.output.read_text())

    @property
    def training_count(self):
        return self.messages.read_text().count("Training the ")


@pytest.fixture(scope="session")
def start_study():
    """Start a `StudyProcess`. None outlives the tests."""
    started = []

    def start_process(*arguments, **paths):
        started.append(StudyProcess(*arguments, **paths))
        return started[-1]

    yield start_process
    for command in started:
        command.kill()


@pytest.fixture(scope="session")
def extract_results():
    """Reduce a study's JSON to what must be equal wherever and however it was run."""

    def strip_volatile_fields(value):
        if isinstance(value, dict):
            return {
                k: strip_volatile_fields(v)
                for k, v in value.items()
                if k not in ("environment", "seconds")
            }
        return [*map(strip_volatile_fields, value)] if isinstance(value, list) else value

    return lambda record: [
        (c["at"], c["folder"], strip_volatile_fields(c["result"])) for c in record["cells"]
    ]


@pytest.fixture(scope="session")
def reference_record(start_study, tmp_path_factory):
    """The JSON of `smoke`, run by the local engine with nothing in its way."""
    home = tmp_path_factory.mktemp("unbroken")
    command = start_study("smoke", "--out", "out", cache=home / "cache", directory=home)
    record = command.finish()
    assert (record["runs"], record["trained"], command.training_count) == (4, 4, 6)
    return record
