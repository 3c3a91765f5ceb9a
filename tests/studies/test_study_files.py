"""Parsing, overriding and validating studies. Nothing here trains."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import earmark
from earmark.errors import EarmarkError, UsageError
from earmark.studies.overrides import apply_overrides
from earmark.studies.parser import read_study
from earmark.studies.planner import plan_study
from earmark.studies.settings import build_run_keywords

CASES = """
[grid.attack]
Pitch = { trigger = "pbsm", "trigger.semitones" = 3 }
Every = { trigger = "pitch", mode = "all-to-all", target = "", count = 9 }
Nothing = { trigger = "none" }
"""


def plan_file(path, **overrides):
    study, changes = apply_overrides(read_study(path), overrides)
    return plan_study(study, torch.device("cpu")), [str(change) for change in changes]


def test_grid_is_product_with_last_axis_fastest(write_study):
    points, _ = plan_file(write_study("[grid]\ntrigger.semitones = [3, 7]\nseed = [0, 1]"))
    assert [(p.job.settings["trigger"], p.config.seed) for p in points] == [
        (f"pbsm,semitones={n}", seed) for n in (3, 7) for seed in (0, 1)
    ]
    assert points[2].coordinates == {"trigger.semitones": "7", "seed": "0"}
    assert len({point.job.key for point in points}) == 4


def test_cases_vary_settings_together(write_study, words):
    points, _ = plan_file(write_study(CASES))
    shared = {"data": str(words), "epochs": 1}
    assert [point.job.settings for point in points] == [
        {**shared, "trigger": "pbsm,semitones=3", "target": "left", "rate": 0.1},
        {**shared, "trigger": "pitch", "mode": "all-to-all", "count": 9},
        shared,
    ]


def test_run_key_is_independent_of_spelling(write_study):
    grid = '[grid]\ntrigger = ["pbsm", "pbsm,semitones=5", "none"]\nrate = [0.1, 0.2]'
    keys = [point.job.key for point in plan_file(write_study(grid))[0]]
    assert [keys.index(key) for key in keys] == [0, 1, 0, 1, 4, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modell = 'lstm'", "settings.modell: Unknown setting 'modell'. Did you mean 'model'?"),
        ("seed = [0, 1]", "settings.seed: A run has only one"),
        ("seed = -1", "settings.seed: A seed is"),
        ("window_s = nan", "settings.window_s: Give a finite number"),
        ("pieces = true", "settings.pieces: It is neither true nor false"),
        ("model = 1979-05-27", "settings.model: Give text in quotes"),
        ("'defense.share' = 0.1", "defense.share is set, but there is no defense"),
        ("'room.impulses' = 'nowhere'", "room.impulses: There is no file or directory at"),
        ("defense = 'prunning'", "defense: Unknown defense 'prunning'"),
        ("front_end = 'waveform'", "model: The model tcresnet reads a"),
        ("[grid]\nmodel = []", "grid.model: The list is empty"),
        ("[grid]\nseed = [1, 1]", "grid.seed: 1 is listed twice"),
        ("[grid]\n'model.width' = [1]", "model.width is no setting"),
        ("[grid]\nmodel = ['lstm', 'lstn']", "model: Unknown model 'lstn'"),
        ("[grid]\ntrigger.semitone = [1]", "trigger: Unknown PBSM setting 'semitone'"),
        ("[grid]\nrate = [0.1, 5]", "equal to 1 (In the run with rate 5.)"),
        ("[grid]\nrate = [0.1, 0.0001]", "rate: A rate of 0.0001 poisons no clip"),
        ("[grid]\ncount = [500]", "count: The plan asks for 500"),
        ("[grid]\ntarget = ['left', 84]", "target: Unknown label '84'"),
        ("[grid.a]\nb = 1", "grid.a: Give named cases"),
        (
            "[grid]\nseed = [1]\n[grid.a]\nb = {seed = 2}",
            "seed is set by both grid.seed and grid.a",
        ),
        ("[[report.tables]]\nrows = ['x']", "report.tables.0.rows"),
        ("classes = 'scd10'", "classes: The study asks for scd10. Unknown label 'up'"),
        ("[grid.class]\na = {}", "grid.class: The tables use that name"),
        ("[gird]", "Unknown key 'gird'. Did you mean 'grid'?"),
        ("model = \u201clstm\u201d", "curly quotes"),
        ("model =\u00a0'lstm'", "special space"),
        ("model = lstm", "Text needs quotes"),
        ('voices = "C:\\data"', "forward slashes"),
        ("trigger.semitones = 3", "Put the whole key in quotes"),
    ],
)
def test_error_names_key_before_any_write(write_study, tmp_path, text, message):
    with pytest.raises(EarmarkError, match=re.escape(message)):
        earmark.study(write_study(text), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_parser_accepts_bom_and_crlf_and_rejects_other_encodings(write_study):
    path = write_study(CASES.replace("Nothing", '"Żadny"'))
    text, study = path.read_text("utf-8"), read_study(path)
    path.write_bytes(text.replace("\n", " \r\n").encode("utf-8-sig"))
    assert read_study(path) == study
    for encoding in "utf-16", "utf-16-le", "cp1250":
        path.write_bytes(text.encode(encoding))
        with pytest.raises(UsageError, match="UTF-8"):
            read_study(path)
    path.write_text("version = 2")
    with pytest.raises(UsageError, match="Upgrade Earmark"):
        read_study(path)


def test_oversized_grid_is_rejected_without_expansion(write_study):
    axes = (f"{key} = {[*range(1, 1001)]}\n" for key in ("seed", "split_seed", "count", "pieces"))
    with pytest.raises(UsageError, match="1,000,000,000,000 runs, and a study has 10,000 at most"):
        plan_file(write_study("[grid]\n" + "".join(axes)))


@pytest.mark.parametrize(
    "text",
    [
        "model = 'loud:Net'",
        "test_trigger = ' loud:Pip , hz=3'",
        "defense = ['pruning', 'loud:Filter,x=a.json']",
        "judge = 'loud:'",
        "[grid]\ntrigger = [['pbsm', 'loud:Pip']]",
        "[grid.a]\nb = { trigger.name = 'loud:Pip' }",
    ],
)
def test_study_file_imports_nothing_without_allow_code(write_study, tmp_path, monkeypatch, text):
    (tmp_path / "loud.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match="--allow-code"):
        earmark.study(write_study(text), dry_run=True)


def test_paths_are_relative_to_the_file_and_corpora_can_be_named(tmp_path, words, monkeypatch):
    (tmp_path / "words").symlink_to(words)
    (path := tmp_path / "a" / "s.toml").parent.mkdir()
    path.write_text('[settings]\ntrigger = "none"\n[grid]\ndata = ["../words", "@other"]')
    with pytest.raises(UsageError, match="--data other=DIR"):
        plan_file(path)
    monkeypatch.chdir(words.parent)
    points, changes = plan_file(path, data=["other=words"])
    assert [p.job.settings["data"] for p in points] == [str(tmp_path / "words"), str(words)]
    assert [p.coordinates["data"] for p in points] == ["words", "@other"]
    assert points[0].job.key == points[1].job.key
    assert not changes


def test_overrides_replace_add_select_and_unset(write_study):
    path = write_study("[grid]\nseed = [0, 1, 2]" + CASES)
    points, changes = plan_file(
        path, seed=[1], model=["tcresnet", "lstm"], attack=["Every"], rate=["0.2"], epochs=[""]
    )
    assert [point.coordinates for point in points] == [
        {"seed": "1", "attack": "Every", "model": model} for model in ("tcresnet", "lstm")
    ]
    assert points[0].config.attack.spec.rate == (0.2,)
    assert points[0].config.training.epochs is None
    assert changes == [
        "attack is Every in place of Pitch, Every, Nothing",
        "seed is 1 in place of 0, 1, 2",
        "model is tcresnet, lstm",
        "rate is 0.2 in place of 0.1",
        "epochs is default in place of 1",
    ]


def test_overrides_never_mislabel_cases(write_study):
    path = write_study(CASES)
    assert [point.coordinates for point in plan_file(path, trigger=["pitch"])[0]] == [
        {"attack": "Every"}
    ]
    with pytest.raises(UsageError, match="--set attack=CASE"):
        plan_file(path, trigger=["vsvc"])
    with pytest.raises(UsageError, match="attack: Unknown case 'Evry'"):
        plan_file(path, attack=["Evry"])


def test_case_keeps_its_defining_setting(write_study):
    path = write_study("[grid.dose]\nusual = {}\nheavy = { rate = 0.3 }")
    points, changes = plan_file(path, rate=[0.2])
    assert [point.job.settings["rate"] for point in points] == [0.2, 0.3]
    assert changes == ["rate is 0.2 in place of 0.1 (not in heavy)"]


def test_unset_values_get_descriptive_labels(write_study):
    grid = '[grid]\nroom = ["", "default"]\ntest_trigger = [""]\ndefense = ["none"]'
    points, _ = plan_file(write_study(f"sounds = 'unread'\n{grid}"))
    assert points[0].coordinates == {"room": "none", "test_trigger": "planted", "defense": "none"}
    assert [bool(point.config.room) for point in points] == [False, True]


@given(st.dictionaries(st.sampled_from(["snr_db", "low_hz"]), st.floats(0, 99), min_size=1))
def test_dotted_parameters_round_trip(parameters):
    dotted = {f"room.{key}": value for key, value in parameters.items()}
    name, *pairs = build_run_keywords({"trigger": "none", **dotted})["room"].split(",")
    assert name == "default"
    assert {k: float(v) for k, v in (pair.split("=") for pair in pairs)} == parameters
