"""Commands that take a trained model."""

from pathlib import Path
from typing import Annotated, Any

import typer

import earmark
from earmark.cli.command import register_command
from earmark.cli.options import ComputeOptions, Data, Overwrite, Triggers, build_option
from earmark.options import (
    ArchitectureOptions,
    DataOptions,
    MaterialOptions,
    ModelOptions,
    TargetOptions,
)

app = typer.Typer()


AnyModel = Annotated[
    Path, typer.Argument(help="A directory from train or run, or an ONNX file.", metavar="MODEL")
]


@register_command(
    app,
    TargetOptions,
    MaterialOptions,
    ModelOptions,
    DataOptions,
    ComputeOptions,
    printers=["attacks"],
)
def evaluate(
    model: AnyModel,
    data: Data,
    trigger: Triggers = [],  # noqa: B006 (typer never changes it)
    on: Annotated[
        str, build_option("Which clips: test, validation, train or all.", "SPLIT")
    ] = "test",
    room: Annotated[
        str | None,
        build_option(
            "Play every clip in a simulated room: default, or distance_m=1,snr_db=20.", "TEXT"
        ),
    ] = None,
    **options: Any,
) -> Any:
    """Measure a model's accuracy, and a trigger's success against it."""
    return earmark.evaluate(model, data, trigger=trigger, on=on, room=room, **options)


@register_command(app, ArchitectureOptions, printers=["export"])
def export(
    model: Annotated[Path, typer.Argument(help="A directory from train or run.", metavar="MODEL")],
    out: Annotated[Path, typer.Argument(help="The file to write.", metavar="OUT.onnx")],
    overwrite: Overwrite = False,
    **options: Any,
) -> Any:
    """Write a model as one ONNX file from waveforms to logits."""
    return earmark.export(model, out, overwrite=overwrite, **options)
