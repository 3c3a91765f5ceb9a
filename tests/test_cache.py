import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from earmark import cache
from earmark.cache import compute_content_key, get_or_build
from earmark.errors import EarmarkError

SIZE = 10_000


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("EARMARK_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("EARMARK_CACHE_GB", raising=False)
    return tmp_path / "cache"


def read_data(directory):
    return (directory / "data").read_bytes()


def fetch_entry(name, *, kind="things", on_build=None, read_data=read_data):
    """Request an entry, check its content, and return whether it had to be built."""
    built = []

    def build(directory):
        built.append((directory / "data").write_text(name * SIZE))
        if on_build:
            on_build()

    assert get_or_build(kind, compute_content_key(name), build, read_data) == name.encode() * SIZE
    return bool(built)


def set_entry_age(root, name, seconds):
    os.utime(root / "things" / compute_content_key(name) / "sizes.json", (1e9 - seconds,) * 2)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda entry: (entry / "data").write_text("a"),
        lambda entry: (entry / "data").write_text("a" * (SIZE - 1) + "b"),
        lambda entry: (entry / "data").unlink(),
        lambda entry: (entry / "sizes.json").write_bytes(b"\xff{"),
        lambda entry: (entry / "sizes.json").unlink(),
    ],
)
def test_get_or_build_rebuilds_corrupt_entry(root, corrupt):
    assert (fetch_entry("a"), fetch_entry("a")) == (True, False)
    corrupt(root / "things" / compute_content_key("a"))
    assert (fetch_entry("a"), fetch_entry("a")) == (True, False)


def test_eviction_removes_least_recently_used_entry(root, monkeypatch):
    monkeypatch.setenv("EARMARK_CACHE_GB", str(3.5 * SIZE / 1e9))
    for name, seconds in ("a", 30), ("b", 20), ("c", 10):
        fetch_entry(name)
        set_entry_age(root, name, seconds)
    assert (fetch_entry("a"), fetch_entry("d")) == (False, True)
    assert cache.measure_usage().bytes["things"] < cache.measure_usage().limit_bytes == 3.5 * SIZE
    assert [fetch_entry(name) for name in "acdb"] == [False, False, False, True]


def test_oversized_entry_evicts_no_other(root, monkeypatch):
    monkeypatch.setenv("EARMARK_CACHE_GB", str(3.5 * SIZE / 1e9))
    assert [fetch_entry(name) for name in ("a", "b", "large", "c")] == [True] * 4
    assert [fetch_entry(name) for name in "abc"] == [False] * 3
    assert not (root / "things" / compute_content_key("large")).exists()


def test_oversized_entry_is_returned_once_and_pinned_kind_is_kept(monkeypatch):
    monkeypatch.setenv("EARMARK_CACHE_GB", "0")
    fetch_entry("a", kind=cache.PINNED_KIND)
    assert [fetch_entry(name) for name in "bcb"] == [True] * 3
    assert not fetch_entry("a", kind=cache.PINNED_KIND)


@pytest.mark.parametrize("text", ["20GB", "-1", "nan", "inf"])
def test_invalid_size_limit_is_rejected(monkeypatch, text):
    monkeypatch.setenv("EARMARK_CACHE_GB", text)
    with pytest.raises(EarmarkError, match=f"EARMARK_CACHE_GB is '{text}'"):
        fetch_entry("a")


def test_clear_keeps_locked_entry():
    assert (fetch_entry("a", on_build=cache.clear_entries), fetch_entry("a")) == (True, False)


def test_entry_evicted_during_read_is_rebuilt():
    clears = [lambda: None, cache.clear_entries]
    fetch_entry("a")
    assert fetch_entry("a", read_data=lambda directory: clears.pop()() or read_data(directory))


def test_concurrent_requests_build_once():
    ready = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        built = pool.map(lambda _: (ready.wait(), fetch_entry("a"))[1], range(4))
    assert sorted(built) == [False, False, False, True]


def test_concurrent_eviction_returns_correct_content(root, monkeypatch):
    monkeypatch.setenv("EARMARK_CACHE_GB", str(2.5 * SIZE / 1e9))
    with ThreadPoolExecutor(4) as pool:
        assert 5 <= sum(pool.map(fetch_entry, "aabcabdeca" * 10)) < 100
    fetch_entry("f")
    assert len(list(root.glob("things/*"))) <= 2


def test_abandoned_temporary_directory_is_removed(root):
    abandoned = root / "things" / f".earmark-partial-0123456789ab-{compute_content_key('b')}"
    abandoned.mkdir(parents=True)
    (abandoned / "data").write_text("half")
    fetch_entry("a")
    assert [entry.name for entry in root.glob("things/*")] == [compute_content_key("a")]


def test_clear_keeps_partial_output_under_cache_root(root):
    (results := root / "out" / ".earmark-partial-0123456789ab").mkdir(parents=True)
    fetch_entry("a")
    cache.clear_entries()
    assert results.exists()


def test_read_only_cache_serves_hits_and_reports_misses(monkeypatch):
    def raise_read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    fetch_entry("a")
    for owner, name in (os, "utime"), (Path, "mkdir"), (Path, "rename"):
        monkeypatch.setattr(owner, name, raise_read_only)
    assert not fetch_entry("a")
    with pytest.raises(EarmarkError, match=r"the cache .*Read-only.*Set EARMARK_CACHE"):
        fetch_entry("b")
    with pytest.raises(EarmarkError, match=r"the cache .*Read-only"):
        cache.clear_entries()


def test_put_entry_replaces_and_delete_entry_removes():
    key = compute_content_key("state")
    for text in "old", "new":
        cache.put_entry(
            "states", key, lambda directory, text=text: (directory / "data").write_text(text)
        )
    assert cache.get_entry("states", key, read_data) == b"new"
    cache.delete_entry("states", key)
    assert cache.get_entry("states", key, read_data) is None


@pytest.mark.parametrize(
    ("name", "changes_key"),
    [
        ("module.py", True),
        ("nested/new.py", True),
        ("data/weights.safetensors", True),
        ("__pycache__/module.pyc", False),
        (".DS_Store", False),
    ],
)
def test_source_tree_hash_covers_all_but_bytecode_and_hidden_files(tmp_path, name, changes_key):
    (tmp_path / "module.py").write_text("x = 1")
    before = cache.hash_source_tree(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("x = 2")
    assert (cache.hash_source_tree(tmp_path) != before) == changes_key


def test_source_tree_hash_depends_on_relative_paths_only(tmp_path):
    (original := tmp_path / "site-packages").mkdir()
    (original / "module.py").write_text("x = 1")
    before = cache.hash_source_tree(original)
    moved = original.rename(tmp_path / ".venv")
    assert cache.hash_source_tree(moved) == before
    (moved / "module.py").rename(moved / "renamed.py")
    assert cache.hash_source_tree(moved) != before


def test_clear_keeps_user_directories_that_resemble_entries(root):
    fetch_entry("a")
    user_files = [
        root / "data" / compute_content_key("b") / name for name in ("sizes.json", "audio.wav")
    ]
    user_files[0].parent.mkdir(parents=True)
    for file in user_files:
        file.write_text('{"width": 3}')
    cache.clear_entries()
    assert sorted(file for file in root.rglob("*") if file.is_file()) == sorted(user_files)
