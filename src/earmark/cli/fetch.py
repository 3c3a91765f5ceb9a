"""The command that downloads corpora."""

from pathlib import Path
from typing import Annotated, Any

import typer

import earmark
from earmark.cli.command import register_command
from earmark.cli.options import build_option

app = typer.Typer()

_NAMES = (
    "speech-commands-v1, speech-commands-v2, librispeech (dev-clean) or vctk (11.7 GB); or "
    "demo-words or demo-voices, synthetic speech that needs no download."
)


@register_command(app, printers=["fetch"])
def fetch(
    name: Annotated[str, typer.Argument(help=_NAMES, metavar="NAME")],
    out: Annotated[Path | None, build_option("A new directory; by default ./NAME.", "DIR")] = None,
    archive: Annotated[
        Path | None, build_option("Unpack this copy; download nothing.", "FILE")
    ] = None,
) -> Any:
    """Download an official corpus, check it and unpack it."""
    return earmark.fetch(name, out=out, archive=archive)
