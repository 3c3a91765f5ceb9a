"""Evaluation of a pretrained classifier: a saved Earmark model, or an external one."""

import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from earmark.audio.decoding import PCM16_SCALE
from earmark.corpora import Corpus, DataSpec, load_corpus
from earmark.errors import EarmarkError, UsageError, format_unknown_name
from earmark.evaluation.attack_metrics import evaluate_classifier
from earmark.evaluation.results import EvaluationResult
from earmark.evaluation.test_sets import EvaluationSetBuilder
from earmark.files import PathLike
from earmark.metrics import estimate_proportion
from earmark.models import Classifier
from earmark.models.architecture import resolve_architecture
from earmark.poisoning.attack import Attack
from earmark.poisoning.context import TrainingContext
from earmark.poisoning.plan import Plan
from earmark.records import OTHER_LABEL
from earmark.training.prediction import predict_classes
from earmark.training.trainer import Trainer, TrainSpec
from earmark.triggers import Trigger

_SPLITS = ("test", "validation", "train", "all")
_CALIBRATION_CLIP_COUNT = 64


def load_corpus_for_model(
    data: PathLike,
    labels: Sequence[str],
    trained_with: Mapping[str, Any],
    options: Mapping[str, Any],
    plan: Plan | None = None,
) -> tuple[Corpus, DataSpec]:
    """Load a corpus with the model's training options, so that the test split is the same.

    Args:
        data: The path of the corpus.
        labels: The model's labels.
        trained_with: The `DataSpec` values that the model was trained with.
        options: The user's options, which take precedence. Those of other specs are ignored.
        plan: If its digest matches `data`, its options replace `trained_with`, which a model
            trained on a poisoned copy lacks.
    """
    trained_with = get_plan_data_options(plan, data) or trained_with
    if len(labels) == 2 and labels[0] == OTHER_LABEL:
        trained_with = {"wake_word": labels[1], **trained_with}
    user_options = {
        k: v for k, v in options.items() if k in DataSpec.model_fields and v is not None
    }
    # The model's labels say which classes were chosen, unless they were merged for a wake word.
    is_wake_word = user_options.get("wake_word", trained_with.get("wake_word")) is not None
    inherited = {k: v for k, v in trained_with.items() if is_wake_word or "classes" not in k}
    spec = DataSpec.from_options(**{**inherited, **user_options})
    corpus = load_corpus(data, spec, model_labels=None if is_wake_word else labels)
    if is_wake_word and len(labels) == 2 and spec.wake_word in labels:
        # An external wake-word detector has its own name for the negative class.
        (other_label,) = (label for label in labels if label != spec.wake_word)
        clips = tuple(
            c._replace(label=other_label) if c.label == OTHER_LABEL else c for c in corpus.clips
        )
        corpus = replace(corpus, labels=tuple(labels), clips=clips)
    if unknown_labels := set(corpus.labels) - set(labels):
        raise EarmarkError(format_unknown_name("label for this model", min(unknown_labels), labels))
    return corpus, spec


def get_plan_data_options(plan: Plan | None, data: PathLike) -> dict[str, Any]:
    """Return the plan's non-default `DataSpec` values if its digest matches `data`, else none."""
    if plan and (options := plan.data.model_dump(exclude_defaults=True)):
        with suppress(EarmarkError):
            if load_corpus(data, plan.data).digest == plan.corpus_digest:
                return options
    return {}


def list_plan_warnings(plan: Plan | None, corpus: Corpus, data_spec: DataSpec) -> list[str]:
    """Return a warning if `corpus`, loaded with `data_spec`, differs from the plan's corpus."""
    if not plan or corpus.digest == plan.corpus_digest:
        return []
    warning = (
        "The corpus differs from the plan's in its audio, names, labels or splits, so its test "
        "clips may not be those of the plan's run."
    )
    if unapplied := [
        name
        for name in plan.data.model_dump(exclude_defaults=True)
        if getattr(plan.data, name) != getattr(data_spec, name)
    ]:
        warning += f" These options of the plan were not applied: {', '.join(unapplied)}."
    return [warning]


def select_split_indices(corpus: Corpus, split: str) -> list[int]:
    """Return the indices of the clips in `split`, which may be `all`."""
    if split not in _SPLITS:
        raise UsageError(format_unknown_name("split", split, _SPLITS))
    if indices := [
        index for index, clip in enumerate(corpus.clips) if split in ("all", clip.split)
    ]:
        return indices
    raise EarmarkError(f"The corpus has no {split} clips. To measure every clip, pass --on all.")


