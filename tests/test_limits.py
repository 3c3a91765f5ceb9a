"""Every limit of docs/limits.md refuses with its reason, in a process that has little memory."""

import gzip
import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

import earmark

STORED = Path(__file__).parent / "stored"
MEMORY_HEADROOM_BYTES = 400 * 2**20
CHILD_SCRIPT = f"""
import json, pathlib, re, resource, sys
import earmark, earmark.api.inspect
from earmark.models.loading import load_model
from earmark.records import read_json

calls = dict(data=earmark.inspect, model=load_model, record=read_json)
calls["archive"] = lambda path: earmark.fetch("librispeech", archive=path, out=path.parent / "out")
used = int(re.search(r"VmData:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + {MEMORY_HEADROOM_BYTES},) * 2)
outcomes = dict()
for name, (call, path) in json.loads(sys.argv[1]).items():
    try:
        outcomes[name] = f"accepted: {{calls[call](pathlib.Path(path))}}"
    except Exception as error:
        outcomes[name] = f"{{isinstance(error, earmark.EarmarkError)}}: {{error}}"
print(json.dumps(outcomes))
"""


def write_sparse_file(path, size, start=b""):
    path.write_bytes(start)
    os.truncate(path, size)
    return path


def make_wav_writer(frames=9, channels=1, rate=16_000):
    def write(directory):
        size = frames * channels
        audio_format = struct.pack("<IHHIIHH", 16, 1, channels, rate, rate * channels, channels, 8)
        header = b"RIFF%bWAVEfmt %bdata%b" % (
            struct.pack("<I", size + 36),
            audio_format,
            struct.pack("<I", size),
        )
        (directory / "yes").mkdir()
        return write_sparse_file(directory / "yes/a.wav", len(header) + size, header).parents[1]

    return write


def write_silent_flac(directory):
    (directory / "yes").mkdir()
    with soundfile.SoundFile(directory / "yes/a.flac", "w", 1000, 1) as file:
        for _ in range(11):
            file.write(np.zeros(3_600_000, np.int16))
    return directory


def make_gzip_bomb_writer(name):
    def write(directory):
        (directory / name).write_bytes(gzip.compress(b"{}\n" * 2**20) * 700)
        return directory / name

    return write


def make_text_writer(name, content):
    def write(directory):
        (directory / name).write_text(content())
        return directory / name

    return write


def make_model_writer(modify=None, **card):
    def write(directory):
        shutil.copytree(STORED / "model-1", directory, dirs_exist_ok=True)
        stored = json.loads((directory / "model.json").read_bytes())
        (directory / "model.json").write_text(json.dumps({**stored, **card}))
        if modify:
            modify(directory)
        return directory

    return write


def make_tensor_header_writer(shape):
    size = 4 * int(np.prod(shape))
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}}).encode()
    content = struct.pack("<Q", len(header)) + header
    return lambda directory: (directory / "model.safetensors").write_bytes(content)


def make_onnx_writer(count):
    def write(directory):
        from onnx import TensorProto, helper, save

        x, y = (helper.make_tensor_value_info(name, 1, None) for name in "xy")
        nodes = [helper.make_node("Add", ["x", "w"], ["y"])]
        graph = helper.make_graph(
            nodes, "g", [x], [y], [TensorProto(name="w", data_type=1, dims=[count])]
        )
        opsets = [helper.make_opsetid("", 18)]
        save(helper.make_model(graph, opset_imports=opsets, ir_version=9), directory / "m.onnx")
        return directory / "m.onnx"

    return write


