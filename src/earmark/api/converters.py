"""`earmark voices train --count`: selecting voices and training a converter for them."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from earmark.corpora import load_corpus
from earmark.devices import describe_hardware
from earmark.errors import EarmarkError, UsageError
from earmark.files import PathLike, open_output_directory, write_atomically
from earmark.models.whisper import load_whisper_encoder
from earmark.output_files import CONVERTER_FILES
from earmark.progress import log_info
from earmark.reports.converter import format_progress, render_converter_page
from earmark.reports.page import REPORT_FILENAME
from earmark.voices.candidates import read_candidates
from earmark.voices.selection import select_voices
from earmark.voices.source_filter import MIN_SECONDS
from earmark.voices.stargan.data import TrainingData
from earmark.voices.stargan.features import FEATURE_HOP_SECONDS
from earmark.voices.stargan.networks import MAX_VOICES, MIN_WIDTH, PAPER_WIDTH
from earmark.voices.stargan.session import TrainingSession
from earmark.voices.stargan.storage import BUNDLED_NAME, CARD_FILENAME, ConverterCard

SAVE_INTERVAL_S = 120.0

_DEFAULT_STEP_COUNT = 20_000


@dataclass(frozen=True)
class ConverterJob:
    """The validated arguments of `earmark.voices_train` for a converter."""

    data: Sequence[PathLike]
    sources: Sequence[PathLike]
    count: int
    channels: int
    steps: int | None
    seed: int
    credit: str
    device: torch.device

    def __post_init__(self) -> None:
        if not 1 <= self.count <= MAX_VOICES:
            raise UsageError(f"A converter takes 1 to {MAX_VOICES} voices, not {self.count}.")
        if not MIN_WIDTH <= self.channels <= PAPER_WIDTH:
            raise UsageError(
                f"A converter takes {MIN_WIDTH} to {PAPER_WIDTH} channels, not {self.channels}."
            )


def train_converter(
    job: ConverterJob, out: Path, *, minutes: float | None, resume: bool, overwrite: bool
) -> ConverterCard:
    """Train a converter, saving it and its report to `out` every `SAVE_INTERVAL_S` seconds."""
    if minutes is not None and not minutes > 0:
        raise UsageError(f"--minutes must be above 0, not {minutes:g}.")
    if resume and overwrite:
        raise UsageError("Give --resume to go on, or --overwrite to start again, not both.")
    has_converter = (out / CARD_FILENAME).exists()
    if has_converter and not (resume or overwrite):
        raise EarmarkError(
            f"{out} already holds a converter. Pass --resume to train it further, or --overwrite "
            "to start again."
        )
    deadline = time.monotonic() + 60 * (minutes or math.inf)
    session: TrainingSession | None = None
    while not session or (_is_unfinished(session.card) and time.monotonic() < deadline):
        may_overwrite = overwrite or has_converter or session is not None
        with open_output_directory(
            out, inputs=[*job.data, *job.sources], overwrite=may_overwrite, patterns=CONVERTER_FILES
        ) as directory:
            if not session:
                session = _create_session(job)
                if resume and has_converter:
                    session.resume(out, job.steps)
                log_info(
                    f"Voices: {', '.join(session.card.voices)}. "
                    f"Curves and clips: {out / REPORT_FILENAME}"
                )
            if _is_unfinished(session.card):
                session.train_for(min(SAVE_INTERVAL_S, deadline - time.monotonic()))
            samples = session.save(directory)
            write_atomically(
                directory / REPORT_FILENAME, render_converter_page(session.card, samples)
            )
        log_info(format_progress(session.card))
    log_info(
        f"Use it with: --trigger vsvc --converter {'./' if out == Path(BUNDLED_NAME) else ''}{out}"
    )
    return session.card


def _is_unfinished(card: ConverterCard) -> bool:
    return card.steps < card.planned_steps


def _create_session(job: ConverterJob) -> TrainingSession:
    candidates = [speaker for path in job.data for speaker in read_candidates(path)]
    sources = [load_corpus(path, keep_utterances=True) for path in job.sources]
    selected = select_voices(candidates, job.count, min_seconds=MIN_SECONDS).chosen
    for name, occurrence_count in Counter(voice.name for voice in selected).items():
        if occurrence_count > 1:
            raise EarmarkError(f"Two corpora have a speaker named {name!r}. Rename one of them.")
    whisper = load_whisper_encoder()
    training_data = TrainingData.from_candidates(selected, candidates, sources)
    card = ConverterCard(
        channels=job.channels,
        voices=tuple(voice.name for voice in selected),
        voice_seconds=tuple(
            round(len(frames) * FEATURE_HOP_SECONDS, 2) for frames in training_data.voices
        ),
        source_seconds=round(sum(map(len, training_data.pools)) * FEATURE_HOP_SECONDS, 2),
        speech_sha256=training_data.digest,
        seed=job.seed,
        planned_steps=job.steps or _DEFAULT_STEP_COUNT,
        hardware=describe_hardware(job.device),
        credit=job.credit,
    )
    return TrainingSession(card, training_data, whisper, job.device)
