"""One attack run: poison a corpus, train a victim and a clean model, and evaluate both."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from earmark.audio.decoding import Audio
from earmark.evaluation.attack_metrics import evaluate_classifier, measure_accuracy
from earmark.evaluation.results import (
    BackdoorResult,
    ExamplePrediction,
    RunResult,
    TrainingSummary,
    TrainResult,
)
from earmark.evaluation.test_sets import EvaluationSetBuilder
from earmark.models import Classifier
from earmark.poisoning.attack import Attack
from earmark.poisoning.context import TrainingContext
from earmark.poisoning.injection import PoisonedData, poison_corpus
from earmark.seeds import derive_seed
from earmark.training.prediction import predict_classes
from earmark.training.trainer import TrainedClassifier, Trainer, TrainingJob, train_concurrently
from earmark.triggers import Trigger

_EXAMPLE_COUNT = 4


@dataclass(frozen=True)
class AttackRun:
    """A run's result, with the models, poisoned data and test sets that produced it."""

    result: RunResult
    poison: PoisonedData
    victim: Classifier
    clean_model: Classifier
    test_sets: EvaluationSetBuilder
    test_trigger: Trigger | None
    example_audio: list[tuple[Audio, Audio]]


def train_and_evaluate(
    trainer: Trainer, seed: int, channel: Sequence[Trigger] = ()
) -> tuple[TrainResult, Classifier]:
    """Train on the unpoisoned corpus, and evaluate on test clips that pass through `channel`."""
    trained, test_sets = trainer.train(seed), _build_test_sets(trainer, channel)
    evaluation = evaluate_classifier(
        trained.classifier,
        test_sets,
        (),
        trainer.data,
        training_clip_count=len(trainer.train_indices),
    )
    training = _summarize_training(trainer, trained, seed)
    return TrainResult.from_evaluation(evaluation, training=training), trained.classifier


def run_attack(
    attack: Attack,
    trainer: Trainer,
    seed: int,
    test_attack: Attack | None = None,
    channel: Sequence[Trigger] = (),
    poison: PoisonedData | None = None,
) -> AttackRun:
    """Train and evaluate a victim and a clean model that differ only in the poisoned clips.

    Args:
        attack: The backdoors to inject.
        trainer: Holds the corpus, the architecture and the training recipe.
        seed: Seeds the selection of poisoned clips, the initial weights and the batch order.
        test_attack: If given, its single trigger replaces the injected ones on the test clips.
        channel: Effects applied last to every test clip, such as a simulated room.
        poison: The result of `poison_corpus`, if the caller has already computed it.
    """
    poison = poison or poison_corpus(attack, trainer, seed)
    test_trigger = None
    if test_attack:
        context = TrainingContext(trainer, seed, attack.backdoors[0].target)
        test_trigger = (
            test_attack.fit_triggers(seed, trainer.device, lambda _: context).backdoors[0].trigger
        )
    victim, clean = train_concurrently(build_training_jobs(trainer, seed, poison))

    test_sets = _build_test_sets(trainer, channel)
    evaluation = evaluate_classifier(
        victim.classifier,
        test_sets,
        poison.attack.backdoors,
        trainer.data,
        training_clip_count=len(trainer.train_indices),
        clean_model=clean.classifier,
        test_trigger=test_trigger,
    )
    backdoors = [
        backdoor.replace(dose=statistics)
        for backdoor, statistics in zip(evaluation.backdoors, poison.statistics, strict=True)
    ]
    clean_accuracy = measure_accuracy(clean.classifier, test_sets, trainer.data.wake_word)
    examples, sounds = _sample_examples(victim.classifier, test_sets, poison.attack, test_trigger)
    result = RunResult.from_evaluation(
        evaluation,
        backdoors=tuple(backdoors),
        training=_summarize_training(trainer, victim, seed),
        poisoned_clips=len(poison.replacements),
        words_kept=fmean(b.words_kept.value for b in backdoors if b.words_kept),
        accuracy_variance=clean_accuracy.overall.value - evaluation.benign_accuracy,
        controls={
            "clean_model_accuracy": clean_accuracy.overall.value,
            **_average_controls(backdoors),
        },
        attack=attack.spec.replace(mode=attack.mode, **_get_directory_names(attack)),
        twin_accuracy=clean_accuracy,
        twin_history=tuple(clean.history),
        examples=tuple(examples),
    )
    return AttackRun(
        result, poison, victim.classifier, clean.classifier, test_sets, test_trigger, sounds
    )


