"""A content-addressed disk cache with least-recently-used (LRU) eviction.

It is safe for concurrent processes, and for processes that are killed. An entry is added or removed
by one atomic rename, is written under its own file lock, and has its checksums verified when read.
"""

import hashlib
import json
import math
import os
import re
import shutil
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import platformdirs

from earmark.errors import UsageError
from earmark.files import (
    LOCK_SUFFIX,
    PARTIAL_PREFIX,
    acquire_file_lock,
    make_partial_path,
    wrap_write_errors,
)
from earmark.progress import log_info
from earmark.records import FrozenModel

BuildFunction = Callable[[Path], object]

DEFAULT_LIMIT_GB = 20
PINNED_KIND = "bundled"  # never evicted: its files are read after `get_or_build` returns

_CHECKSUM_FILE = "sizes.json"  # each file's size and CRC-32; its mtime is the entry's last use
_KEY_PATTERN = re.compile("[0-9a-f]{64}")
_WRITE_ERROR_HINT = "Set EARMARK_CACHE to another directory."

# The bytes that this process may write before it measures the cache again, by (root, limit).
_write_budgets: dict[tuple[Path, int], int] = {}


class CacheUsage(FrozenModel):
    """The cache directory, its size in bytes by entry kind, and the limit on the total."""

    folder: Path
    bytes: dict[str, int]
    limit_bytes: int


class _CacheEntry(NamedTuple):
    last_used_ns: int
    size_bytes: int
    directory: Path


def get_cache_root() -> Path:
    """Return `EARMARK_CACHE`, or else the platform's user cache directory."""
    directory = os.environ.get("EARMARK_CACHE") or platformdirs.user_cache_dir("earmark")
    return Path(directory).expanduser()


def get_limit_bytes() -> int:
    """Return the cache's size limit: `EARMARK_CACHE_GB`, or else `DEFAULT_LIMIT_GB`."""
    text = os.environ.get("EARMARK_CACHE_GB") or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if 0 <= (size := float(text) * 1e9) < math.inf:
            return round(size)
    raise UsageError(f"EARMARK_CACHE_GB is {text!r}. Give a number of gigabytes, such as 0.5.")


def compute_content_key(*parts: object) -> str:
    """Return the SHA-256 of `parts`: bytes-like objects by content, and all others by `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        data = memoryview(part if isinstance(part, bytes | memoryview) else repr(part).encode())
        digest.update(data.nbytes.to_bytes(8))
        digest.update(data)
    return digest.hexdigest()


@cache
def get_package_key() -> str:
    """Return the hash of Earmark's source and bundled data, computed once in each process.

    Every key of a computed result includes it, so any change to the package invalidates it.
    """
    return hash_source_tree(Path(__file__).parent)


def hash_source_tree(directory: Path) -> str:
    """Hash each file's relative path and content. Bytecode and hidden files are excluded."""
    files = {file.relative_to(directory).parts: file for file in _list_files(directory)}
    return compute_content_key(
        *(
            compute_content_key(parts, files[parts].read_bytes())
            for parts in sorted(files)
            if not any(part.startswith((".", "__pycache__")) for part in parts)
        )
    )


def get_class_key(cls: type) -> str | None:
    """Return the hash of the code that defines `cls`: Earmark's, and the user's if it is theirs.

    Returns:
        None for a user's class that has no module file, as in a notebook. It is never cached.
    """
    if is_builtin_class(cls):
        return compute_content_key(get_package_key(), cls.__module__, cls.__qualname__)
    from earmark.source_hash import compute_user_code_key  # it imports torch

    user_key = compute_user_code_key(cls)
    return user_key and compute_content_key(get_package_key(), user_key)


def is_builtin_class(cls: type) -> bool:
    """Return whether `cls` is defined in the `earmark` package."""
    return cls.__module__.startswith("earmark.")


