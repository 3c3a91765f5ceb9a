"""A study's directory, which is safe under concurrent and killed processes.

```
result.json        the study's record, beside its reports
runs/<key>/        a finished run; it appears atomically, and is never changed or deleted
earlier/<time>/    the record and reports of a study that another has since replaced
```
"""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from earmark.errors import EarmarkError
from earmark.evaluation.results import RESULT_FILENAME, RunResult, TrainResult
from earmark.files import (
    LOCK_SUFFIX,
    PARTIAL_PREFIX,
    acquire_file_lock,
    check_replaceable,
    list_entries,
    wrap_write_errors,
    write_atomically,
)
from earmark.output_files import FILE_LIST, STUDY_REPORT_FILES
from earmark.progress import log_info
from earmark.records import read_json
from earmark.studies.results import StudyResult

_LOCK_DIRECTORY = ".earmark-locks"
_RESERVED_NAMES = (RESULT_FILENAME, "runs", "earlier", _LOCK_DIRECTORY, FILE_LIST)


def get_run_directory(key: str) -> str:
    """Return a run's directory, relative to the study's."""
    return f"runs/{key[:16]}"


class ResultStore:
    """Stores a study's results. The constructor writes nothing.

    Args:
        path: A new or empty directory, or that of a study.
        inputs: What the study reads. Results are never written into it.
    """

    def __init__(self, path: Path, inputs: Iterable[str]) -> None:
        self.path = path
        for source in inputs:
            if path.resolve().is_relative_to(Path(source).resolve()):
                raise EarmarkError(f"The output directory {path} lies in the input {source}.")
        if path.exists() and not path.is_dir():
            raise EarmarkError(f"{path} is a file. Name a directory for the results.")
        entries = list_entries(path)
        if (
            entries
            and not self._contains_study()
            and (_LOCK_DIRECTORY not in entries or self._read_record_format())
        ):
            raise EarmarkError(
                f"The output directory {path} holds other results or files "
                f"({', '.join(entries[:3])}{', ...' if entries[3:] else ''}). "
                "Name a new directory, or that of a study."
            )

    def check_reports(self) -> None:
        """Raise if writing the reports would replace a file of the user's, or an edited one."""
        if list_entries(self.path):
            with self.lock_reports():
                check_replaceable(self.path, STUDY_REPORT_FILES)

    def load_result(self, key: str) -> TrainResult | None:
        """Return the record of the run `key`, or None if it is missing or damaged."""
        directory = self.path / get_run_directory(key)
        record_class = RunResult if (directory / "plan.json").exists() else TrainResult
        try:
            return record_class.load(directory / RESULT_FILENAME)
        except EarmarkError:
            return None

    def try_lock_run(self, key: str) -> AbstractContextManager[bool]:
        """Return a non-blocking lock on the run `key`, which yields whether it was acquired."""
        return self._lock(key[:16], wait=False)

    def save_run(self, key: str, files: Mapping[str, bytes]) -> None:
        """Write the files of a run that this process has locked, atomically."""
        directory = self.path / get_run_directory(key)
        temporary_directory = directory.with_name(PARTIAL_PREFIX + directory.name)
        shutil.rmtree(temporary_directory, ignore_errors=True)  # left by a killed process
        for name, content in files.items():
            file = temporary_directory / name
            if not file.resolve().is_relative_to(temporary_directory.resolve()):
                raise EarmarkError(f"A worker sent the file {name}, which lies outside its run.")
            with wrap_write_errors(self.path):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
        if directory.exists():  # it is damaged, or it would not have been run again
            directory.rename(self._create_archive_directory() / directory.name)
        temporary_directory.rename(directory)
        directory.with_suffix(".log").unlink(missing_ok=True)

    def save_traceback(self, key: str, text: str) -> str:
        """Write a failed run's traceback, and return the file's relative path."""
        write_atomically(self.path / (name := f"{get_run_directory(key)}.log"), text)
        return name

    def lock_reports(self) -> AbstractContextManager[bool]:
        """Return the lock under which the record and the reports are written."""
        return self._lock("record", wait=True)

    def save_record(self, record: StudyResult) -> StudyResult:
        """Write `record`, under `lock_reports`. A different study's reports are archived first."""
        if self._contains_study():
            previous = StudyResult.load(self.path / RESULT_FILENAME)
            if _get_study_identity(previous) != _get_study_identity(record):
                self._archive_study(previous)
            else:
                record = record.replace(files=tuple(sorted({*record.files, *previous.files})))
        record.save(self.path / RESULT_FILENAME)
        return record

    def snapshot_reports(self) -> set[tuple[str, int, int]]:
        """Return the name, inode and mtime of each report, to detect those that are written."""
        entries = (entry for entry in self.path.iterdir() if entry.name not in _RESERVED_NAMES)
        return {(entry.name, entry.lstat().st_ino, entry.lstat().st_mtime_ns) for entry in entries}

    def _archive_study(self, previous: StudyResult) -> None:
        if not previous.files and not any(cell.result for cell in previous.cells):
            return
        archive_directory = self._create_archive_directory()
        for entry in self.path.iterdir():  # names from the record are never used as paths
            if entry.name in previous.files and entry.name not in _RESERVED_NAMES:
                entry.rename(archive_directory / entry.name)
        cells = tuple(cell.replace(folder=f"../../{cell.folder}") for cell in previous.cells)
        previous.replace(cells=cells).save(archive_directory / RESULT_FILENAME)
        log_info(
            "The study, its inputs or Earmark changed. "
            f"The last results are now in {archive_directory}."
        )

    def _create_archive_directory(self) -> Path:
        timestamp = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
        for name in (f"{timestamp}-{number}" if number else timestamp for number in count()):
            with suppress(FileExistsError):
                (directory := self.path / "earlier" / name).mkdir(parents=True)
                break
        return directory

    def _contains_study(self) -> bool:
        return bool(self._read_record_format() == StudyResult.model_fields["format"].default)

    def _read_record_format(self) -> object:
        """Return the stored record's `format`, or None if there is no readable record."""
        with suppress(EarmarkError):
            return read_json(self.path / RESULT_FILENAME).get("format", "unknown")
        return None

    def _lock(self, name: str, *, wait: bool) -> AbstractContextManager[bool]:
        with wrap_write_errors(self.path):
            (self.path / _LOCK_DIRECTORY).mkdir(parents=True, exist_ok=True)
        return acquire_file_lock(self.path / _LOCK_DIRECTORY / f"{name}{LOCK_SUFFIX}", wait=wait)


def _get_study_identity(record: StudyResult) -> object:
    return record.title, record.report, [(cell.at, cell.folder) for cell in record.cells]
