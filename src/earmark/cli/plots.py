"""Commands that plot spectrograms and t-SNE maps."""

from pathlib import Path
from typing import Annotated, Any

import typer

import earmark
from earmark.cli.command import register_command
from earmark.cli.options import ComputeOptions, Data, Overwrite, Triggers, build_option
from earmark.options import MaterialOptions

app = typer.Typer(help="Draw spectrograms of triggers, or hidden features.", no_args_is_help=True)

_Out = Annotated[Path, build_option("A new .png or .svg file.", "FILE")]


@register_command(app, MaterialOptions, ComputeOptions)
def spectrograms(
    clips: Annotated[list[Path], typer.Argument(help="Audio files.", metavar="CLIP...")],
    out: _Out,
    trigger: Triggers = [],  # noqa: B006 (typer never changes it)
    overwrite: Overwrite = False,
    **options: Any,
) -> Any:
    """Draw each clip untouched, and then with each trigger."""
    return earmark.picture_spectrograms(
        clips, out=out, trigger=trigger, overwrite=overwrite, **options
    )


@register_command(app, ComputeOptions)
def tsne(
    run: Annotated[Path, typer.Argument(help="A directory from run.", metavar="RUN-DIR")],
    data: Data,
    out: _Out,
    clips: Annotated[int, build_option("How many training clips to draw.", "N")] = 2500,
    architecture: Annotated[
        str | None, build_option("The victim's class, if it is your own.", "MODULE:CLASS")
    ] = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> Any:
    """Map a victim's hidden features, with the poisoned clips in black."""
    return earmark.picture_tsne(
        run, data, out=out, clips=clips, architecture=architecture, overwrite=overwrite, **options
    )
