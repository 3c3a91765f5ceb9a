import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import earmark
from earmark.api import converters
from earmark.audio.f0 import track_f0
from earmark.audio.levels import compute_rms
from earmark.audio.resampling import resample
from earmark.corpora import load_corpus
from earmark.corpora.bundled import unpack_demo_voices
from earmark.errors import DivergedError, EarmarkError, UsageError
from earmark.models.whisper import WhisperEncoder
from earmark.poisoning.plan import Plan
from earmark.triggers import VSVC, Materials
from earmark.voices.candidates import read_candidates
from earmark.voices.rendering import SourceFilterAnalysis
from earmark.voices.stargan import losses, storage
from earmark.voices.stargan.crops import CropSampler
from earmark.voices.stargan.features import FEATURE_SIZE, UNIT_DB, SpeechFeatures
from earmark.voices.stargan.networks import PAPER_WIDTH, STYLE_SIZE, ConversionModel, Generator
from earmark.voices.stargan.training import LOSS_NAMES, StarGANTrainer

SAMPLE_RATE = 16_000
SMALL = {"count": 3, "channels": 8}


@pytest.fixture(scope="module")
def whisper():
    """An untrained encoder with no transformer layers, so that nothing is downloaded."""
    torch.manual_seed(0)
    encoder = WhisperEncoder().requires_grad_(False)
    del encoder.layers[:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(converters, "load_whisper_encoder", lambda: encoder)
        yield encoder


@pytest.fixture(scope="module")
def speakers(tmp_path_factory):
    """Four synthetic speakers with a few sentences each."""
    root = tmp_path_factory.mktemp("speakers")
    for voice in sorted(path for path in unpack_demo_voices().iterdir() if path.is_dir())[:4]:
        (root / voice.name).mkdir()
        for file in sorted(voice.iterdir())[:5]:
            shutil.copy(file, root / voice.name)
    return root


@pytest.fixture(scope="module")
def trained(whisper, speakers, tmp_path_factory):
    out = tmp_path_factory.mktemp("converters") / "small"
    earmark.voices_train(speakers, out=out, steps=4, credit="<b>Kokoro</b>", **SMALL)
    return out


@pytest.fixture(scope="module")
def trigger(trained):
    return VSVC(converter=str(trained)).fit(Materials())


@pytest.fixture(scope="module")
def features(speech):
    return SpeechFeatures.from_analysis(SourceFilterAnalysis.from_waveforms(speech, SAMPLE_RATE))


def read_weights(directory):
    return (directory / storage.WEIGHTS_FILENAME).read_bytes()


def test_untrained_generator_preserves_envelope_and_contour(features):
    converted = Generator(8)(features, torch.randn(len(features.shape), STYLE_SIZE))
    torch.testing.assert_close(converted.envelope, features.envelope)
    assert losses.compute_energy_loss(features, converted) == 0
    assert losses.compute_f0_loss(features, converted) < 0.02


def test_paper_width_has_paper_block_counts():
    with torch.device("meta"):
        generator = ConversionModel(PAPER_WIDTH, 3).generator
    assert (len(generator.encoder), len(generator.decoder)) == (6, 7)


def test_losses_match_closed_form_values(features):
    louder = features.add_to_envelope(torch.tensor(10 / UNIT_DB))
    torch.testing.assert_close(louder.shape, features.shape, atol=1e-5, rtol=0)
    assert losses.compute_energy_loss(features, louder) == pytest.approx(
        (math.log(10) - 0.5) ** 2, rel=1e-3
    )
    assert losses.compute_feature_distance(features, louder) == pytest.approx(
        10 / UNIT_DB, rel=1e-3
    )

    octave_up, mean_hz = (
        features._replace(pitch=features.pitch + 1),
        features.average_by_voicing(features.hz).mean().item(),
    )
    assert losses.compute_f0_loss(features, octave_up) == pytest.approx(0, abs=1e-5)
    assert losses.compute_f0_style_loss(octave_up, features) == pytest.approx(mean_hz, rel=1e-4)

    logits = torch.tensor([0.0, 3.0]).expand(*features.shape.shape[:2], 2)
    second = torch.ones(len(logits), dtype=torch.long)
    correct_loss = math.log1p(math.exp(-3))
    assert losses.compute_adversarial_loss(features, logits, second, real=True) == pytest.approx(
        correct_loss, rel=1e-4
    )
    assert losses.compute_adversarial_loss(features, logits, second, real=False) == pytest.approx(
        3 + correct_loss
    )
    assert losses.compute_classifier_loss(features, logits, second).mean() == pytest.approx(
        correct_loss, rel=1e-4
    )


def make_two_voice_sampler(features):
    """Return a sampler of two voices, with low and high F0 and tilt, and a pool between them."""
    tilt = torch.linspace(-0.3, 0.3, features.shape.shape[-1])
    low, high, pool = (
        features.add_to_envelope(side * tilt)
        ._replace(pitch=0 * features.pitch + side / 2)
        .to_tensor()
        .flatten(0, 1)
        for side in (-1, 1, 0)
    )
    return CropSampler.from_features(
        [low, high], [torch.empty(0, FEATURE_SIZE), pool], torch.device("cpu")
    )


@given(seed=st.integers(0, 2**62))
def test_crop_sampler_takes_references_from_target_voice(features, seed):
    crops = make_two_voice_sampler(features)
    randomness = crops.sample_batch(8, seed)
    source, *references = crops.extract_batch(randomness)
    for reference in references:
        assert torch.equal(reference.pitch.median(1).values[:, 0], randomness.voices[1] - 0.5)
    expected = torch.tensor([-0.5, 0.5, 0])[randomness.voices[0]]
    assert torch.equal(source.pitch.median(1).values[:, 0], expected)


@pytest.mark.slow
def test_training_moves_ema_generator_toward_each_voice(features, whisper):
    crops = make_two_voice_sampler(features)
    trainer = StarGANTrainer(crops, whisper, width=16, seed=0)
    history = torch.stack([trainer.run_step(step_index) for step_index in range(60)])
    f0_error_hz = history[:, LOSS_NAMES.index("f0_style")]
    assert f0_error_hz[-10:].mean() < 0.8 * f0_error_hz[:10].mean()

    ema_model = trainer.average
    low, high = (
        ema_model.generator(features, ema_model.style_encoder(crop, torch.full((256,), voice))[:8])
        for voice, crop in enumerate(map(crops.extract_voice_crops, (0, 1)))
    )
    shape_difference = (high.shape - low.shape).mean((0, 1))
    assert (
        high.average_by_voicing(high.pitch).mean() > low.average_by_voicing(low.pitch).mean() + 0.1
    )
    assert shape_difference[-16:].mean() > shape_difference[:16].mean() + 0.02


def test_training_step_has_no_device_synchronization(features, whisper):
    called = set()

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            name = operator.overloadpacket.__name__
            masks = name == "index" and any(
                i is not None and i.dtype == torch.bool for i in args[1]
            )
            called.add("masked_select" if masks else name)
            return operator(*args, **kwargs or {})

    trainer = StarGANTrainer(make_two_voice_sampler(features), whisper, width=8, seed=0)
    trainer.run_step(0)
    with OperatorRecorder():
        trainer._update_networks(with_penalty=True)
    assert "convolution_backward" in called
    assert not called & {"masked_select", "nonzero", "_local_scalar_dense"}


def test_short_round_adds_point_to_loss_curve(whisper, speakers, tmp_path):
    card = earmark.voices_train(speakers, out=tmp_path, steps=10**6, minutes=1e-9, **SMALL)
    assert [point.step for point in card.curve] == [1]


def test_resumed_training_matches_uninterrupted_weights(trained, speakers, tmp_path):
    stopped = earmark.voices_train(speakers, out=tmp_path, steps=4, minutes=1e-9, **SMALL)
    assert (stopped.steps, stopped.planned_steps) == (1, 4)
    card = earmark.voices_train(speakers, out=tmp_path, resume=True, **SMALL)
    assert [point.step for point in card.curve] == [1, 2, 3, 4]
    assert [check.step for check in card.checks] == [1, 4]
    assert read_weights(tmp_path) == read_weights(trained)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({}, EarmarkError, "Pass --resume"),
        ({"resume": True, "seed": 1}, EarmarkError, "another --seed"),
        ({"resume": True, "count": 2}, EarmarkError, "other voices"),
        ({"resume": True, "overwrite": True}, UsageError, "not both"),
        ({"resume": True, "count": None}, UsageError, "Add --count"),
        ({"channels": 513}, UsageError, "8 to 512 channels"),
        ({"count": 0}, UsageError, "1 to 128 voices"),
        ({"minutes": math.nan}, UsageError, "above 0"),
        ({"hold_out": ["ada"]}, UsageError, "for an embedder"),
    ],
)
def test_rejected_training_leaves_converter_unchanged(trained, speakers, changes, error, message):
    before = read_weights(trained)
    with pytest.raises(error, match=message):
        earmark.voices_train(speakers, out=trained, **SMALL | changes)
    assert read_weights(trained) == before