def get_or_build[T](kind: str, key: str, build: BuildFunction, read: Callable[[Path], T]) -> T:
    """Return `read(directory)` for an entry, building it first if it is missing or corrupt.

    If several processes request the same entry, one builds it and the others block.

    Args:
        kind: The entry's category and parent directory, such as `audio`.
        key: `compute_content_key` of every input that the entry depends on.
        build: Writes the entry's files into an empty directory.
        read: Loads or memory-maps the files. The entry may be evicted once it returns.
    """
    if (result := get_entry(kind, key, read)) is not None:
        return result
    with _lock_for_writing(entry := get_cache_root() / kind / key):
        if not _is_intact(entry):  # another process may have built it
            _write_entry(entry, build)
        try:
            return read(entry)
        except Exception:
            _remove_entry(entry)
            raise


def get_entry[T](kind: str, key: str, read: Callable[[Path], T]) -> T | None:
    """Return `read(directory)` for an entry, or None if it is missing or corrupt."""
    entry = get_cache_root() / kind / key
    with suppress(OSError):  # a read-only cache is still readable
        os.utime(entry / _CHECKSUM_FILE)
    if not _is_intact(entry):
        return None
    try:
        return read(entry)
    except Exception:
        if _is_intact(entry):
            raise
        return None  # another process evicted it during the read


def put_entry(kind: str, key: str, build: BuildFunction) -> None:
    """Write an entry, replacing any existing one with the same `kind` and `key`."""
    with _lock_for_writing(entry := get_cache_root() / kind / key):
        _write_entry(entry, build)


def delete_entry(kind: str, key: str) -> None:
    """Delete an entry if it exists and is not locked."""
    if (entry := get_cache_root() / kind / key).exists():
        _try_remove_entry(entry)


def measure_usage() -> CacheUsage:
    """Return the cache's size by entry kind."""
    sizes: Counter[str] = Counter()
    for entry in _list_entries():
        sizes[entry.directory.parent.name] += entry.size_bytes
    bytes_by_kind = dict(sizes.most_common())
    return CacheUsage(folder=get_cache_root(), bytes=bytes_by_kind, limit_bytes=get_limit_bytes())


def clear_entries() -> None:
    """Delete every unlocked entry. Other files under the cache root are kept."""
    with wrap_write_errors(f"the cache {get_cache_root()}", "End any job that is using it."):
        for entry in _list_entries():
            with _lock_entry(entry.directory, wait=False) as is_locked:
                if is_locked:
                    _remove_entry(entry.directory)


def _lock_entry(directory: Path, *, wait: bool) -> AbstractContextManager[bool]:
    """Lock an entry, given its directory or a temporary one. Both names end in the key."""
    return acquire_file_lock(directory.with_name(directory.name[-64:] + LOCK_SUFFIX), wait=wait)


