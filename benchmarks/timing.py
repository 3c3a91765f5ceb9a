"""Shared code of the speed benchmarks: corpora of three sizes, timers and JSON records.

Nothing here imports torch, so that a parent adds nothing to its child's peak memory.
"""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import soundfile

Work = Callable[[], object]
Row = dict[str, Any]

SPEAKER_SEPARATOR = "_nohash_"
_HASH_SETTLING_S = 3  # Earmark hashes newer files again each time, in case they still change
_SPLIT_LISTS = {"validation": "validation_list.txt", "test": "testing_list.txt"}


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options that every speed benchmark has."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="a corpus in Speech Commands' layout")
    parser.add_argument("--only", default="", help="a pattern that the rows' names must hold")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, help="a JSON record, whose other rows are kept")
    return parser


def select_names(names: Iterable[str], pattern: str) -> list[str]:
    """Return the `names` that match the regular expression `pattern`."""
    return [name for name in names if re.search(pattern, name)]


def save_row(out: Path | None, name: str, row: Row) -> None:
    """Print `row`, and add it to the JSON record `out` with the processor and torch version."""
    row = {key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in row.items()}
    print(f"{name}: " + ", ".join(f"{key} {value}" for key, value in row.items()), flush=True)
    if out:
        rows = json.loads(out.read_text()) if out.exists() else {}
        rows[name] = {**row, "machine": f"{_get_processor_name()}, {count_cores()} of its cores"}
        rows[name]["torch"] = version("torch")
        out.parent.mkdir(parents=True, exist_ok=True)
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in rows.items())
        out.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def count_cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if platform.system() == "Linux" else os.cpu_count() or 1


def _get_processor_name() -> str:
    info = Path("/proc/cpuinfo")
    match = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return match[1] if match else platform.machine()


def time_call(work: Work) -> float:
    """Time one call. Work on a GPU must end by waiting for it."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_best_of(works: Sequence[Work], repeats: int = 3) -> list[float]:
    """Run `works` interleaved `repeats` times, and return each one's minimum seconds."""
    rounds = [[time_call(work) for work in works] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds, strict=True)]


class ProcessResult(NamedTuple):
    """An exited process. `peak_gb` includes memory-mapped files, which the system can reclaim."""

    seconds: float
    cpu_seconds: float
    peak_gb: float
    status: int
    output: str
    errors: str


def run_process(command: Sequence[object]) -> ProcessResult:
    """Run a command, and measure it from its start to its exit."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen(
            [str(argument) for argument in command], stdout=output, stderr=errors
        )
        _, status, usage = os.wait4(child.pid, 0)
        elapsed, child.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        output.seek(0), errors.seek(0)
        peak_gb = usage.ru_maxrss * (1 if platform.system() == "Darwin" else 1024) / 1e9
        cpu_s = usage.ru_utime + usage.ru_stime
        return ProcessResult(
            elapsed, cpu_s, peak_gb, child.returncode, output.read(), errors.read()
        )


@contextmanager
def create_workspace(directory: Path | None = None) -> Iterator[Path]:
    """Yield `directory`, or a temporary one, and put Earmark's cache inside it."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (directory or Path(temporary_directory)).resolve()
        os.environ["EARMARK_CACHE"] = str(directory / "cache")
        os.environ["EARMARK_CACHE_GB"] = "100"
        yield directory


def list_clips(data: Path) -> list[Path]:
    """List a corpus's audio files."""
    return sorted(data.resolve().glob(f"*/*{SPEAKER_SEPARATOR}*"))


def sample_corpus(data: Path, directory: Path, count: int, class_count: int | None = None) -> Path:
    """Link a corpus of `count` clips, evenly from its classes, with one in five a test clip."""
    labels = sorted({clip.parent for clip in list_clips(data)})[:class_count]
    clips = {}
    for label in labels:
        files, per_class_count = sorted(label.glob(f"*{SPEAKER_SEPARATOR}*")), count // len(labels)
        for index, file in enumerate(
            files[:: max(1, len(files) // per_class_count)][:per_class_count]
        ):
            clips[f"{label.name}/{file.name}"] = file, {0: "test", 1: "validation"}.get(index % 5)
    return _link_corpus(directory, clips)


def repeat_corpus(data: Path, directory: Path, times: int) -> Path:
    """Link a corpus that has each clip `times` times, under other speakers' names."""
    splits = {
        line.rpartition(".")[0]: split
        for split, name in _SPLIT_LISTS.items()
        for line in (data / name).read_text().split()
    }
    clips = {}
    for file in list_clips(data):
        label = file.parent.name
        for copy in range(times):
            clips[f"{label}/{copy}{file.name}"] = file, splits.get(f"{label}/{file.stem}")
    return _link_corpus(directory, clips)


def convert_to_wav(data: Path, directory: Path) -> Path:
    """Copy a corpus as 16-bit WAV files, which is how Speech Commands is published."""
    if not directory.exists():
        for file in list_clips(data):
            (label := directory / file.parent.name).mkdir(parents=True, exist_ok=True)
            soundfile.write(label / f"{file.stem}.wav", *soundfile.read(file, dtype="int16"))
        for name in _SPLIT_LISTS.values():
            shutil.copyfile(data / name, directory / name)
        time.sleep(_HASH_SETTLING_S)
    return directory


def _link_corpus(directory: Path, clips: dict[str, tuple[Path, str | None]]) -> Path:
    if not directory.exists():
        for name, (file, _) in clips.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).symlink_to(file)
        for split, name in _SPLIT_LISTS.items():
            listed = (f"{path}\n" for path, (_, clip_split) in clips.items() if clip_split == split)
            (directory / name).write_text("".join(listed))
    return directory
