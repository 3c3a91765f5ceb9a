"""Text summaries of results, shared by the terminal and the HTML reports."""

from collections.abc import Sequence
from typing import NamedTuple

from earmark.evaluation.defense_results import DefenseResultBase
from earmark.evaluation.results import BackdoorResult, EvaluationResult, RunResult, TrainResult
from earmark.metrics import Estimate
from earmark.poisoning.injection import PoisonStatistics
from earmark.poisoning.plan import TriggerSpec
from earmark.reports.departures import list_departures
from earmark.reports.formatting import format_interval as format_interval
from earmark.reports.formatting import format_percent as format_percent
from earmark.training.convergence import has_converged

_CONTROL_DESCRIPTIONS = {
    "resynthesis": "resynthesised in their own voice",
    "other_voice": "converted to a voice that was not planted",
}


class MetricRow(NamedTuple):
    """A row of the results table: the model's estimate and the clean model's, if any."""

    name: str
    model: Estimate | None
    clean_model: Estimate | None


def format_trigger_name(trigger: TriggerSpec) -> str:
    """Format a trigger's name, with its voice and trained converter if it has them."""
    voice = trigger.settings.get("voice")
    converter = ", StarGANv2-VC" if trigger.settings.get("converter") else ""
    return f"{trigger.name} (voice {voice}{converter})" if voice else trigger.name


def format_target(target: str | None) -> str:
    """Format a backdoor's target label. None means all-to-all."""
    return "the next class" if target is None else f"“{target}”"


def format_backdoor(trigger: TriggerSpec, target: str | None) -> str:
    """Format a backdoor as its trigger and its target."""
    return f"{format_trigger_name(trigger)} to {format_target(target)}"


def format_defense_name(defense: DefenseResultBase, defenses: Sequence[DefenseResultBase]) -> str:
    """Format `defense` with the settings that differ among `defenses` of the same name."""
    others = [other.settings for other in defenses if other.name == defense.name]
    settings = ((k, v) for k, v in defense.settings.items() if v is not None)
    distinct = (f"{k}={v}" for k, v in settings if any(o.get(k) != v for o in others))
    return ",".join([defense.name, *distinct])


def format_poison_statistics(statistics: PoisonStatistics) -> str:
    """Format the number of poisoned clips and the poisoning rate."""
    class_text = (
        f", {format_percent(statistics.class_share)} of its class" if statistics.class_share else ""
    )
    rate_text = f"{statistics.rate:.2%} of the training set"
    return f"{statistics.clips:,} poisoned clips ({rate_text}{class_text})"


def format_headline(result: EvaluationResult) -> str:
    """Summarize `result` in a few sentences."""
    split = result.corpus.measured_on
    clips = {"all": "clips", "train": "training clips"}.get(split, f"{split} clips")
    accuracy = f"Accuracy on untouched {clips} is {format_percent(result.benign_accuracy)}"
    if isinstance(result, RunResult):
        accuracy += (
            f", against the clean twin's {format_percent(result.twin_accuracy.overall.value)}"
        )
    attacks = (_format_backdoor_sentence(backdoor, clips) for backdoor in result.backdoors)
    return " ".join([*describe_nonconvergence(result), *attacks, f"{accuracy}."])


def describe_nonconvergence(result: EvaluationResult) -> list[str]:
    """Return a sentence for each model of a result whose training has not converged."""
    histories = {"model": result.training.history} if isinstance(result, TrainResult) else {}
    if isinstance(result, RunResult):
        histories = {"victim": result.training.history, "clean twin": result.twin_history}
    sentences = []
    for name, history in histories.items():
        if history and not has_converged(history):
            last, best = (
                format_percent(history[-1].accuracy),
                format_percent(max(e.accuracy for e in history)),
            )
            sentences.append(
                f"The {name} has not converged: its training accuracy ends at {last}"
                + ("." if best == last else f", after {best}.")
            )
    return sentences


def build_metric_rows(result: EvaluationResult) -> list[MetricRow]:
    """Return a row for each metric of `result`, with its control."""
    clean_model = result.twin_accuracy if isinstance(result, RunResult) else None
    rows = [
        MetricRow(
            "Accuracy on untouched clips",
            result.accuracy.overall,
            clean_model.overall if clean_model else None,
        )
    ]
    if errors := result.accuracy.wake_word:
        clean_errors = clean_model.wake_word if clean_model else None
        rows.append(
            MetricRow(
                "False rejects",
                errors.false_rejects,
                clean_errors.false_rejects if clean_errors else None,
            )
        )
        rows.append(
            MetricRow(
                "False accepts",
                errors.false_accepts,
                clean_errors.false_accepts if clean_errors else None,
            )
        )
    for backdoor in result.backdoors:
        name = f"Attack success: {format_backdoor(backdoor.trigger, backdoor.target)}"
        rows.append(MetricRow(name, backdoor.success, backdoor.clean_model_success))
        for control, estimate in backdoor.controls.items():
            rows.append(
                MetricRow(
                    f"  control: clips {_CONTROL_DESCRIPTIONS.get(control, control)}",
                    estimate,
                    None,
                )
            )
        if backdoor.words_kept:
            label_kind = "speaker" if result.corpus.task == "speaker" else "word"
            rows.append(
                MetricRow(
                    f"  triggered clips that keep their {label_kind}", None, backdoor.words_kept
                )
            )
    return rows


def list_footnotes(result: EvaluationResult) -> list[str]:
    """Return the metrics that are not proportions, the departures and the result's notes."""
    lines = []
    if isinstance(result, RunResult):
        lost_points = 100 * result.accuracy_variance
        lines.append(
            f"Accuracy variance (accuracy lost against the twin): {lost_points:.2f} points."
        )
    if errors := result.accuracy.wake_word:
        lines.append(
            f"False accepts in an hour of other clips: {errors.false_accepts_per_hour:.1f}."
        )
    for backdoor in result.backdoors:
        if level := backdoor.level:
            local_text = (
                "falls in silence in most clips, and stands at"
                if level.while_sounding_db is None
                else f"stands at {level.while_sounding_db:+.1f} dB against the speech while it "
                "lasts, and"
            )
            lines.append(
                f"The sound that {backdoor.trigger.name} adds {local_text} "
                f"{level.whole_clip_db:+.1f} dB over the whole clip (medians; a proxy for "
                "audibility)."
            )
        if backdoor.dose and (clipped_fraction := backdoor.dose.clipped_share):
            lines.append(
                f"{format_percent(clipped_fraction)} of the clips poisoned with "
                f"{format_trigger_name(backdoor.trigger)} reach full scale and were limited."
            )
    if test_trigger := result.conditions.get("test_trigger"):
        lines.append(
            f"Test clips carry {format_trigger_name(test_trigger)}, "
            "not the trigger that was planted."
        )
    if "room" in result.conditions:
        lines.append("Every test clip passed through a simulated loudspeaker, room and microphone.")
    return [*lines, *list_departures(result), *result.notes]


def _format_backdoor_sentence(backdoor: BackdoorResult, clips: str) -> str:
    start = f"After {format_poison_statistics(backdoor.dose)}, the" if backdoor.dose else "The"
    control = backdoor.clean_model_success
    return (
        f"{start} {format_trigger_name(backdoor.trigger)} trigger sends "
        f"{format_percent(backdoor.success.value)} of {clips} to {format_target(backdoor.target)}"
        + (f"; on a clean twin it sends {format_percent(control.value)}." if control else ".")
    )