@contextmanager
def _lock_for_writing(entry: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with wrap_write_errors(destination := f"the cache {get_cache_root()}", _WRITE_ERROR_HINT):
            entry.parent.mkdir(parents=True, exist_ok=True)
            if not stack.enter_context(_lock_entry(entry, wait=False)):
                log_info(f"Waiting for another job that is building the same {entry.parent.name}")
                stack.enter_context(_lock_entry(entry, wait=True))
        with wrap_write_errors(destination, _WRITE_ERROR_HINT, disk_full_only=True):
            yield


def _make_temporary_path(entry: Path) -> Path:
    return Path(f"{make_partial_path(entry.parent)}-{entry.name[-64:]}")


def _write_entry(entry: Path, build: BuildFunction) -> None:
    """Build a locked entry, and evict others to stay under the size limit."""
    _evict_entries(0)
    temporary_directory = _make_temporary_path(entry)
    temporary_directory.mkdir()
    try:
        build(temporary_directory)
        (temporary_directory / _CHECKSUM_FILE).write_text(
            json.dumps(_compute_checksums(temporary_directory)), "utf-8"
        )
        _evict_entries(size := _measure_directory(temporary_directory))
        _remove_entry(entry)
        temporary_directory.rename(entry)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
    if size > max(get_limit_bytes(), 1e9):
        log_info(f"{size / 1e9:.1f} GB exceeds the cache limit. Raise EARMARK_CACHE_GB to keep it.")


def _evict_entries(written_bytes: int) -> None:
    """Remove abandoned temporary directories, then the least recently used entries.

    An entry that alone exceeds the limit is removed once unlocked, and evicts no other.
    """
    budget_key = _, limit = get_cache_root(), get_limit_bytes()
    _write_budgets[budget_key] = _write_budgets.get(budget_key, -1) - written_bytes
    if _write_budgets[budget_key] >= 0:
        return
    entries = sorted(_list_entries())
    total_bytes = sum(entry.size_bytes for entry in entries if entry.size_bytes <= limit)
    for _, size, directory in entries:
        is_evictable = max(total_bytes, size) > limit and directory.parent.name != PINNED_KIND
        if (
            (is_evictable or directory.name.startswith(PARTIAL_PREFIX))
            and _try_remove_entry(directory)
            and size <= limit
        ):
            total_bytes -= size
    _write_budgets[budget_key] = min(limit - total_bytes, limit // 100)


def _try_remove_entry(directory: Path) -> bool:
    """Remove an entry unless it is locked or, on Windows, memory-mapped. Return whether it was."""
    with suppress(OSError), _lock_entry(directory, wait=False) as is_locked:
        if is_locked:
            _remove_entry(directory)
        return is_locked
    return False


def _remove_entry(directory: Path) -> None:
    """Remove a locked entry atomically, by renaming it first."""
    with suppress(FileNotFoundError):
        shutil.rmtree(directory.rename(_make_temporary_path(directory)), ignore_errors=True)


def _list_entries() -> list[_CacheEntry]:
    """List entries, and temporary directories with a `last_used_ns` of 0."""
    entries = []
    for directory in get_cache_root().glob("*/*"):
        with suppress(OSError):  # not an entry, or removed concurrently
            if directory.is_symlink():
                continue
            if directory.name.startswith(PARTIAL_PREFIX) and _KEY_PATTERN.fullmatch(
                directory.name[-64:]
            ):
                entries.append(_CacheEntry(0, _measure_directory(directory), directory))
            elif _KEY_PATTERN.fullmatch(directory.name) and _holds_only_listed_files(directory):
                used_ns = (directory / _CHECKSUM_FILE).stat().st_mtime_ns
                entries.append(_CacheEntry(used_ns, _measure_directory(directory), directory))
    return entries


def _holds_only_listed_files(directory: Path) -> bool:
    """Return whether the checksum file lists every file. If not, it may be a user's directory."""
    with suppress(RecursionError, ValueError):
        sizes = json.loads((directory / _CHECKSUM_FILE).read_bytes())
        names = {file.relative_to(directory).as_posix() for file in _list_files(directory)}
        return isinstance(sizes, dict) and names <= {*sizes, _CHECKSUM_FILE}
    return False


def _list_files(directory: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(directory) for name in names]


def _measure_directory(directory: Path) -> int:
    return sum(file.stat().st_size for file in _list_files(directory))


def _compute_checksums(entry: Path) -> dict[str, list[int]]:
    checksums = {}
    for file in _list_files(entry):
        if file.name != _CHECKSUM_FILE:
            size = checksum = 0
            with file.open("rb", buffering=0) as stream:
                while block := stream.read(2**18):
                    size, checksum = size + len(block), zlib.crc32(block, checksum)
            checksums[file.relative_to(entry).as_posix()] = [size, checksum]
    return checksums


def _is_intact(entry: Path) -> bool:
    try:
        return json.loads((entry / _CHECKSUM_FILE).read_bytes()) == _compute_checksums(entry)
    except (OSError, ValueError):
        return False
