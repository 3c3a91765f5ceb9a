"""Command-line forms of the parameters that several Python functions name explicitly."""

from pathlib import Path
from typing import Annotated, Any

import typer

from earmark.options import MAX_SEED, Option, OptionGroup


def build_option(
    help_text: str, metavar: str | None = None, panel: str | None = None, *names: str
) -> Any:
    """Return a Typer option for a parameter of a single command."""
    return typer.Option(*names, help=help_text, metavar=metavar, rich_help_panel=panel)


Data = Annotated[Path, typer.Argument(help="A corpus: a directory, or a manifest.", metavar="DATA")]
Out = Annotated[Path, build_option("A new directory for the results.", "DIR")]
Overwrite = Annotated[bool, build_option("Replace earlier results.", None, None, "--overwrite")]
DEVICE_HELP = "A torch device, such as cpu, cuda:1 or mps; auto is CUDA, or else the CPU."
Device = Annotated[str, build_option(DEVICE_HELP, "DEVICE")]
Model = Annotated[
    str, build_option("An architecture from `earmark list`, or module:Class.", "NAME", "Training")
]
Triggers = Annotated[
    list[str],
    build_option(
        "A name, with any settings (pbsm,semitones=7), or a plan's file. Repeat for several.",
        "NAME",
        "Backdoor",
    ),
]


class ComputeOptions(OptionGroup):
    """The `seed` and `device` parameters of the Python functions."""

    seed: Annotated[
        int,
        Option(
            "The same seed on the same CPU gives the same results.",
            "N",
            show_default=True,
            cli_range=(0, MAX_SEED),
        ),
    ] = 0
    device: Annotated[str, Option(DEVICE_HELP, "DEVICE", show_default=True)] = "auto"
