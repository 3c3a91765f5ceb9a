"""Repair the victims of finished runs with 5% of their clean training clips, and measure them.

    python benchmarks/repair.py DATA OUT RUN... [--method NAME]... [--twin] [--relearn]
    python benchmarks/repair.py --table OUT

Every method gets the same clips, and none is told the trigger or the target. Figures come from the
clips that the run was measured on. Each pair of run and method is one JSON file in OUT, and
those that are there already are skipped. The published methods run at their full-length defaults.
"""

import argparse
import copy
import json
import time
from pathlib import Path

import numpy as np
import torch

from earmark.corpora import load_corpus
from earmark.defenses import DEFENSES, TrustedDataset
from earmark.devices import describe_hardware
from earmark.evaluation.results import RunResult
from earmark.evaluation.test_sets import EvaluationSetBuilder
from earmark.models.loading import load_model
from earmark.poisoning.attack import Backdoor
from earmark.poisoning.plan import Plan
from earmark.registry import build_from_settings, get_settings
from earmark.training.loop import fit_classifier, fork_seeded_rng
from earmark.training.prediction import extract_features
from earmark.training.recipes import Recipe
from earmark.triggers import TRIGGERS
from earmark.unlearning.validation import estimate_accuracy_loss

METHODS = ("repair", "fine-tuning", "fine-pruning", "anp", "ft-sam", "gn-ft")
TRUSTED_FRACTION = 0.05
RELEARN_CLIPS = 10
RELEARN = Recipe("adamw", 1e-3, 5, scheduled=True, shift=0.1, gain_db=6.0, half_precision=False)
CPU = torch.device("cpu")


class RepairTrial:
    """One run's victim, with trusted clips and the clips to measure on."""

    def __init__(self, data: Path, run: Path, twin: bool) -> None:
        plan, result = Plan.load(run / "plan.json"), RunResult.load(run / "result.json")
        self.corpus = corpus = load_corpus(data, plan.data)
        self.twin = load_model(run / "clean-model").classifier
        self.victim = self.twin if twin else load_model(run / "model").classifier
        (planned,) = plan.backdoors
        if ":" in planned.trigger.name:  # one of the benchmarks' own
            trigger = build_from_settings(
                TRIGGERS.resolve_class(planned.trigger.name), planned.trigger.settings
            )
        else:
            trigger = planned.restore_trigger()
        self.backdoor, split = Backdoor(trigger, planned.target), result.corpus.measured_on

        poisoned = {clip.id for clip in planned.clips}
        indices = corpus.get_training_indices(evaluate_on_validation=split == "validation")
        self.poisoned_indices = [index for index in indices if corpus.clips[index].id in poisoned]
        indices = [index for index in indices if corpus.clips[index].id not in poisoned]
        clean = TrustedDataset(
            corpus.get_audio_sequence(indices),
            corpus.label_indices[indices],
            plan.seed,
            task=corpus.task,
        )
        subset = clean.draw(TRUSTED_FRACTION)
        self.trusted = TrustedDataset(
            subset.sounds, subset.classes, plan.seed, is_subsampled=True, task=corpus.task
        )

        builder = EvaluationSetBuilder(corpus, corpus.get_split_indices(split), corpus.labels, CPU)
        self.evaluation_sets = builder.build_clean(), builder.build_triggered(self.backdoor)
        self.features = [
            extract_features(self.victim, evaluation_set.sounds)
            for evaluation_set in self.evaluation_sets
        ]
        self.before = self.compute_hits(self.victim)
        self.common = {
            "measured_on": split,
            "trusted_clips": len(subset.sounds),
            "original": self.estimate_rates(self.before),
            "twin": self.estimate_rates(self.compute_hits(self.twin)),
            "hardware": describe_hardware(CPU),
        }

    @torch.no_grad()
    def compute_hits(self, model):
        """Return which untouched clips are right, and which triggered ones reach the target."""
        return [
            torch.cat([model.network(part.float()) for part in features.split(64)])
            .argmax(1)
            .numpy()
            == evaluation_set.targets
            for features, evaluation_set in zip(self.features, self.evaluation_sets, strict=True)
        ]

    def estimate_rates(self, hits):
        estimates = (
            evaluation_set.estimate_proportion(hit_mask)
            for evaluation_set, hit_mask in zip(self.evaluation_sets, hits, strict=True)
        )
        return dict(
            zip(("accuracy", "success"), (item.model_dump() for item in estimates), strict=True)
        )

    def repair(self, name: str, relearn: bool) -> dict:
        method, model = DEFENSES.parse_instance(name), copy.deepcopy(self.victim)
        start = time.process_time()
        with fork_seeded_rng(self.trusted.seed):
            method.repair(model, self.trusted, lambda _: None)
        seconds, hits = time.process_time() - start, self.compute_hits(model.eval())
        lost = estimate_accuracy_loss(self.before[0], hits[0], self.evaluation_sets[0].speakers)
        record = {
            "method": name,
            "settings": {k: v for k, v in get_settings(method).items() if k != "share"},
            **self.common,
            "repaired": {**self.estimate_rates(hits), "accuracy_lost": lost.model_dump()},
            "cpu_seconds": round(seconds, 1),
        }
        if relearn:
            record["relearned"] = {"repaired": self.relearn(model), "twin": self.relearn(self.twin)}
        return record

    def relearn(self, model) -> dict:
        """Train a copy briefly on the trusted clips and a few poisoned ones, and give success."""
        model, rng = copy.deepcopy(model), np.random.default_rng(0)
        indices = rng.choice(self.poisoned_indices, RELEARN_CLIPS, replace=False).tolist()
        poison = self.backdoor.trigger.apply_to_audio(
            self.corpus.get_audio_sequence(indices), indices, CPU
        )
        target = self.corpus.get_label_index(self.backdoor.target)
        label_indices = torch.tensor([*self.trusted.classes, *[target] * len(poison)])
        fit_classifier(
            model, extract_features(model, [*self.trusted.sounds, *poison]), label_indices, RELEARN
        )
        return self.estimate_rates(self.compute_hits(model))["success"]


