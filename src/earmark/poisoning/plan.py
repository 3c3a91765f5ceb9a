"""The stored poisoning plan: the poisoned clips, and the state needed to restore the triggers."""

import base64
import dataclasses
from typing import Self

import safetensors.torch
from pydantic import Field, JsonValue
from safetensors import SafetensorError

from earmark.corpora import DataSpec
from earmark.errors import EarmarkError
from earmark.options import Mode
from earmark.records import FrozenModel, Record
from earmark.registry import build_from_settings, get_settings
from earmark.triggers import TRIGGERS, Trigger


class TriggerSpec(FrozenModel):
    """A trigger's registered name and all of its settings."""

    name: str
    settings: dict[str, JsonValue]

    @classmethod
    def from_trigger(cls, trigger: Trigger) -> Self:
        return cls(name=TRIGGERS.get_name(type(trigger)), settings=get_settings(trigger))


class PoisonedClip(FrozenModel):
    """One poisoned clip.

    Attributes:
        id: The clip's ID in the clean corpus.
        true_label: Its label in the clean corpus.
        label: Its label after poisoning.
        path: Its file in the poisoned copy, if one was written.
    """

    id: str
    true_label: str
    label: str
    path: str | None = None


class PlannedBackdoor(FrozenModel):
    """One trigger, its target and its clips.

    Attributes:
        trigger: Its name and settings.
        target: None in an all-to-all plan, where each class maps to the next.
        clips: The poisoned clips.
        state: `Trigger.state`, as Base64-encoded safetensors.
    """

    trigger: TriggerSpec
    target: str | None
    clips: tuple[PoisonedClip, ...]
    state: str | None = Field(None, repr=False)

    def restore_trigger(self) -> Trigger:
        """Rebuild the fitted trigger. Only registered names resolve, so a plan imports no code."""
        trigger = build_from_settings(TRIGGERS.get_class(self.trigger.name), self.trigger.settings)
        try:
            state = safetensors.torch.load(base64.b64decode(self.state)) if self.state else {}
        except (ValueError, SafetensorError):
            raise EarmarkError(f"The plan's {self.trigger.name} trigger is damaged.") from None
        return dataclasses.replace(trigger, state=state)


class Plan(Record):
    """Backdoors on disjoint training clips of one corpus.

    Attributes:
        mode: The relabeling mode.
        seed: The seed of the clip selection.
        corpus_digest: The hash of the clean corpus.
        data: The options that the corpus was loaded with.
        labels: The corpus's labels, in the order that an all-to-all plan follows.
        training_clips: The size of the training set: the denominator of the poison rate.
        backdoors: The backdoors, in the order of their triggers.
    """

    format: str = "earmark-plan"
    version: int = 1
    mode: Mode
    seed: int
    corpus_digest: str
    data: DataSpec = DataSpec()
    labels: tuple[str, ...]
    training_clips: int = Field(ge=1)
    backdoors: tuple[PlannedBackdoor, ...] = Field(min_length=1)


def serialize_state(trigger: Trigger) -> str | None:
    """Encode `trigger.state` for `PlannedBackdoor.state`; None if it is empty."""
    tensors = {
        name: value.detach().cpu().contiguous().clone() for name, value in trigger.state.items()
    }
    return base64.b64encode(safetensors.torch.save(tensors)).decode() if tensors else None
