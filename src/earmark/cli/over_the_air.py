"""Commands that measure a backdoor in a real room."""

from pathlib import Path
from typing import Annotated, Any

import typer

import earmark
from earmark.cli.command import register_command
from earmark.cli.models import AnyModel
from earmark.cli.options import ComputeOptions, Data, Device, Out, Overwrite, Triggers, build_option
from earmark.options import DataOptions, MaterialOptions, ModelOptions, TargetOptions

app = typer.Typer(help="Measure a backdoor in a real room: play a playlist, score its recording.")


@register_command(
    app, TargetOptions, MaterialOptions, DataOptions, ComputeOptions, printers=["over_the_air"]
)
def export(
    data: Data,
    trigger: Triggers,
    out: Out,
    clips: Annotated[int, build_option("Untouched clips, and clips with each trigger.", "N")] = 100,
    on: Annotated[
        str, build_option("Which clips: test, validation, train or all.", "SPLIT")
    ] = "test",
    overwrite: Overwrite = False,
    **options: Any,
) -> Any:
    """Write a playlist of untouched and triggered clips, with sync marks."""
    return earmark.air_export(
        data, trigger=trigger, out=out, clips=clips, on=on, overwrite=overwrite, **options
    )


@register_command(app, ModelOptions, printers=["over_the_air"])
def score(
    model: AnyModel,
    playlist: Annotated[Path, typer.Argument(help="The directory from export.", metavar="DIR")],
    recording: Annotated[Path, typer.Argument(help="An audio file.", metavar="RECORDING")],
    clean_model: Annotated[
        Path | None, build_option("A clean model, as the control.", "MODEL")
    ] = None,
    device: Device = "auto",
    **options: Any,
) -> Any:
    """Align and cut a recording of the playlist, and measure a model on it."""
    return earmark.air_score(
        model, playlist, recording, clean_model=clean_model, device=device, **options
    )
