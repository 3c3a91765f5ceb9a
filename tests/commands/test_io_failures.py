"""Full disks, signals and changed files: a clear message or the right result, and nothing lost."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import soundfile

import earmark
from earmark.corpora import load_corpus

pytestmark = pytest.mark.slow
posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals and resource limits")

OPTIONS = {"trigger": "pbsm", "target": "left", "count": 4, "classes": "left,no"}
RUN = [word for key, value in OPTIONS.items() for word in (f"--{key}", str(value))]
COMMANDS = {"run": [*RUN, "--epochs", "1"], "audit": ["--no-whisper"]}


@pytest.fixture(autouse=True)
def cache(words, tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def take_snapshot(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def run_attack(data, out):
    result = earmark.run(data, epochs=1, out=out, **OPTIONS)
    return result.accuracy, result.backdoors, (out / "model/model.safetensors").read_bytes()


@contextmanager
def limit_file_size(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@posix
@pytest.mark.parametrize("command", COMMANDS)
def test_full_disk_is_reported_and_preserves_results(command, words, tmp_path, cache, cli):
    arguments = [command, words, *COMMANDS[command], "--out", out := tmp_path / "out"]
    with limit_file_size(5000):
        failed = cli(*arguments)
    assert (failed.exit_code, out.exists()) == (1, False)
    assert f"Cannot write to the cache {cache}" in failed.stderr
    assert not list(cache.glob("*/.earmark-partial-*"))

    assert cli(*arguments).exit_code == 0
    before = take_snapshot(out)
    with limit_file_size(5000):
        failed = cli(*arguments, "--overwrite")
    assert f"Cannot write to {out}: File too large. Make room" in failed.stderr
    assert take_snapshot(out) == before

    for kind in {"run": ["models", "features"], "audit": ["descriptions"]}[command]:
        shutil.rmtree(cache / kind)
        with limit_file_size(5000):
            assert "Cannot write to the cache" in cli(*arguments, "--overwrite").stderr, kind


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_interrupted_run_preserves_results(name, words, tmp_path):
    expected, before = run_attack(words, out := tmp_path / "out"), take_snapshot(out)
    command = [sys.executable, "-m", "earmark", "run", words, *RUN, "--out", out, "--overwrite"]
    with subprocess.Popen(
        [*command, "--epochs", "5000"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    ) as process:
        try:
            assert "Training" in process.stderr.readline()
            process.send_signal(getattr(signal, name))
            assert "Traceback" not in process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == {"SIGINT": 130, "SIGKILL": -9}[name]
    assert take_snapshot(out).items() >= before.items()

    earmark.run(words, epochs=1, out=out, overwrite=True, **OPTIONS)
    assert (out / "model/model.safetensors").read_bytes() == expected[-1]
    assert take_snapshot(out).keys() == before.keys()


@pytest.mark.parametrize("damage", ["cut", "changed"])
def test_corrupt_cache_changes_no_result(damage, words, tmp_path, cache):
    def compute_results(out):
        earmark.audit(words, out=out / "audit", whisper=False)
        return run_attack(words, out / "run"), (out / "audit/clips.csv").read_bytes()

    expected = compute_results(tmp_path / "first")
    for file in cache.glob("*/*/*"):
        if file.name != "sizes.json":
            half, content = file.stat().st_size // 2, file.read_bytes()
            file.unlink()
            file.write_bytes(content[:half] + b"7" * (len(content) - half) * (damage == "changed"))
    assert compute_results(tmp_path / "second") == expected


def test_file_edited_in_place_is_decoded_again(words, tmp_path, monkeypatch):
    monkeypatch.setattr("earmark.corpora.store._MIN_FILE_AGE_NS", 0)
    root = shutil.copytree(words, tmp_path / "words")
    corpus = load_corpus(root)
    index = corpus.get_split_indices("train")[0]
    samples, path = corpus.read_audio(index).samples, root / corpus.clips[index].path
    soundfile.write(path, samples, 16_000, format="WAV")
    first, before = run_attack(root, tmp_path / "first"), path.stat()

    soundfile.write(path, samples[::-1], 16_000, format="WAV")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_mtime) == (before.st_size, before.st_mtime)
    second = run_attack(root, tmp_path / "second")
    earmark.cache_clear()
    assert first != second == run_attack(root, tmp_path / "third")


def test_read_only_corpus_is_not_modified(words, tmp_path):
    root = shutil.copytree(words, tmp_path / "words")
    paths = [root, *root.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    before = [path.stat().st_mtime_ns for path in paths]
    try:
        assert earmark.inspect(root).clips == 160
        assert earmark.audit(root, out=tmp_path / "audit", whisper=False).clips == 160
        assert run_attack(root, tmp_path / "run") == run_attack(words, tmp_path / "plain")
        assert [path.stat().st_mtime_ns for path in paths] == before
    finally:
        for path in paths:
            path.chmod(0o755)
