"""Trigger injection: poisoning and relabeling the selected training clips."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from earmark.audio.batching import resample_clips
from earmark.audio.decoding import PCM16_SCALE, Audio
from earmark.cache import compute_content_key
from earmark.devices import get_batch_size
from earmark.errors import EarmarkError, UsageError
from earmark.poisoning.attack import Attack, Backdoor
from earmark.poisoning.context import TrainingContext, compute_target_labels
from earmark.poisoning.plan import Plan, PlannedBackdoor, PoisonedClip, TriggerSpec, serialize_state
from earmark.poisoning.selection import rank_source_clips
from earmark.poisoning.trigger_cache import compute_trigger_key, get_or_build_triggered_audio
from earmark.progress import track_progress
from earmark.records import FrozenModel
from earmark.seeds import derive_seed
from earmark.training.trainer import Trainer
from earmark.triggers import Trigger


class PoisonStatistics(FrozenModel):
    """The amount of poison that one backdoor injects.

    Attributes:
        clips: The number of poisoned clips.
        rate: The poison rate: `clips` as a fraction of all training clips.
        class_share: In clean-label mode, `clips` as a fraction of the target's training clips.
        clipped_share: The fraction of poisoned clips that were clamped at full scale.
    """

    clips: int
    rate: float
    class_share: float | None
    clipped_share: float


@dataclass(frozen=True)
class PoisonedData:
    """The result of `poison_corpus`.

    Attributes:
        attack: The attack, with its triggers fitted.
        plan: The attack's stored form.
        statistics: One entry per backdoor.
        replacements: The poisoned audio and label index, keyed by clip index.
    """

    attack: Attack
    plan: Plan
    statistics: tuple[PoisonStatistics, ...]
    replacements: dict[int, tuple[Audio, int]]


def poison_corpus(attack: Attack, trainer: Trainer, seed: int) -> PoisonedData:
    """Fit the triggers and poison disjoint sets of the trainer's training clips."""
    if not attack.backdoors:
        raise UsageError("There is no trigger to inject.")
    corpus, training_count = trainer.corpus, len(trainer.train_indices)
    counts, eligible = find_eligible_clips(attack, trainer)
    make_context = partial(TrainingContext, trainer, seed)
    attack = attack.fit_triggers(seed, trainer.device, make_context)

    replacements: dict[int, tuple[Audio, int]] = {}
    planned, statistics = [], []
    for backdoor, count, indices in zip(attack.backdoors, counts, eligible, strict=True):
        trigger, context = backdoor.trigger, make_context(backdoor.target)
        unused_indices = [index for index in indices if index not in replacements]
        source_indices = rank_source_clips(
            attack.spec.hosts or trigger.hosts, unused_indices, trigger, context
        )
        triggered = islice(_iterate_triggered_clips(trigger, source_indices, trainer, seed), count)
        audio_by_index = dict(
            sorted(track_progress(triggered, "Poisoning", count), key=lambda item: item[0])
        )
        if len(audio_by_index) < count:
            condition = " are free, pass the --hosts rule and are changed by the trigger"
            raise _make_too_few_clips_error(
                attack, backdoor, count, len(audio_by_index), training_count, condition
            )

        target_labels = compute_target_labels(
            corpus.label_indices[list(audio_by_index)], context.target, len(corpus.labels)
        )
        clips = []
        for (index, audio), label in zip(
            audio_by_index.items(), target_labels.tolist(), strict=True
        ):
            replacements[index] = audio, label
            clip = corpus.clips[index]
            clips.append(
                PoisonedClip(id=clip.id, true_label=clip.label, label=corpus.labels[label])
            )
        planned.append(
            PlannedBackdoor(
                trigger=TriggerSpec.from_trigger(trigger),
                target=backdoor.target,
                clips=tuple(clips),
                state=serialize_state(trigger),
            )
        )
        statistics.append(
            PoisonStatistics(
                clips=count,
                rate=count / training_count,
                class_share=count / len(indices) if attack.mode == "clean-label" else None,
                clipped_share=sum(is_clipped(audio) for audio in audio_by_index.values()) / count,
            )
        )
    plan = Plan(
        mode=attack.mode,
        seed=seed,
        corpus_digest=corpus.digest,
        data=trainer.data,
        labels=corpus.labels,
        training_clips=training_count,
        backdoors=tuple(planned),
    )
    return PoisonedData(attack, plan, tuple(statistics), replacements)


def find_eligible_clips(attack: Attack, trainer: Trainer) -> tuple[list[int], list[list[int]]]:
    """Return each backdoor's poison count and eligible clip indices; raise if too few exist."""
    training_count = len(trainer.train_indices)
    counts = attack.compute_poison_counts(training_count)
    eligible = [_get_eligible_indices(attack, backdoor, trainer) for backdoor in attack.backdoors]
    for backdoor, count, indices in zip(attack.backdoors, counts, eligible, strict=True):
        if count > len(indices):
            raise _make_too_few_clips_error(attack, backdoor, count, len(indices), training_count)
    return counts, eligible


def derive_trigger_seed(seed: int, clip_id: str) -> int:
    """Return the seed with which the trigger is applied to the training clip `clip_id`."""
    return derive_seed(seed, "trigger", clip_id)


def is_clipped(audio: Audio) -> bool:
    """Return whether any sample of `audio` reaches full scale."""
    return bool(np.abs(audio.samples).max() >= 1)


def _get_eligible_indices(attack: Attack, backdoor: Backdoor, trainer: Trainer) -> list[int]:
    if backdoor.target is None:
        return trainer.train_indices
    is_target = trainer.corpus.label_indices == trainer.corpus.get_label_index(backdoor.target)
    return [
        index
        for index in trainer.train_indices
        if is_target[index] == (attack.mode == "clean-label")
    ]


def _iterate_triggered_clips(
    trigger: Trigger, source_indices: Iterator[int], trainer: Trainer, seed: int
) -> Iterator[tuple[int, Audio]]:
    """Yield `(index, triggered audio)`, skipping clips that the trigger leaves unchanged."""
    corpus, device = trainer.corpus, trainer.device
    key = compute_trigger_key(trigger, corpus.read_audio(trainer.train_indices[0]), device)
    while indices := list(islice(source_indices, get_batch_size(device))):
        originals = list(corpus.get_audio_sequence(indices))
        seeds = [derive_trigger_seed(seed, corpus.clips[index].id) for index in indices]
        generate_audio = partial(trigger.apply_to_audio, originals, seeds, device)
        # Each batch is cached separately, so a higher poison rate reuses those of a lower one.
        outputs = (
            get_or_build_triggered_audio(
                compute_content_key(key, corpus.digest, indices, seeds), generate_audio
            )
            if key
            else generate_audio()
        )
        for index, original, triggered in zip(indices, originals, outputs, strict=True):
            difference = (
                triggered.samples - resample_clips([original], triggered.sample_rate)[0].samples
            )
            if np.abs(difference).max() >= 1 / PCM16_SCALE:
                yield index, triggered


def _make_too_few_clips_error(
    attack: Attack,
    backdoor: Backdoor,
    count: int,
    available: int,
    training_count: int,
    condition: str = "",
) -> EarmarkError:
    relation = "in" if attack.mode == "clean-label" else "outside"
    scope = "" if backdoor.target is None else f" {relation} the class {backdoor.target!r}"
    return EarmarkError(
        f"The plan asks for {count:,} of the {training_count:,} training clips, but only "
        f"{available:,}{scope}{condition or ' are there'}. Lower --rate or --count."
    )
