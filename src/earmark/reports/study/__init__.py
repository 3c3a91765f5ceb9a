"""A study's reports: terminal text, a page, Markdown, CSV, LaTeX and plots."""

from pathlib import Path

from earmark.reports.page import REPORT_FILENAME
from earmark.reports.study import text
from earmark.reports.study.footnotes import list_warnings
from earmark.reports.study.page import PLOTS_DIRECTORY, is_inside_directory, render_study_page
from earmark.reports.study.plots import plot_table
from earmark.reports.study.table_builder import build_tables
from earmark.studies.results import StudyResult

__all__ = ["render_study_files", "render_study_page"]


def render_study_files(record: StudyResult, directory: Path) -> dict[str, str | bytes]:
    """Return the content of every report of `record`, keyed by its path in `directory`."""
    tables, note = build_tables(record), " ".join(list_warnings(record))
    plots = {
        f"{PLOTS_DIRECTORY}/plot-{n}.svg": plot_table(
            table, f"{table.layout.title or record.title}. {note}"
        )
        for n, table in enumerate(tables, 1)
    }
    return {
        REPORT_FILENAME: render_study_page(record, directory),
        "table.md": text.render_markdown(record, tables),
        "table.csv": text.render_csv(record, tables),
        "table.tex": text.render_latex(record, tables),
        **{
            name: svg
            for name, svg in plots.items()
            if svg and is_inside_directory(directory, PLOTS_DIRECTORY)
        },
    }
