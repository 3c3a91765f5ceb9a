"""Measure the scan beside Neural Cleanse and MM-BD, both at their full-length defaults.

    python benchmarks/scan.py [DATA MODELS [NAME ...] [--methods METHOD ...]]

DATA holds `commands`, `LibriSpeech`, `voices` and `ambient`. The victims and their clean twins
are trained into MODELS, unless they are there. A record in `results/scan` is not made again, so
without arguments this only prints. Trusted clips come from the test split.

A backdoor is effective if its success is at least 50%, and 30 points above the clean twin's. It
is caught if the verdict is `evidence` and the first finding is its target.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from scan_models import EXTERNAL, UNSEEN, Outcome, train_victim

import earmark
from earmark.corpora import load_corpus
from earmark.evaluation.results import RESULT_FILENAME, RunResult
from earmark.files import write_atomically
from earmark.metrics import estimate_proportion
from earmark.progress import suppress_info
from earmark.reports.study.text import TextTable, render_markdown_table
from earmark.reports.summaries import format_interval

RESULTS = Path(__file__).resolve().parents[1] / "results"
RECORDS = RESULTS / "scan"
ZOO = {
    name: arguments
    for name, *arguments in map(shlex.split, (RESULTS / "zoo.txt").read_text().splitlines())
}
MODEL_NAMES = ("model", "clean-model")
FEW, FEW_CLIPS = "scan-few", 3  # of each label
WITH_FEW = ("pbsm-go", "vsvc-up", "jingleback-cat", "pitch-yes", "piba-right")
ONNX = "scan-onnx"  # the same model, exported, so that it is a black box
METHODS = {"scan": "Scan", "neural-cleanse": "Neural Cleanse", "mm-bd": "MM-BD"}
MIN_SUCCESS, MIN_EXCESS = 0.5, 0.3

Record = dict[str, Any]


def load_outcome(name: str, data: Path, directory: Path) -> Outcome:
    """Train a victim and its twin if they are missing, and say how the attack went."""
    if not directory.exists() and name in ZOO:
        command = [sys.executable, "-m", "earmark", "run", *ZOO[name], "--out", str(directory)]
        subprocess.run(command, cwd=data, check=True, stdout=sys.stderr)
    elif not directory.exists():
        train_victim(name, data, directory)
    if name == EXTERNAL:
        return Outcome.model_validate_json((directory / "outcome.json").read_bytes())
    run = RunResult.load(directory / RESULT_FILENAME)
    return Outcome(
        target=run.backdoors[0].target,
        success=run.attack_success_rate,
        twin_success=run.controls["clean_model_success_rate"],
        accuracy=run.benign_accuracy,
    )


def is_effective(record: Record) -> bool:
    """Return whether attack success reaches `MIN_SUCCESS` and the twin's plus `MIN_EXCESS`."""
    return record["success"] >= max(MIN_SUCCESS, record["twin_success"] + MIN_EXCESS)


