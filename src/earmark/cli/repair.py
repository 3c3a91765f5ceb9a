"""The command that repairs a model."""

from pathlib import Path
from typing import Annotated, Any

import typer

import earmark
from earmark.cli.command import register_command
from earmark.cli.options import ComputeOptions, Overwrite, build_option
from earmark.options import DataOptions

app = typer.Typer()


@register_command(app, DataOptions, ComputeOptions)
def repair(
    model: Annotated[Path, typer.Argument(help="A directory from train or run.", metavar="MODEL")],
    data: Annotated[
        Path, build_option("Clips known to be clean, with the model's labels.", "DATA")
    ],
    out: Annotated[Path, build_option("A new directory, which is then a MODEL.", "DIR")],
    method: Annotated[
        str,
        build_option("A repair from `earmark list`, with any settings: repair,steps=2000.", "NAME"),
    ] = "repair",
    check: Annotated[
        Path | None,
        build_option("Other clean clips to check on, so that none is held back.", "DATA"),
    ] = None,
    catch_all: Annotated[
        list[str] | None,
        build_option("Exempt a label that means anything else. All others are searched.", "LABEL"),
    ] = None,
    architecture: Annotated[
        str | None, build_option("Your own class, for a directory trained with it.", "MODULE:CLASS")
    ] = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> Any:
    """Remove a backdoor from a copy of a model, and measure the cost. Exits with 3 if it stays."""
    return earmark.repair(
        model,
        data,
        out=out,
        method=method,
        check=check,
        catch_all=catch_all or (),
        architecture=architecture,
        overwrite=overwrite,
        **options,
    )
