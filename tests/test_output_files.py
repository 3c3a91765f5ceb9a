"""`--overwrite` deletes Earmark's earlier output, and nothing else."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

import earmark
from earmark.errors import EarmarkError
from earmark.files import check_replaceable, open_output_directory, replace_written_files
from earmark.output_files import (
    CONVERTER_FILES,
    DEMO_FILES,
    FILE_LIST,
    RUN_FILES,
    SCAN_FILES,
    SELECTION_FILES,
    STUDY_REPORT_FILES,
    TRAINING_FILES,
    find_written_files,
    match_patterns,
)

STORED = Path(__file__).parent / "stored"
RUN_NAMES = "result.json", "model/model.json", "examples/1-clean.wav"

needs_links = pytest.mark.skipif(os.name == "nt", reason="links need privileges")


def write_files(directory, names, text):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_output(directory, names=RUN_NAMES, text="new", patterns=RUN_FILES, **options):
    with open_output_directory(
        directory, overwrite=True, patterns=patterns, **options
    ) as temporary:
        write_files(temporary, names, text)


def read_files(directory):
    files = (file for file in directory.rglob("*") if file.is_file() and file.name != FILE_LIST)
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def assert_refused_before_work(directory, name, **options):
    with (
        pytest.raises(EarmarkError, match=f"{name} is in the way"),
        open_output_directory(directory, overwrite=True, patterns=RUN_FILES, **options),
    ):
        pytest.fail("the work started")


def test_overwrite_keeps_user_files_and_deletes_stale_ones(tmp_path):
    user_names = "model/train.py", "examples/notebook.ipynb", "examples/2024-talk-clean.wav"
    write_files(tmp_path, user_names, "user")
    write_output(tmp_path, [*RUN_NAMES, "examples/2-clean.wav", "clean-model/model.json"], "old")
    write_output(tmp_path)
    expected = dict.fromkeys(user_names, b"user") | dict.fromkeys(RUN_NAMES, b"new")
    assert read_files(tmp_path) == expected
    assert not (tmp_path / "clean-model").exists()


@pytest.mark.parametrize("name", ["report.html", "model", "examples/7-clean.wav", "plan.json/x"])
def test_overwrite_refuses_user_file_at_an_output_path(tmp_path, name):
    write_files(tmp_path, [name], "user")
    assert_refused_before_work(tmp_path, name.removesuffix("/x"))
    assert read_files(tmp_path) == {name: b"user"}


def test_overwrite_never_deletes_edited_output(tmp_path):
    write_output(tmp_path)
    (tmp_path / "model/model.json").write_text("edited")
    assert_refused_before_work(tmp_path, "model.json")
    write_output(tmp_path, ["result.json"], patterns=TRAINING_FILES)
    assert read_files(tmp_path) == {"result.json": b"new", "model/model.json": b"edited"}


def test_overwrite_keeps_user_file_created_during_the_work(tmp_path):
    def write_both():
        with open_output_directory(tmp_path, overwrite=True, patterns=RUN_FILES) as temporary:
            write_files(temporary, ["model/model.json"], "new")
            write_files(tmp_path, ["model/model.json"], "user")

    with pytest.raises(EarmarkError, match="The results are in"):
        write_both()
    assert sorted(read_files(tmp_path).values()) == [b"new", b"user"]


def test_overwrite_keeps_earlier_output_while_it_is_an_input(tmp_path):
    write_output(tmp_path, text="old")
    assert_refused_before_work(tmp_path, "model.json", inputs=[tmp_path / "model"])
    write_output(tmp_path, ["result.json"], patterns=TRAINING_FILES, inputs=[tmp_path / "model"])
    expected = dict.fromkeys(RUN_NAMES, b"old") | {"result.json": b"new"}
    assert read_files(tmp_path) == expected
    write_output(tmp_path, ["result.json"])
    assert read_files(tmp_path) == {"result.json": b"new"}


@pytest.mark.parametrize(
    ("earlier_names", "patterns"),
    [
        (CONVERTER_FILES, SELECTION_FILES),
        (RUN_NAMES, SELECTION_FILES),
        (SELECTION_FILES, SCAN_FILES),
    ],
)
def test_overwrite_keeps_results_under_another_record_name(tmp_path, earlier_names, patterns):
    write_output(tmp_path, earlier_names, "old")
    write_output(tmp_path, patterns[:1], patterns=patterns)
    assert read_files(tmp_path) == dict.fromkeys(earlier_names, b"old") | {patterns[0]: b"new"}


def test_unfinished_study_claims_no_report(tmp_path):
    record = json.loads((STORED / "study-1.json").read_text())
    write_files(tmp_path, ["table.csv"], "user")
    (tmp_path / "result.json").write_text(json.dumps(record))
    check_replaceable(tmp_path, STUDY_REPORT_FILES)
    (tmp_path / "result.json").write_text(json.dumps(record | {"files": []}))
    with pytest.raises(EarmarkError, match=r"table\.csv is in the way"):
        check_replaceable(tmp_path, STUDY_REPORT_FILES)


@needs_links
@pytest.mark.parametrize("name", ["model", "result.json"])
def test_overwrite_refuses_link_at_an_output_path(tmp_path, name):
    write_output(output_directory := tmp_path / "out", text="old")
    (output_directory / name).symlink_to((output_directory / name).rename(tmp_path / name))
    assert_refused_before_work(output_directory, name)


@needs_links
def test_file_list_cannot_delete_outside_the_directory_or_through_a_link(tmp_path):
    write_files(tmp_path, ["outside/data", "out/inside/data"], "user")
    (tmp_path / "out/link").symlink_to(tmp_path / "outside")
    (tmp_path / "out/inner-link").symlink_to(tmp_path / "out/inside")
    (tmp_path / "out/file-link").symlink_to(tmp_path / "outside/data")
    os.mkfifo(tmp_path / "out/pipe")
    names = ["../outside/data", str(tmp_path / "outside/data"), "link/data", "inner-link/data"]
    names += ["file-link", "inside/../inside/data", "inside", "pipe", "", ".", "\0", "x" * 5000]
    files = dict.fromkeys(names, hashlib.sha256(b"user").hexdigest()) | {"inside/data": None}
    (tmp_path / "out" / FILE_LIST).write_text(json.dumps({"files": files}))
    before = read_files(tmp_path)
    write_output(tmp_path / "out", ["result.json"])
    assert read_files(tmp_path) == before | {"out/result.json": b"new"}


@pytest.mark.parametrize("content", ["", "[]", '{"files": ["result.json"]}', "[" * 10**5])
def test_damaged_file_list_claims_no_file(tmp_path, content):
    write_files(tmp_path, ["result.json"], "user")
    (tmp_path / FILE_LIST).write_text(content)
    assert_refused_before_work(tmp_path, "result.json")


@pytest.mark.parametrize(
    ("sample", "names"),
    [
        ("run-1", ["plan.json", "clean-model/model.safetensors", "examples/1-triggered.wav"]),
        ("training-1", ["model.json", "model.safetensors"]),
        ("audit-1", ["cleaned.csv", "windows.csv"]),
        ("scan-1", ["examples/1.wav", "examples/2.wav"]),
        ("repair-1", ["model.safetensors"]),
        ("demo-1", ["poisoned/no/ab_nohash_0.wav", "poisoned/testing_list.txt"]),
    ],
)
def test_overwrite_recognizes_output_without_file_list(tmp_path, sample, names):
    shutil.copy(STORED / f"{sample}.json", tmp_path / "result.json")
    write_files(tmp_path, ["report.html", *names], "old")
    user_names = "model/train.py", "examples/99.wav", "examples/99-clean.wav", "poisoned/no/a.wav"
    write_files(tmp_path, user_names, "user")
    write_output(tmp_path, ["result.json"], patterns=TRAINING_FILES)
    assert read_files(tmp_path) == dict.fromkeys(user_names, b"user") | {"result.json": b"new"}


def test_demo_overwrite_recognizes_a_step_that_was_rewritten(tmp_path):
    with open_output_directory(tmp_path, overwrite=False) as temporary:
        write_output(temporary / "run", text="old")
    write_output(tmp_path / "run", text="newer")
    write_output(tmp_path, ["result.json"], patterns=DEMO_FILES)
    assert sorted(path.name for path in tmp_path.iterdir()) == [FILE_LIST, "result.json"]


def test_replace_written_files_updates_the_list_and_spares_edits(tmp_path):
    replace_written_files(tmp_path, {"a": "old", "b": "old", "c": "old"})
    replace_written_files(tmp_path, {"a": "new", "b": None})
    (tmp_path / "c").write_text("edited")
    with pytest.raises(EarmarkError, match="c is in the way"):
        replace_written_files(tmp_path, {"a": "newer", "c": "newer"})
    assert read_files(tmp_path) == {"a": b"new", "c": b"edited"}
    assert find_written_files(tmp_path).keys() == {"a"}


def test_train_overwrites_a_run_and_keeps_user_files(backdoored, words, tmp_path):
    assert set(match_patterns(backdoored, RUN_FILES)) == read_files(backdoored).keys()
    output_directory = shutil.copytree(backdoored, tmp_path / "out")
    write_files(output_directory, ["model/train.py"], "user")
    earmark.train(words, out=output_directory, epochs=1, overwrite=True)
    assert read_files(output_directory).keys() == {*TRAINING_FILES, "model/train.py"}
