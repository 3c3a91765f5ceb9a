"""A study as Markdown, CSV and LaTeX, with user-supplied text escaped."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from earmark.corpora.tables import format_csv
from earmark.reports.study import footnotes
from earmark.reports.study.tables import (
    StudyTable,
    TableEntry,
    collapse_whitespace,
    format_dimension_name,
    format_key,
    get_published_results,
)
from earmark.studies.presets.presentation import METRIC_DIMENSION
from earmark.studies.results import StudyResult

_EMPTY_CELL = "\N{EN DASH}"
_MARKDOWN_ESCAPES = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;"} | {c: f"\\{c}" for c in "\\`*_[]|#$~"}
)
_LIST_MARK = re.compile(r"^(\d*)([-+=.)])(?=[ =-]|$)")
_LATEX_ESCAPES = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*"}  # after a line's end, these would be read as its options
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
    }
)


class TextTable(NamedTuple):
    """A table of strings. Published values have their own rows, below the measured ones.

    Attributes:
        header: A name for each column.
        rows: A heading is left out where it repeats the one above.
        text_column_count: How many columns hold headings.
    """

    header: list[str]
    rows: list[list[str]]
    text_column_count: int


def build_text_table(table: StudyTable) -> TextTable:
    """Format the entries of `table` as strings."""
    row_headers = [*map(format_dimension_name, table.row_dimensions)]
    row_headers = row_headers + ["source"] * table.has_published_values or [""]
    header = [*row_headers, *(_format_column_name(table, column) for column in table.columns)]
    rows: list[list[str]] = []
    previous_names: list[str] = []
    sources: list[tuple[list[str], list[str]]]
    for key, entries in zip(table.rows, table.entries, strict=True):
        measured, published = (
            [*map(_format_entry, entries)],
            [entry.published_text or _EMPTY_CELL for entry in entries],
        )
        if not table.has_published_values:
            sources = [([], measured)]
        elif not any(entry.runs for entry in entries):
            sources = [(["paper only"], published)]
        else:
            sources = [(["ours"], measured), (["paper"], published)][
                : 1 + (set(published) != {_EMPTY_CELL})
            ]
        for source, cells in sources:
            names = format_key(table.row_dimensions, key) + source or [""]
            visible_names = [
                "" if names[: n + 1] == previous_names[: n + 1] else x for n, x in enumerate(names)
            ]
            rows.append([*visible_names, *cells])
            previous_names = names
    return TextTable(header, rows, len(row_headers))


def render_markdown(record: StudyResult, tables: Sequence[StudyTable]) -> str:
    """Return the whole report as GitHub's Markdown."""
    blocks = [
        f"# {escape_markdown(footnotes.format_title(record))}",
        escape_markdown(record.description),
    ]
    blocks += [f"**{escape_markdown(line)}**" for line in footnotes.list_warnings(record)]
    for table in tables:
        title = table.layout.title
        blocks += [
            title and f"## {escape_markdown(title)}",
            render_markdown_table(build_text_table(table)),
        ]
    blocks.append(escape_markdown(footnotes.format_legend(tables)))
    for title, lines in footnotes.build_sections(record, tables).items():
        blocks += [f"## {title}", "\n".join(f"- {escape_markdown(line)}" for line in lines)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_markdown_table(table: TextTable) -> str:
    """Return `table` as Markdown."""
    rule = ["---"] * table.text_column_count + ["--:"] * (
        len(table.header) - table.text_column_count
    )
    header, *rows = ([*map(escape_markdown, row)] for row in (table.header, *table.rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def escape_markdown(text: str) -> str:
    """Escape Markdown syntax in `text`, and collapse it to one line."""
    return _LIST_MARK.sub(r"\1\\\2", collapse_whitespace(text).strip().translate(_MARKDOWN_ESCAPES))


def render_csv(record: StudyResult, tables: Sequence[StudyTable]) -> str:
    """Return a line for each cell of each table, in percent."""
    dimensions = list(
        dict.fromkeys(
            d
            for t in tables
            for d in t.row_dimensions + t.column_dimensions
            if d != METRIC_DIMENSION
        )
    )
    published, warning_text = (
        get_published_results(record),
        " ".join(footnotes.list_warnings(record)),
    )
    missing_published_text = "unavailable" if published and published.only_plotted else ""
    value_columns = ("mean_percent", "sd_percent", "low_percent", "high_percent", "paper_percent")
    rows = (
        [
            table.layout.title or record.title,
            *(coordinates.get(dimension, "") for dimension in dimensions),
            coordinates.get(METRIC_DIMENSION, table.layout.figures[0]),
            *_list_percentages(entry),
            missing_published_text if entry.paper is None else entry.paper,
            len(entry.readings),
            entry.missing_text or "measured",
            warning_text,
        ]
        for table in tables
        for coordinates, entry in table.iterate_entries()
    )
    header = [
        "table",
        *map(collapse_whitespace, dimensions),
        METRIC_DIMENSION,
        *value_columns,
        "seeds",
        "status",
        "notice",
    ]
    return format_csv(
        header, ([collapse_whitespace(c) if isinstance(c, str) else c for c in r] for r in rows)
    )


def render_latex(record: StudyResult, tables: Sequence[StudyTable]) -> str:
    """Return a `table` environment for each table, to be put in a paper with `input`."""
    blocks = [r"% Needs \usepackage{booktabs,graphicx}."]
    for table in tables:
        text_table = build_text_table(table)
        title = ". ".join(filter(None, [footnotes.format_title(record), table.layout.title]))
        caption = " ".join([f"{title}.", *footnotes.list_warnings(record)])
        notes = [
            footnotes.format_legend([table]),
            *footnotes.list_study_departures(record),
            *footnotes.list_published_claims(record),
        ]
        rows = [
            (r"\addlinespace " if index and row[0] and text_table.text_column_count > 1 else "")
            + _format_latex_row(row)
            for index, row in enumerate(text_table.rows)
        ]
        columns = "l" * text_table.text_column_count + "r" * (
            len(text_table.header) - text_table.text_column_count
        )
        environment = [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{escape_latex(caption)}}}\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{columns}}}",
            *(
                r"\toprule",
                _format_latex_row(text_table.header),
                r"\midrule",
                *rows,
                r"\bottomrule",
            ),
            r"\end{tabular}}",
            r"\par\smallskip\parbox{\linewidth}"
            rf"{{\footnotesize {escape_latex(' '.join(notes))}}}",
            r"\end{table}",
        ]
        blocks.append("\n".join(environment))
    return "\n\n".join(blocks) + "\n"