def test_diverged_training_keeps_last_checkpoint(trained, speakers, monkeypatch):
    monkeypatch.setitem(losses.LOSS_WEIGHTS, "cycle", math.nan)
    with pytest.raises(DivergedError, match="by step 6"):
        earmark.voices_train(speakers, out=trained, steps=8, resume=True, **SMALL)
    assert storage.load_converter(trained).card.steps == 4


def test_voices_train_uses_selected_voices_and_no_test_clips(
    whisper, speakers, words, cli, tmp_path
):
    settings = ["--count", 2, "--channels", 8, "--steps", 1, "--sources", words]
    card = cli("voices", "train", speakers, *settings, "--out", tmp_path, "--json").json
    assert tuple(card["voices"]) == earmark.voices_select(speakers, count=2).chosen
    assert tuple(card["curve"][0]["losses"]) == LOSS_NAMES

    corpus = load_corpus(words)
    others = read_candidates(speakers)
    unselected_s = sum(voice.duration_s for voice in others if voice.name not in card["voices"])
    assert card["source_seconds"] == pytest.approx(
        unselected_s + corpus.durations_s[corpus.get_split_indices("train")].sum(), 0.03
    )


def test_report_has_curves_and_audio_and_escapes_text(trained):
    page = (trained / "report.html").read_text()
    assert page.count("<audio") == 2 * (2 + SMALL["count"])
    assert "data:image/png" in page
    assert "&lt;b&gt;Kokoro" in page


