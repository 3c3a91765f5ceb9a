"""A repair, in the terminal and as a page."""

from pathlib import Path

from earmark.reports import terminal
from earmark.reports.page import render_template
from earmark.reports.scan import format_coverage, format_exemption_advice
from earmark.reports.summaries import format_percent
from earmark.scanning.coverage import format_labels
from earmark.scanning.results import TriggerCandidate
from earmark.unlearning.results import RateComparison, RepairedModel, ReplayedFinding

_HIGH_ACCURACY_LOSS = 0.03
_WIDE_INTERVAL = 0.04  # the width of an interval that says little about a cost of one point


def format_headline(result: RepairedModel) -> str:
    """Return whether the scan's findings were removed, and the change in accuracy."""
    remaining = [finding for finding in result.findings if not finding.gone]
    if remaining:
        moved = remaining[0].moved
        summary = (
            f"The scan's finding is not gone: it still sends {format_percent(moved.after.value)} "
            f"of clips to {_format_target(remaining[0])}, against "
            f"{format_percent(moved.before.value)} before."
        )
    elif result.rescan and result.rescan.leads:
        candidate = result.rescan.leads[0]
        summary = (
            f"The repaired model still has evidence of a backdoor: one change sends "
            f"{format_percent(candidate.success_rate.value)} of clips to "
            f"{_format_target(candidate)}."
        )
    elif result.rescan and result.rescan.reason:
        summary = f"Could not check the repaired model. {result.rescan.reason}"
    elif result.findings:
        summary = "The scan's " + (
            "findings are gone." if result.findings[1:] else "finding is gone."
        )
    elif result.scan_verdict == "no-evidence":
        summary = "The scan found no backdoor, so the repair worked without one to check."
    else:
        summary = "Whether a backdoor is gone could not be checked."
    return f"{summary} {format_accuracy_change(result)}"


def format_accuracy_change(result: RepairedModel) -> str:
    """Return the change in accuracy, with its confidence interval."""
    loss, accuracy = result.accuracy_lost, result.accuracy
    value, low, high = (
        f"{0 - 100 * fraction:+.1f}" for fraction in (loss.value, loss.high, loss.low)
    )
    unmeasured = result.unmeasured_labels
    caveat = f" That does not cover {format_labels(unmeasured)}." if unmeasured else ""
    return (
        f"Accuracy on {accuracy.after.total:,} held-back clips went from "
        f"{format_percent(accuracy.before.value)} to {format_percent(accuracy.after.value)}: "
        f"{value} points ({low} to {high}).{caveat}"
    )


def build_table_rows(result: RepairedModel) -> list[tuple[str, RateComparison]]:
    """Return the accuracy, and then each finding's success rate."""
    findings = (
        (f"Scan's sound: sent to {_format_target(finding)}", finding.moved)
        for finding in result.findings
    )
    return [("Accuracy on untouched clips", result.accuracy), *findings]


def format_advice(result: RepairedModel) -> list[str]:
    """Return the limitations of the result, and the next steps."""
    lines, loss = [], result.accuracy_lost
    is_builtin = result.method == "repair"
    if unprotected := [
        label for label in result.missing_labels if not result.synthetic_clips.get(label)
    ]:
        lines.append(
            f"The repair had no clips of {format_labels(unprotected)}, and the model "
            "may have forgotten those labels. Add such clips before you rely on it."
        )
    if synthesized := [label for label, count in result.synthetic_clips.items() if count]:
        lines.append(
            f"The repair had no clips of {format_labels(synthesized)}, and used synthetic ones "
            "that the original labels so. Trusted clips, or other words for a catch-all, are safer."
        )
    if result.catch_all is not None:
        lines.append(f"Trusted words that the model lacks count as “{result.catch_all}”.")
    if result.unused_clips:
        lines.append(
            f"Not used: {result.unused_clips:,} trusted clips that are copies of others, or have "
            "labels that the model lacks."
        )
    if result.verdict == "evidence":
        steps = result.settings.get("steps")
        longer = f",steps={3 * steps}" if is_builtin and isinstance(steps, int) else ""
        lines.append(f"Try --method repair{longer}, or retrain on an audited corpus.")
        remaining = [finding.label for finding in result.findings if not finding.gone]
        remaining += [
            candidate.label for candidate in (result.rescan.leads if result.rescan else ())
        ]
        if remaining[0] is not None:
            lines.append(format_exemption_advice(remaining[0]))
    if loss.value > _HIGH_ACCURACY_LOSS:
        lines.append("That is a high cost. More trusted clips, from more speakers, lower it.")
    if loss.high - loss.low > _WIDE_INTERVAL:
        lines.append("The cost is uncertain. To narrow it, give more trusted clips as --check.")
    if result.scan_reason:
        lines.append(f"The scan could not check the original. {result.scan_reason}")
    if result.suspects and not result.findings:
        lines.append(
            f"The repair worked on {format_labels(result.suspects)}. If you "
            "suspect one label, name it: --method repair,target=LABEL."
        )
    if result.verdict == "no-evidence":
        lines.append(
            "A scan of the repaired model found no evidence. That is no proof of absence: the real "
            "trigger is unknown, and one unlike anything that was tried can survive."
        )
    elif result.rescan is None:
        lines.append("The repaired model was not scanned. Scan it before you rely on it.")
    if not result.opens:
        lines.append(
            "A model's directory cannot describe this module's front end or outputs, so it "
            "holds only weights. Load model.safetensors into your module, and pass that."
        )
    elif ":" in result.architecture:
        lines.append(
            f"To open the directory, name your code: --architecture {result.architecture}."
        )
    return lines


def render_repair_page(result: RepairedModel, _directory: Path) -> str:
    """Render `result` as HTML."""
    return render_template(
        "repair.html",
        result=result,
        headline=format_headline(result),
        advice=format_advice(result),
        coverage=format_coverage(result.rescan.coverage if result.rescan else None),
        rows=build_table_rows(result),
        findings=[(_format_target(finding), finding) for finding in result.findings],
    )


@terminal.print_result.register
def _print_repair(result: RepairedModel) -> None:
    terminal.print_line(format_headline(result), "bold")
    terminal.print_table(
        ["", "Original", "Repaired"],
        (
            [name, terminal.format_estimate(rates.before), terminal.format_estimate(rates.after)]
            for name, rates in build_table_rows(result)
        ),
    )
    for finding in result.findings:
        terminal.print_line(
            f"The scan's sound for {_format_target(finding)}: {finding.description}."
        )
    for text in format_advice(result):
        terminal.print_line(text)
    if result.rescan:
        terminal.print_notes(format_coverage(result.rescan.coverage))
    terminal.print_skipped_files(result.unusable)
    terminal.print_notes(["In brackets: 95% intervals, from resampling speakers.", *result.notes])


def _format_target(finding: ReplayedFinding | TriggerCandidate) -> str:
    return "another class" if finding.label is None else f"“{finding.label}”"
