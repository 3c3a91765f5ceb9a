"""Measure everything that needs a GPU, and check that it agrees with the CPU.

    python benchmarks/speed_gpu.py SPEECH-COMMANDS-FOLDER --out results/speed/gpu.json

`--rehearse` takes every step at a tiny size, also on a CPU, and its times mean nothing. The exit
status is 1 if the two devices disagree.
"""

import dataclasses
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timing
import torch
from speed_floor import count_flops, measure_peak_flops
from speed_parts import build_small_trainer, fit_trigger, load_waveforms, synchronize
from timing import Row
from torch import Tensor, nn

from earmark.api.options import build_trainer
from earmark.devices import describe_hardware, resolve_device
from earmark.progress import suppress_info
from earmark.training.loop import fork_seeded_rng
from earmark.training.prediction import extract_features, predict_classes
from earmark.training.recipes import Recipe
from earmark.training.trainer import Trainer, TrainingJob, train_concurrently
from earmark.triggers import TRIGGERS

MODELS = ("resnet18", "lstm", "kwt")

_MIN_AGREEMENT_DB = 30  # of the typical clip: rounding can move a pitch mark or a pip in a few
_MAX_LOSS_DIFFERENCE = 0.1


def train_eagerly(
    network: nn.Module, features: Tensor, label_indices: Tensor, recipe: Recipe
) -> None:
    """Train by the papers' recipe, eagerly and in float32, on features that lie on the device."""
    optimizer = torch.optim.SGD(network.train().parameters(), recipe.learning_rate, momentum=0.9)
    for _ in range(recipe.epochs):
        order = torch.randperm(len(features), device=features.device)
        for indices in order[: len(order) // recipe.batch * recipe.batch].split(recipe.batch):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(network(features[indices]), label_indices[indices])
            loss.backward()
            optimizer.step()
    loss.item()  # waits for a GPU to finish


@dataclasses.dataclass(frozen=True)
class GpuBenchmark:
    """The corpus and device, and whether this is a rehearsal."""

    data: Path
    directory: Path
    device: str
    rehearse: bool

    def trainer(self, model: str, **options: Any) -> Trainer:
        return build_trainer(self.data, model, self.device, options)

    def compare_trigger(self, name: str) -> Row:
        """Apply one fitted trigger on both devices, and compare clip by clip."""
        trainer = build_small_trainer(self.data, self.directory, self.device)
        trigger = fit_trigger(name, trainer)
        sample_rate, decibels = max(16_000, trigger.min_sample_rate), []
        clips = load_waveforms(trainer, 4 if self.rehearse else 64, sample_rate)
        for variant in trigger, trigger.for_testing():
            cpu_value, device_value = (
                variant(x, sample_rate, range(len(x))).cpu() for x in (clips.cpu(), clips)
            )
            decibels.append(
                20
                * (cpu_value.norm(dim=1) / ((cpu_value - device_value).norm(dim=1) + 1e-9)).log10()
            )
        typical = min(float(values.median()) for values in decibels)
        worst = float(torch.cat(decibels).min())
        return {"typical dB": typical, "worst dB": worst, "agrees": typical >= _MIN_AGREEMENT_DB}

    def compare_training(self, model: str) -> Row:
        """Train from one seed on both devices, which draw the same batches, and compare losses."""
        small = (
            self.data
            if self.rehearse
            else timing.sample_corpus(self.data, self.directory / "few", 500)
        )
        trainer = build_trainer(small, model, self.device, {"epochs": 1 if self.rehearse else 2})
        on_cpu = dataclasses.replace(trainer, device=torch.device("cpu"))
        cpu_value, device_value = (side.train(0).history[-1].loss for side in (on_cpu, trainer))
        agrees = abs(device_value / cpu_value - 1) <= _MAX_LOSS_DIFFERENCE
        return {"CPU loss": cpu_value, "device loss": device_value, "agrees": agrees}

    def time_paper_recipe(self, model: str) -> Row:
        """Time an epoch: eager, Earmark's alone, and Earmark's among eight at once.

        Earmark's times include its first eager steps and the graph's capture, and the time of
        eight includes their set-up and storage too.
        """
        epochs, concurrent_count = (1, 2) if self.rehearse else (5, 8)
        trainer = self.trainer(model, recipe="paper", epochs=epochs)
        corpus, device, recipe = trainer.corpus, trainer.device, trainer.recipe
        with fork_seeded_rng(0):
            classifier = trainer.card.build_classifier(trainer.architecture).to(device)
        features = (
            extract_features(classifier, corpus.get_audio_sequence(trainer.train_indices))
            .float()
            .contiguous()
        )
        label_indices = torch.from_numpy(corpus.label_indices[trainer.train_indices]).to(device)
        once = dataclasses.replace(recipe, epochs=1, batch=min(recipe.batch, len(label_indices)))
        eager = partial(train_eagerly, classifier.network, features, label_indices, once)
        (eager_s,) = timing.time_best_of([eager], 1 if self.rehearse else 3)

        trainer.train(0, epochs=1)  # loads the kernels, as the eager loop's first epoch did
        alone_s = trainer.train(1).seconds / epochs
        jobs = [TrainingJob(trainer, 2 + index) for index in range(concurrent_count)]
        concurrent_s = timing.time_call(partial(train_concurrently, jobs)) / (
            concurrent_count * epochs
        )
        floor_s = self._compute_lower_bound_s(trainer) / epochs
        return {
            "eager s": eager_s,
            "alone s": alone_s,
            "together s": concurrent_s,
            "floor s": floor_s,
            "ratio alone": eager_s / alone_s,
            "ratio together": eager_s / concurrent_s,
            "times the floor, alone": alone_s / floor_s,
            "times the floor, together": concurrent_s / floor_s,
        }

    def time_fast_resnet(self) -> Row:
        """Train ResNet-18 by the fast recipe, capture included, and measure its accuracy."""
        trainer = self.trainer("resnet18", epochs=1 if self.rehearse else None)
        trainer.train(1, epochs=1)
        trained, indices = trainer.train(0), trainer.test_indices
        predictions = predict_classes(
            trained.classifier, trainer.corpus.get_audio_sequence(indices)
        )
        accuracy = float((predictions == trainer.corpus.label_indices[indices]).mean())
        floor_s = self._compute_lower_bound_s(trainer)
        times = {"s": trained.seconds, "floor s": floor_s}
        return times | {"times the floor": trained.seconds / floor_s, "accuracy": accuracy}

    def time_study(self, jobs: int) -> Row:
        """Run Table III's study by the fast recipe from an empty cache, as a user would."""
        options = ["--data", self.data, "--recipe", "fast", "--set", "classes=", "--jobs", jobs]
        if self.rehearse:
            options += ["--model", "lstm", "--seed", 0, "--epochs", 1, "--rate", 0.1]
            options += ["--set", "trigger=pbsm", "--set", "trigger=jingleback"]
        options += ["--device", self.device, "--out", self.directory / "grid", "--json"]
        earmark = [sys.executable, "-m", "earmark"]
        timing.run_process([*earmark, "cache", "clear"])
        process = timing.run_process([*earmark, "study", "cai2024-table3", *options])
        if "cells" not in (record := json.loads(process.output or "{}")):
            sys.exit(process.errors)
        # A victim for each run, and a twin for each model, seed and front end.
        trained = [cell["result"]["training"] for cell in record["cells"] if cell["result"]]
        clean_models = {(t["model"], t["seed"], json.dumps(t["front_end"])): t for t in trained}
        floor_s = sum(
            self._compute_lower_bound_s(self.trainer(t["model"], epochs=t["recipe"]["epochs"]))
            for t in (*trained, *clean_models.values())
        )
        counts = {
            "models": len(trained) + len(clean_models),
            "failed": record["failed"],
            "jobs": jobs,
        }
        times = {
            "s": process.seconds,
            "floor s": floor_s,
            "times the floor": process.seconds / floor_s,
        }
        return counts | times

    def _compute_lower_bound_s(self, trainer: Trainer) -> float:
        """Return a whole training's counted operations over the device's measured rate."""
        synchronize(trainer.device)
        recipe, flops_per_clip = (
            trainer.recipe,
            count_flops(trainer.architecture.name, trainer.spec.recipe),
        )
        flops_per_s = measure_peak_flops(trainer.device, recipe.half_precision)
        return flops_per_clip * len(trainer.train_indices) * recipe.epochs / flops_per_s


def main() -> None:
    """Measure the chosen rows."""
    parser = timing.build_parser(__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--jobs", type=int, default=4, help="the study's runs at once")
    arguments = parser.parse_args()
    if (device := resolve_device(arguments.device)).type != "cuda" and not arguments.rehearse:
        parser.error("there is no GPU here: pass --rehearse to try the steps on the CPU")
    with timing.create_workspace() as directory, suppress_info():
        data = (
            timing.sample_corpus(arguments.data, directory / "tiny", 20)
            if arguments.rehearse
            else arguments.data
        )
        benchmark = GpuBenchmark(data, directory, arguments.device, arguments.rehearse)
        rows: dict[str, Callable[[], Row]] = {}
        for name in TRIGGERS.get_import_paths():
            rows[f"agreement of {name}"] = partial(benchmark.compare_trigger, name)
        for model in ("tcresnet", *MODELS):
            rows[f"agreement of training {model}"] = partial(benchmark.compare_training, model)
        for model in MODELS:
            rows[f"an epoch of {model}, paper"] = partial(benchmark.time_paper_recipe, model)
        rows["resnet18, fast"] = benchmark.time_fast_resnet
        rows["Table III, fast"] = partial(benchmark.time_study, arguments.jobs)

        agreed = True
        for name in timing.select_names(rows, arguments.only):
            row = rows[name]()
            agreed &= row.get("agrees", True)
            timing.save_row(arguments.out, name, row | {"device": describe_hardware(device)})
    sys.exit(not agreed)


if __name__ == "__main__":
    main()
