"""The page of results follows from the records that are kept with it."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from earmark.studies.presets import PRESETS
from earmark.studies.results import StudyResult

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def script():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "attacks.py")))


def test_the_page_is_up_to_date(script):
    assert script.PAGE.read_text("utf-8") == script.page(), "Run python benchmarks/attacks.py."


def test_a_study_gives_the_figures_of_the_same_single_runs(script):
    for cell in StudyResult.load(script.STUDIES["cai2024-table3"]).cells:
        name = cell.at["trigger"].replace("vsvc", "vsvc-seed-0")
        alone = script.matching(name)[name]
        assert cell.result.attack_success_rate == alone.attack_success_rate
        assert cell.result.benign_accuracy == alone.benign_accuracy


def test_the_page_of_presets_names_each_one():
    page = (ROOT / "docs" / "presets.md").read_text("utf-8")
    assert [name for name in PRESETS if f"| `{name}` |" not in page] == []
