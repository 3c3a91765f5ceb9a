"""A study as terminal text."""

import shutil
from collections.abc import Iterator

from rich.cells import cell_len

from earmark.reports import terminal
from earmark.reports.study import footnotes
from earmark.reports.study.table_builder import build_tables
from earmark.reports.study.text import TextTable, build_text_table
from earmark.reports.study_plan import print_plan
from earmark.studies.results import StudyResult

_COLUMN_PADDING = 3


@terminal.print_result.register
def _print_study(record: StudyResult) -> None:
    if record.dry_run:
        print_plan(record)
        return
    terminal.print_line(footnotes.format_title(record), "bold")
    for warning in footnotes.list_warnings(record):
        terminal.print_line(warning, "yellow")
    tables = build_tables(record)
    for table in tables:
        if table.layout.title:
            terminal.print_line(f"\n{table.layout.title}", "bold")
        for part in _split_table(build_text_table(table), shutil.get_terminal_size().columns):
            terminal.print_table(part.header, part.rows, text_column_count=part.text_column_count)
    terminal.print_notes([footnotes.format_legend(tables)])
    for title, lines in footnotes.build_sections(record, tables).items():
        terminal.print_line(f"\n{title}", "bold")
        terminal.print_notes(f"- {line}" for line in lines)
    terminal.print_line(f"\n{footnotes.format_run_counts(record)}")


def _split_table(table: TextTable, max_width: int) -> Iterator[TextTable]:
    """Split `table` by columns into tables of at most `max_width`, each with the row headers."""
    rows = [table.header, *table.rows]
    widths = [_COLUMN_PADDING + max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    max_width -= 1 + sum(widths[: table.text_column_count])
    start = table.text_column_count
    while start < len(widths):
        end = start + 1
        while end < len(widths) and sum(widths[start : end + 1]) <= max_width:
            end += 1
        header, *body = (row[: table.text_column_count] + row[start:end] for row in rows)
        yield TextTable(header, body, table.text_column_count)
        start = end
