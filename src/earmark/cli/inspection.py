"""Commands that inspect corpora, results, registries and the cache."""

from pathlib import Path
from typing import Annotated, Any

import typer

import earmark
from earmark.cli.command import register_command
from earmark.cli.options import Data, Overwrite, build_option
from earmark.options import DataOptions

app = typer.Typer()
cache = typer.Typer(help="Show or clear the cache of decoded audio and trained models.")


@register_command(app, DataOptions)
def inspect(data: Data, **options: Any) -> Any:
    """Say what a corpus holds, what is skipped, and why."""
    return earmark.inspect(data, **options)


@register_command(app, printers=["attacks", "study.terminal"])
def report(
    folder: Annotated[Path, typer.Argument(help="Stored results.", metavar="DIR")],
    out: Annotated[
        Path | None, build_option("By default DIR/report.html, if missing.", "FILE")
    ] = None,
    overwrite: Overwrite = False,
) -> Any:
    """Show stored results, and make their page again."""
    return earmark.report(folder, out=out, overwrite=overwrite)


@register_command(app, name="list", printers=["registry_listing"])
def list_registries() -> Any:
    """List the triggers, models and defenses, with their settings."""
    return earmark.list()


@register_command(cache)
def show() -> Any:
    """Say where the cache is and how much it holds."""
    return earmark.cache_show()


@register_command(cache)
def clear() -> Any:
    """Empty the cache. Everything in it can be made again."""
    return earmark.cache_clear()
