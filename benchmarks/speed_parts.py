"""Time each trigger, converter, front end, model and recipe, in one process.

    python benchmarks/speed_parts.py SPEECH-COMMANDS-FOLDER [--only PATTERN] [--out FILE.json]

A part's first call is on ten clips. Its time for a clip is the better of two calls on `--clips`.
Models train for a few steps only, after a first few, and the fitted triggers' search likewise.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path

import timing
import torch
from timing import Row
from torch import Tensor

from earmark.api.options import build_trainer
from earmark.audio.batching import stack_windows
from earmark.audio.frontends import FRONT_ENDS
from earmark.devices import get_batch_size, resolve_device
from earmark.models import MODELS, Classifier
from earmark.models.architecture import resolve_architecture
from earmark.options import RecipeName
from earmark.poisoning.context import TrainingContext
from earmark.progress import suppress_info
from earmark.training.loop import TrainingLoop, fork_seeded_rng
from earmark.training.prediction import extract_features
from earmark.training.recipes import Recipe, build_recipe
from earmark.training.trainer import Trainer
from earmark.triggers import TRIGGERS, Materials, Trigger
from earmark.triggers.fitted import OptimizedAdditiveTrigger

FULL_TRAIN_CLIP_COUNT = 15_034  # training clips, which set the fast recipe's batch

_SEARCH_STEPS = 5
_HEAVY_WEIGHTS, _HEAVY_BATCH = 10**6, 16  # on a CPU


def synchronize(device: torch.device) -> None:
    """Wait for the queued kernels of a CUDA `device`."""
    if device.type == "cuda":
        torch.cuda.synchronize()


def fit_trigger(name: str, trainer: Trainer) -> Trigger:
    """Return a trigger that is ready to apply; one that is optimised gets only a few steps."""
    trigger = TRIGGERS.parse_instance(name)
    if isinstance(trigger, OptimizedAdditiveTrigger):
        trigger = dataclasses.replace(trigger, steps=_SEARCH_STEPS)
    context = TrainingContext(trainer, 0, trainer.corpus.labels[-1])
    return trigger.fit(Materials(device=trainer.device, surroundings=context))


def time_per_clip(work: Callable[[Tensor], object], clips: Tensor) -> Row:
    """Time a first call on ten clips, and then the rate on all."""

    def call(batch: Tensor) -> None:
        work(batch)
        synchronize(clips.device)

    first = timing.time_call(partial(call, clips[:10]))
    (best,) = timing.time_best_of([partial(call, clips)], 2)
    return {"first ten ms": 1000 * first, "ms a clip": 1000 * best / len(clips)}


def load_waveforms(trainer: Trainer, count: int, sample_rate: int) -> Tensor:
    """Return one-second clips on the trainer's device."""
    indices = [index % len(trainer.corpus) for index in range(count)]
    return stack_windows(
        trainer.corpus.get_audio_sequence(indices), sample_rate, 1.0, trainer.device
    )


def time_trigger(name: str, trainer: Trainer, count: int) -> Row:
    """Time a trigger's fitting, with its surrogate already trained, and its use."""
    TrainingContext(trainer, 0, None).surrogate()
    fitted: list[Trigger] = []
    fit_s = timing.time_call(lambda: fitted.append(fit_trigger(name, trainer)))
    sample_rate = max(16_000, fitted[0].min_sample_rate)
    row = time_per_clip(
        partial(fitted[0], sample_rate=sample_rate), load_waveforms(trainer, count, sample_rate)
    )
    steps = {"fit steps": _SEARCH_STEPS} if isinstance(fitted[0], OptimizedAdditiveTrigger) else {}
    return row | {"fit s": fit_s} | steps


def time_front_end(name: str, trainer: Trainer, count: int) -> Row:
    """Time decoded audio to features, resampling included."""
    classifier = Classifier(torch.nn.Identity(), (), FRONT_ENDS[name]).to(trainer.device)
    audio_clips = list(
        trainer.corpus.get_audio_sequence(index % len(trainer.corpus) for index in range(count))
    )
    indices = torch.arange(count, device=trainer.device)
    return time_per_clip(
        lambda batch: extract_features(classifier, audio_clips[: len(batch)]), indices
    )