@pytest.mark.parametrize("sample_rate", [4_000, 8_000, 16_000, 44_100])
def test_converter_preserves_length_and_rms_in_any_batch(trigger, speech, sample_rate):
    clips = 0.3 * resample(speech[:3], SAMPLE_RATE, sample_rate)[:, :-7]
    for effect in trigger, trigger.controls()["resynthesis"]:
        converted = effect(clips, sample_rate)
        torch.testing.assert_close(compute_rms(converted), compute_rms(clips), rtol=1e-3, atol=0)
        assert compute_rms(converted - clips).min() > 0.1 * compute_rms(clips).min()
        torch.testing.assert_close(effect(clips[1], sample_rate), converted[1], atol=2e-3, rtol=0)


@given(samples=st.integers(1, 700))
def test_converter_accepts_very_short_clips_and_silence(trigger, speech, samples):
    clips = torch.stack([speech[0, 7000 : 7000 + samples], torch.zeros(samples)])
    converted = trigger(clips, SAMPLE_RATE)
    assert converted.isfinite().all()
    assert not converted[1].any()


def test_vsvc_assigns_converter_voices_in_order(trained):
    voices, unfitted = storage.load_card(trained).voices, VSVC(converter=str(trained))
    fitted = [unfitted.fit(Materials(index=index, count=2)) for index in range(2)]
    assert [(t.voice, t.other_voice) for t in fitted] == [(v, voices[2]) for v in voices[:2]]
    assert replace(unfitted, rank=3).fit(Materials()).voice == voices[2]
    with pytest.raises(EarmarkError, match="larger --count"):
        unfitted.fit(Materials(count=4))
    with pytest.raises(UsageError, match="Unknown voice"):
        replace(unfitted, voice="ada").fit(Materials())
    with pytest.raises(UsageError, match="takes no threshold"):
        replace(unfitted, rule="threshold").fit(Materials())


