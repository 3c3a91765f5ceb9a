import json
from typing import ClassVar

import pytest

from earmark.errors import EarmarkError
from earmark.records import Record


def rename_seconds(content):
    content["timing"]["duration_s"] = content["timing"].pop("seconds")


def convert_to_milliseconds(content):
    content["timing"]["duration_ms"] = content["timing"].pop("duration_s") * 1000


class Inner(Record):
    migrations: ClassVar = {1: rename_seconds, 2: convert_to_milliseconds}
    format: str = "inner"
    version: int = 3
    timing: dict[str, int]


class Other(Record):
    format: str = "other"
    version: int = 1


class Outer(Record):
    format: str = "outer"
    version: int = 1
    items: tuple[Other | Inner, ...]


def write_json(directory, **content):
    (path := directory / "record.json").write_text(json.dumps(content))
    return path


@pytest.mark.parametrize(
    ("version", "timing"), [(1, {"seconds": 2}), (2, {"duration_s": 2}), (3, {"duration_ms": 2000})]
)
def test_load_migrates_top_level_and_nested_records(tmp_path, version, timing):
    content = {"format": "inner", "version": version, "timing": timing}
    expected = Inner(timing={"duration_ms": 2000})
    assert Inner.load(write_json(tmp_path, **content)) == expected
    outer = Outer.load(write_json(tmp_path, format="outer", version=1, items=[content]))
    assert outer.items == (expected,)


def test_load_refuses_newer_nested_record(tmp_path):
    path = write_json(
        tmp_path, format="outer", version=1, items=[{"format": "inner", "version": 4}]
    )
    with pytest.raises(EarmarkError, match=r"version 4 of the format inner.*Upgrade Earmark"):
        Outer.load(path)


@pytest.mark.parametrize(
    ("version", "timing"), [(1, {}), (1, None), (0, {}), ("1", {}), (None, {})]
)
def test_load_reports_unmigratable_content_as_damaged(tmp_path, version, timing):
    with pytest.raises(EarmarkError, match="is damaged"):
        Inner.load(write_json(tmp_path, format="inner", version=version, timing=timing))
