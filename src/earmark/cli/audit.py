"""The command that audits a corpus."""

from pathlib import Path
from typing import Annotated, Any

import typer

import earmark
from earmark.cli.command import register_command
from earmark.cli.options import Data, Device, Out, Overwrite, build_option
from earmark.options import DataOptions

app = typer.Typer()


@register_command(app, DataOptions)
def audit(
    data: Data,
    out: Out,
    trusted: Annotated[
        Path | None, build_option("Clips known to be clean, with the same labels.", "DATA")
    ] = None,
    whisper: Annotated[bool, build_option("Use Whisper-tiny's features, downloaded once.")] = True,
    device: Device = "auto",
    overwrite: Overwrite = False,
    **options: Any,
) -> Any:
    """Look for poisoned clips, and write a manifest without them. Exits with 3 on evidence."""
    return earmark.audit(
        data,
        out=out,
        trusted=trusted,
        whisper=whisper,
        device=device,
        overwrite=overwrite,
        **options,
    )
