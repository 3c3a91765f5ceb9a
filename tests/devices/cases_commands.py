"""Each command that takes `--device` computes on that device, and agrees with the CPU."""

import shutil
import tempfile
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import typer
from simulated_device import operator_counts, raised_errors

import earmark
from earmark.api import converters
from earmark.cli import app
from earmark.corpora.bundled import unpack_demo_voices
from earmark.defenses import DEFENSES
from earmark.models import MODELS
from earmark.models.whisper import WhisperEncoder
from earmark.registry import get_settings
from earmark.scanning.optimizers.antithetic import AntitheticGradientSearch
from earmark.scanning.optimizers.evolutionary import EvolutionarySearch
from earmark.scanning.perturbations.catalog import TRANSFORM_TYPES
from earmark.triggers import TRIGGERS

DEVICE = "sim:1"
SAMPLE_RATE, WINDOW_S = 16_000, 0.2
TONE_HZ = {"a": 250, "b": 450, "c": 750, "d": 1200, "e": 1900}
ATTACK = "--target", "a", "--count", 6
SHORT_TRAINING = "--epochs", 2, "--window-s", WINDOW_S
SMALL_SETTINGS = {"steps": 2, "batch": 4, "epochs": 1, "rounds": 1, "starts": 2, "overlays": 2}
# Fields that hold a timing or a description of the machine.
IGNORED_FIELDS = {"environment", "hardware", "seconds", "training_seconds"}
FORWARD, BACKWARD, FFT = "convolution", "convolution_backward", "_fft_r2c"
USER_MODULE = """
from torch import nn

class Model(nn.Conv1d):
    def __init__(self, classes):
        super().__init__(1, classes, 64, 64)

    def forward(self, waveforms):
        return super().forward(waveforms[:, None]).amax(2)
"""


def flatten_record(value, path=""):
    """Map the path of each leaf of a JSON value to the leaf."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        leaf_path: leaf
        for key, item in items
        if key not in IGNORED_FIELDS
        for leaf_path, leaf in flatten_record(item, f"{path}/{key}").items()
    }


def assert_records_match(expected_record, actual_record):
    """Compare floats within 1% or 0.001, and every other leaf exactly."""
    expected, actual = flatten_record(expected_record), flatten_record(actual_record)
    mismatches = [
        f"{path}: expected {value!r}, got {actual.get(path)!r}"
        for path, value in (dict.fromkeys(actual) | expected).items()
        if actual.get(path)
        != (pytest.approx(value, rel=1e-2, abs=1e-3) if isinstance(value, float) else value)
    ]
    assert not mismatches, "\n".join(mismatches[:20])


def append_small_settings(registry, name):
    """Append to a plugin's name the `SMALL_SETTINGS` that it has."""
    available = get_settings(registry.get_class(name))
    return ",".join([name, *(f"{k}={v}" for k, v in SMALL_SETTINGS.items() if k in available)])


def assert_audio_matches(expected_directory, actual_directory):
    paths = sorted(expected_directory.rglob("*.wav"))
    assert paths
    for path in paths:
        actual, _ = soundfile.read(actual_directory / path.relative_to(expected_directory))
        np.testing.assert_allclose(actual, soundfile.read(path)[0], atol=1e-3)