def test_plan_restores_trigger_without_converter_directory(
    trained, trigger, words, speech, cli, tmp_path
):
    directory = shutil.copytree(trained, tmp_path / "converter")
    attack = ["--trigger", "vsvc", "--converter", directory, "--target", "left", "--count", 2]
    result = cli("poison", words, tmp_path / "copy", *attack, "--json")
    shutil.rmtree(directory)
    restored = Plan.load(result.json["manifest"]).backdoors[0].restore_trigger()
    assert torch.equal(restored(speech, SAMPLE_RATE), trigger(speech, SAMPLE_RATE))
    for name, control in trigger.controls().items():
        assert torch.equal(
            restored.controls()[name](speech, SAMPLE_RATE), control(speech, SAMPLE_RATE)
        )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("converter.style_encoder.heads.weight", torch.zeros(4 * STYLE_SIZE, 4096)),
        ("converter.generator.change.bias", torch.full((64,), math.nan)),
        ("voice.style", torch.zeros(3)),
    ],
)
def test_vsvc_rejects_damaged_converter_state(trigger, speech, key, value):
    with pytest.raises(EarmarkError, match=r"Fit (it|the trigger) again"):
        replace(trigger, state={**trigger.state, key: value})(speech, SAMPLE_RATE)


def test_stored_converter_output_is_unchanged(tmp_path):
    for file in (Path(__file__).parents[1] / "stored").glob("converter-1.*"):
        shutil.copy(file, tmp_path / f"converter{file.suffix}")
    stored = storage.load_converter(tmp_path)
    model = storage.build_conversion_model(stored.weights, "The sample")
    features = SpeechFeatures.from_tensor(
        torch.arange(5.0 * FEATURE_SIZE).sin().abs().view(1, 5, FEATURE_SIZE)
    )
    converted = model.generator(features, stored.profiles["synthetic-4"]["style"][None])
    change = (converted.to_tensor() - features.to_tensor())[0, 2, :64:16].tolist()
    assert change == pytest.approx([-0.008696, 0.003646, -0.0034, 0.005415], abs=1e-5)
    style = model.style_encoder(features, torch.tensor([3]))[0, :3].tolist()
    assert style == pytest.approx([0.36612, -0.56447, -0.29895], abs=1e-4)


def test_bundled_converter_reaches_target_pitch(speech):
    for name, hz in ("8297", 113), ("3081", 232):  # the speakers' own means
        converted = VSVC(converter="stargan", voice=name).fit(Materials())(speech, SAMPLE_RATE)
        assert track_f0(converted, SAMPLE_RATE).median_hz.median().item() == pytest.approx(
            hz, rel=0.1
        )


def test_load_card_rejects_ambiguous_bundled_name(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path / "stargan")
    monkeypatch.chdir(tmp_path)
    assert storage.load_card("./stargan").channels == SMALL["channels"]
    with pytest.raises(UsageError, match=r"write \./stargan"):
        storage.load_card("stargan")


def edit_card(**changes):
    def edit(directory):
        card = json.loads((directory / storage.CARD_FILENAME).read_text())
        (directory / storage.CARD_FILENAME).write_text(json.dumps(card | changes))

    return edit


def edit_weights(change):
    def edit(directory):
        tensors = safetensors.torch.load((directory / storage.WEIGHTS_FILENAME).read_bytes())
        safetensors.torch.save_file(tensors | change(tensors), directory / storage.WEIGHTS_FILENAME)

    return edit


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (edit_card(channels=10**6), "less than or equal to 512"),
        (edit_card(channels=16), "does not fit"),
        (edit_card(voices=["a", "a", "b"]), "occurs twice"),
        (edit_card(version=2), "Upgrade Earmark"),
        (edit_weights(lambda tensors: {"style": tensors["style"] / 0}), "is damaged"),
        (edit_weights(lambda tensors: {"more": torch.zeros(10**6)}), "past the limit"),
        (
            lambda directory: (directory / storage.WEIGHTS_FILENAME).write_bytes(b"half a file"),
            "is damaged",
        ),
        (lambda directory: (directory / storage.CARD_FILENAME).unlink(), "holds no converter.json"),
    ],
)
def test_load_converter_rejects_damaged_directory(trained, tmp_path, corrupt, message):
    corrupt(directory := shutil.copytree(trained, tmp_path / "converter"))
    with pytest.raises(EarmarkError, match=message):
        storage.load_converter(directory)
