"""`earmark voices`: voice selection, and training of speaker embedders and voice converters."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from earmark.api.converters import ConverterJob, train_converter
from earmark.devices import resolve_device
from earmark.errors import UsageError
from earmark.files import PathLike, open_output_directory, write_atomically
from earmark.output_files import EMBEDDER_FILES, SELECTION_FILES
from earmark.progress import log_info
from earmark.registry import to_list
from earmark.reports.voices import plot_distance_matrix
from earmark.voices.candidates import read_candidates
from earmark.voices.selection import MIN_SECONDS, SelectionRecord, select_voices
from earmark.voices.stargan.storage import ConverterCard
from earmark.voices.verification import prepare_trials, split_speakers
from earmark.voices.xvector import MAX_CHANNELS, XVectorCard, save_embedder
from earmark.voices.xvector_training import prepare_speech, train_xvector

Corpora = PathLike | Sequence[PathLike]

_DISTANCE_PLOT_FILE = "distances.png"
_DEFAULT_EMBEDDER_STEP_COUNT = 6000


def voices_select(
    directory: PathLike | None = None,
    *,
    count: int,
    rule: str = "greedy",
    threshold: float | None = None,
    seed: int = 0,
    embedder: PathLike | None = None,
    min_seconds: float = MIN_SECONDS,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> SelectionRecord:
    """Select voices whose speaker embeddings lie far apart.

    Args:
        directory: A directory for each speaker, or a corpus that names its speakers. None is the
            bundled synthetic voices.
        count: How many voices to choose.
        rule: `greedy`, `threshold` or `random`.
        threshold: For the rule of that name, the distance that chosen voices must exceed.
            None is the median distance between candidates.
        seed: For the random rule, and for the threshold rule's choice of a single voice.
        embedder: A directory from `voices_train`; None is the bundled network.
        min_seconds: Candidates with less speech than this, excluding pauses, are left out.
        out: A directory for `selection.json` and the picture `distances.png`.
        overwrite: Whether earlier results in `out` are replaced.
    """
    inputs = [directory, embedder]
    with (
        open_output_directory(out, inputs=inputs, overwrite=overwrite, patterns=SELECTION_FILES)
        if out
        else nullcontext() as output_directory
    ):
        record = select_voices(
            read_candidates(directory),
            count,
            rule=rule,
            threshold=threshold,
            seed=seed,
            embedder=embedder,
            min_seconds=min_seconds,
        ).to_record()
        if output_directory:
            record.save(output_directory / "selection.json")
            write_atomically(output_directory / _DISTANCE_PLOT_FILE, plot_distance_matrix(record))
    if out:
        log_info(f"Picture: {Path(out) / _DISTANCE_PLOT_FILE}")
    return record


def voices_train(
    data: Corpora,
    *,
    out: PathLike,
    count: int | None = None,
    sources: Corpora = (),
    minutes: float | None = None,
    resume: bool = False,
    hold_out: Sequence[str] = (),
    steps: int | None = None,
    channels: int = 128,
    credit: str = "",
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> XVectorCard | ConverterCard:
    """Train an x-vector embedder; or, given a `count` of voices, a StarGANv2-VC converter.

    The embedder is measured on held-out speakers. The converter's directory is written
    every two minutes, with a page of loss curves and clips.

    Args:
        data: One or more corpora that name their speakers, each speaker in only one of them.
        out: The directory to write: an `embedder` for `voices_select`, or a `converter` for VSVC.
        count: How many voices to select, by the greedy rule, and train a converter for.
        sources: For a converter, more corpora whose training clips it learns to convert from.
        minutes: For a converter, stop after this long, even with steps left.
        resume: For a converter, resume the training in `out`, if there is one.
        hold_out: For an embedder, the speakers held out for the equal error rate. By default a
            tenth is drawn.
        steps: Batches to train on in all: by default 6,000, or for a converter 20,000.
        channels: The width of the networks. The papers' converter has 512.
        credit: The attribution of the speech, which is stored beside the weights.
        seed: Seeds the training and the draw of held-out speakers.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        overwrite: Whether earlier results in `out` are replaced.
    """
    if steps is not None and steps < 1:
        raise UsageError(f"Training needs at least 1 step, not {steps}.")
    paths, torch_device = to_list(data), resolve_device(device)
    if count is not None:
        if hold_out:
            raise UsageError("--hold-out is for an embedder, and --count for a converter.")
        job = ConverterJob(
            paths, to_list(sources), count, channels, steps, seed, credit, torch_device
        )
        return train_converter(job, Path(out), minutes=minutes, resume=resume, overwrite=overwrite)

    if sources or resume or minutes is not None:
        raise UsageError("--sources, --minutes and --resume are for a converter. Add --count M.")
    if not 1 <= channels <= MAX_CHANNELS:
        raise UsageError(f"The network takes 1 to {MAX_CHANNELS} channels, not {channels}.")
    steps = steps or _DEFAULT_EMBEDDER_STEP_COUNT
    with open_output_directory(
        out, inputs=paths, overwrite=overwrite, patterns=EMBEDDER_FILES
    ) as directory:
        speakers = [speaker for path in paths for speaker in read_candidates(path)]
        training, held_out = split_speakers(speakers, hold_out, seed)
        trials, speech = prepare_trials(held_out), prepare_speech(training)
        network = train_xvector(
            speech, channels=channels, steps=steps, seed=seed, device=torch_device
        )
        card = XVectorCard(
            channels=channels,
            steps=steps,
            seed=seed,
            speakers=speech.speaker_count,
            speech_seconds=speech.duration_s,
            credit=credit,
            held_out=trials.evaluate_embedder(network),
        )
        save_embedder(network, card, directory)
    log_info(f"Use it with: earmark voices select --embedder {out}")
    return card