def format_estimate(estimate: dict) -> str:
    """Format an estimate and its confidence interval in percent."""
    return "{} ({} to {})".format(*(f"{100 * estimate[k]:.1f}" for k in ("value", "low", "high")))


def print_table(directory: Path) -> None:
    """Print every record as Markdown."""
    runs: dict[str, list[dict]] = {}
    for path in sorted(directory.glob("*.json")):
        record = json.loads(path.read_text())
        runs.setdefault(record["run"], []).append(record)
    print("| Victim | Method | Success | Accuracy | Points lost | Relearned (twin) | CPU s |")
    print("|---|---|---|---|---|---|---|")
    for run, records in runs.items():
        for name in ("original", "twin"):
            rates = records[0][name]
            success, accuracy = (format_estimate(rates[key]) for key in ("success", "accuracy"))
            print(f"| {run} | {name} | {success} | {accuracy} | | | |")
        for record in sorted(
            records, key=lambda item: (item["method"] != "repair", item["method"])
        ):
            rates, relearned = record["repaired"], record.get("relearned")
            cells = [
                format_estimate(rates[key]) for key in ("success", "accuracy", "accuracy_lost")
            ]
            cells.append(" / ".join(map(format_estimate, relearned.values())) if relearned else "")
            print(f"| | {record['method']} | {' | '.join(cells)} | {record['cpu_seconds']:.0f} |")


def main() -> None:
    """Run the repairs, or print their table."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", type=Path, nargs="+", metavar="DATA OUT RUN")
    parser.add_argument("--method", action="append", help="by default all six")
    parser.add_argument("--twin", action="store_true", help="repair the clean twin instead")
    parser.add_argument("--relearn", action="store_true", help="after Earmark's own repair")
    parser.add_argument("--table", action="store_true", help="print the records in OUT")
    arguments = parser.parse_args()
    if arguments.table:
        print_table(arguments.paths[0])
        return
    data, out, *runs = arguments.paths
    out.mkdir(parents=True, exist_ok=True)
    for run in runs:
        title = run.name + "-twin" * arguments.twin
        paths = {name: out / f"{title}.{name}.json" for name in arguments.method or METHODS}
        missing = [name for name, path in paths.items() if not path.exists()]
        trial = RepairTrial(data, run, arguments.twin) if missing else None
        for name in missing:
            record = trial.repair(name, arguments.relearn and name == "repair")
            paths[name].write_text(json.dumps({"run": title, **record}) + "\n")
            rates = record["repaired"]
            print(
                title,
                name,
                format_estimate(rates["success"]),
                format_estimate(rates["accuracy_lost"]),
                flush=True,
            )


if __name__ == "__main__":
    main()
