"""Writing results atomically, and never over a user's input or earlier results."""

import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path

import filelock

from earmark.errors import EarmarkError
from earmark.output_files import (
    FILE_LIST,
    find_stale_files,
    find_written_files,
    format_file_list,
    hash_files,
    match_patterns,
)

PathLike = str | os.PathLike[str]

PARTIAL_PREFIX = ".earmark-partial-"
LOCK_SUFFIX = ".lock"

_DEFAULT_WRITE_HINT = "Write to another place."
_open_output: ContextVar[tuple[Path, list[Path]] | None] = ContextVar("output", default=None)


class StorageError(EarmarkError, OSError):
    """A disk is full, or a path is not writable."""


def is_disk_full(error: Exception) -> bool:
    """Whether an error says that a disk or a quota has no free space."""
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def wrap_write_errors(
    destination: object, hint: str = _DEFAULT_WRITE_HINT, *, disk_full_only: bool = False
) -> Iterator[None]:
    """Explain an `OSError` in the block as a failure to write to `destination`.

    Args:
        destination: As the user knows it.
        hint: What they can do about it.
        disk_full_only: Explain only a full disk, since the block also reads other files.
    """
    try:
        yield
    except OSError as error:
        is_full = is_disk_full(error)
        if isinstance(error, StorageError) or (disk_full_only and not is_full):
            raise
        hint = f"Make room, or {hint[0].lower()}{hint[1:]}" if is_full else hint
        storage_error = StorageError(
            f"Cannot write to {destination}: {error.strerror or error}. {hint}"
        )
        storage_error.errno = error.errno
        raise storage_error from None


