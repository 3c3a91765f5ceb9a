import json

import pytest
from typer.testing import CliRunner

from earmark.cli.voices import app
from earmark.corpora.bundled import unpack_demo_voices
from earmark.voices.selection import SelectionRecord
from earmark.voices.xvector import load_card, load_embedder


def run_voices_command(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_select_prints_stored_record_and_refuses_overwrite(tmp_path):
    out = tmp_path / "out"
    result = run_voices_command(
        "select", unpack_demo_voices(), "--count", 3, "--out", out, "--json"
    )
    record = SelectionRecord.load(out / "selection.json")
    assert json.loads(result.stdout) == record.model_dump(mode="json")
    first, second = (record.candidates.index(name) for name in record.chosen[:2])
    assert record.distances[first][second] == max(map(max, record.distances))
    assert (out / "distances.png").read_bytes().startswith(b"\x89PNG")

    second_result = run_voices_command("select", "--count", 2, "--out", out)
    assert (second_result.exit_code, "--overwrite" in second_result.stderr) == (1, True)
    assert SelectionRecord.load(out / "selection.json") == record


@pytest.mark.parametrize("count", [1, 3])
def test_select_prints_selected_voice_names(count):
    chosen = json.loads(run_voices_command("select", "--count", count, "--json").stdout)["chosen"]
    text = run_voices_command("select", "--count", count).stdout
    assert f"{count} of 6 voices, by the greedy rule" in text
    assert {word for word in text.split() if word.startswith("synthetic")} == set(chosen)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["select", "--count", 7], 1, "usable candidates (6)"),
        (["select", "--count", 2, "--rule", "best"], 2, "Unknown rule"),
        (["select", "nowhere", "--count", 2], 1, "There is no directory"),
        (["train", "nowhere", "--steps", 0], 2, "at least 1 step"),
    ],
)
def test_failed_command_reports_cause_and_writes_nothing(tmp_path, arguments, status, message):
    result = run_voices_command(*arguments, "--out", tmp_path / "out")
    assert result.exit_code == status
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


def test_select_uses_trained_embedder(tmp_path):
    out = tmp_path / "embedder"
    settings = ["--hold-out", "synthetic-2, synthetic-5", "--steps", 2, "--channels", 8]
    result = run_voices_command(
        "train", unpack_demo_voices(), "--out", out, "--credit", "Kokoro", *settings
    )
    assert "on 2 speakers that the embedder was not trained on" in result.stdout
    card = load_card(out)
    assert (card.speakers, card.credit) == (4, "Kokoro")
    assert card.held_out.speakers == ("synthetic-2", "synthetic-5")
    selection = json.loads(
        run_voices_command("select", "--count", 2, "--embedder", out, "--json").stdout
    )
    assert selection["embedder_sha256"] == load_embedder(out).hash_weights()
