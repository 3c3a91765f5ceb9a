"""Study reports, on synthetic records: one stored run with its estimates replaced."""

import csv
import io
import os
import shutil
import subprocess
from html.parser import HTMLParser
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from xml.etree.ElementTree import fromstring

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from earmark.api.study_report import write_study_reports
from earmark.errors import EarmarkError, UsageError
from earmark.evaluation.defense_results import (
    NotApplicableResult,
    QueryResult,
    RepairCurvePoint,
    RepairResult,
)
from earmark.evaluation.results import RunResult
from earmark.files import replace_written_files
from earmark.metrics import Estimate
from earmark.reports import terminal
from earmark.reports.study import render_study_files, render_study_page
from earmark.reports.study.footnotes import list_warnings
from earmark.reports.study.table_builder import build_tables
from earmark.reports.study.text import escape_latex, escape_markdown
from earmark.studies.presets.cited import load_published_results
from earmark.studies.presets.presentation import ReportSpec
from earmark.studies.results import GridCell, Override, StudyResult

STORED_RUN = RunResult.load(Path(__file__).parents[1] / "stored" / "run-1.json")
UNSAFE_TEXTS = [
    "<script>alert(1)</script>",
    "=1+1",
    "50%_&",
    "a|b\n\x1b# c",
    r"\input{x}$y$",
    "[x](y)",
]
TABLE3 = {
    "figures": ["accuracy", "success"],
    "rows": ["model", "figure"],
    "columns": ["trigger"],
    "no_attack": "trigger",
    "plot": {"x": "trigger", "colour": "model"},
}


def make_estimate(fraction):
    return Estimate(value=fraction, low=fraction / 2, high=(1 + fraction) / 2, hits=1, total=2)


def make_run(success=0.9, accuracy=0.8, clean_accuracy=0.85, **changes):
    defaults = {
        "backdoors": (STORED_RUN.backdoors[0].replace(success=make_estimate(success)),),
        "accuracy": STORED_RUN.accuracy.replace(overall=make_estimate(accuracy)),
        "twin_accuracy": STORED_RUN.twin_accuracy.replace(overall=make_estimate(clean_accuracy)),
        "defenses": (),
    }
    return STORED_RUN.replace(**defaults | changes)


def make_study(axes, get_outcome=lambda **_: make_run(), report=None, settings=(), **changes):
    """`get_outcome` returns a grid point's result, its error message, or None if pending."""
    cells = []
    for index, values in enumerate(product(*axes.values())):
        at = dict(zip(axes, values, strict=True))
        outcome = get_outcome(**at)
        status = {str: "failed", RunResult: "trained"}.get(type(outcome), "pending")
        outcome_fields = {"error": outcome} if status == "failed" else {"result": outcome}
        cells.append(
            GridCell(
                at=at,
                settings=dict(settings),
                folder=f"runs/{index}",
                status=status,
                **outcome_fields,
            )
        )
    fields = {"name": "own", "preset": True, "title": "A title", "description": "", "narrowed": ()}
    return StudyResult(
        **fields | changes,
        report=ReportSpec(**report or {}),
        axes=axes,
        runs=len(cells),
        trained=sum(cell.status == "trained" for cell in cells),
        reused=0,
        failed=sum(cell.status == "failed" for cell in cells),
        engine="local",
        environment=STORED_RUN.environment,
        cells=cells,
    )


def collect_entries(record, index=0):
    return {
        tuple(coordinates.values()): entry
        for coordinates, entry in build_tables(record)[index].iterate_entries()
    }


def render_outputs(record, directory, capsys):
    import_module("earmark.reports.study.terminal")  # registers the printer, as the CLI does
    terminal.print_result(record)
    files = render_study_files(record, directory)
    texts = {name: c if isinstance(c, str) else c.decode() for name, c in files.items()}
    return texts | {"terminal": capsys.readouterr().out}