@contextmanager
def acquire_file_lock(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold a lock against other processes and threads. It ends with its process, even if killed.

    Args:
        path: The lock's own file, which is removed afterwards.
        wait: Whether to wait for another holder. If not, the block is told whether it has the lock.
    """
    lock = filelock.FileLock(path, blocking=wait)
    with suppress(filelock.Timeout):
        lock.acquire()
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            with suppress(OSError):  # Windows keeps an open file, and filelock removes it there
                path.unlink()
            lock.release()


def make_partial_path(directory: Path) -> Path:
    """Return a fresh hidden name in `directory` for something that is still being written."""
    return directory / f"{PARTIAL_PREFIX}{secrets.token_hex(6)}"


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write a file so that a reader sees the old content or the new, never a part."""
    partial = make_partial_path(path.parent)
    # The owner of a temporary directory reports failures under the destination's name.
    is_temporary = PARTIAL_PREFIX in os.fspath(path)
    with nullcontext() if is_temporary else wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def check_input_file(path: Path, max_bytes: int) -> int:
    """Return a file's size, refusing one past a limit, and a pipe or device, which has no end."""
    if not path.is_file():
        raise EarmarkError(f"Cannot read {path}: there is no such file.")
    if (size := path.stat().st_size) > max_bytes:
        raise EarmarkError(f"{path} has {size:,} bytes, which is past the limit of {max_bytes:,}.")
    return size


def check_output_file(
    path: Path, *, inputs: Iterable[PathLike | None] = (), overwrite: bool = False
) -> None:
    """Refuse to write a file over an input, or over another file unless asked to."""
    if not os.path.lexists(path):
        return
    if path.exists() and any(i and Path(i).exists() and path.samefile(i) for i in inputs):
        raise EarmarkError(f"{path} is an input. Write the output to another file.")
    if path.is_dir():
        raise EarmarkError(f"{path} is a directory. Name a file to write.")
    if not overwrite:
        raise EarmarkError(f"{path} already exists. Name another file, or pass --overwrite.")


@contextmanager
def open_output_directory(
    directory: PathLike,
    *,
    inputs: Iterable[PathLike | None] = (),
    overwrite: bool | None = None,
    patterns: Collection[str] = (),
) -> Iterator[Path]:
    """Yield a temporary directory whose content moves into `directory` if the block succeeds.

    Enter it before the work starts, so that a refusal comes at once.

    Args:
        directory: The output directory. Without `overwrite` it must be missing or empty.
        inputs: Files and directories being read. They are never written into, replaced or
            deleted, nor are those that the block names through `add_inputs`.
        overwrite: Whether the earlier results that this output supersedes are deleted. Other files
            always stay. None for a command without the option, whose files are not listed.
        patterns: The paths that the block may write: see `earmark.output_files`.
    """
    directory = Path(directory)
    input_paths = _resolve_inputs(directory, (Path(item) for item in inputs if item))
    if directory.exists() and not directory.is_dir():
        raise EarmarkError(f"{directory} is a file. Name a directory for the results.")
    if overwrite:
        check_replaceable(directory, patterns, input_paths)
    elif entries := list_entries(directory):
        hint = "" if overwrite is None else ", or pass --overwrite"
        raise EarmarkError(
            f"The output directory {directory} already holds other results or files "
            f"({', '.join(entries[:3])}{', ...' if entries[3:] else ''}). "
            f"Name a new directory{hint}."
        )

    token = _open_output.set((directory, input_paths))
    try:
        with (
            _open_temporary_directory(directory) as temporary_directory,
            wrap_write_errors(directory, disk_full_only=True),
        ):
            yield temporary_directory
    finally:
        _open_output.reset(token)
    _commit_output(temporary_directory, directory, input_paths, patterns, overwrite=overwrite)


def check_replaceable(
    directory: Path, patterns: Iterable[str], inputs: Iterable[Path] = ()
) -> None:
    """Raise unless all that exists at `patterns` is Earmark's unchanged output, and no input."""
    replaceable = _exclude_inputs(directory, find_written_files(directory), inputs)
    for pattern in patterns:
        conflicts = [
            name for name in match_patterns(directory, [pattern]) if name not in replaceable
        ]
        for parent in Path(pattern).parents[:-1]:
            if os.path.lexists(directory / parent) and not _is_directory(directory / parent):
                conflicts.append(parent.as_posix())
        if conflicts:
            raise EarmarkError(
                f"{_describe_conflict(directory / conflicts[-1])} Move it, or name another output "
                "directory."
            )


def replace_written_files(directory: Path, contents: Mapping[str, bytes | str | None]) -> None:
    """Write files by relative path, or delete those whose content is None, and update the list.

    Raises:
        EarmarkError: A path holds anything but Earmark's unchanged output. Nothing is written.
    """
    if not contents:
        return
    check_replaceable(directory, contents)
    written = find_written_files(directory)
    with wrap_write_errors(directory):
        # In this order, every file that exists is listed, even if the process is killed.
        for name in contents.keys() & written.keys():
            (directory / name).unlink()
            del written[name]
        encoded = {
            name: content.encode() if isinstance(content, str) else content
            for name, content in contents.items()
            if content is not None
        }
        written |= {name: hashlib.sha256(data).hexdigest() for name, data in encoded.items()}
        write_atomically(directory / FILE_LIST, format_file_list(written))
    for name, data in encoded.items():
        write_atomically(directory / name, data)


def add_inputs(paths: Iterable[Path]) -> None:
    """Tell an active `open_output_directory` of inputs found later, as in a manifest."""
    if output := _open_output.get():
        directory, input_paths = output
        input_paths += _resolve_inputs(directory, paths)


def _resolve_inputs(directory: Path, inputs: Iterable[Path]) -> list[Path]:
    """Resolve inputs, refusing one that holds the output directory."""
    input_paths, real = (
        [Path(os.path.realpath(item)) for item in inputs],
        os.path.realpath(directory),
    )
    for source in input_paths:
        if Path(real).is_relative_to(source):
            raise EarmarkError(f"The output directory {directory} lies in the input {source}.")
    return input_paths


@contextmanager
def _open_temporary_directory(directory: Path) -> Iterator[Path]:
    """Yield a new hidden directory that a failure removes, or after a kill the next command."""
    created = [parent for parent in (directory, *directory.parents) if not parent.exists()]
    temporary_directory = make_partial_path(directory)
    try:
        with ExitStack() as stack:
            with wrap_write_errors(directory):
                directory.mkdir(parents=True, exist_ok=True)
                for lock in directory.glob(f"{PARTIAL_PREFIX}*{LOCK_SUFFIX}"):
                    with acquire_file_lock(lock, wait=False) as is_abandoned:
                        if is_abandoned:
                            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
                stack.enter_context(
                    acquire_file_lock(
                        temporary_directory.with_name(temporary_directory.name + LOCK_SUFFIX)
                    )
                )
                temporary_directory.mkdir()
            yield temporary_directory
    except BaseException:
        shutil.rmtree(temporary_directory, ignore_errors=True)
        with suppress(OSError):
            for parent in created:
                parent.rmdir()
        raise


def list_entries(directory: Path) -> list[str]:
    """Return the names in a directory, apart from Earmark's and Finder's hidden files."""
    names = (entry.name for entry in directory.glob("*"))
    return sorted(
        name for name in names if not name.startswith((PARTIAL_PREFIX, FILE_LIST, ".DS_Store"))
    )


def _is_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and not path.is_junction()


def _describe_conflict(path: Path) -> str:
    return (
        f"{path} is in the way and was kept: Earmark replaces only its own earlier output, and "
        "never an input, a link or an edited file."
    )


def _exclude_inputs(directory: Path, names: Iterable[str], inputs: Iterable[Path]) -> set[str]:
    root, resolved = Path(os.path.realpath(directory)), set(inputs)
    return {name for name in names if resolved.isdisjoint((root / name, *(root / name).parents))}


def _plan_moves(source: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the renames that merge the directory `source` into `target`, following no link."""
    # The list goes first, then files, so that a poisoned corpus never stands without its manifest.
    for entry in sorted(source.iterdir(), key=lambda e: (e.name != FILE_LIST, e.is_dir())):
        if entry.is_dir() and _is_directory(target / entry.name):
            yield from _plan_moves(entry, target / entry.name)
        else:
            yield entry, target / entry.name


def _commit_output(
    temporary_directory: Path,
    directory: Path,
    input_paths: list[Path],
    patterns: Collection[str],
    *,
    overwrite: bool | None,
) -> None:
    """Replace the earlier output with the content of `temporary_directory`: all of it, or none."""
    written = find_written_files(directory)
    replaceable = _exclude_inputs(directory, written, input_paths) if overwrite else set()
    stale = find_stale_files(
        directory, replaceable, patterns, is_input=len(replaceable) < len(written)
    )
    removed = [directory / name for name in sorted(stale)]
    if overwrite is not None:
        names = [
            file.relative_to(temporary_directory).as_posix()
            for file in temporary_directory.rglob("*")
        ]
        retained = {name: digest for name, digest in written.items() if name not in stale}
        with wrap_write_errors(directory, f"The results are in {temporary_directory}."):
            content = format_file_list(retained | hash_files(temporary_directory, names))
            (temporary_directory / FILE_LIST).write_text(content, "utf-8")
        if (directory / FILE_LIST).is_file():
            removed.append(directory / FILE_LIST)

    moves = [*_plan_moves(temporary_directory, directory)]
    for target in sorted({target for _, target in moves}.difference(removed)):
        if os.path.lexists(target):
            raise EarmarkError(
                f"{_describe_conflict(target)} The results are in {temporary_directory}."
            )
    moves[:0] = [
        (old, temporary_directory / f"{PARTIAL_PREFIX}{index}") for index, old in enumerate(removed)
    ]
    completed = []
    # Windows will not move a file that a spreadsheet has open.
    with wrap_write_errors(
        directory, f"Close any file that is open in it. The results are in {temporary_directory}."
    ):
        try:
            for source, target in moves:
                completed.append((source, target))
                source.rename(target)
        except BaseException:
            for source, target in reversed(completed):
                if not os.path.lexists(source):
                    target.rename(source)
            raise
    shutil.rmtree(temporary_directory, ignore_errors=True)
    for parent in sorted({p for name in stale for p in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):  # it is not empty
            (directory / parent).rmdir()
