"""`earmark study`."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, ClassVar

import typer

import earmark
from earmark.cli.command import register_command
from earmark.cli.options import DEVICE_HELP, build_option
from earmark.errors import UsageError
from earmark.options import Option, OptionGroup, RayOptions

app = typer.Typer()

_OVERRIDE_PANEL = "In place of the study's own (repeat one to compare several)"


class _OverrideOptions(OptionGroup):
    """Shortcuts for the commonest uses of `--set`, which takes every setting."""

    help_panel: ClassVar[str] = _OVERRIDE_PANEL

    data: Annotated[tuple[str, ...], Option("The corpus; NAME=DIR for @NAME.", "DIR")] = ()
    model: Annotated[tuple[str, ...], Option("An architecture.", "NAME")] = ()
    recipe: Annotated[tuple[str, ...], Option("fast or paper.", "NAME")] = ()
    epochs: Annotated[tuple[int, ...], Option("For a quick look.", "N")] = ()
    seed: Annotated[tuple[int, ...], Option("A seed.", "N")] = ()
    task: Annotated[tuple[str, ...], Option("keyword or speaker.", "TASK")] = ()
    classes: Annotated[tuple[str, ...], Option("Labels, with commas.", "LABELS")] = ()
    target: Annotated[tuple[str, ...], Option("A target label.", "LABEL")] = ()
    rate: Annotated[tuple[float, ...], Option("A poisoning rate.", "SHARE")] = ()
    voices: Annotated[tuple[str, ...], Option("Timbre candidates for vsvc.", "DIR")] = ()
    sounds: Annotated[tuple[str, ...], Option("A pool of sounds for daba.", "DIR")] = ()


class _ExecutorOptions(OptionGroup):
    """The parameters of `earmark.study` that choose its executor."""

    help_panel: ClassVar[str] = RayOptions.help_panel

    engine: Annotated[str, Option("Where runs execute.", "local|ray", show_default=True)] = "local"
    jobs: Annotated[
        int | None, Option("Runs at once; by default 1, or all that fit on Ray.", "N")
    ] = None
    device: Annotated[str, Option(DEVICE_HELP, "DEVICE", show_default=True)] = "auto"


@register_command(app, _OverrideOptions, _ExecutorOptions, RayOptions, printers=["study.terminal"])
def study(
    source: Annotated[
        str, typer.Argument(help="A preset from `earmark list`, or a TOML file.", metavar="STUDY")
    ],
    out: Annotated[Path | None, build_option("A new directory, or one to resume.", "DIR")] = None,
    dry_run: Annotated[
        bool,
        build_option("Check and list the runs, and estimate their time.", None, None, "--dry-run"),
    ] = False,
    allow_code: Annotated[
        bool,
        build_option("Let the file import classes as module:Class.", None, None, "--allow-code"),
    ] = False,
    pairs: Annotated[
        list[str] | None,
        build_option(
            "Any setting, or AXIS=CASE. KEY= unsets.", "KEY=VALUE", _OVERRIDE_PANEL, "--set"
        ),
    ] = None,
    **options: Any,
) -> Any:
    """Run a grid of runs, and write its tables. The same command resumes it."""
    overrides: dict[str, list[Any]] = {}
    for pair in pairs or ():
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise UsageError(f"Write --set KEY=VALUE, not --set {pair}.")
        overrides.setdefault(key, []).extend(_parse_values(key, text))
    return earmark.study(
        source, out=out, set=overrides, dry_run=dry_run, allow_code=allow_code, **options
    )


def _parse_values(key: str, text: str) -> list[Any]:
    if not text.startswith("["):
        return [text]
    try:
        return tomllib.loads(f"values = {text}")["values"]
    except (ValueError, RecursionError):
        raise UsageError(f'{key}: Write a list as in TOML: [1, 2] or ["a", "b"].') from None