@pytest.fixture(scope="module", autouse=True)
def _disable_cpu_bfloat16():
    """Make the CPU reference float32 on every processor, as the simulated device is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        yield


@pytest.fixture
def compare_devices(cli, tmp_path, monkeypatch):
    """Run a command on the CPU and then on `DEVICE`, and compare their records.

    Both use one new cache, so a cache key that omits the device leaves `operator` unused.

    Args of the returned function:
        arguments: The command line, without `--device`.
        operator: The name of an operator that must run on `DEVICE`.

    It returns the device's record, and the CPU's and the device's output directories.
    """
    monkeypatch.setenv("EARMARK_CACHE", str(tmp_path / "cache"))

    def compare(*arguments, operator):
        records, output_directories = [], []
        for device in ("cpu", DEVICE):
            directory = Path(tempfile.mkdtemp(dir=tmp_path))
            monkeypatch.chdir(directory)
            operator_counts.clear()
            raised_errors.clear()
            result = cli(*arguments, "--device", device, "--json")
            assert not raised_errors
            assert "error" not in result.json, result.stderr
            assert (operator_counts[operator] > 0) == (device == DEVICE)
            records.append(result.json)
            output_directories.append(directory / "out")
        assert_records_match(*records)
        return records[1], *output_directories

    return compare


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    """Five classes of short harmonic tones, which a model learns in a few steps."""
    root, rng = tmp_path_factory.mktemp("tones"), np.random.default_rng(0)
    seconds = np.arange(round(WINDOW_S * SAMPLE_RATE)) / SAMPLE_RATE
    for split, clip_count in (("train", 10), ("validation", 3), ("test", 2)):
        for label, hz in TONE_HZ.items():
            (root / split / label).mkdir(parents=True)
            for index in range(clip_count):
                phase = 2 * np.pi * hz * rng.uniform(0.95, 1.05) * seconds
                samples = 0.2 * np.sin(phase) + 0.1 * np.sin(2 * phase)
                samples += 0.01 * rng.standard_normal(len(seconds))
                soundfile.write(root / split / label / f"{index}.wav", samples, SAMPLE_RATE)
    return root


@pytest.fixture(scope="module")
def trained_run(tones, tmp_path_factory):
    """The output directory of a PBSM run on the CPU."""
    directory = tmp_path_factory.mktemp("runs") / "pbsm"
    options = {"target": "a", "count": 6, "epochs": 25, "window_s": WINDOW_S}
    earmark.run(tones, trigger="pbsm", out=directory, device="cpu", **options)
    return directory


@pytest.fixture(scope="module")
def speakers(tmp_path_factory):
    """Four synthetic speakers with five sentences each."""
    root = tmp_path_factory.mktemp("speakers")
    for source in sorted(path for path in unpack_demo_voices().iterdir() if path.is_dir())[:4]:
        (root / source.name).mkdir()
        for path in sorted(source.iterdir())[:5]:
            shutil.copy(path, root / source.name)
    return root


@pytest.fixture(scope="module")
def clip(speakers, tmp_path_factory):
    """One second of synthetic speech, alone in its directory."""
    samples, sample_rate = soundfile.read(min(speakers.glob("*/*")))
    path = tmp_path_factory.mktemp("clips") / "speech.wav"
    soundfile.write(path, samples[:sample_rate], sample_rate)
    return path


@pytest.fixture
def _shorten_scan(monkeypatch):
    """Keep every search and transform family, with fewer candidates and rounds."""
    for name, family in TRANSFORM_TYPES.items():
        monkeypatch.setitem(
            TRANSFORM_TYPES,
            name,
            replace(family, initial_sample_count=min(family.initial_sample_count, 3)),
        )
    for search in (EvolutionarySearch, AntitheticGradientSearch):
        monkeypatch.setattr(search, "rounds", ((1, 1),))


def test_every_command_with_a_device_option_has_a_case():
    def list_commands(command, names=()):
        if any(parameter.name == "device" for parameter in command.params):
            yield "_".join(names)
        for name, subcommand in getattr(command, "commands", {}).items():
            yield from list_commands(subcommand, (*names, name))

    commands = list(list_commands(typer.main.get_command(app)))
    assert "run" in commands
    for command in commands:
        assert any(name.startswith(f"test_{command}_") for name in globals()), command


@pytest.mark.parametrize("name", TRIGGERS.builtins)
def test_run_with_each_trigger(compare_devices, tones, name):
    options = "--trigger", append_small_settings(TRIGGERS, name), *ATTACK, *SHORT_TRAINING
    compare_devices("run", tones, *options, "--out", "out", operator=BACKWARD)


def test_run_with_each_defense(compare_devices, tones):
    """`scan` and `repair` are slow, and run only as commands of their own."""
    names = [name for name in DEFENSES.builtins if name not in ("scan", "repair")]
    defenses = [f"--defense={append_small_settings(DEFENSES, name)}" for name in names]
    options = "--trigger", "pbsm", *ATTACK, "--epochs", 8, "--window-s", WINDOW_S
    record, *_ = compare_devices(
        "run", tones, *options, *defenses, "--out", "out", operator=BACKWARD
    )
    assert [defense["name"] for defense in record["defenses"]] == names
    declined = {defense["name"] for defense in record["defenses"] if "reason" in defense}
    assert declined <= {"neural-cleanse"}  # its search runs, but is too short to find a patch


def test_run_with_stargan_in_a_room(compare_devices, tones):
    options = "--trigger", "vsvc", "--converter", "stargan", "--room", "reverb_s=0.15"
    compare_devices(
        "run", tones, *options, *ATTACK, *SHORT_TRAINING, "--out", "out", operator=BACKWARD
    )


def test_run_with_a_user_module(compare_devices, tones, tmp_path, monkeypatch):
    (tmp_path / "user_module.py").write_text(USER_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    options = "--model", "user_module:Model", "--trigger", "pbsm", "--mode", "all-to-all"
    compare_devices(
        "run", tones, *options, "--count", 4, *SHORT_TRAINING, "--out", "out", operator=BACKWARD
    )


@pytest.mark.parametrize("name", MODELS.builtins)
def test_train_with_each_model(compare_devices, tones, tmp_path, name):
    rows = [
        f"{tones / split / label / '0.wav'},{label},{split}"
        for split in ("train", "test")
        for label in "ab"
    ]
    (manifest := tmp_path / "clips.csv").write_text("\n".join(["path,label,split", *rows]))
    options = "--model", name, "--epochs", 2, "--window-s", WINDOW_S
    compare_devices("train", manifest, *options, "--out", "out", operator="_fused_adamw_")


def test_train_with_the_paper_recipe(compare_devices, tones):
    options = "--model", "lstm", "--recipe", "paper", "--max-gradient-norm", 1, *SHORT_TRAINING
    compare_devices("train", tones, *options, "--out", "out", operator="_fused_sgd_")


def test_poison_writes_the_same_audio(compare_devices, tones):
    options = "--trigger", "jingleback", "--hosts", "loud", *ATTACK
    _, *directories = compare_devices("poison", tones, "out", *options, operator=FFT)
    assert_audio_matches(*directories)


@pytest.mark.parametrize(
    "trigger",
    [
        "pbsm,position=window,relative_db=0",
        "vsvc",
        "vsvc,converter=stargan",
        "daba,sound=synthetic:rain",
        *(f"jingleback,style={style}" for style in range(1, 6)),
    ],
)
def test_trigger_writes_the_same_audio(compare_devices, clip, trigger):
    _, *directories = compare_devices(
        "trigger", clip.parent, "out", "--trigger", trigger, operator="clamp"
    )
    assert_audio_matches(*directories)


def test_evaluate_with_a_trigger(compare_devices, trained_run, tones):
    options = "--trigger", "pbsm", "--target", "a"
    record, *_ = compare_devices("evaluate", trained_run, tones, *options, operator=FORWARD)
    assert record["benign_accuracy"] > 0.9


def test_audit_with_default_settings(compare_devices, tones):
    compare_devices("audit", tones, "--out", "out", operator=FFT)


@pytest.mark.usefixtures("_shorten_scan")
def test_scan_by_gradients_with_a_hint(compare_devices, trained_run, tones, clip):
    options = "--data", tones, "--sound", clip, "--out", "out"
    compare_devices("scan", trained_run, *options, operator=BACKWARD)


@pytest.mark.usefixtures("_shorten_scan")
def test_scan_of_an_onnx_file_by_queries(compare_devices, trained_run, tones, tmp_path):
    earmark.export(trained_run, path := tmp_path / "model.onnx")
    compare_devices("scan", path, "--data", tones, "--out", "out", operator=FFT)


@pytest.mark.usefixtures("_shorten_scan")
def test_repair_by_unlearning(compare_devices, trained_run, tones):
    options = "--data", tones, "--method", "repair,steps=4"
    compare_devices("repair", trained_run, *options, "--out", "out", operator=BACKWARD)


def test_study_with_its_reports(compare_devices, tones, tmp_path):
    (path := tmp_path / "study.toml").write_text(
        f'version = 1\n[settings]\ndata = "{tones}"\ntarget = "a"\ncount = 6\nepochs = 2\n'
        f'window_s = {WINDOW_S}\n[grid]\ntrigger = ["pbsm", "pitch"]\n'
    )
    compare_devices("study", path, "--out", "out", operator=BACKWARD)


def test_picture_spectrograms_with_a_trigger(compare_devices, clip):
    options = "--trigger", "pbsm", "--out", "out.png"
    compare_devices("picture", "spectrograms", clip, *options, operator=FFT)


def test_picture_tsne_of_a_run(compare_devices, trained_run, tones):
    compare_devices("picture", "tsne", trained_run, tones, "--out", "out.png", operator=FORWARD)


def test_listen_make_with_a_trigger(compare_devices, tones):
    options = "--trigger", "pbsm", "--clips", 2, "--out", "out"
    compare_devices("listen", "make", tones, *options, operator=FFT)


def test_air_export_writes_the_same_audio(compare_devices, tones):
    options = "--trigger", "pbsm", "--target", "a", "--clips", 3, "--out", "out"
    _, *directories = compare_devices("air", "export", tones, *options, operator=FFT)
    assert_audio_matches(*directories)


def test_air_score_of_an_unchanged_playlist(compare_devices, trained_run, tones, tmp_path):
    playlist = tmp_path / "playlist"
    earmark.air_export(tones, trigger="pbsm", target="a", clips=3, out=playlist, device="cpu")
    recording = playlist / "playlist.wav"
    compare_devices("air", "score", trained_run, playlist, recording, operator=FORWARD)


def test_voices_train_an_embedder(compare_devices, speakers):
    options = "--steps", 2, "--channels", 8, "--out", "out"
    compare_devices("voices", "train", speakers, *options, operator=BACKWARD)


def test_voices_train_a_converter(compare_devices, speakers, monkeypatch):
    torch.manual_seed(0)
    encoder = WhisperEncoder().requires_grad_(False)  # untrained, so that nothing is downloaded
    del encoder.layers[1:]
    monkeypatch.setattr(converters, "load_whisper_encoder", lambda: encoder)
    options = "--count", 2, "--steps", 1, "--channels", 8, "--out", "out"
    compare_devices("voices", "train", speakers, *options, operator=BACKWARD)


def test_demo_on_a_small_corpus(compare_devices, words, monkeypatch):
    demo = import_module("earmark.api.demo")
    monkeypatch.setattr(demo, "unpack_demo_words", lambda: words)
    monkeypatch.setattr(demo, "_EPOCHS", 1)
    monkeypatch.setattr(demo, "_SETTINGS", {"target": "left", "rate": 0.15, "epochs": 1})
    compare_devices("demo", "--out", "out", operator=BACKWARD)