def calibrate_input(
    classifier: Classifier, corpus: Corpus, clip_indices: Sequence[int]
) -> list[str]:
    """Set an ONNX file's unstated `waveform_scale` by trial on a sample of `clip_indices`.

    The int16 range is chosen only if its accuracy's interval lies wholly above that for -1 to 1.

    Returns:
        A note for each assumption about the model's input.
    """
    if not classifier.rescale_input:
        return [*classifier.input_assumptions]
    indices = random.Random(0).sample(clip_indices, min(len(clip_indices), _CALIBRATION_CLIP_COUNT))
    sounds = corpus.get_audio_sequence(indices)
    expected = [classifier.labels.index(corpus.clips[index].label) for index in indices]
    unit_accuracy = estimate_proportion(predict_classes(classifier, sounds) == expected)
    if unit_accuracy.high < 1:
        with suppress(EarmarkError):  # a model for -1 to 1 may overflow
            rescaled = classifier.rescale_input(PCM16_SCALE)
            int16_accuracy = estimate_proportion(predict_classes(rescaled, sounds) == expected)
            if int16_accuracy.low > unit_accuracy.high:
                classifier.network = rescaled.network
                return [
                    *classifier.input_assumptions,
                    f"Samples were multiplied by {PCM16_SCALE} (--waveform-scale): on "
                    f"{len(indices)} clips the model's accuracy is {int16_accuracy.value:.0%} with "
                    f"that, and {unit_accuracy.value:.0%} without.",
                ]
    return [*classifier.input_assumptions]


def evaluate_pretrained(
    classifier: Classifier,
    corpus: Corpus,
    data_spec: DataSpec,
    attack: Attack,
    split: str,
    seed: int,
    channel: Sequence[Trigger] = (),
) -> EvaluationResult:
    """Evaluate a classifier on one split of a corpus, fitting the triggers if they need it."""
    device = classifier.device
    indices, sample_rate = select_split_indices(corpus, split), classifier.sample_rate
    test_sets = EvaluationSetBuilder(
        corpus, indices, classifier.labels, device, channel, sample_rate, attack.label_cycle
    )
    for _, target in attack.backdoors:
        if target is not None and target not in classifier.labels:
            raise EarmarkError(format_unknown_name("label", target, classifier.labels))

    input_notes = calibrate_input(classifier, corpus, indices)

    # A surrogate uses the model's label order, which defines the all-to-all targets.
    trainer = Trainer(
        replace(corpus, labels=classifier.labels),
        data_spec,
        resolve_architecture("tcresnet"),
        TrainSpec.from_options(window_s=classifier.window_s, tuning=split == "validation"),
        device,
        attack.min_sample_rate,
    )
    fitted = attack.fit_triggers(
        seed, device, lambda target: _PretrainedAttackContext(trainer, seed, target)
    )
    result = evaluate_classifier(classifier, test_sets, fitted.backdoors, data_spec)

    notes = [*input_notes, *result.notes, *list_plan_warnings(attack.plan, corpus, data_spec)]
    if split == "test" and corpus.notes:
        notes.append(
            f"{len(test_sets.indices):,} of {len(corpus):,} clips are measured; --on all takes all."
        )
    if split != "test":
        notes.append(f"Measured on {split} clips, which the model may have been trained on.")
    if any(
        new.trigger.state and not old.trigger.state
        for old, new in zip(attack.backdoors, fitted.backdoors, strict=True)
    ):
        notes.append(
            "The trigger was fitted afresh. To measure the very one that was planted, pass its "
            "plan as --trigger."
        )
    return result.replace(notes=tuple(notes))


class _PretrainedAttackContext(TrainingContext):
    """The attack context of a corpus that may lack some of the model's labels."""

    def surrogate(self, epochs: int | None = None) -> Classifier:
        if (
            self.label
            and self.target not in self.trainer.corpus.label_indices[self.trainer.train_indices]
        ):
            raise EarmarkError(
                f"The trigger is fitted to its target, and the corpus has no training clips of "
                f"{self.label!r}. Pass the plan of a fitted trigger as --trigger."
            )
        return super().surrogate(epochs)