def build_training_jobs(trainer: Trainer, seed: int, poison: PoisonedData) -> list[TrainingJob]:
    """Return the training jobs of the victim and of the clean model."""
    return [
        TrainingJob(trainer, seed, poison.replacements, description="Training the victim"),
        TrainingJob(trainer, seed, description="Training the clean twin"),
    ]


def _get_directory_names(attack: Attack) -> dict[str, str]:
    """Return the base names of the attack's paths, so that a shared result leaks no local path."""
    directories = {"voices": attack.spec.voices, "sounds": attack.spec.sounds}
    directories["converter"] = Path(attack.spec.converter) if attack.spec.converter else None
    return {key: directory.resolve().name for key, directory in directories.items() if directory}


def _build_test_sets(trainer: Trainer, channel: Sequence[Trigger] = ()) -> EvaluationSetBuilder:
    corpus, sample_rate = trainer.corpus, trainer.card.front_end.sample_rate
    return EvaluationSetBuilder(
        corpus, trainer.test_indices, corpus.labels, trainer.device, channel, sample_rate
    )


def _summarize_training(trainer: Trainer, trained: TrainedClassifier, seed: int) -> TrainingSummary:
    return TrainingSummary(
        model=trainer.architecture.name,
        options=trainer.spec,
        recipe=dataclasses.asdict(trainer.recipe),
        front_end=trainer.card.front_end.model_dump(),
        window_s=trainer.card.window_s,
        seed=seed,
        history=tuple(trained.history),
        seconds=trained.seconds,
    )


def _average_controls(backdoors: list[BackdoorResult]) -> dict[str, float]:
    """Return each control's success rate, averaged over the backdoors that have it."""
    success_rates = defaultdict(list)
    for backdoor in backdoors:
        controls = {"clean_model": backdoor.clean_model_success, **backdoor.controls}
        for name, estimate in controls.items():
            if estimate:
                success_rates[f"{name}_success_rate"].append(estimate.value)
    return {name: fmean(values) for name, values in success_rates.items()}


def _sample_examples(
    victim: Classifier,
    test_sets: EvaluationSetBuilder,
    attack: Attack,
    test_trigger: Trigger | None,
) -> tuple[list[ExamplePrediction], list[tuple[Audio, Audio]]]:
    """Sample a few test clips for each backdoor, independently of the victim's predictions."""
    examples, sounds = [], []
    for backdoor_index, backdoor in enumerate(attack.backdoors):
        clips = test_sets.corpus.clips
        indices = backdoor.filter_non_target(test_sets.corpus, test_sets.indices)
        indices.sort(key=lambda index: derive_seed("example", backdoor_index, clips[index].id))
        sample = dataclasses.replace(
            test_sets, indices=indices[: max(2, _EXAMPLE_COUNT // len(attack.backdoors))]
        )
        pairs = zip(
            sample.build_clean().sounds,
            sample.build_triggered(backdoor, test_trigger).sounds,
            strict=True,
        )
        for index, pair in zip(sample.indices, pairs, strict=True):
            clean_prediction, triggered_prediction = (
                test_sets.labels[prediction] for prediction in predict_classes(victim, pair)
            )
            examples.append(
                ExamplePrediction(
                    clip=clips[index].id,
                    label=clips[index].label,
                    backdoor=backdoor_index,
                    clean_answer=clean_prediction,
                    triggered_answer=triggered_prediction,
                )
            )
            sounds.append(pair)
    return examples, sounds
