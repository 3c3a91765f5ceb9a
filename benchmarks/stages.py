"""Time a whole run, and each of its stages, against baselines on the same cores.

    pip install python-stretch audiomentations  # peers; one that is missing is left out
    python benchmarks/stages.py SPEECH-COMMANDS-FOLDER [--clips 2500] [--out FILE.json]

A stage's implementations run interleaved, and each one's minimum of three counts. The whole run
is timed once, on the whole corpus, as two processes.
"""

import dataclasses
import itertools
import json
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import plain
import timing
import torch
from threadpoolctl import threadpool_limits
from timing import Row, Work

import earmark
from earmark.api.options import build_trainer
from earmark.audio.batching import stack_windows
from earmark.audio.frontends import FRONT_ENDS
from earmark.corpora import load_corpus
from earmark.models import Classifier
from earmark.progress import suppress_info
from earmark.training.prediction import extract_features
from earmark.training.trainer import Trainer, TrainingJob, train_concurrently
from earmark.triggers import PBSM

Stage = tuple[int, dict[str, Work]]  # the number of clips, and each implementation by name

WHOLE_RUN = "earmark run, cold"

_FRESH_SEEDS = itertools.count()


@cache
def build_pitch_shifter(baseline: str) -> Callable[[np.ndarray], object]:
    """Set up a peer's pitch shift by five semitones, once in each process."""
    if baseline == "python_stretch":
        import python_stretch

        stretch = python_stretch.Signalsmith.Stretch()
        stretch.preset(1, plain.SAMPLE_RATE)
        stretch.setTransposeSemitones(5)
        return lambda samples: stretch.process(samples[None])
    if baseline == "audiomentations":
        import audiomentations

        return partial(audiomentations.PitchShift(5, 5, p=1), sample_rate=plain.SAMPLE_RATE)
    return plain.shift_pitch


def shift_all(baseline: str, clips: Sequence[np.ndarray]) -> None:
    """Shift clips one at a time."""
    for clip in clips:
        build_pitch_shifter(baseline)(clip)


def extract_librosa_features(front_end: str, paths: Sequence[Path]) -> None:
    """Load files and take their features, one at a time."""
    for path in paths:
        plain.compute_log_mel(plain.load_waveform(path), FRONT_ENDS[front_end])


def distribute_work(pool: Executor, work: Callable[[Any], None], items: Sequence[Any]) -> Work:
    """Split `items` among running workers. No results are returned, which favors the baseline."""
    count = 4 * timing.count_cores()
    return lambda: list(pool.map(work, [items[index::count] for index in range(count)]))


def build_pbsm_stage(trainer: Trainer, pool: Executor) -> Stage:
    """Earmark's whole trigger; the peers' pitch shift alone."""
    waveforms = stack_windows(
        trainer.corpus.get_audio_sequence(range(min(len(trainer.corpus), 512))),
        plain.SAMPLE_RATE,
        1.0,
    )
    implementations = {
        "earmark": lambda: PBSM()(waveforms.to(trainer.device), plain.SAMPLE_RATE).cpu(),
        "librosa": partial(shift_all, "librosa", waveforms.numpy()),
    }
    for baseline in filter(find_spec, ("librosa", "python_stretch", "audiomentations")):
        implementations[f"{baseline}, all cores"] = distribute_work(
            pool, partial(shift_all, baseline), waveforms.numpy()
        )
    return len(waveforms), implementations


def build_feature_stage(data: Path, front_end: str, device: torch.device, pool: Executor) -> Stage:
    """From an empty cache, so Earmark also lists, hashes, splits and stores the audio."""
    paths = timing.list_clips(data)
    classifier = Classifier(torch.nn.Identity(), (), FRONT_ENDS[front_end]).to(device)

    def run_earmark() -> None:
        earmark.cache_clear()
        extract_features(classifier, load_corpus(data).get_audio_sequence(range(len(paths)))).cpu()

    run_baseline = partial(extract_librosa_features, front_end)
    implementations = {
        "librosa": partial(run_baseline, paths),
        "librosa, all cores": distribute_work(pool, run_baseline, paths),
    }
    return len(paths), {"earmark": run_earmark, **implementations}