def escape_latex(text: str) -> str:
    """Escape LaTeX syntax in `text`, and collapse it to one line."""
    return re.sub(r"([-,'])(?=\1)", r"\1{}", collapse_whitespace(text).translate(_LATEX_ESCAPES))


def _format_latex_row(cells: Iterable[str]) -> str:
    # Braces keep booktabs from reading a first cell such as (a) as an option of its rule.
    first, *rest = map(escape_latex, cells)
    return " & ".join([f"{{{first}}}", *rest]) + r" \\"


def _format_column_name(table: StudyTable, column: tuple[str, ...]) -> str:
    """Format a column header, prefixing each numeric value with its dimension's name."""
    names = zip(table.column_dimensions, format_key(table.column_dimensions, column), strict=True)
    parts = (
        f"{format_dimension_name(d)} {name}" if name[:1].isdigit() else name
        for d, name in names
        if name
    )
    return ", ".join(parts) or "percent"


def _format_entry(entry: TableEntry) -> str:
    if entry.value_text and entry.missing_text:
        return f"{entry.value_text} ({entry.missing_text})"
    return entry.value_text or entry.missing_text or _EMPTY_CELL


def _list_percentages(entry: TableEntry) -> list[float | str]:
    estimate = entry.interval
    fractions = (
        entry.mean,
        entry.standard_deviation,
        *((estimate.low, estimate.high) if estimate else (None, None)),
    )
    return ["" if fraction is None else round(100 * fraction, 4) for fraction in fractions]
