"""`earmark report`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from earmark.auditing.results import AuditResult
from earmark.errors import EarmarkError
from earmark.evaluation.demo_results import DemoResult
from earmark.evaluation.results import RESULT_FILENAME, RunResult, TrainResult
from earmark.files import PathLike, check_output_file, replace_written_files, write_atomically
from earmark.progress import log_info
from earmark.records import Record, read_json
from earmark.reports.audit import render_audit_page
from earmark.reports.demo import render_demo_page
from earmark.reports.page import REPORT_FILENAME
from earmark.reports.repair import render_repair_page
from earmark.reports.run import render_run_page
from earmark.reports.scan import render_scan_page
from earmark.reports.study import render_study_files, render_study_page
from earmark.scanning.results import ScanResult
from earmark.studies.results import StudyResult
from earmark.unlearning.results import RepairedModel

_PAGE_RENDERERS: dict[type[Record], Callable[[Any, Path], str]] = {
    RunResult: render_run_page,
    TrainResult: render_run_page,
    AuditResult: render_audit_page,
    ScanResult: render_scan_page,
    RepairedModel: render_repair_page,
    DemoResult: render_demo_page,
    StudyResult: render_study_page,
}


def report(folder: PathLike, *, out: PathLike | None = None, overwrite: bool = False) -> Record:
    """Render the report of stored results, and return their record. Nothing is measured.

    Args:
        folder: The results of an earlier command.
        out: Where the page goes. By default it is `report.html` in `folder`, if that is missing;
            a study's tables and plots are then rendered too.
        overwrite: Whether the file `out`, or Earmark's unchanged reports in `folder`, are replaced.
    """
    folder = Path(folder)
    if not (folder / RESULT_FILENAME).is_file():
        raise EarmarkError(f"{folder} holds no results: it has no {RESULT_FILENAME}.")
    record = _load_record(folder / RESULT_FILENAME)
    if out:
        check_output_file(Path(out), inputs=[folder / RESULT_FILENAME], overwrite=overwrite)
        write_atomically(Path(out), _PAGE_RENDERERS[type(record)](record, folder))
    else:
        files: dict[str, str | bytes]
        if isinstance(record, StudyResult):
            files = render_study_files(record, folder)
        else:
            files = {REPORT_FILENAME: _PAGE_RENDERERS[type(record)](record, folder)}
        names = [name for name in files if overwrite or not (folder / name).exists()]
        replace_written_files(folder, {name: files[name] for name in names})
    log_info(f"Report: {out or folder / REPORT_FILENAME}")
    return record


def _load_record(path: Path) -> Record:
    format_name = read_json(path).get("format")
    for record_class in _PAGE_RENDERERS:
        if record_class.model_fields["format"].default == format_name:
            return record_class.load(path)
    raise EarmarkError(f"{path} is not a record that Earmark can report on.")
