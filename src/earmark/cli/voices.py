"""Commands about voices."""

from pathlib import Path
from typing import Annotated, Any

import typer

import earmark
from earmark.cli.command import register_command
from earmark.cli.options import ComputeOptions, Out, Overwrite, build_option

app = typer.Typer(
    help="Choose voices for vsvc, or train their embedder or converter.", no_args_is_help=True
)


@register_command(app)
def select(
    count: Annotated[int, build_option("How many voices: one for each backdoor.", "M")],
    directory: Annotated[
        Path | None,
        typer.Argument(
            help="A directory for each speaker, LibriSpeech or VCTK; by default synthetic voices.",
            metavar="DIR",
        ),
    ] = None,
    rule: Annotated[str, build_option("greedy, threshold or random.", "RULE")] = "greedy",
    threshold: Annotated[
        float | None,
        build_option("For that rule, the distance to exceed; by default the median.", "T"),
    ] = None,
    seed: Annotated[int, build_option("Seeds a random choice.", "N")] = 0,
    embedder: Annotated[
        Path | None,
        build_option("A directory from voices train; by default the bundled network.", "DIR"),
    ] = None,
    min_seconds: Annotated[
        float, build_option("Leave out candidates with less speech.", "S")
    ] = 3.0,
    out: Annotated[
        Path | None, build_option("A new directory for the JSON and a picture.", "DIR")
    ] = None,
    overwrite: Overwrite = False,
) -> Any:
    """Select voices whose speaker embeddings lie far apart."""
    return earmark.voices_select(
        directory,
        count=count,
        rule=rule,
        threshold=threshold,
        seed=seed,
        embedder=embedder,
        min_seconds=min_seconds,
        out=out,
        overwrite=overwrite,
    )


@register_command(app, ComputeOptions)
def train(
    data: Annotated[
        list[Path], typer.Argument(help="Corpora that name their speakers.", metavar="DATA...")
    ],
    out: Out,
    count: Annotated[
        int | None,
        build_option("Select this many voices, and train a converter.", "M", "Converter"),
    ] = None,
    sources: Annotated[
        list[Path] | None,
        build_option("More speech to convert from. Repeat for several.", "DATA", "Converter"),
    ] = None,
    minutes: Annotated[
        float | None, build_option("Stop after this long, even with steps left.", "T", "Converter")
    ] = None,
    resume: Annotated[
        bool, build_option("Go on with the training in --out.", None, "Converter", "--resume")
    ] = False,
    hold_out: Annotated[
        str,
        build_option(
            "Speakers to measure on, with commas; by default a tenth.", "NAMES", "Embedder"
        ),
    ] = "",
    steps: Annotated[
        int | None, build_option("Batches in all; by default 6000, or for a converter 20000.", "N")
    ] = None,
    channels: Annotated[int, build_option("The width; the papers' converter has 512.", "N")] = 128,
    credit: Annotated[
        str, build_option("Attribution of the speech; stored with the weights.")
    ] = "",
    overwrite: Overwrite = False,
    **options: Any,
) -> Any:
    """Train an x-vector embedder; or, with --count, a StarGANv2-VC converter for vsvc."""
    return earmark.voices_train(
        data,
        out=out,
        count=count,
        sources=sources or (),
        minutes=minutes,
        resume=resume,
        hold_out=[name.strip() for name in hold_out.split(",") if name.strip()],
        steps=steps,
        channels=channels,
        credit=credit,
        overwrite=overwrite,
        **options,
    )
