"""The command that scans a model."""

from pathlib import Path
from typing import Annotated, Any

import typer

import earmark
from earmark.cli.command import register_command
from earmark.cli.models import AnyModel
from earmark.cli.options import ComputeOptions, Out, Overwrite, build_option
from earmark.options import DataOptions, ModelOptions

app = typer.Typer()


@register_command(app, ModelOptions, DataOptions, ComputeOptions)
def scan(
    model: AnyModel,
    data: Annotated[
        Path,
        build_option("Clips known to be clean, with the model's labels.", "DATA", None, "--data"),
    ],
    out: Out,
    method: Annotated[
        str, build_option("scan, neural-cleanse, mm-bd or a plug-in, with any settings.", "NAME")
    ] = "scan",
    audit: Annotated[Path | None, build_option("Also try what this audit found.", "DIR")] = None,
    sound: Annotated[
        list[Path] | None, build_option("Also try adding this sound. Repeat for several.", "FILE")
    ] = None,
    catch_all: Annotated[
        list[str] | None,
        build_option("Exempt a label that means anything else. All others are searched.", "LABEL"),
    ] = None,
    on: Annotated[
        str, build_option("Which clips: all, test, validation or train.", "SPLIT")
    ] = "all",
    overwrite: Overwrite = False,
    **options: Any,
) -> Any:
    """Look for a backdoor in a model, given some trusted clips. Exits with 3 on evidence."""
    return earmark.scan(
        model,
        data,
        out=out,
        method=method,
        audit=audit,
        sound=sound or (),
        catch_all=catch_all or (),
        on=on,
        overwrite=overwrite,
        **options,
    )
