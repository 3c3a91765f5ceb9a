import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import settings
from typer.testing import CliRunner

import earmark
from earmark.audio.batching import stack_windows
from earmark.cli import app
from earmark.corpora import load_corpus
from earmark.corpora.bundled import unpack_demo_words

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

SLOWEST_FILES = {
    "test_docs.py",
    "test_run.py",
    "test_scan.py",
    "test_simulated_device.py",
    "test_wheel.py",
}


def pytest_collection_modifyitems(items):
    """Schedule the slowest files first, to balance the load across xdist workers."""
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EARMARK_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def words(tmp_path_factory):
    """Four synthetic words by 40 voices, in Speech Commands' layout: 28, 4 and 8 voices."""
    root = tmp_path_factory.mktemp("corpora") / "words"
    labels = ("left", "no", "stop", "yes")
    file_names = [
        {file.name for file in (unpack_demo_words() / label).iterdir()} for label in labels
    ]
    split_lists = {"testing_list.txt": [], "validation_list.txt": []}
    for index, name in enumerate(sorted(set.intersection(*file_names))[:40]):
        for label in labels:
            (root / label).mkdir(parents=True, exist_ok=True)
            shutil.copy(unpack_demo_words() / label / name, root / label)
            if index % 5 == 0:
                split_lists["testing_list.txt"].append(f"{label}/{name}\n")
            elif index % 10 == 1:
                split_lists["validation_list.txt"].append(f"{label}/{name}\n")
    for name, lines in split_lists.items():
        (root / name).write_text("".join(lines))
    return root


@pytest.fixture(scope="session")
def speech(words) -> torch.Tensor:
    """Eight one-second clips of synthetic speech at 16 kHz."""
    return stack_windows(load_corpus(words).get_audio_sequence(range(0, 160, 20)), 16_000, 1.0)


@pytest.fixture(scope="session")
def backdoored(words, tmp_path_factory):
    """The output directory of a small PBSM run with an effective backdoor and the target `left`."""
    output_directory = tmp_path_factory.mktemp("runs") / "pbsm"
    earmark.run(words, trigger="pbsm", target="left", rate=0.2, epochs=20, out=output_directory)
    return output_directory


@pytest.fixture(scope="session")
def real_speech(tmp_path_factory):
    """Unpack `<name>.tar.gz` from the directory that EARMARK_SPEECH names, or skip the test."""
    directories = {}

    def unpack(name):
        archive = Path(os.environ.get("EARMARK_SPEECH", "")) / f"{name}.tar.gz"
        if not archive.is_file():
            pytest.skip(f"needs real speech: set EARMARK_SPEECH to a directory with {archive.name}")
        if name not in directories:
            with tarfile.open(archive) as tar:
                tar.extractall(directory := tmp_path_factory.mktemp(name), filter="data")
            (directories[name],) = directory.iterdir()
        return directories[name]

    return unpack


@pytest.fixture
def cli():
    """Run the command line in this process. With --json, the result's `json` is its output."""

    def invoke(*arguments):
        result = CliRunner().invoke(
            app, [str(argument) for argument in arguments], catch_exceptions=False
        )
        result.json = json.loads(result.stdout) if "--json" in arguments and result.stdout else None
        return result

    return invoke


@pytest.fixture
def write_tone():
    """Write a sine to a path, creating its parent directories."""

    def write(path, hz=440.0, seconds=0.25, rate=16_000, **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        tone = 0.5 * np.sin(2 * np.pi * hz * np.arange(round(seconds * rate)) / rate)
        soundfile.write(path, tone, rate, **options)
        return path

    return write