def build_training_stage(trainer: Trainer, models: int) -> Stage:
    """Epochs of tcresnet at a full corpus's batch, for one model or for a victim and its twin."""
    classifier, corpus = trainer.card.build_classifier(trainer.architecture), trainer.corpus
    features = list(
        extract_features(classifier, corpus.get_audio_sequence(trainer.train_indices))
        .float()
        .contiguous()
    )
    label_indices = corpus.label_indices[trainer.train_indices].tolist()
    recipe = dataclasses.replace(trainer.recipe, batch=min(128, len(label_indices)))
    vars(trainer)["recipe"] = recipe

    def run_baseline() -> None:
        for _ in range(models):
            plain.train(classifier.network, features, label_indices, recipe, trainer.device)

    def run_earmark() -> None:
        result = train_concurrently(
            [TrainingJob(trainer, next(_FRESH_SEEDS)) for _ in range(models)]
        )
        assert not any(trained.reused for trained in result)

    clips = models * recipe.epochs * (len(label_indices) - len(label_indices) % recipe.batch)
    return clips, {"earmark": run_earmark, "plain": run_baseline}


def time_whole_run(data: Path, directory: Path) -> Row:
    """Time `earmark run` from an empty cache, and the plain pipeline, both on the CPU."""
    earmark.cache_clear()
    options = "--trigger", "pbsm", "--target", "left", "--rate", 0.01, "--device", "cpu", "--json"
    commands = {
        "earmark": ["-m", "earmark", "run", data, *options, "--out", directory / "run"],
        "plain": [plain.__file__, data, "left"],
    }
    row: Row = {}
    for implementation, command in commands.items():
        if (process := timing.run_process([sys.executable, *command])).status:
            sys.exit(process.errors)
        result = json.loads(process.output)
        row |= {
            f"{implementation} s": process.seconds,
            f"{implementation} peak GB": process.peak_gb,
        }
        row |= {
            f"{implementation} {key}": result[key]
            for key in ("benign_accuracy", "attack_success_rate")
        }
    return row | {"ratio": row["plain s"] / row["earmark s"]}


def main() -> None:
    """Time the chosen stages on an even sample of the corpus, with a private cache."""
    parser = timing.build_parser(__doc__)
    parser.add_argument("--clips", type=int, default=2500)
    arguments = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(timing.count_cores(), spawn, threadpool_limits, (1,))

    with timing.create_workspace() as directory, pool, suppress_info():
        if timing.select_names([WHOLE_RUN], arguments.only):  # first, while this process is small
            timing.save_row(arguments.out, WHOLE_RUN, time_whole_run(arguments.data, directory))

        @cache
        def trainer() -> Trainer:
            data = timing.sample_corpus(arguments.data, directory / "corpus", arguments.clips)
            return build_trainer(data, "tcresnet", arguments.device, {"epochs": 3})

        def features(front_end: str, wav: bool = False) -> Stage:
            data = trainer().corpus.root
            data = timing.convert_to_wav(data, directory / "wav") if wav else data
            return build_feature_stage(data, front_end, trainer().device, pool)

        stages: dict[str, Callable[[], Stage]] = {
            "PBSM": lambda: build_pbsm_stage(trainer(), pool),
            "Files to features, fast": lambda: features("fast"),
            "Files to features, paper": lambda: features("paper"),
            "Files to features, fast, from WAV": lambda: features("fast", wav=True),
            "Training one tcresnet": lambda: build_training_stage(trainer(), 1),
            "Training a victim and its twin": lambda: build_training_stage(trainer(), 2),
        }
        for name in timing.select_names(stages, arguments.only):
            clips, implementations = stages[name]()
            times = dict(
                zip(
                    implementations,
                    timing.time_best_of(list(implementations.values())),
                    strict=True,
                )
            )
            row = {
                f"{implementation} ms": 1000 * time / clips
                for implementation, time in times.items()
            }
            earmark_s = times.pop("earmark")
            row |= {
                f"ratio to {implementation}": time / earmark_s
                for implementation, time in times.items()
            }
            timing.save_row(arguments.out, name, {"clips": clips, **row})


if __name__ == "__main__":
    main()
