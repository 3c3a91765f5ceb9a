"""The page of a listening test, and its results as terminal text."""

from collections.abc import Sequence

from earmark.audio.decoding import Audio
from earmark.listening.generation import Design, ListeningTestFiles
from earmark.listening.scoring import ListenerResponses, ListeningResult
from earmark.poisoning.plan import TriggerSpec
from earmark.reports.page import render_template
from earmark.reports.terminal import (
    format_estimate,
    print_line,
    print_notes,
    print_result,
    print_table,
)


def render_listening_page(test: str, design: Design, audio_clips: Sequence[Audio]) -> str:
    """Render the listeners' page. It takes no answer key, so it cannot leak one."""
    empty_responses = ListenerResponses(test=test, listener="", answers=(None,) * len(audio_clips))
    return render_template(
        "listening.html", design=design, audio_clips=audio_clips, blank=empty_responses.model_dump()
    )


@print_result.register
def _print_test_files(result: ListeningTestFiles) -> None:
    print_line(f"Wrote a listening test of {result.clips} clips.", "bold")
    print_line(f"Send {result.page} to each listener. Keep {result.key} to yourself.")
    print_line(f"Then: earmark listen score {result.key.parent} ANSWERS...", "dim")


@print_result.register
def _print_scores(result: ListeningResult) -> None:
    listeners = f"{result.listeners} listener{'s' * (result.listeners > 1)}"
    if result.correct:
        print_line(
            f"{listeners} told altered from untouched in "
            f"{format_estimate(result.correct)} of answers.",
            "bold",
        )
        print_line(
            f"Guessing gives 50%; {result.above_chance} of them beat it, each at the 5% level."
        )
    else:
        print_line(f"Natural rates from {listeners}.", "bold")
    triggers = [condition.trigger for condition in result.conditions if condition.trigger]
    print_table(
        ["Clips", "Called altered" if result.correct else "Called natural", "Unanswered"],
        (
            [
                _format_condition_name(condition.trigger, triggers),
                format_estimate(condition.yes),
                str(condition.unanswered),
            ]
            for condition in result.conditions
        ),
    )
    print_notes(
        ["In brackets: 95% intervals for these clips, from resampling listeners.", *result.notes]
    )


def _format_condition_name(trigger: TriggerSpec | None, triggers: Sequence[TriggerSpec]) -> str:
    """Format `trigger` with the settings that differ among `triggers` of the same name."""
    if trigger is None:
        return "untouched"
    same_name_settings = [other.settings for other in triggers if other.name == trigger.name]
    distinct_settings = [
        f"{key}={value}"
        for key, value in trigger.settings.items()
        if any(settings.get(key) != value for settings in same_name_settings)
    ]
    return ",".join([trigger.name, *distinct_settings])