class ParsedHTML(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


@given(st.lists(st.floats(0, 1), min_size=2, max_size=5))
def test_build_tables_pools_only_seeds(fractions):
    axes = {"recipe": ["fast", "paper"], "seed": [*map(str, range(len(fractions)))]}
    table = {"figures": ["success"]}
    record = make_study(
        axes,
        lambda recipe, seed: make_run(fractions[int(seed)] if recipe == "fast" else 0.5),
        {"tables": [table]},
    )
    fast, paper = collect_entries(record).values()
    assert (fast.mean, fast.standard_deviation) == (fmean(fractions), stdev(fractions))
    assert (paper.value_text, fast.interval) == ("50.0 ± 0.0", None)


def test_build_tables_pairs_published_values_and_marks_unmeasured(tmp_path):
    axes = {"model": ["lstm", "tcresnet"], "trigger": ["pbsm"]}
    record = make_study(axes, report={"cites": "cai2024-table3", "tables": [TABLE3]})
    actual = {
        key: (e.value_text, e.published_text, e.missing_text)
        for key, e in collect_entries(record).items()
    }
    assert actual["lstm", "success", "pbsm"] == ("90.0", "92.11", "")
    assert actual["lstm", "accuracy", "no attack"] == ("85.0", "93.68", "")
    assert actual["lstm", "success", "daba"] == ("", "99.76", "unmeasured")
    assert actual["eat", "accuracy", "vsvc"] == ("", "93.31", "unmeasured")
    assert actual["tcresnet", "success", "pbsm"] == ("90.0", "", "")
    (table,) = build_tables(record)
    row = table.entries[table.rows.index(("tcresnet", "success"))]
    assert [entry.missing_text for entry in row] == [
        "",
        "",
        *["unmeasured"] * 5,
    ]  # no attack, no success
    assert sum(bool(published) for _, published, _ in actual.values()) == 52

    lines = render_study_files(record, tmp_path)["table.md"].splitlines()
    measured_index = next(n for n, line in enumerate(lines) if "| attack success | ours |" in line)
    assert "| 90.0 | unmeasured |" in lines[measured_index]
    assert "| paper | \N{EN DASH} | 92.11 | 95.23 |" in lines[measured_index + 1]


def test_build_tables_repeats_published_values_along_extra_axis():
    axes = {"recipe": ["fast", "paper"], "model": ["lstm"], "trigger": ["pbsm"]}
    actual = collect_entries(
        make_study(axes, report={"cites": "cai2024-table3", "tables": [TABLE3]})
    )
    published = {
        key[0]: e.paper for key, e in actual.items() if key[1:] == ("lstm", "success", "pbsm")
    }
    assert published == {"fast": 92.11, "paper": 92.11}
    assert actual["", "kwt", "success", "pbsm"].missing_text == "unmeasured"


def test_report_sorts_numeric_columns_and_deduplicates_notes(tmp_path):
    axes = {"model": ["lstm"], "trigger.semitones": ["12", "3"]}
    report = {"cites": "cai2024-table8", "tables": [{"columns": ["trigger.semitones"]}]}
    record = make_study(axes, lambda **_: make_run(notes=("It learned nothing.",)), report)
    assert build_tables(record)[0].columns == [("1",), ("3",), ("5",), ("7",), ("12",)]
    assert render_study_files(record, tmp_path)["table.md"].count("It learned nothing.") == 1


def test_report_marks_plot_only_published_values_unavailable(tmp_path, capsys):
    record = make_study({"rate": ["0.01", "0.02"]}, report={"cites": "cai2024-figure4"})
    texts = render_outputs(record, tmp_path, capsys)
    rows = [*csv.DictReader(io.StringIO(texts["table.csv"]))]
    assert {row["paper_percent"] for row in rows} == {"unavailable"}
    for name in "report.html", "table.md", "table.tex", "terminal":
        assert "exist only in its plot, and are unavailable" in texts[name]


def test_report_marks_and_excludes_failed_and_pending_runs(tmp_path, capsys):
    outcomes = {
        "whole": [make_run(0.2), make_run(0.4)],
        "half": [make_run(0.6), "It diverged."],
        "broken": ["It diverged.", "It diverged."],
        "later": [None, None],
    }
    record = make_study(
        {"case": [*outcomes], "seed": ["0", "1"]},
        lambda case, seed: outcomes[case][int(seed)],
        {"tables": [{"figures": ["success"]}]},
    )
    assert [
        (entry.value_text, entry.missing_text) for entry in collect_entries(record).values()
    ] == [
        ("30.0 ± 14.1", ""),
        ("60.0", "1 of 2 failed"),
        ("", "failed"),
        ("", "unmeasured"),
    ]
    texts = render_outputs(record, tmp_path, capsys)
    for name, text in texts.items():
        assert "1 of 2 failed" in text, name
        assert "of 8 runs, 3 failed and 2 not yet run" in text, name
    assert "case half, seed 1, and 2 more: It diverged." in texts["terminal"]
    rows = [*csv.DictReader(io.StringIO(texts["table.csv"]))]
    assert [(row["mean_percent"], row["seeds"]) for row in rows] == [
        *(("30.0", "2"), ("60.0", "1"), ("", "0"), ("", "0"))
    ]


def test_no_attack_column_uses_clean_model_despite_failed_trigger():
    def get_outcome(model, trigger, seed):
        return "No." if trigger == "piba" else make_run(clean_accuracy=[0.7, 0.9][int(seed)])

    axes = {"model": ["lstm"], "trigger": ["piba", "pbsm", "vsvc"], "seed": ["0", "1"]}
    entry = collect_entries(make_study(axes, get_outcome, {"tables": [TABLE3]}))[
        "lstm", "accuracy", "no attack"
    ]
    assert (entry.values, entry.missing_text) == ([0.7, 0.9], "")


def test_report_renders_every_format_without_results(tmp_path, capsys):
    axes = {"model": ["resnet18"], "trigger": ["pbsm"]}
    tables = [{"rows": ["class"], "columns": ["trigger", "figure"], "no_attack": "trigger"}]
    record = make_study(axes, lambda **_: "No.", {"cites": "cai2024-table14", "tables": tables})
    assert collect_entries(record)["yes", "pbsm", "success"].missing_text == "failed"
    assert all("92.19" in text for text in render_outputs(record, tmp_path, capsys).values())


@pytest.fixture
def repair():
    points = [
        RepairCurvePoint(
            position=n, accuracy=make_estimate(0.8), success=(make_estimate(0.9 - n / 10),)
        )
        for n in (0, 5)
    ]
    return RepairResult(
        name="pruning",
        settings={},
        axis="x",
        points=points,
        best=None,
        twin=points[0],
        seconds=0,
    )


def test_defense_axis_keeps_attack_metrics_and_baseline(repair):
    query = QueryResult(
        name="q", settings={}, success={0: make_estimate(0.1)}, clean_model_success={}
    )
    defenses = {"pruning,most=0.5": (repair,), "none": (), "pitch-only": (query,)}
    record = make_study(
        {"defense": [*defenses]}, lambda defense: make_run(defenses=defenses[defense])
    )
    attack, repaired = collect_entries(record), collect_entries(record, 1)
    assert (attack["success",].values, attack["pitch-only",].values) == ([0.9], [0.1])
    assert {key[0]: e.value_text for key, e in repaired.items() if key[1] == "success"} == {
        "pruning,most=0.5": "40.0",
        "none": "90.0",
    }


def test_report_distinguishes_citing_study_from_preset():
    report, settings = {"cites": "cai2024-table3"}, {"rate": 0.2}
    record = make_study({"trigger": ["pbsm"]}, report=report, settings=settings, preset=False)
    assert {key[0] for key, entry in collect_entries(record).items() if entry.readings} == {
        "tcresnet"
    }
    assert list_warnings(record)[0].endswith("may not be the paper's: recipe is fast; rate is 0.2.")


def test_no_attack_column_skips_wideband_clean_model():
    wide = STORED_RUN.training.replace(
        front_end=STORED_RUN.training.front_end | {"sample_rate": 44_100}
    )
    runs = {
        "pbsm": make_run(clean_accuracy=0.7),
        "ultrasonic": make_run(clean_accuracy=0.9, training=wide),
    }
    for order in sorted(runs), sorted(runs, reverse=True):
        axes = {"model": ["lstm"], "trigger": order}
        record = make_study(axes, lambda model, trigger: runs[trigger], {"tables": [TABLE3]})
        assert collect_entries(record)["lstm", "accuracy", "no attack"].values == [0.7]


def test_build_tables_falls_back_to_default_for_empty_layout(tmp_path):
    record = make_study({"trigger": ["pbsm"]}, report={"tables": [{"figures": ["flagged"]}]})
    assert collect_entries(record)["pbsm", "success"].value_text == "90.0"
    assert "no run measured flagged" in render_study_files(record, tmp_path)["table.md"]


def test_write_study_reports_keeps_user_images_and_refuses_symlink(tmp_path):
    record = make_study({"rate": ["0.1", "0.2"]}, report={"pictures": ["tsne"]})
    (pictures := tmp_path / "out" / "pictures").mkdir(parents=True)
    (pictures / "plot-final.svg").touch()
    replace_written_files(pictures.parent, {"pictures/plot-7.svg": "stale"})
    write_study_reports(record, pictures.parent, data=tmp_path, device="cpu")
    assert {path.name for path in pictures.iterdir()} == {"plot-final.svg", "plot-1.svg"}
    assert (pictures.parent / "report.html").read_text("utf-8").count("Missing: the t-SNE") == 2

    (pictures / "tsne-1.png").touch()
    (linked := tmp_path / "linked").mkdir()
    (linked / "pictures").symlink_to(pictures)
    files = render_study_files(record, linked)
    assert "image/png" not in files["report.html"]
    assert not any(name.startswith("pictures") for name in files)
    with pytest.raises(EarmarkError, match="is a link out of"):
        write_study_reports(record, linked, data=tmp_path, device="cpu")


def test_default_layouts_include_defense_tables(repair):
    refusal = NotApplicableResult(name="anp", settings={}, reason="It has no such layer.")
    record = make_study({"trigger": ["pbsm"]}, lambda **_: make_run(defenses=(repair, refusal)))
    assert collect_entries(record, 1)["pbsm", "pruning", "success"].value_text == "40.0"
    assert collect_entries(record, 1)["pbsm", "anp", "success"].missing_text == "could not check"
    curve = collect_entries(record, 2)
    assert [curve["pbsm", "pruning", step, "success"].value_text for step in "05"] == [
        "90.0",
        "40.0",
    ]


def test_every_format_warns_of_overrides_and_corpus_difference(tmp_path, capsys):
    record = make_study(
        {"model": ["tcresnet"], "trigger": ["pbsm"]},
        report={"cites": "cai2024-table3", "tables": [TABLE3]},
        narrowed=[Override(key="model", was=["lstm"], now=["tcresnet"])],
    )
    texts = render_outputs(record, tmp_path, capsys)
    assert len(texts) == 6
    for name, text in texts.items():
        assert "Narrowed: model is tcresnet in place of lstm." in text, name
        assert "s corpus, SCD-10: words has" in text, name


def test_list_warnings_compares_corpus_size_and_labels():
    (scd10,) = load_published_results()["cai2024-table3"].corpora

    def list_corpus_warnings(labels, clips):
        corpus = STORED_RUN.corpus.replace(name="mine", training_clips=clips - 100, test_clips=100)
        outcome = make_run(labels=labels, corpus=corpus)
        return list_warnings(make_study({}, lambda: outcome, {"cites": "cai2024-table3"}))

    assert list_corpus_warnings(scd10.labels, 23_682) == []
    assert "17,467 clips (the paper, 23,726)" in list_corpus_warnings(scd10.labels, 17_467)[0]
    assert "lacks “yes”; adds “cat”" in list_corpus_warnings(("cat", *scd10.labels[1:]), 23_726)[0]


@pytest.fixture
def unsafe_study():
    return make_study(
        {UNSAFE_TEXTS[2]: UNSAFE_TEXTS, "rate": ["0.1", "0.2"]},
        lambda **at: (
            UNSAFE_TEXTS[0] if at[UNSAFE_TEXTS[2]] == "=1+1" and at["rate"] == "0.2" else make_run()
        ),
        {"departures": UNSAFE_TEXTS},
        title="=" + " ".join(UNSAFE_TEXTS),
        description=" ".join(UNSAFE_TEXTS),
        narrowed=[Override(key="target", was=["left"], now=UNSAFE_TEXTS)],
    )


def test_every_format_escapes_user_text(unsafe_study, tmp_path, capsys):
    texts = render_outputs(unsafe_study, tmp_path, capsys)
    page = ParsedHTML(texts["report.html"])
    assert page.tags.count("script") == 2
    assert set(UNSAFE_TEXTS) <= set(page.texts)
    assert not any("script" in e.tag for e in fromstring(texts["pictures/plot-1.svg"]).iter())

    rendered = ParsedHTML(MarkdownIt("commonmark").enable("table").render(texts["table.md"]))
    assert not {"script", "a", "em"} & set(rendered.tags)
    assert {text.replace("\n\x1b", " ") for text in UNSAFE_TEXTS} <= set(rendered.texts)
    assert rendered.tags.count("tr") == 13

    cells = [cell for row in csv.reader(io.StringIO(texts["table.csv"])) for cell in row]
    assert "'=1+1" in cells
    assert not any(cell.startswith("=") for cell in cells)
    assert r"50\%\_\&" in texts["table.tex"]
    assert r"\input" not in texts["table.tex"]
    assert "50%_&" in texts["terminal"]


@given(st.text("ab1 \n.)-+=#>*_`[]()!<&;|\\~$", min_size=1).filter(str.strip))
def test_escape_markdown_round_trips(text):
    rendered = ParsedHTML(
        MarkdownIt("commonmark").enable("strikethrough").render(escape_markdown(text))
    )
    assert rendered.tags == ["p"]
    assert "".join(rendered.texts).split() == text.split()


def test_report_spec_rejects_unknown_dimension_and_citation():
    with pytest.raises(UsageError, match=r"report.tables.0.rows: .*'modle'. Did you mean 'model'"):
        ReportSpec(tables=[{"rows": ["modle"]}]).check_dimensions(["model"])
    with pytest.raises(UsageError, match="cites: Unknown published table"):
        ReportSpec.from_options(cites="cai2024-table99")


@pytest.mark.slow
def test_latex_compiles_and_prints_users_text(unsafe_study, tmp_path):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("needs pdflatex and pdftotext on PATH")
    (tmp_path / "table.tex").write_text(
        render_study_files(unsafe_study, tmp_path)["table.tex"], "utf-8"
    )
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{table}"
        + escape_latex("~^*--`")
        + r"\end{document}"
    )
    for command in ["pdflatex", "-halt-on-error", "paper"], ["pdftotext", "paper.pdf"]:
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    printed = (tmp_path / "paper.txt").read_text("utf-8")
    assert all(text in printed for text in ("<script>alert(1)</script>", "=1+1", "[x](y)", "50%"))


@pytest.mark.slow
def test_study_page_expands_row_in_browser(unsafe_study, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the playwright package")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    (tmp_path / "runs" / "0").mkdir(parents=True)
    (tmp_path / "runs" / "0" / "report.html").write_text("<h1>The run</h1>")
    (tmp_path / "report.html").write_text(render_study_page(unsafe_study, tmp_path), "utf-8")
    with playwright.sync_playwright() as driver:
        sandbox = os.geteuid() != 0
        browser = driver.chromium.launch(executable_path=chromium, chromium_sandbox=sandbox)
        page, problems = browser.new_page(offline=True), []
        for event in "pageerror", "console", "dialog":
            page.on(event, lambda problem: problems.append(problem))
        page.goto((tmp_path / "report.html").as_uri())
        assert not page.is_visible(".runs a")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        page.click(".runs a")
        assert (page.inner_text("h1"), problems) == ("The run", [])
