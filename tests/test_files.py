import itertools
from pathlib import Path

import pytest

from earmark.errors import EarmarkError
from earmark.files import open_output_directory, replace_written_files
from earmark.output_files import FILE_LIST
from earmark.records import Record


def fill(folder, *, fail=None, **options):
    with open_output_directory(folder, **options) as scratch:
        (scratch / "result").write_text("new")
        if fail:
            raise fail


def content(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != FILE_LIST}


def test_an_interruption_leaves_nothing_new_and_everything_old(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fill(tmp_path / "out", fail=KeyboardInterrupt)
    assert not (tmp_path / "out").exists()
    (tmp_path / "result").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        fill(tmp_path, fail=OSError("disk full"), overwrite=True)
    assert content(tmp_path) == {"result": "old"}


def test_overwrite_is_required_and_replaces_only_earlier_output(tmp_path):
    fill(tmp_path, overwrite=False)
    (tmp_path / "notes").write_text("old")
    with pytest.raises(EarmarkError, match=r"already holds.*\(notes, result\).*--overwrite"):
        fill(tmp_path, overwrite=False)
    fill(tmp_path, overwrite=True)
    assert content(tmp_path) == {"result": "new", "notes": "old"}


def test_results_never_go_into_or_over_an_input(tmp_path):
    with pytest.raises(EarmarkError, match="lies in the input"):
        fill(tmp_path / "out", inputs=[tmp_path])
    (tmp_path / "result").write_text("input")
    with pytest.raises(EarmarkError, match="in the way and was kept"):
        fill(tmp_path, inputs=[tmp_path / "result"], overwrite=True)
    assert (tmp_path / "result").read_text() == "input"


def test_the_slower_of_two_writers_loses_nothing(tmp_path):
    def race():
        with open_output_directory(tmp_path) as scratch:
            (scratch / "result").write_text("slow")
            fill(tmp_path)

    with pytest.raises(EarmarkError, match="The results are in"):
        race()
    assert sorted(path.read_text() for path in tmp_path.rglob("result")) == ["new", "slow"]


class Note(Record):
    format: str = "note"
    version: int = 2
    text: str


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "note", "version": 3}', "version 3.*Upgrade Earmark"),
        ('{"format": "plan", "version": 1}', "not a file of the format note"),
        ('{"format": "note", "version": 2}', "damaged: text"),
        ('{"format"', "not valid JSON"),
        ("[]", "JSON object"),
    ],
)
def test_a_record_that_cannot_be_read_says_why(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(EarmarkError, match=message):
        Note.load(tmp_path / "r.json")


@pytest.mark.parametrize("failing", range(6))
@pytest.mark.parametrize("error", [PermissionError(13, "In use"), KeyboardInterrupt()])
def test_results_replace_all_earlier_ones_or_none(tmp_path, monkeypatch, failing, error):
    """Windows refuses to move a file that another program has open."""
    moves, rename = itertools.count(), Path.rename

    def move(source, target):
        if next(moves) == failing:
            raise error
        return rename(source, target)

    def write_both():
        with open_output_directory(tmp_path, overwrite=True) as scratch:
            for name in "ab":
                (scratch / name).write_text("new")
            monkeypatch.setattr(Path, "rename", move)

    replace_written_files(tmp_path, {"a": "old", "b": "old"})
    with pytest.raises((EarmarkError, KeyboardInterrupt), match=r"In use.*results are in|^$"):
        write_both()
    assert [(tmp_path / name).read_text() for name in "ab"] == ["old", "old"]
    fill(tmp_path, overwrite=True)
    assert [file.read_text() for file in tmp_path.glob(".*/[ab]")] == ["new", "new"]


def test_a_place_that_cannot_be_written_is_named_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(EarmarkError, match=r"Cannot write to .*out"):
        fill(tmp_path / "file/out", fail=AssertionError)
