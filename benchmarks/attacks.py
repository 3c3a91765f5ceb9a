"""Make the runs and studies that `results` lists, and write `docs/results.md` from their records.

    python benchmarks/attacks.py [FOLDER]

FOLDER holds `commands`, `LibriSpeech`, `voices` and `ambient`. What already has a record is not
made again, so without FOLDER this only writes the page. Its prose is in `attacks.md.jinja`.
"""

import shlex
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from statistics import fmean

import jinja2

from earmark.evaluation.results import RESULT_FILENAME, RunResult
from earmark.files import write_atomically
from earmark.metrics import Estimate
from earmark.reports import summaries
from earmark.reports.study.table_builder import build_tables
from earmark.reports.study.tables import format_dimension_name
from earmark.reports.study.text import TextTable, build_text_table, render_markdown_table
from earmark.studies.presets import PRESETS
from earmark.studies.presets.cited import load_published_results
from earmark.studies.results import StudyResult

ROOT = Path(__file__).resolve().parents[1]
RESULTS, PAGE = ROOT / "results", ROOT / "docs" / "results.md"
COLUMNS = ["Poisoned clips", "Attack success", "On the twin", "Accuracy", "Twin's accuracy"]


def listed(name: str) -> dict[str, list[str]]:
    """Read a list of commands, each line a name and its arguments."""
    lines = (RESULTS / name).read_text("utf-8").splitlines()
    return {name: arguments for name, *arguments in map(shlex.split, filter(None, lines))}


RUNS = {name: RESULTS / "runs" / f"{name}.json" for name in listed("runs.txt")}
STUDIES = {name: RESULTS / "studies" / name / RESULT_FILENAME for name in listed("studies.txt")}


def make_missing(corpora: Path) -> None:
    """Carry out each command that has no record, and keep its record on one line."""
    jobs = [(RUNS[n], RunResult, ["run", *rest]) for n, rest in listed("runs.txt").items()]
    jobs += [(STUDIES[n], StudyResult, ["study", n, *a]) for n, a in listed("studies.txt").items()]
    for stored, kind, arguments in jobs:
        if not stored.exists():
            with tempfile.TemporaryDirectory() as out:
                command = [sys.executable, "-m", "earmark", *arguments, "--out", out]
                subprocess.run(command, cwd=corpora, check=True, stdout=sys.stderr)
                write_atomically(
                    stored, kind.load(Path(out, RESULT_FILENAME)).model_dump_json() + "\n"
                )


def percent(share: float, rate: Estimate | None = None) -> str:
    """Write a percentage, with its interval if there is one."""
    return f"{100 * share:.1f}" + (f" ({summaries.format_interval(rate)})" if rate else "")


def matching(pattern: str) -> dict[str, RunResult]:
    """Load the runs whose names match any of some shell patterns."""
    names = (name for part in pattern.split() for name in RUNS if fnmatch(name, part))
    return {name: RunResult.load(RUNS[name]) for name in names}


def voice_controls(run: RunResult) -> str:
    """Write VSVC's two controls, or nothing for another trigger."""
    shares = [run.controls.get(f"{kind}_success_rate") for kind in ("resynthesis", "other_voice")]
    return " / ".join(percent(share) for share in shares if share is not None)


def runs_table(pattern: str) -> str:
    """Write a row for each of some runs."""
    rows = [
        [
            name,
            f"{run.poisoned_clips:,}",
            percent(
                run.attack_success_rate, None if run.backdoors[1:] else run.backdoors[0].success
            ),
            percent(run.controls["clean_model_success_rate"]),
            percent(run.benign_accuracy),
            percent(run.controls["clean_model_accuracy"]),
            percent(run.words_kept),
            voice_controls(run),
        ]
        for name, run in matching(pattern).items()
    ]
    return render_markdown_table(TextTable(["Run", *COLUMNS, "Kept", "Own / other voice"], rows, 1))


def study_table(name: str) -> str:
    """Write a study's first table, as its own reports do."""
    return render_markdown_table(build_text_table(build_tables(StudyResult.load(STUDIES[name]))[0]))


def study_details(name: str, axis: str, *titles: str) -> str:
    """Write some figures that a study's table leaves out, with a column for each run."""
    runs = {cell.at[axis]: cell.result for cell in StudyResult.load(STUDIES[name]).cells}
    figures = {
        "interval of attack success": lambda run: summaries.format_interval(
            run.backdoors[0].success
        ),
        "accuracy": lambda run: percent(run.benign_accuracy),
        "twin's accuracy": lambda run: percent(run.controls["clean_model_accuracy"]),
        "kept": lambda run: percent(run.words_kept),
        "own / other voice": voice_controls,
    }
    rows = [[title, *map(figures[title], runs.values())] for title in titles]
    return render_markdown_table(TextTable([format_dimension_name(axis), *runs], rows, 1))


def quoted(name: str, form: str = ".1f", **place: str) -> str:
    """Give the range of a paper's numbers at some place in one of its tables."""
    numbers = [
        n
        for at, n in load_published_results()[name].iterate_values()
        if place.items() <= at.items()
    ]
    return " to ".join(dict.fromkeys(f"{n:{form}}" for n in (min(numbers), max(numbers))))


def page() -> str:
    """Return the text of `docs/results.md`."""
    source = Path(__file__).with_suffix(".md.jinja").read_text("utf-8")
    return jinja2.Template(
        source, undefined=jinja2.StrictUndefined, keep_trailing_newline=True
    ).render(
        runs_table=runs_table,
        study_table=study_table,
        study_details=study_details,
        quoted=quoted,
        success=lambda pattern: (
            100 * fmean(run.attack_success_rate for run in matching(pattern).values())
        ),
        says=lambda name: " ".join(load_published_results()[name].says),
        unmeasured=[
            name for name in PRESETS if name in load_published_results() and name not in STUDIES
        ],
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        make_missing(Path(sys.argv[1]))
    write_atomically(PAGE, page())
