"""Terminal output. Each result type registers its printer with `print_result`."""

import re
from collections.abc import Iterable, Sequence
from functools import singledispatch

from rich import box
from rich.console import Console
from rich.table import Table

from earmark.audio.indexing import group_indices
from earmark.cache import CacheUsage
from earmark.corpora import SkippedItem
from earmark.corpora.inventory import Inventory
from earmark.metrics import Estimate
from earmark.reports.formatting import format_interval, format_percent

_console = Console(markup=False, highlight=False, emoji=False)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_MAX_LISTED_FILES = 8


@singledispatch
def print_result(result: object) -> None:
    """Print a command's result to standard output."""
    raise NotImplementedError(type(result))


def print_line(text: str, style: str | None = None) -> None:
    """Print `text`, which may be untrusted, without markup or control characters."""
    _console.print(_sanitize_text(text), style=style, soft_wrap=not _console.is_terminal)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], *, text_column_count: int = 1
) -> None:
    """Print a table. The first `text_column_count` columns are left-aligned, the rest right."""
    table = Table(box=box.SIMPLE_HEAD)
    for index, name in enumerate(header):
        table.add_column(
            _sanitize_text(name),
            justify="left" if index < text_column_count else "right",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*map(_sanitize_text, row))
    _console.print(table)


def format_estimate(estimate: Estimate | None) -> str:
    """Format a proportion with its confidence interval."""
    return f"{format_percent(estimate.value)} ({format_interval(estimate)})" if estimate else ""


def print_notes(lines: Iterable[str]) -> None:
    """Print `lines` in a dim style."""
    for text in lines:
        print_line(text, "dim")


def print_skipped_files(skipped: Sequence[SkippedItem]) -> None:
    """Print files that were not used, grouped by reason."""
    by_reason = group_indices(item.reason for item in skipped)
    for reason, indices in list(by_reason.items())[: 2 * _MAX_LISTED_FILES]:
        paths = [skipped[index].path for index in indices[:_MAX_LISTED_FILES]]
        more = f" and {len(indices) - len(paths):,} more" if len(indices) > len(paths) else ""
        print_line(f"Skipped, {reason}: {', '.join(paths)}{more}")
    if len(skipped) > _MAX_LISTED_FILES:
        print_line(f"{len(skipped):,} skipped in all; --json lists each one.", "dim")


def _sanitize_text(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)


@print_result.register
def _print_inventory(result: Inventory) -> None:
    speakers = f" by {result.speakers:,} speakers" if result.speakers else ""
    print_line(
        f"{result.clips:,} clips{speakers} in {len(result.classes)} classes ({result.layout})",
        "bold",
    )
    print_line(", ".join(f"{count:,} {split}" for split, count in result.splits.items()))
    lengths = f"{result.shortest_s:.2f} to {result.longest_s:.2f} s each"
    rates = ", ".join(f"{hz} Hz ({count:,})" for hz, count in result.sample_rates.items())
    print_line(f"{result.hours:.2f} hours; {lengths}; {rates}")
    print_table(
        ["Class", "Clips"], ([label, f"{count:,}"] for label, count in result.classes.items())
    )
    print_skipped_files(result.skipped)
    print_notes(result.notes)


@print_result.register
def _print_cache_usage(result: CacheUsage) -> None:
    print_line(f"{sum(result.bytes.values()) / 1e6:,.0f} MB in {result.folder}", "bold")
    for kind, size in result.bytes.items():
        print_line(f"{size / 1e6:10,.0f} MB  {kind}")
    print_notes([f"It is kept under {result.limit_bytes / 1e9:g} GB; EARMARK_CACHE_GB sets that."])
