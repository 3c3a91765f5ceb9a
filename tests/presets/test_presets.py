import csv
import io
import shutil
from functools import reduce
from itertools import product
from statistics import fmean

import pytest
import torch
from matplotlib.image import imread

import earmark
from earmark.corpora.bundled import unpack_demo_words
from earmark.corpora.loading import CLASS_SETS
from earmark.evaluation.results import Environment
from earmark.models import MODELS
from earmark.reports.study.table_builder import build_tables
from earmark.studies.overrides import apply_overrides
from earmark.studies.parser import read_study
from earmark.studies.presets import PRESETS
from earmark.studies.presets.cited import load_published_results
from earmark.studies.results import GridCell, StudyResult
from earmark.studies.settings import build_run_keywords, merge_settings

QUICK_TRIGGERS = ["piba,steps=2", "daba", "ultrasonic", "jingleback", "pbsm", "vsvc"]
# Each preset is narrowed to tcresnet, one epoch and one seed, and then as follows.
TINY_OVERRIDES = {
    "audit": {"case": ["pbsm", "vsvc-all-to-all"], "defense": [["audit,whisper=false", "spectre"]]},
    "cai2024-figure3": {"trigger": QUICK_TRIGGERS},
    "cai2024-figure4": {"rate": [0.01, 0.02], "trigger": "pbsm"},
    "cai2024-figure5": {"trigger.semitones": [1, 7]},
    "cai2024-figure6": {"target": ["yes", "on"], "trigger": "pbsm"},
    "cai2024-figure7": {"timbre": ["(a)", "(e)"]},
    "cai2024-figure8": {"trigger": "pbsm", "defense": "fine-tuning,epochs=2,share=0.5"},
    "cai2024-figure9": {"trigger": "pbsm"},
    "cai2024-figure10": {"trigger": ["tuap,steps=2", "pbsm"]},
    "cai2024-figure11": {"trigger": "pbsm"},
    "cai2024-figure12": {"trigger": "pbsm"},
    "cai2024-table3": {"trigger": "pbsm", "model": ["lstm", "resnet18", "kwt", "eat"]},
    "cai2024-table4": {"trigger": "pbsm"},
    "cai2024-table5": {"trigger": "pbsm"},
    "cai2024-table6": {"trigger": "pbsm"},
    "cai2024-table8": {"trigger.semitones": [1, 7]},
    "cai2024-table9": {},
    "cai2024-table10": {"timbre": ["(a)", "(e)"]},
    "cai2024-table11": {},
    "cai2024-table12": {},
    "cai2024-table13": {"trigger": "pbsm"},
    "cai2024-table14": {"trigger": "pbsm"},
    "smoke": {},
    "vsvc-figure2": {"count": 2},
    "vsvc-table1": {
        "count": 2,
        "trigger": "vsvc",
        "model": ["vgg16", "wideresnet"],
        "classes": "left,no",
        "window_s": 0.5,
    },
}
CORPUS = {"cai2024-table5": "librispeech", "cai2024-table6": "voxceleb"}


def get_published_numbers(name, **filters):
    cells = load_published_results()[name].iterate_values()
    return [number for coordinates, number in cells if filters.items() <= coordinates.items()]


def test_every_published_result_has_listed_preset():
    tables = [f"cai2024-table{n}" for n in (3, 4, 5, 6, *range(8, 15))]
    figures = [f"cai2024-figure{n}" for n in range(3, 13)]
    assert set(load_published_results()) == {*tables, *figures, "vsvc-table1", "vsvc-figure2"}
    assert (
        set(earmark.list().presets)
        == {*load_published_results(), "audit", "smoke"}
        == set(TINY_OVERRIDES)
    )
    assert all(read_study(PRESETS[name]).report.cites == name for name in load_published_results())


def test_published_numbers_are_mutually_consistent():
    pbsm = get_published_numbers("cai2024-table3", trigger="pbsm", figure="success")
    assert (
        pbsm
        == get_published_numbers("cai2024-table9", trigger="pbsm")
        == [92.11, 95.78, 94.39, 90.13]
    )
    assert get_published_numbers("cai2024-table9", trigger="pitch") == get_published_numbers(
        "cai2024-table8", **{"trigger.semitones": "5"}
    )
    resnet = {"model": "resnet18", "trigger": "pbsm", "figure": "success"}
    assert get_published_numbers("cai2024-table12", figure="success") == [
        *get_published_numbers("cai2024-table3", **resnet),
        *get_published_numbers("cai2024-table4", **resnet),
    ]
    means = [
        fmean(get_published_numbers("vsvc-table1", trigger=name)) for name in ("vsvc", "ultrasonic")
    ]
    assert [int(100 * mean) for mean in means] == [45, 53]
    assert not any(
        cited.values for name, cited in load_published_results().items() if "figure" in name
    )


