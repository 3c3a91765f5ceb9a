import subprocess
import sys

import typer.main

import earmark
from earmark.cli import app


def list_command_paths(group=None, prefix=()):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        path = (*prefix, name)
        yield from list_command_paths(command, path) if hasattr(command, "commands") else [path]


def test_help_imports_neither_torch_nor_pydantic():
    script = f"""
import sys
from earmark.cli import app
for path in {[(), *list_command_paths()]}:
    app([*path, "--help"], standalone_mode=False)
sys.exit("torch" in sys.modules or "pydantic" in sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert "--target" in process.stdout


def test_light_commands_import_no_large_library(words, tmp_path):
    commands = [
        ["inspect", str(words)],
        ["fetch", "demo-voices", "--out", str(tmp_path / "voices")],
        ["cache", "show"],
        ["cache", "clear"],
    ]
    script = f"""
import sys
from earmark.cli import app
for command in {commands}:
    assert app(command, standalone_mode=False) == 0
print(sorted({{"torch", "scipy", "matplotlib"}} & set(sys.modules)))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.splitlines()[-1] == "[]"


def test_every_command_is_a_documented_public_function():
    for path in list_command_paths():
        assert getattr(earmark, "_".join(path)).__doc__


def test_list_prints_registered_names(cli):
    listing = cli("list", "--json").json
    assert {"pbsm", "pitch"} <= set(listing["triggers"])
    assert {"tcresnet", "lstm", "resnet18", "kwt"} <= set(listing["models"])
    assert listing["details"]["triggers"]["pbsm"]["settings"]["semitones"] == 5
    assert "semitones=5.0" in cli("list").stdout


def test_inspect_text_and_json_counts_agree(words, cli):
    inventory = cli("inspect", words, "--json").json
    assert (inventory["clips"], inventory["speakers"]) == (160, 40)
    assert inventory["splits"] == {"train": 112, "validation": 16, "test": 32}
    assert [item for item in inventory["skipped"] if item["kind"] != "not-audio"] == []
    assert "160 clips by 40 speakers in 4 classes" in cli("inspect", words).stdout


def test_exit_status_distinguishes_usage_errors(tmp_path, cli):
    assert cli("inspect").exit_code == 2
    missing = cli("inspect", tmp_path / "absent")
    assert (missing.exit_code, missing.stdout) == (1, "")
    assert "absent" in missing.stderr
