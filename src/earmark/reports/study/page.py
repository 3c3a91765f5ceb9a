"""A study's HTML report, and the paths of its plots."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from earmark.evaluation.results import RunResult
from earmark.reports.media import encode_data_uri
from earmark.reports.page import REPORT_FILENAME, render_template
from earmark.reports.study import footnotes
from earmark.reports.study.plots import plot_table
from earmark.reports.study.table_builder import build_tables
from earmark.reports.study.tables import (
    StudyTable,
    TableEntry,
    format_dimension_name,
    format_key,
    get_published_results,
)
from earmark.studies.presets.presentation import METRIC_DIMENSION
from earmark.studies.results import GridCell, StudyResult

PLOTS_DIRECTORY = "pictures"
SPECTROGRAMS_PATH = f"{PLOTS_DIRECTORY}/spectrograms.png"

_MAX_PLOTTED_RUNS = 12


class _RowGroup(NamedTuple):
    """Rows that differ only in their metric, and the indices of their runs."""

    rows: list[tuple[list[str], list[TableEntry]]]
    runs: list[int]


def select_plotted_runs(record: StudyResult) -> dict[str, GridCell]:
    """Return the runs to plot, keyed by the path of each one's t-SNE image."""
    completed = [
        (n, cell) for n, cell in enumerate(record.cells, 1) if isinstance(cell.result, RunResult)
    ]
    first = [
        (n, cell) for n, cell in completed if cell.at.get("seed") == completed[0][1].at.get("seed")
    ]
    return {f"{PLOTS_DIRECTORY}/tsne-{n}.png": cell for n, cell in first[:_MAX_PLOTTED_RUNS]}


def render_study_page(record: StudyResult, directory: Path) -> str:
    """Render `record`, with those of its plots and run reports that exist in `directory`."""
    tables = build_tables(record)
    plots = (plot_table(table) for table in tables)
    pages = (f"{cell.folder}/{REPORT_FILENAME}" for cell in record.cells)
    return render_template(
        "study.html",
        record=record,
        cited=get_published_results(record),
        tables=tables,
        plots=[svg and encode_data_uri(svg, "image/svg+xml") for svg in plots],
        pictures=list(_load_images(record, directory)),
        links=[f"./{quote(page)}" if (directory / page).is_file() else None for page in pages],
        footnotes=footnotes,
        groups=_group_rows,
        header=_build_header_rows,
        heading=format_dimension_name,
    )


def is_inside_directory(directory: Path, name: str) -> bool:
    """Return whether `name` resolves to a path inside `directory`, which may be untrusted."""
    return (directory / name).resolve().is_relative_to(directory.resolve())


def _load_images(record: StudyResult, directory: Path) -> Iterator[tuple[str, str | None]]:
    """Yield each image's title and its data URI, or None if the file is missing."""
    tsne_titles = {
        name: f"the t-SNE map of {cell.name}" for name, cell in select_plotted_runs(record).items()
    }
    titles_by_kind = {"spectrograms": {SPECTROGRAMS_PATH: "the spectrograms"}, "tsne": tsne_titles}
    for kind in record.report.pictures:
        for name, title in titles_by_kind[kind].items():
            exists = is_inside_directory(directory, name) and (directory / name).is_file()
            yield (
                title,
                encode_data_uri((directory / name).read_bytes(), "image/png") if exists else None,
            )


def _group_rows(table: StudyTable) -> Iterator[_RowGroup]:
    key_length = len(table.row_dimensions) - (table.row_dimensions[-1:] == (METRIC_DIMENSION,))
    for _, group in groupby(
        zip(table.rows, table.entries, strict=True), lambda r: r[0][:key_length]
    ):
        rows = [(format_key(table.row_dimensions, key), entries) for key, entries in group]
        for names, _ in rows[1:]:
            names[:key_length] = [""] * key_length
        runs = {run for _, entries in rows for entry in entries for run in entry.runs}
        yield _RowGroup(rows, sorted(runs))


def _build_header_rows(table: StudyTable) -> Iterator[list[tuple[str, int]]]:
    """Yield a header row for each column dimension, as (name, column span) pairs."""
    names = [format_key(table.column_dimensions, column) for column in table.columns]
    for depth in range(len(table.column_dimensions)):
        spans = groupby(tuple(name[: depth + 1]) for name in names)
        yield [(name[-1], len(list(span))) for name, span in spans]
