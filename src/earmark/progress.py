"""Progress bars and messages, on standard error."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from rich import progress
from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_is_info_suppressed = ContextVar("quiet", default=False)


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Iterator[T]:
    """Yield `items` with a progress bar, which is shown only in a terminal or notebook."""
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(compact=True),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    with bar:
        yield from bar.track(items, total, description=description)


def track_batches[T](
    items: Sequence[T], batch_size: int, description: str
) -> Iterator[Sequence[T]]:
    """Yield consecutive slices of `batch_size` items, with a progress bar."""
    for start in track_progress(range(0, len(items), batch_size), description):
        yield items[start : start + batch_size]


def log_info(message: str) -> None:
    """Print a status message to standard error, unless inside `suppress_info`."""
    if not _is_info_suppressed.get():
        console.print(message, style="dim")


@contextmanager
def suppress_info() -> Iterator[None]:
    """Suppress `log_info`, but not progress bars, while one command runs inside another."""
    token = _is_info_suppressed.set(True)
    try:
        yield
    finally:
        _is_info_suppressed.reset(token)
