import copy
import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from earmark.api.options import build_trainer
from earmark.audio.frontends import FRONT_ENDS
from earmark.errors import DivergedError
from earmark.models import MODELS
from earmark.models.architecture import resolve_architecture
from earmark.training import loop
from earmark.training.convergence import Epoch, check_divergence, has_converged
from earmark.training.loop import fit_classifier
from earmark.training.optimizers import FusedOptimizer
from earmark.training.prediction import extract_features, predict_classes
from earmark.training.recipes import Recipe, build_recipe


def train_uncached(words, device="cpu", seed=0, **options):
    """Train without the model cache."""
    trainer = build_trainer(words, "tcresnet", device, options)
    return dataclasses.replace(
        trainer, architecture=dataclasses.replace(trainer.architecture, cache_key=None)
    ).train(seed)


def test_training_is_seeded_and_restores_rng_state(words):
    state = torch.get_rng_state()
    first, again, other = (train_uncached(words, seed=seed, epochs=2).history for seed in (0, 0, 1))
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)


def test_replacements_do_not_leak_into_next_model(words):
    trainer = build_trainer(words, "tcresnet", "cpu", {"epochs": 1})
    replacements = {
        index: (trainer.corpus.read_audio(0), 3) for index in trainer.train_indices[:50]
    }
    assert trainer.train(7, replacements).history != trainer.train(7).history
    assert trainer.train(7).history == train_uncached(words, seed=7, epochs=1).history


def test_trainer_reuses_cached_model(words, monkeypatch):
    first = build_trainer(words, "tcresnet", "cpu", {"epochs": 1}).train(3)
    monkeypatch.setattr("earmark.training.trainer.TrainingLoop", None)
    again = build_trainer(words, "tcresnet", "cpu", {"epochs": 1}).train(3)
    assert (again.history, again.reused, first.reused) == (first.history, True, False)


@pytest.mark.parametrize(("recipe", "rate"), [("paper", 1e6), ("fast", 1e3)])
def test_training_raises_on_divergence(words, recipe, rate):
    with pytest.raises(DivergedError, match="Training diverged"):
        train_uncached(words, recipe=recipe, learning_rate=rate, epochs=2)


def test_check_divergence_detects_collapse():
    history = [Epoch(loss=loss, accuracy=0.5) for loss in (2.0, 0.4, 2.3)]
    with pytest.raises(DivergedError, match="then rose"):
        check_divergence(torch.nn.Identity(), history, 10)


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [((0.5, 0.9, 0.97), True), ((0.99, 0.96), True), ((0.3, 0.61), False), ((0.99, 0.9), False)],
)
def test_convergence_needs_a_fit_without_regression(accuracies, expected):
    assert has_converged([Epoch(loss=1, accuracy=value) for value in accuracies]) is expected


def test_gradient_clipping_bounds_the_update(words):
    options = {"recipe": "paper", "epochs": 1, "max_gradient_norm": 1e-3}
    trainer = build_trainer(words, "tcresnet", "cpu", options)
    networks = trainer._build_classifier(0).network, trainer.train(0).classifier.network
    before, after = (torch.nn.utils.parameters_to_vector(n.parameters()) for n in networks)
    step_count, momentum_gain = len(trainer.train_indices) // 32, 10
    assert 0 < (after - before).norm() <= step_count * momentum_gain * 0.01 * 1e-3


def test_paper_recipe_matches_published_settings():
    recipes = [
        build_recipe("paper", MODELS.get_class(name), 20_000)
        for name in ("lstm", "resnet18", "kwt")
    ]
    assert [(r.optimiser, r.learning_rate, r.epochs, r.batch, r.shift) for r in recipes] == [
        ("sgd", rate, 100, 32, 0) for rate in (0.005, 0.01, 0.01)
    ]
    assert not any(recipe.half_precision for recipe in recipes)