@pytest.mark.parametrize("name", load_published_results())
def test_preset_plans_run_for_every_published_number(name):
    study = read_study(PRESETS[name])
    study.report.check_dimensions(study.axes)
    points = (
        dict(zip(study.axes, coordinates, strict=True))
        for coordinates in product(*study.axes.values())
    )
    record = StudyResult(
        **{key: getattr(study, key) for key in ("name", "title", "description", "report")},
        **dict.fromkeys(("runs", "trained", "reused", "failed"), 0),
        preset=True,
        axes={axis: tuple(cases) for axis, cases in study.axes.items()},
        narrowed=(),
        engine="local",
        environment=Environment.from_device(torch.device("cpu")),
        cells=[
            GridCell(at=coordinates, settings={}, folder="", status="pending")
            for coordinates in points
        ],
    )
    entries = [entry for table in build_tables(record) for _, entry in table.iterate_entries()]
    quoted = [entry for entry in entries if entry.paper is not None]
    assert sorted(entry.paper for entry in quoted) == sorted(get_published_numbers(name))
    assert all(len(entry.runs) == len(study.axes["seed"]) for entry in quoted)


def list_vsvc_runs(name, **overrides):
    study, _ = apply_overrides(read_study(PRESETS[name]), overrides)
    cases = product(*(axis.values() for axis in study.axes.values()))
    runs = (build_run_keywords(reduce(merge_settings, case, study.settings)) for case in cases)
    return [run for run in runs if run["trigger"].startswith("vsvc")]


@pytest.mark.parametrize("name", load_published_results())
def test_presets_convert_without_emphasis(name):
    assert all("emphasis_db=0" in run["trigger"].split(",") for run in list_vsvc_runs(name))


def test_preset_draws_a_stargan_voice_unless_overridden():
    def get_conversion(**overrides):
        run = list_vsvc_runs("cai2024-table3", **overrides)[0]
        return run["trigger"], run.get("converter")

    assert get_conversion() == ("vsvc,rule=random,emphasis_db=0", "stargan")
    assert get_conversion(voices=["vctk"])[1] is None
    assert get_conversion(voices=["vctk"], converter=["stargan"])[1] == "stargan"
    assert get_conversion(trigger=["vsvc,emphasis_db=3"])[0] == "vsvc,rule=random,emphasis_db=3"
    assert "emphasis_db=3" in get_conversion(**{"trigger.emphasis_db": [3]})[0]


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Bundled clips under the names of thirty words, and in the layouts of two speaker corpora."""
    root, ten = tmp_path_factory.mktemp("tiny"), CLASS_SETS["scd10"]
    names = sorted(
        set.intersection(*({f.name for f in (unpack_demo_words() / w).iterdir()} for w in ten))
    )
    held_out = []

    def copy_clip(word, speaker_index, path):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(unpack_demo_words() / word / names[speaker_index], root / path)

    for (number, label), speaker_index in product(enumerate(CLASS_SETS["scd30"]), range(8)):
        if number < 10 or speaker_index < 3:
            copy_clip(
                ten[number % 10],
                speaker_index + 8 * (number // 10),
                f"words/{label}/{names[speaker_index]}",
            )
            held_out += [f"{label}/{names[speaker_index]}\n"] * (speaker_index == 0)
    (root / "words" / "testing_list.txt").write_text("".join(held_out))
    (root / "words" / "validation_list.txt").touch()
    for speaker_index, (number, word) in product(range(8), enumerate(ten)):
        copy_clip(
            word,
            speaker_index,
            f"librispeech/{84 + speaker_index}/1/{84 + speaker_index}-1-{number}.ogg",
        )
        copy_clip(word, speaker_index, f"voxceleb/id{10020 + speaker_index}/video/{number:05}.ogg")
    return root


def test_tiny_overrides_cover_every_architecture():
    covered = {
        model
        for overrides in TINY_OVERRIDES.values()
        for model in overrides.get("model", ["tcresnet"])
    }
    assert covered == set(MODELS.get_import_paths())


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_preset_runs_end_to_end(name, corpora, tmp_path):
    overrides = {"model": "tcresnet", "epochs": 1, "seed": 0} | TINY_OVERRIDES[name]
    data = None if name == "smoke" else corpora / CORPUS.get(name, "words")
    record = earmark.study(name, data=data, set=overrides, out=tmp_path)
    assert [cell.error for cell in record.cells] == [None] * record.runs

    for table in build_tables(record):
        measured = [entry for _, entry in table.iterate_entries() if entry.readings]
        assert len({entry.figure for entry in measured}) == len(table.layout.figures)
    assert len(build_tables(record)) == len(record.report.tables)
    rows = csv.DictReader(io.StringIO((tmp_path / "table.csv").read_text("utf-8")))
    first = record.cells[0].result
    expected_percentages = {
        round(100 * rate, 4) for rate in (first.benign_accuracy, first.attack_success_rate)
    }
    assert expected_percentages & {
        float(row["mean_percent"]) for row in rows if row["mean_percent"]
    }

    plots = [*tmp_path.glob("pictures/plot-*.svg")]
    assert len(plots) == sum(bool(layout.plot) for layout in record.report.tables)
    for file in [*plots, *tmp_path.glob("table.*"), tmp_path / "report.html"]:
        text = file.read_text("utf-8")
        assert "Narrowed: " in text
        assert ("s corpus, " in text) == (name in load_published_results()) or file in plots
    pictures = [*tmp_path.glob("pictures/*.png")]
    assert len(pictures) == len(record.report.pictures)
    assert all(imread(picture)[..., :3].std() > 0.05 for picture in pictures)
    assert (tmp_path / "report.html").read_text("utf-8").count("data:image/png") == len(pictures)
