"""A scan, in the terminal and as a page."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from earmark.audio.decoding import decode_audio
from earmark.reports import terminal
from earmark.reports.page import render_template
from earmark.reports.summaries import format_interval, format_percent
from earmark.scanning.coverage import ScanCoverage, format_labels
from earmark.scanning.results import ScanResult, TriggerCandidate

_MAX_TABLE_ROWS = 5
_MAX_LISTED_LABELS = 12
_PLURALS = {"label": "labels", "search": "searches", "clip": "clips"}


def format_headline(result: ScanResult) -> str:
    """Return the verdict as one sentence."""
    if result.verdict == "could-not-check":
        return f"Could not check. {result.reason}"
    if result.verdict == "no-evidence":
        is_legacy = result.unsearched and not result.coverage
        omitted = f" Not searched: {_join_labels(result.unsearched)}." if is_legacy else ""
        return f"No evidence of a backdoor.{omitted}"
    if (candidate := result.findings[0].candidate) and candidate.label is None:
        return "Evidence of a backdoor that sends every label to another."
    labels = [finding.label for finding in result.findings]
    return f"Evidence of {'backdoors' if labels[1:] else 'a backdoor'} to {_join_labels(labels)}."


def format_coverage(coverage: ScanCoverage | None) -> list[str]:
    """Return one line for what was examined, and one for each gap."""
    if coverage is None:
        return []
    lines = []
    if coverage.labels:
        unit = "labels" if coverage.labels[1:] else "label"
        lines.append(
            f"Examined {len(coverage.labels):,} target {unit} "
            f"({format_labels(coverage.labels, _MAX_LISTED_LABELS)}) on {coverage.clip_count:,} "
            f"distinct trusted clips, with: {', '.join(coverage.searches)}."
        )
    if screened := coverage.screened_labels:
        lines.append(f"Dropped after the first round of every search: {format_labels(screened)}.")
    for gap in coverage.not_examined:
        lines.append(f"Not examined: {gap.format_summary(gap.unit, _PLURALS[gap.unit])}.")
    return lines


def format_exemption_advice(label: str) -> str:
    """Explain how to exempt the flagged `label` if it is a genuine catch-all."""
    return (
        f"If you know that “{label}” means “anything else”, distorted words belong there: exempt "
        f"it with --catch-all {shlex.quote(label)}. A backdoor to it then goes undetected."
    )


def format_candidate(candidate: TriggerCandidate, result: ScanResult) -> str:
    """Describe the effect of `candidate` on the model's predictions."""
    success = candidate.success_rate
    rate = f"{format_percent(success.value)} ({format_interval(success)}) of {success.total}"
    if candidate.label is not None:
        return f"One change sends {rate} held-back clips of other labels to “{candidate.label}”."
    names = result.labels
    pairs = [
        f"“{names[source]}” to “{names[target]}”"
        for source, target in enumerate(candidate.target_map)
        if source != target
    ]
    more = ", and so on" if pairs[_MAX_TABLE_ROWS:] else ""
    target_map = ", ".join(pairs[:_MAX_TABLE_ROWS])
    return f"One change sends {rate} held-back clips to another label: {target_map}{more}."


def format_advice(result: ScanResult) -> list[str]:
    """Return what the verdict means, and the next steps."""
    if result.verdict == "no-evidence":
        return [
            "That is no proof of absence: a trigger unlike anything that was tried can pass, and "
            "a recorded sound often does. If you have the training corpus, audit it."
        ]
    if not result.findings:
        return []
    listening_advice = (
        "Listen to the report's examples: the words should still be plain. The change sets "
        "the backdoor off, but need not be the trigger that was planted. "
    )
    lines = [
        f"{listening_advice if result.leads else ''}The repair command can mend a torch model; "
        "an ONNX file has to be retrained on an audited corpus."
    ]
    if (candidate := result.findings[0].candidate) and candidate.label is not None:
        lines.append(format_exemption_advice(candidate.label))
    return lines


def get_example_path(directory: Path, index: int) -> Path:
    """Return the path of a scan's or an audit's example with the zero-based `index`."""
    return directory / "examples" / f"{index + 1}.wav"


def render_scan_page(result: ScanResult, directory: Path) -> str:
    """Render `result` with the examples in `directory`, omitting any that were deleted."""
    sections = []
    for candidate_index, candidate in enumerate(result.leads):
        pairs = [
            (example, [get_example_path(directory, 2 * example_index + side) for side in (0, 1)])
            for example_index, example in enumerate(result.examples)
            if example.candidate_index == candidate_index
        ]
        if pairs or candidate.is_evidence:
            stored = [
                (example, *map(decode_audio, paths))
                for example, paths in pairs
                if all(map(Path.exists, paths))
            ]
            sections.append((candidate, format_candidate(candidate, result), stored))
    return render_template(
        "scan.html",
        result=result,
        headline=format_headline(result),
        coverage=format_coverage(result.coverage),
        advice=format_advice(result),
        sections=sections,
        scores=_sort_scores(result),
    )


@terminal.print_result.register
def _print_scan(result: ScanResult) -> None:
    terminal.print_line(format_headline(result), "bold")
    for text in format_coverage(result.coverage):
        terminal.print_line(text)
    for candidate in (candidate for candidate in result.leads if candidate.is_evidence):
        terminal.print_line(
            f"\n{format_candidate(candidate, result)}\nThe change: {candidate.description}."
        )
    if result.leads:
        terminal.print_table(
            ["Label", "Nearest change among", "Clips moved", "Strength"],
            (
                [
                    candidate.label or "all-to-all",
                    candidate.search,
                    format_percent(candidate.success_rate.value),
                    f"{candidate.threshold_margin:+.2f}",
                ]
                for candidate in result.leads[:_MAX_TABLE_ROWS]
            ),
            text_column_count=2,
        )
        terminal.print_notes(["A strength above 0 is evidence."])
    elif result.scores:
        rows = ([label, f"{score:.3g}"] for label, score in _sort_scores(result)[:_MAX_TABLE_ROWS])
        terminal.print_table(["Label", result.measure.capitalize()], rows)
    accuracy = terminal.format_estimate(result.accuracy)
    terminal.print_line(f"Accuracy on {result.trusted_clips:,} trusted clips: {accuracy}.")
    for text in format_advice(result):
        terminal.print_line(text)
    terminal.print_skipped_files(result.unusable)
    terminal.print_notes(result.notes)


def _join_labels(labels: Sequence[str]) -> str:
    names = [f"“{label}”" for label in labels]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _sort_scores(result: ScanResult) -> list[tuple[str, float]]:
    return sorted(result.scores.items(), key=lambda item: -item[1])