def build_untrained(
    model: str, recipe: RecipeName, device: torch.device
) -> tuple[Classifier, Recipe]:
    """Return an untrained classifier of ten classes, and its recipe for a full corpus."""
    architecture = resolve_architecture(model)
    front_end = FRONT_ENDS[architecture.traits.front_end or recipe]
    with fork_seeded_rng(0):
        classifier = architecture.build_classifier(list("0123456789"), front_end, 1.0)
    return classifier.to(device), build_recipe(recipe, architecture.traits, FULL_TRAIN_CLIP_COUNT)


def time_model(model: str, name: RecipeName, trainer: Trainer) -> Row:
    """Time a few training steps and prediction."""
    device = trainer.device
    classifier, recipe = build_untrained(model, name, device)
    warmup_steps, timed_steps = (5, 50) if device.type == "cuda" else (1, 4)
    if device.type == "cpu" and sum(w.numel() for w in classifier.parameters()) > _HEAVY_WEIGHTS:
        recipe, timed_steps = dataclasses.replace(recipe, batch=_HEAVY_BATCH), 1
    clips = load_waveforms(trainer, recipe.batch, classifier.sample_rate)
    features = (
        classifier.feature_extractor(clips)
        .half()
        .mT.repeat(warmup_steps + timed_steps + 1, 1, 1)
        .mT
    )
    label_indices = torch.arange(len(features)) % len(classifier.labels)

    def run_steps(count: int) -> None:
        for _ in range(count):
            next(steps)
        synchronize(device)

    with fork_seeded_rng(0):
        steps = TrainingLoop(
            classifier, features, label_indices, recipe, capturable=True
        ).run_steps()
        run_steps(warmup_steps)
        seconds_per_clip = timing.time_call(partial(run_steps, timed_steps)) / (
            timed_steps * recipe.batch
        )
    with torch.no_grad():
        inference_ms = time_per_clip(classifier.eval(), clips[: 4 * get_batch_size(device)])[
            "ms a clip"
        ]
    return {
        "batch": recipe.batch,
        "steps timed": timed_steps,
        "training ms a clip": 1000 * seconds_per_clip,
        "recipe minutes, extrapolated": seconds_per_clip
        * FULL_TRAIN_CLIP_COUNT
        * recipe.epochs
        / 60,
        "predicting ms a clip": inference_ms,
    }


def build_small_trainer(data: Path, directory: Path, device: str) -> Trainer:
    """Return a trainer of quick surrogates on 200 clips."""
    return build_trainer(
        timing.sample_corpus(data, directory / "small", 200), "tcresnet", device, {"epochs": 3}
    )


def main() -> None:
    """Time the chosen parts."""
    parser = timing.build_parser(__doc__)
    parser.add_argument("--clips", type=int)
    parser.add_argument(
        "--converter", help="also time vsvc with `stargan`, or a converter's folder"
    )
    arguments = parser.parse_args()
    count = arguments.clips or 8 * get_batch_size(resolve_device(arguments.device))
    with timing.create_workspace() as directory, suppress_info():
        trainer = build_small_trainer(arguments.data, directory, arguments.device)
        triggers = {name: name for name in TRIGGERS.get_import_paths()}
        if arguments.converter:
            triggers["vsvc, StarGAN"] = f"vsvc,converter={arguments.converter}"
        parts = {
            f"trigger {n}": partial(time_trigger, t, trainer, count) for n, t in triggers.items()
        }
        parts |= {f"front end {n}": partial(time_front_end, n, trainer, count) for n in FRONT_ENDS}
        parts |= {
            f"model {model}, {recipe}": partial(time_model, model, recipe, trainer)
            for model in MODELS.get_import_paths()
            for recipe in ("fast", "paper")
        }
        for name in timing.select_names(parts, arguments.only):
            timing.save_row(arguments.out, name, parts[name]())


if __name__ == "__main__":
    main()