def test_augment_batch_applies_shift_and_gain():
    batch = torch.arange(100.0)[:, None].repeat(2, 1, 3).half()
    noise, plain = torch.tensor([[[1.0], [-0.5]], [[0.5], [-1.0]]]), Recipe("sgd", 1, 1)
    assert torch.equal(loop.augment_batch(batch, noise, plain, False), batch.mT.float())
    recipe = dataclasses.replace(plain, shift=0.1, gain_db=6)
    augmented = loop.augment_batch(batch, noise, recipe, False)
    assert augmented[:, 0, [0, 50, 99]].tolist() == [[13, 63, 102], [-6, 39, 88]]
    scaled = loop.augment_batch(batch, noise, recipe, True)
    assert scaled[:, 0, 50].tolist() == pytest.approx([60 * 10**0.15, 45 * 10**-0.3])


@pytest.mark.parametrize("kind", ["sgd", "adam", "adamw"])
def test_fused_optimizer_matches_torch_optim(kind):
    torch.manual_seed(0)
    actual = torch.nn.ModuleList([torch.nn.Linear(5, 3), torch.nn.Linear(1, 1)])  # one is unused
    expected, inputs = copy.deepcopy(actual), torch.randn(4, 8, 5)
    fused = FusedOptimizer(actual, Recipe(kind, 0.1, 1, weight_decay=0.05), torch.device("cpu"))
    classes = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    options = {"momentum": 0.9} if kind == "sgd" else {}
    plain = classes[kind](expected.parameters(), 0.1, weight_decay=0.05, **options)
    for batch in inputs:
        plain.zero_grad()
        for network, optimizer in (actual, fused), (expected, plain):
            network[0](batch).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_streamed_features_match_in_memory_features(words):
    trainer = build_trainer(words, "tcresnet", "cpu", {"epochs": 1})
    corpus, classifier = trainer.corpus, trainer._build_classifier(5)
    audio_clips, classes = (
        list(corpus.get_audio_sequence(trainer.train_indices)),
        corpus.label_indices[trainer.train_indices],
    )
    audio_clips[9], classes[9] = corpus.read_audio(0), 3
    features = extract_features(classifier, audio_clips)
    history = fit_classifier(
        classifier, features, torch.from_numpy(classes), trainer.recipe, seed=5, capturable=True
    )
    assert trainer.train(5, {trainer.train_indices[9]: (audio_clips[9], 3)}).history == history


@pytest.mark.parametrize("model", ["tcresnet", "lstm", "kwt", "eat", "resnet18"])
@pytest.mark.parametrize("name", ["fast", "paper"])
def test_step_uses_only_capturable_operators(model, name):
    """A graph can neither read a value back, nor size a tensor by one, nor copy one in."""
    used = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            used.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    architecture = resolve_architecture(model)
    front_end = FRONT_ENDS[architecture.traits.front_end or name]
    classifier = architecture.build_classifier("ab", front_end, 0.1)
    features = classifier.feature_extractor(torch.rand(4, front_end.sample_rate // 10))
    recipe = dataclasses.replace(build_recipe(name, architecture.traits, 4), batch=2)
    training_loop = loop.TrainingLoop(
        classifier, features, torch.arange(4) % 2, recipe, capturable=True
    )
    with loop.fork_seeded_rng(0):
        next(training_loop.run_steps())
        with Spy():
            training_loop._run_step()
    assert any(operation.startswith("_fused_") for operation in used)
    assert not used & {"_local_scalar_dense", "nonzero", "index", "masked_select", "lift_fresh"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_captured_and_eager_training_both_converge(words, recipe):
    trainer = build_trainer(words, "tcresnet", "cuda", {"recipe": recipe, "epochs": 30})
    corpus, accuracies = trainer.corpus, []
    for capturable in True, False:
        classifier = trainer._build_classifier(0)
        features = extract_features(classifier, corpus.get_audio_sequence(trainer.train_indices))
        classes = corpus.label_indices[trainer.train_indices]
        fit_classifier(
            classifier, features, torch.from_numpy(classes), trainer.recipe, capturable=capturable
        )
        accuracies.append(
            (
                predict_classes(classifier, corpus.get_audio_sequence(trainer.train_indices))
                == classes
            ).mean()
        )
    assert min(accuracies) > 0.9
