"""Measure the published filters.

    python benchmarks/filters.py DATA MODELS --tuning [CASE...]  # every layer, on validation runs
    python benchmarks/filters.py DATA MODELS [CASE...]  # the defaults, on cases of audit.py

DATA is as for audit.py. Each victim is trained once, without a twin, and kept under MODELS.
Each case is saved under results/filters.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from audit import CASES, Case, build_case, prepare_case

from earmark.defenses import DEFENSES
from earmark.devices import describe_hardware
from earmark.evaluation.filter_metrics import FilterEvaluator
from earmark.evaluation.test_sets import EvaluationSetBuilder
from earmark.files import write_atomically
from earmark.models.storage import load_classifier, save_classifier
from earmark.poisoning.injection import poison_corpus
from earmark.seeds import derive_seed

RESULTS = Path(__file__).parents[1] / "results" / "filters"
FILTERS = ("spectral-signatures", "spectre", "activation-clustering")
CANDIDATE_LAYERS = ("stem", "first-block", "blocks.1", "hidden")
# No seed or target is shared with a reported single-target case.
TUNING_CASES = {
    "pbsm-up": (build_case("pbsm", target="up", tuning=True), 101),
    "vsvc-down": (build_case("vsvc", target="down", tuning=True), 102),
}


def measure_filters(
    data: Path, model_directory: Path, selected: Case, seed: int, *, tuning: bool
) -> dict[str, Any]:
    """Return one victim's attack success and its filters' results."""
    attack, trainer = prepare_case(data, selected)
    poison = poison_corpus(attack, trainer, seed)
    if not (model_directory / "model.json").exists():
        victim = trainer.train(seed, poison.replacements).classifier
        save_classifier(victim, trainer.card, model_directory)
    victim, _ = load_classifier(model_directory)
    evaluator = FilterEvaluator(trainer, poison, victim, derive_seed(seed, "defense"))
    results = []
    for name in FILTERS:
        default = DEFENSES.parse_instance(name)
        for layer in CANDIDATE_LAYERS if tuning else [default.layer]:
            results.append(evaluator.evaluate(replace(default, layer=layer)))
    builder = EvaluationSetBuilder(
        trainer.corpus, trainer.test_indices, victim.labels, victim.device
    )
    return {
        "hardware": describe_hardware(victim.device),
        "success": [
            builder.build_triggered(b).measure_hit_rate(victim).model_dump()
            for b in poison.attack.backdoors
        ],
        "filters": [result.model_dump() for result in results],
    }


def main() -> None:
    """Measure the cases on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--tuning", action="store_true", help="compare layers on validation runs")
    arguments = parser.parse_intermixed_args()
    tuning = arguments.tuning
    cases = (
        TUNING_CASES if tuning else {name: (case, 0) for name, case in CASES.items() if case.victim}
    )
    RESULTS.mkdir(exist_ok=True)
    for name in arguments.cases or cases:
        record = measure_filters(
            arguments.data, arguments.models / name, *cases[name], tuning=tuning
        )
        path = RESULTS / f"{'tuning-' if tuning else ''}{name}.json"
        write_atomically(path, json.dumps(record, indent=1) + "\n")
        print(f"Saved {path.name}", flush=True)


if __name__ == "__main__":
    main()