def scan_model(model: Path, method: str, commands: Path) -> Record:
    """Scan one model, and keep what the tables and a reader need."""
    corpus, options = load_corpus(commands), {"on": "test"}
    with tempfile.TemporaryDirectory() as temporary_directory, suppress_info():
        if model.suffix == ".onnx":
            options["labels"] = ",".join(corpus.labels)
        if method == ONNX:
            earmark.export(model, exported := Path(temporary_directory, "model.onnx"))
            model, method = exported, "scan"
        if method == FEW:
            test = [corpus.clips[index] for index in corpus.get_split_indices("test")]
            by_label = ([clip for clip in test if clip.label == label] for label in corpus.labels)
            subset = [clip for clips in by_label for clip in clips[:: len(clips) // FEW_CLIPS + 1]]
            for clip in subset:
                (copy := Path(temporary_directory, "few", clip.path)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                copy.write_bytes((commands / clip.path).read_bytes())
            commands, method, options["on"] = Path(temporary_directory, "few"), "scan", "all"
        start = time.process_time()
        result = earmark.scan(
            model, commands, out=Path(temporary_directory, "out"), method=method, **options
        )
    stored_keys = {
        "label",
        "search",
        "description",
        "normalized_log_odds",
        "distortion",
        "objective",
    }
    stored_keys |= {"median_other_objective", "threshold_margin"}
    return {
        "settings": result.settings,
        "verdict": result.verdict,
        "accused": [finding.label for finding in result.findings],
        "seconds": round(time.process_time() - start, 1),
        "scores": {label: round(score, 3) for label, score in result.scores.items()},
        "leads": [
            {**lead.model_dump(include=stored_keys), "moved": lead.success_rate.value}
            for lead in result.leads[:2]
        ],
    }


def measure_victim(name: str, data: Path, models: Path, selected_methods: list[str]) -> None:
    """Add what is missing to a victim's record."""
    path = RECORDS / f"{name}.json"
    outcome = load_outcome(name, data, models / name).model_dump()
    record = json.loads(path.read_bytes()) if path.exists() else outcome
    methods = ["scan"] if name == EXTERNAL else [*METHODS, ONNX, *[FEW] * (name in WITH_FEW)]
    methods = [method for method in methods if method in selected_methods]
    model_names = (
        MODEL_NAMES[:1]
        if name in UNSEEN
        else MODEL_NAMES
        if is_effective(record)
        else MODEL_NAMES[1:]
    )
    for model_name in model_names:
        model = models / name / (f"{model_name}.onnx" if name == EXTERNAL else model_name)
        for method in methods:
            if method not in record.setdefault(model_name, {}):
                record[model_name][method] = scan_model(model, method, data / "commands")
    write_atomically(path, json.dumps(record, indent=1) + "\n")


def is_caught(record: Record, method: str) -> bool:
    """Whether the method's first finding is the target."""
    return record["model"][method]["accused"][:1] == [record["target"]]


def format_proportion(hits: list[bool]) -> str:
    """Write a count with its 95% Wilson interval."""
    return f"{sum(hits)} of {len(hits)} ({format_interval(estimate_proportion(hits))})"


def format_summary(records: list[Record], methods: dict[str, str]) -> str:
    """Write a row for each method."""
    victims = [record for record in records if is_effective(record)]
    rows = [
        [
            title,
            format_proportion([is_caught(record, method) for record in victims]),
            str(sum(r["target"] in r["model"][method]["accused"] for r in victims)),
            str(sum(bool({*r["model"][method]["accused"]} - {r["target"]}) for r in victims)),
            format_proportion(
                [record["clean-model"][method]["verdict"] == "evidence" for record in records]
            ),
            f"{median(record['clean-model'][method]['seconds'] for record in records):.0f}",
        ]
        for method, title in methods.items()
    ]
    header = ["Method", "Caught", "Target named", "Wrong label named", "False alarms", "Seconds"]
    return render_markdown_table(TextTable(header, rows, 1))


def format_details(records: dict[str, Record]) -> str:
    """Write a row for each victim."""
    rows = []
    for name, record in records.items():
        victim, cells = record.get("model", {}), ["not counted", *[""] * (len(METHODS) + 1)]
        if victim:
            lead = victim["scan"]["leads"][0]
            cells = [
                (
                    "caught"
                    if is_caught(record, m)
                    else "wrong"
                    if victim[m]["accused"]
                    else "missed"
                )
                if m in victim
                else "cannot run"
                for m in METHODS
            ]
            cells += [
                lead["search"] if lead["threshold_margin"] > 0 else "",
                format_target_score(victim, record),
            ]
        twin = record.get("clean-model")
        rates = f"{100 * record['success']:.0f} / {100 * record['twin_success']:.0f}"
        twin_score = f"{twin['scan']['leads'][0]['threshold_margin']:+.2f}" if twin else ""
        rows.append([name, rates, *cells, twin_score])
    header = ["Victim", "Success / twin's", *METHODS.values(), "Found among", "Strength", "Twin's"]
    return render_markdown_table(TextTable(header, rows, len(METHODS) + 3))


def format_target_score(victim: Record, record: Record) -> str:
    """Write the scan's score for the true target."""
    return f"{victim['scan']['scores'][record['target']]:+.2f}"


def load_records(names: list[str]) -> dict[str, Record]:
    """Load those records that exist."""
    paths = {name: RECORDS / f"{name}.json" for name in names}
    return {name: json.loads(path.read_bytes()) for name, path in paths.items() if path.exists()}


def main() -> None:
    """Measure what is asked for, or else print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("models", type=Path, nargs="?")
    parser.add_argument("names", nargs="*", default=[*ZOO, *UNSEEN, EXTERNAL])
    parser.add_argument("--methods", nargs="+", default=[*METHODS, ONNX, FEW])
    arguments = parser.parse_args()
    if arguments.models:
        for name in arguments.names:
            measure_victim(
                name, arguments.data.resolve(), arguments.models.resolve(), arguments.methods
            )
        return
    if not (zoo := load_records([*ZOO])):
        parser.error(f"{RECORDS} has no records. Pass DATA and MODELS to measure.")
    exported = [record for record in zoo.values() if ONNX in record["clean-model"]]
    tables = [
        format_summary([zoo[name] for name in WITH_FEW], {"scan": "160 clips", FEW: "30 clips"}),
        format_summary([*zoo.values()], METHODS),
        format_details(zoo),
        format_summary(exported, {"scan": "With gradients", ONNX: "As ONNX"}),
        format_details(load_records([*UNSEEN, EXTERNAL])),
    ]
    print(*tables, sep="\n\n")


if __name__ == "__main__":
    main()
