"""Write `docs/measurements.md` from the records in `results`.

    python benchmarks/measurements.py

The page's prose is in `measurements.md.jinja`. This script runs no measurement.
"""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from earmark.evaluation.defense_results import DetectorVerdict
from earmark.evaluation.results import RunResult
from earmark.files import write_atomically
from earmark.metrics import estimate_proportion
from earmark.reports.study.text import TextTable, render_markdown_table

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "measurements.md"

Record = dict[str, Any]

_CALL_MODES = {
    "cli-cold": "cold",
    "cli-warm": "warm",
    "python-cold": "Python, cold",
    "python-warm": "Python, warm",
}
_CORPUS_SIZES = {"10": "10 clips", "1x": "1x", "10x": "10x"}
_WHOLE_RUN = "earmark run, cold"


def load_record(name: str) -> Any:
    """Parse `results/<name>.json`."""
    return json.loads((ROOT / "results" / f"{name}.json").read_bytes())


def load_records(directory: str) -> dict[str, Any]:
    """Parse every record in `results/<directory>`, keyed and sorted by file stem."""
    names = sorted(path.stem for path in (ROOT / "results" / directory).glob("*.json"))
    return {name: load_record(f"{directory}/{name}") for name in names}


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1
) -> str:
    """Return a Markdown table without the columns that are empty in every row."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    names, *body = map(list, zip(*columns, strict=True))
    return render_markdown_table(TextTable(names, body, text_column_count))


def format_number(value: float | None) -> str:
    """Format two significant digits, or the whole integer part. None gives an empty cell."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 9.95 else f"{value:#.2g}" if value >= 0.01 else "under 0.01"


def format_bounds(estimate: Record, digits: int = 1) -> str:
    """Format an estimate's 95% confidence interval in percent."""
    return f"({100 * estimate['low']:.{digits}f} to {100 * estimate['high']:.{digits}f})"


def format_estimate(estimate: Record) -> str:
    """Format an estimate and its confidence interval in percent."""
    return f"{100 * estimate['value']:.1f} {format_bounds(estimate)}"


def format_count(estimate: Record) -> str:
    """Format an estimate's numerator and denominator."""
    return f"{estimate['hits']:,} of {estimate['total']:,}"


def format_audit_table() -> str:
    """Tabulate the audit's detection metrics on each poisoned corpus."""
    rows = []
    for name, record in load_records("audit").items():
        if "detection" not in record:
            continue
        metrics, success = record["detection"], record.get("attack_success_rate")
        verdict = "right" if record["suspected"] == record["targets"] else "wrong targets"
        rows.append(
            [
                name,
                verdict if record["verdict"] == "evidence" else "missed",
                "" if success is None else f"{100 * success:.1f}",
                f"{format_count(metrics['recall'])} {format_bounds(metrics['recall'])}",
                f"{format_count(metrics['false_alarms'])} "
                + format_bounds(metrics["false_alarms"], 2),
                f"{100 * record['worst_class']:.2f}",
                f"{100 * metrics['found_at_one_percent']['value']:.1f}",
            ]
        )
    header = ["Case", "Verdict, targets", "Attack success", "Poison flagged", "Clean flagged"]
    return format_table([*header, "Worst class", "TPR at 1% FPR"], rows, 2)


def format_retraining_table() -> str:
    """Tabulate accuracy and attack success before and after the audit removed clips."""
    rows = (
        [trigger, model, *map(format_estimate, load_record(f"audit/retrained-{trigger}")[model])]
        for trigger in ("pbsm", "vsvc")
        for model in ("victim", "retrained", "twin")
    )
    return format_table(["Trigger", "Model", "Accuracy", "Attack success"], rows, 2)


def format_clean_corpus_table() -> str:
    """Tabulate the audit's false positives on each set of clean corpora."""
    rows = []
    for name, corpora in load_record("audit/clean").items():
        verdicts = [corpus["verdict"] for corpus in corpora]
        false_positives = estimate_proportion([v == "evidence" for v in verdicts]).model_dump()
        sizes = [corpus["clips"] for corpus in corpora]
        listed, swapped = (sum(c[key] for c in corpora) for key in ("swapped_listed", "swapped"))
        rows.append(
            [
                name,
                f"{min(sizes):,} to {max(sizes):,}",
                f"{format_count(false_positives)} {format_bounds(false_positives, 0)}",
                str(verdicts.count("could-not-check")),
                f"{listed:,} of {swapped:,}",
            ]
        )
    header = ["Corpora", "Clips", "False evidence", "could-not-check", "Swapped labels listed"]
    return format_table(header, rows)


def format_audit_scaling_table() -> str:
    """Tabulate the time and memory of the audit's analysis by corpus size."""
    rows = (
        [
            f"{r['clips']:,}",
            *(format_number(r[k]) for k in ("cpu_seconds", "unmapped_gb", "peak_gb")),
        ]
        for r in load_record("audit/scale")
    )
    return format_table(["Clips", "CPU s", "Peak GB", "Peak GB with mapped files"], rows)


def format_filter_table() -> str:
    """Tabulate the published filters' detection metrics at their default layers."""
    rows = []
    for name, record in load_records("filters").items():
        success = ", ".join(f"{100 * estimate['value']:.1f}" for estimate in record["success"])
        for result in () if name.startswith("tuning-") else record["filters"]:
            overall, within_target = result["detection"], result["within_targets"]
            rows.append(
                [
                    *(name, result["name"], success),
                    format_estimate(overall["found_at_one_percent"]),
                    format_estimate(within_target["found_at_one_percent"]),
                    format_count(overall["recall"]),
                    f"{overall['false_alarms']['hits']:,}",
                ]
            )
    header = ["Case", "Filter", "Attack success", "TPR, all classes", "TPR, target class"]
    return format_table([*header, "Poison flagged", "Clean flagged"], rows, 2)


def format_layer_table() -> str:
    """Tabulate each filter's mean recall and AUROC by layer, over the validation runs."""
    results: dict[str, dict[str, list[Record]]] = {}
    for name, record in load_records("filters").items():
        for result in record["filters"] if name.startswith("tuning-") else ():
            by_layer = results.setdefault(result["name"], {})
            by_layer.setdefault(result["settings"]["layer"], []).append(result)

    def format_cell(runs: list[Record]) -> str:
        recall = fmean(run["detection"]["recall"]["value"] for run in runs)
        auroc = fmean(run["within_targets"]["auroc"]["value"] for run in runs)
        return f"{100 * recall:.1f}% / {auroc:.3f}"

    layers = list(next(iter(results.values())))
    rows = ([name, *(format_cell(runs[k]) for k in layers)] for name, runs in results.items())
    return format_table(["Filter", *layers], rows)


def load_task_runs() -> dict[str, RunResult]:
    """Load the recorded runs of `results/zoo-tasks.txt`, by name."""
    paths = sorted((ROOT / "results" / "tasks").glob("*.json"))
    return {path.stem: RunResult.load(path) for path in paths}


def format_flagged_labels(verdict: DetectorVerdict) -> str:
    """Format the labels that a scan flagged, and its greatest threshold margin."""
    is_all = len(verdict.accused) == len(verdict.scores) > 2
    labels = "every label" if is_all else ", ".join(verdict.accused) or "none"
    return f"{labels} ({max(verdict.scores.values()):+.2f})"


def format_scan_table() -> str:
    """Tabulate the labels that the scan flagged in each victim and clean twin."""
    rows = (
        [
            name,
            ", ".join(backdoor.target or "every label" for backdoor in run.backdoors),
            f"{100 * run.attack_success_rate:.0f}",
            *map(format_flagged_labels, (run.defenses[0].victim, run.defenses[0].twin)),
        ]
        for name, run in load_task_runs().items()
    )
    header = ["Run", "Target", "Attack success", "Flagged", "Flagged in the twin"]
    return format_table(header, rows, 2)


def format_repair_table() -> str:
    """Tabulate attack success after each repair, and the accuracy that the repair cost."""
    rows = []
    for name, run in load_task_runs().items():
        _, repair = run.defenses
        before, after, controls = repair.points[0], repair.points[-1], run.controls
        rows.append(
            [
                name,
                f"{100 * before.mean_success:.1f}",
                format_estimate(max(after.success, key=lambda e: e.value).model_dump()),
                f"{100 * controls['clean_model_success_rate']:.1f}",
                f"{100 * (before.accuracy.value - after.accuracy.value):.1f}",
                f"{100 * (controls['clean_model_accuracy'] - repair.twin.accuracy.value):.1f}",
            ]
        )
    header = ["Run", "Success before", "After", "On the twin", "Points lost", "Lost by the twin"]
    return format_table(header, rows)


def format_whole_run_table() -> str:
    """Tabulate a cold `earmark run` and the plain pipeline on both machines."""
    rows = []
    for machine, name in ("bfloat16", "stages"), ("AVX2", "stages-avx2"):
        record = load_record(f"speed/{name}")[_WHOLE_RUN]
        rows += (
            [
                *(machine, title),
                *(format_number(record[f"{side} {unit}"]) for unit in ("s", "peak GB")),
                f"{100 * record[f'{side} benign_accuracy']:.1f}",
                f"{100 * record[f'{side} attack_success_rate']:.1f}",
                format_number(record["plain s"] / record[f"{side} s"]),
            ]
            for side, title in (("earmark", "earmark run"), ("plain", "plain"))
        )
    header = ["Machine", "Pipeline", "Seconds", "Peak GB", "Accuracy", "Attack success", "Speedup"]
    return format_table(header, rows, 2)


def format_stage_table() -> str:
    """Tabulate each stage's time per clip against each baseline, on both machines."""
    records = [load_record(f"speed/{name}") for name in ("stages", "stages-avx2")]
    rows = []
    for stage, timings in records[0].items():
        for baseline in (k.removeprefix("ratio to ") for k in timings if k.startswith("ratio to ")):
            keys = "earmark ms", f"{baseline} ms", f"ratio to {baseline}"
            rows.append(
                [stage, baseline, *(format_number(r[stage][k]) for r in records for k in keys)]
            )
    columns = ["Earmark, ms", "Baseline, ms", "Speedup"]
    return format_table(["Stage", "Baseline", *columns, *(f"AVX2: {c}" for c in columns)], rows, 2)


def format_command_table(name: str) -> str:
    """Tabulate the seconds and peak memory of each command in `results/speed/<name>.json`."""
    commands: dict[str, dict[str, Record]] = {}
    for key, timings in load_record(f"speed/{name}").items():
        command, size = re.fullmatch(r"(.*) \((\w+).*\)", key).groups()
        epochs = f" --epochs {timings['epochs']}" if timings.get("epochs") else ""
        commands.setdefault(command + epochs, {})[size] = timings
    rows = []
    for command, by_size in commands.items():
        cells = (
            "refused" if "refused" in timings else format_number(timings.get(f"{mode} s"))
            for timings in (by_size.get(size, {}) for size in _CORPUS_SIZES)
            for mode in _CALL_MODES
        )
        peak_gb = max(t.get(f"{m} peak GB", 0) for t in by_size.values() for m in _CALL_MODES)
        base_s, tenfold_s = (by_size.get(size, {}).get("cli-cold s") for size in ("1x", "10x"))
        ratio = tenfold_s / base_s if base_s and tenfold_s else None
        rows.append([command, *cells, format_number(peak_gb or None), format_number(ratio)])
    columns = [f"{s}, {m}" for s in _CORPUS_SIZES.values() for m in _CALL_MODES.values()]
    return format_table(["Command", *columns, "Peak GB", "10x over 1x"], rows)


def format_component_table() -> str:
    """Tabulate the time of each trigger and front end."""
    rows = (
        [
            name,
            *(format_number(timings[key]) for key in ("ms a clip", "first ten ms")),
            format_number(timings.get("fit s"))
            + (f" ({timings['fit steps']} steps)" if "fit steps" in timings else ""),
        ]
        for name, timings in load_record("speed/parts").items()
        if not name.startswith("model ")
    )
    return format_table(["Component", "ms a clip", "First ten clips, ms", "Fitting, s"], rows)


def format_model_table() -> str:
    """Tabulate each architecture's training and inference time under each recipe."""
    keys = "training ms a clip", "predicting ms a clip", "recipe minutes, extrapolated"
    rows = (
        [*name.removeprefix("model ").split(", "), *(format_number(timings[key]) for key in keys)]
        for name, timings in load_record("speed/parts").items()
        if name.startswith("model ")
    )
    header = ["Training, ms a clip", "Inference, ms a clip", "Minutes, extrapolated"]
    return format_table(["Model", "Recipe", *header], rows, 2)


def render_page() -> str:
    """Return the text of `docs/measurements.md`. The template calls the `format_*` functions."""
    source = Path(__file__).with_suffix(".md.jinja").read_text("utf-8")
    template = jinja2.Template(source, undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    return template.render({k: v for k, v in globals().items() if k.startswith("format_")})


if __name__ == "__main__":
    write_atomically(PAGE, render_page())
