"""Commands that inject backdoors and train models."""

from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any

import typer

import earmark
from earmark.cli.command import register_command
from earmark.cli.options import ComputeOptions, Data, Model, Out, Overwrite, Triggers, build_option
from earmark.options import ATTACK_OPTIONS, RUN_OPTIONS, DataOptions, MaterialOptions, TrainOptions

app = typer.Typer()


@register_command(app, ComputeOptions)
def demo(
    out: Annotated[
        Path | None, build_option("By default a new directory, earmark-demo.", "DIR")
    ] = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> Any:
    """Run an attack, an audit and a retraining on bundled synthetic speech, offline."""
    names = chain(["earmark-demo"], (f"earmark-demo-{number}" for number in count(2)))
    out = out or next(Path(name) for name in names if overwrite or not Path(name).exists())
    return earmark.demo(out=out, overwrite=overwrite, **options)


@register_command(app, *RUN_OPTIONS, ComputeOptions, printers=["attacks"])
def run(
    data: Data,
    trigger: Triggers,
    out: Out,
    model: Model = "tcresnet",
    overwrite: Overwrite = False,
    **options: Any,
) -> Any:
    """Poison a corpus, train a victim and a clean model, evaluate both and write a report."""
    return earmark.run(data, trigger=trigger, out=out, model=model, overwrite=overwrite, **options)


@register_command(app, MaterialOptions, ComputeOptions, printers=["attacks"])
def trigger(
    source: Annotated[Path, typer.Argument(help="An audio file, or a directory.", metavar="IN")],
    out: Annotated[Path, typer.Argument(help="A .wav file, or a new directory.", metavar="OUT")],
    trigger: Annotated[str, build_option("A name, with any settings, or a plan's file.", "NAME")],
    test_form: Annotated[
        bool, build_option("Use the form that goes on test clips.", None, None, "--test-form")
    ] = False,
    overwrite: Overwrite = False,
    **options: Any,
) -> Any:
    """Apply a trigger to a file or a directory."""
    return earmark.trigger(
        source, out, trigger=trigger, test_form=test_form, overwrite=overwrite, **options
    )


@register_command(
    app, *ATTACK_OPTIONS, TrainOptions, DataOptions, ComputeOptions, printers=["attacks"]
)
def poison(
    data: Data,
    out: Annotated[Path, typer.Argument(help="A new directory for the copy.", metavar="OUT")],
    trigger: Triggers,
    model: Model = "tcresnet",
    **options: Any,
) -> Any:
    """Write a poisoned copy of a corpus, with a manifest that says so.

    The training options describe the surrogate, for a trigger that is fitted on one.
    """
    return earmark.poison(data, out, trigger=trigger, model=model, **options)


@register_command(app, TrainOptions, DataOptions, ComputeOptions, printers=["attacks"])
def train(
    data: Data, out: Out, model: Model = "tcresnet", overwrite: Overwrite = False, **options: Any
) -> Any:
    """Train a model on a corpus as it is."""
    return earmark.train(data, out=out, model=model, overwrite=overwrite, **options)
