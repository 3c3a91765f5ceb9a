"""Scoring of the response files of a listening test."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.stats import hypergeom

from earmark.errors import EarmarkError
from earmark.listening.generation import Design, ListeningKey
from earmark.metrics import Estimate, estimate_proportion
from earmark.poisoning.plan import TriggerSpec
from earmark.records import FrozenModel, Record

ResponseMatrix = NDArray[np.bool_]  # (listeners, clips)

_SIGNIFICANCE = 0.05
_MIN_RECOMMENDED_LISTENERS = 10


class ListenerResponses(Record):
    """One listener's responses, as downloaded from the test page.

    Attributes:
        test: The test's ID.
        listener: A random ID, generated when the page is opened.
        answers: One response for each clip of the key; None if it is unanswered.
    """

    format: str = "earmark-listening-answers"
    version: int = 1
    test: str
    listener: str
    answers: tuple[Literal["yes", "no"] | None, ...]


class ListeningConditionResult(FrozenModel):
    """The responses to one condition: the clean clips, or one trigger's.

    Attributes:
        trigger: None for the clean clips.
        yes: The fraction of responses that are "natural", or for `detect` "altered"; None if there
            are no responses.
        unanswered: The number of missing responses, which every metric excludes.
    """

    trigger: TriggerSpec | None
    yes: Estimate | None
    unanswered: int


class ListeningResult(Record):
    """The result of a listening test. Confidence intervals bootstrap over listeners.

    Attributes:
        test: The test's ID.
        design: The question that listeners were asked.
        listeners: The number of listeners with at least one response.
        conditions: The clean clips, then each trigger.
        correct: For `detect`, the fraction of correct responses. Chance level is 0.5.
        above_chance: For `detect`, the number of listeners who beat chance, by Fisher's one-sided
            exact test at 5%.
        notes: Warnings about the result.
    """

    format: str = "earmark-listening"
    version: int = 1
    test: str
    design: Design
    listeners: int
    conditions: tuple[ListeningConditionResult, ...]
    correct: Estimate | None
    above_chance: int | None
    notes: tuple[str, ...]


def score_responses(key: ListeningKey, files: Sequence[Path]) -> ListeningResult:
    """Score one response file from each listener."""
    responses = _load_responses(key, files)
    yes = np.array([[answer == "yes" for answer in response.answers] for response in responses])
    answered = np.array(
        [[answer is not None for answer in response.answers] for response in responses]
    )
    if not (listener_count := int(answered.any(axis=-1).sum())):
        raise EarmarkError("The answer files hold no answers.")

    conditions = []
    for trigger_index, trigger in [(None, None), *enumerate(key.triggers)]:
        in_condition = np.array([clip.trigger == trigger_index for clip in key.clips])
        yes_rate = _estimate_proportion(yes, answered & in_condition)
        missing_count = int((~answered & in_condition).sum())
        conditions.append(
            ListeningConditionResult(trigger=trigger, yes=yes_rate, unanswered=missing_count)
        )

    notes = [
        f"{file} leaves {missing_count} of {len(key.clips)} clips unanswered."
        for file, response in zip(files, responses, strict=True)
        if (missing_count := response.answers.count(None))
    ]
    if listener_count < _MIN_RECOMMENDED_LISTENERS:
        notes.append(
            f"With under {_MIN_RECOMMENDED_LISTENERS} listeners, the intervals may be too narrow."
        )
    altered = np.array([clip.trigger is not None for clip in key.clips])
    is_detection = key.design == "detect"
    return ListeningResult(
        test=key.test,
        design=key.design,
        listeners=listener_count,
        conditions=tuple(conditions),
        correct=_estimate_proportion(yes == altered, answered) if is_detection else None,
        above_chance=_count_above_chance(yes, answered, answered & altered)
        if is_detection
        else None,
        notes=tuple(notes),
    )


def _load_responses(key: ListeningKey, files: Sequence[Path]) -> list[ListenerResponses]:
    responses = [ListenerResponses.load(file) for file in files]
    path_by_listener: dict[str, Path] = {}
    for file, response in zip(files, responses, strict=True):
        if response.test != key.test:
            raise EarmarkError(f"{file} answers another test than this one. Leave it out.")
        if len(response.answers) != len(key.clips):
            raise EarmarkError(
                f"{file} is damaged: {len(response.answers)} answers for {len(key.clips)} clips."
            )
        if response.listener in path_by_listener:
            raise EarmarkError(
                f"{path_by_listener[response.listener]} and {file} come from the same listener. "
                "Keep the later."
            )
        path_by_listener[response.listener] = file
    return responses


def _estimate_proportion(hits: ResponseMatrix, mask: ResponseMatrix) -> Estimate | None:
    return estimate_proportion(hits[mask], mask.nonzero()[0]) if mask.any() else None


def _count_above_chance(
    yes: ResponseMatrix, answered: ResponseMatrix, altered: ResponseMatrix
) -> int:
    true_positives, total, positives, predicted_positives = (
        matrix.sum(1) for matrix in (yes & altered, answered, altered, yes)
    )
    p_values = hypergeom.sf(true_positives - 1, total, positives, predicted_positives)
    return int((p_values < _SIGNIFICANCE).sum())