CASES = {
    "samples": ("data", make_wav_writer(2**29 + 1), "limit of 536,870,912 samples"),
    "hours": ("data", write_silent_flac, "limit of 10 hours"),
    "clip": ("data", make_wav_writer(1801 * 8000, rate=8000), "limit of 30 minutes"),
    "channels": (
        "data",
        make_wav_writer(2**20, channels=1024),
        "1024 channels pass the limit of 256",
    ),
    "high-rate": ("data", make_wav_writer(2**29, rate=2**30), "1073741824 Hz is outside"),
    "low-rate": ("data", make_wav_writer(2**29, rate=1), "1 Hz is outside"),
    "manifest": (
        "data",
        lambda directory: write_sparse_file(directory / "m.csv", 2**30 + 1),
        "limit of 1,073,741,824",
    ),
    "packed-manifest": ("data", make_gzip_bomb_writer("cuts.jsonl.gz"), "unpacks to more than"),
    "json-value": (
        "data",
        make_text_writer("m.json", lambda: "[" + "[]," * 2**24),
        "past the limit",
    ),
    "nesting": ("data", make_text_writer("m.json", lambda: "[" * 10**6), "not a JSON object"),
    "cell": (
        "data",
        make_text_writer("m.csv", lambda: "path,label\na," + "x" * 10**6),
        "field limit",
    ),
    "archive": ("archive", make_gzip_bomb_writer("a.tar.gz"), "was not unpacked"),
    "record": (
        "record",
        lambda directory: write_sparse_file(directory / "plan.json", 2**31),
        "limit of 1,073,741,824",
    ),
    "card": (
        "model",
        make_model_writer(lambda directory: write_sparse_file(directory / "model.json", 2**29)),
        "limit of 16,777,216",
    ),
    "labels": ("model", make_model_writer(labels=[*map(str, range(10_001))]), "at most 10000"),
    "window": ("model", make_model_writer(window_s=1e9), "window_s"),
    "front-end": ("model", make_model_writer(window_s=30, front_end={"hop": 16}), "too large"),
    "network": ("model", make_model_writer(architecture="vgg16"), "does not fit"),
    "declared-weights": (
        "model",
        make_model_writer(make_tensor_header_writer([2**20, 2**20])),
        "Cannot read",
    ),
    "weights": (
        "model",
        make_model_writer(
            lambda directory: write_sparse_file(directory / "model.safetensors", 2**33 + 1)
        ),
        "limit of 8,589,934,592",
    ),
    "onnx": (
        "model",
        lambda directory: write_sparse_file(directory / "m.onnx", 2**33 + 1),
        "limit of 8,589,934,592",
    ),
    "declared-onnx": ("model", make_onnx_writer(2**40), "Cannot open"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root, calls = tmp_path_factory.mktemp("limits"), {}
    for name, (call, write, _) in CASES.items():
        (root / name).mkdir()
        calls[name] = call, str(write(root / name))
    command = [sys.executable, "-c", CHILD_SCRIPT, json.dumps(calls)]
    process = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    shutil.rmtree(root)
    return json.loads(process.stdout)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
@pytest.mark.parametrize("name", CASES)
def test_limit_is_enforced_within_memory_cap(outcomes, name):
    assert outcomes[name].startswith("True: ")
    assert CASES[name][2] in outcomes[name]


@pytest.mark.parametrize("audio_format", [{"channels": 256}, {"rate": 384_000}, {"rate": 1000}])
def test_audio_at_limit_is_read(tmp_path, audio_format):
    assert earmark.inspect(make_wav_writer(**audio_format)(tmp_path)).clips == 1


def test_audit_includes_clip_over_duration_limit(tmp_path, write_tone, monkeypatch):
    monkeypatch.setattr("earmark.corpora.loading.MAX_CLIP_S", 2)
    write_tone(tmp_path / "data/yes/short.wav")
    write_tone(tmp_path / "data/no/long.wav", seconds=3)
    assert earmark.inspect(tmp_path / "data").clips == 1
    result = earmark.audit(tmp_path / "data", out=tmp_path / "out", whisper=False)
    assert (result.clips, result.unusable) == (2, ())


def test_long_recording_is_usable_as_spans_or_speaker_segments(tmp_path):
    make_wav_writer(1801 * 1000, rate=1000)(tmp_path)
    (tmp_path / "m.csv").write_text("path,label,start\nyes/a.wav,yes,1800")
    assert earmark.inspect(tmp_path / "m.csv").longest_s == 1
    assert earmark.inspect(tmp_path, task="speaker").longest_s == 1801
    with pytest.raises(earmark.EarmarkError, match=r"limit of 6\.33 minutes.* 44100 Hz"):
        earmark.trigger(tmp_path / "yes/a.wav", tmp_path / "out.wav", trigger="ultrasonic")
