"""The command line: parse, call one public function, print. Nothing here imports torch."""

import gc
import io
import sys
from typing import Annotated

import typer

import earmark
from earmark.cli import (
    attacks,
    audit,
    fetch,
    inspection,
    listen,
    models,
    over_the_air,
    plots,
    repair,
    scan,
    study,
    voices,
)

# Typer imports pydantic to convert a group's absent `--help` from None, which would slow the help
# of every command by half. It does not convert False.
_CONTEXT = {"default_map": {"help": False}}

app = typer.Typer(
    context_settings=_CONTEXT,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in attacks, study, audit, scan, repair, models, inspection, fetch:
    app.add_typer(commands.app)
_GROUPS = {
    "voices": voices.app,
    "air": over_the_air.app,
    "listen": listen.app,
    "picture": plots.app,
    "cache": inspection.cache,
}
for name, group in _GROUPS.items():
    app.add_typer(group, name=name, no_args_is_help=True, context_settings=_CONTEXT)


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Print it.")] = False) -> None:
    """Test speech classifiers against backdoors, and find poison in speech corpora."""
    if version:
        print(f"earmark {earmark.__version__}")
        raise typer.Exit


def main() -> None:
    """Run the command line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # labels may be in any script
    # Otherwise torch's many objects are walked again and again during import.
    gc.set_threshold(50_000)
    app(prog_name="earmark")
