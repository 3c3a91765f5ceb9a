"""Measure STRIP in front of the victims of finished runs, and print a table row for each.

python benchmarks/input_checks.py commands/ RUN...  # each RUN is a folder from `earmark run`
"""

import json
import sys
from pathlib import Path

from earmark.corpora import load_corpus
from earmark.defenses import TrustedDataset
from earmark.defenses.strip import STRIP
from earmark.devices import describe_hardware
from earmark.evaluation.input_check_metrics import evaluate_input_check
from earmark.evaluation.pretrained import select_split_indices
from earmark.evaluation.test_sets import EvaluationSetBuilder
from earmark.models.storage import load_classifier
from earmark.poisoning.attack import Backdoor
from earmark.poisoning.plan import Plan

RECORD = Path(__file__).parents[1] / "results" / "strip.json"

if __name__ == "__main__":
    corpus, check, records = load_corpus(sys.argv[1]), STRIP(), {}
    for run in map(Path, sys.argv[2:]):
        victim, _ = load_classifier(run)
        (backdoor,) = Plan.load(run / "plan.json").backdoors
        poisoned = {clip.id for clip in backdoor.clips}
        indices = [
            index
            for index in select_split_indices(corpus, "train")
            if corpus.clips[index].id not in poisoned
        ]
        trusted = TrustedDataset(
            corpus.get_audio_sequence(indices), corpus.label_indices[indices], task=corpus.task
        )
        builder = EvaluationSetBuilder(
            corpus, select_split_indices(corpus, "test"), victim.labels, victim.device
        )
        evaluation_sets = (
            builder.build_clean(),
            builder.build_triggered(Backdoor(backdoor.restore_trigger(), backdoor.target)),
        )
        result = evaluate_input_check(check, victim, trusted, evaluation_sets)
        (metrics,), success = result.detections, evaluation_sets[1].measure_hit_rate(victim)
        records[run.name] = {
            "hardware": describe_hardware(victim.device),
            "success": success.model_dump(),
            "result": result.model_dump(),
        }
        auroc = f"{metrics.auroc.value:.2f} ({metrics.auroc.low:.2f} to {metrics.auroc.high:.2f})"
        cells = run.name, f"{success.value:.1%}", metrics.recall, metrics.false_alarms, auroc
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    RECORD.write_text(json.dumps(records, indent=1) + "\n")
