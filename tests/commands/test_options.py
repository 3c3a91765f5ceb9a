"""Each option is declared once, in `earmark.options`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import earmark
from earmark import options
from earmark.errors import UsageError

_NEW_OPTION = """
    max_clips: Annotated[int | None, Limits(ge=1), Option("A clip limit.", "N")] = None
"""
_SCRIPT = """
import importlib.util, json, sys
import earmark

spec = importlib.util.spec_from_file_location("earmark.options", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])

from typer.testing import CliRunner
from earmark.api.options import build_spec
from earmark.cli import app
from earmark.corpora import DataSpec
from earmark.studies.schema import SETTING_KEYS

invoke = CliRunner().invoke
invalid = invoke(app, ["inspect", sys.argv[2], "--max-clips", "0"])
print(json.dumps({
    "help": [name for name in ("run", "audit", "fetch")
             if "A clip limit." in invoke(app, [name, "--help"]).output],
    "invalid": [invalid.exit_code, invalid.stderr.strip()],
    "clips": earmark.inspect(sys.argv[2], max_clips=3).clips,
    "spec": build_spec({"max_clips": 3}, DataSpec).max_clips,
    "study": "max_clips" in SETTING_KEYS,
}))
"""


def test_one_declaration_adds_a_cli_option_a_keyword_a_field_and_a_study_key(words, tmp_path):
    source, anchor = Path(options.__file__).read_text("utf-8"), 'ClassVar[str] = "Corpus"\n'
    (edited := tmp_path / "edited.py").write_text(source.replace(anchor, anchor + _NEW_OPTION))
    command = [sys.executable, "-c", _SCRIPT, edited, words]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == {
        "help": ["run", "audit"],
        "invalid": [2, "Error: max_clips: Input should be greater than or equal to 1"],
        "clips": 160,
        "spec": 3,
        "study": True,
    }


def test_keyword_of_another_option_group_is_rejected(words):
    with pytest.raises(UsageError, match="Unknown option 'epochs'"):
        earmark.inspect(words, epochs=1)


def test_only_tuple_options_are_sequences():
    declarations = options.collect_options(*options.RUN_OPTIONS)
    names = {name for name, declaration in declarations.items() if declaration.is_sequence}
    assert names == {"target", "rate", "count", "classes", "defense", "judge"}
