import importlib
import sys

import pytest

from earmark.source_hash import compute_user_code_key, read_user_sources

_FILES = {
    "mine/__init__.py": "",
    "mine/net.py": "import numpy\nfrom . import parts\nclass Net:\n    width = parts.WIDTH\n",
    "mine/parts.py": (
        "WIDTH = 3\nBELL = 'bell.wav'\ndef twice(x):\n    from . import late\n    return 2 * x\n"
    ),
    "mine/late.py": "",
    "bell.wav": "ding",
}


@pytest.fixture
def load_class(tmp_path, monkeypatch):
    """Return a function that reimports a user-defined class."""

    def reimport_class():
        for name in "mine", "mine.net", "mine.parts":
            sys.modules.pop(name, None)
        return importlib.import_module("mine.net").Net

    (tmp_path / "mine").mkdir()
    for name, text in _FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return reimport_class


def test_user_code_key_covers_imports_and_data_files(load_class, tmp_path):
    first = compute_user_code_key(load_class())
    assert compute_user_code_key(load_class()) == first
    assert read_user_sources(load_class()).keys() == _FILES.keys() - {"bell.wav"}
    (tmp_path / "bell.wav").write_text("dong")
    second = compute_user_code_key(load_class())
    (tmp_path / "mine/parts.py").write_text(_FILES["mine/parts.py"].replace("2 *", "4 *"))
    assert len({first, second, compute_user_code_key(load_class())}) == 3


def test_user_code_key_differs_for_edited_but_not_reloaded_module(load_class, tmp_path):
    old = load_class()
    (tmp_path / "mine/parts.py").write_text(_FILES["mine/parts.py"].replace("2 *", "4 *"))
    assert compute_user_code_key(old) != compute_user_code_key(load_class())


def test_user_code_key_covers_constant_changed_at_runtime(load_class):
    before = compute_user_code_key(net := load_class())
    sys.modules["mine.parts"].WIDTH = 4
    assert compute_user_code_key(net) != before


def test_user_code_key_is_none_for_local_class():
    class Local:
        pass

    assert compute_user_code_key(Local) is None
