"""Commands that make and score a listening test."""

from pathlib import Path
from typing import Annotated, Any

import typer

import earmark
from earmark.cli.command import register_command
from earmark.cli.options import ComputeOptions, Data, Out, Triggers, build_option
from earmark.options import DataOptions, MaterialOptions

app = typer.Typer(help="Ask people whether triggers can be heard: make a blind test, score it.")


@register_command(app, MaterialOptions, DataOptions, ComputeOptions)
def make(
    data: Data,
    trigger: Triggers,
    out: Out,
    design: Annotated[
        str, build_option("Ask whether a clip sounds natural, or was altered.", "natural|detect")
    ] = "natural",
    clips: Annotated[
        int | None, build_option("For each trigger; by default 5, or 10.", "N")
    ] = None,
    **options: Any,
) -> Any:
    """Write a blind, shuffled listening test as one page, and its key."""
    return earmark.listen_make(
        data, trigger=trigger, out=out, design=design, clips=clips, **options
    )


@register_command(app)
def score(
    test: Annotated[Path, typer.Argument(help="The directory from make.", metavar="DIR")],
    answers: Annotated[
        list[Path], typer.Argument(help="One file from each listener.", metavar="ANSWERS...")
    ],
) -> Any:
    """Score the answer files that listeners sent back."""
    return earmark.listen_score(test, answers)
