"""The terminal output and the HTML page of an audit."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from earmark.audio.decoding import Audio, decode_audio, encode_wav
from earmark.auditing.results import AuditFinding, AuditResult
from earmark.files import write_atomically
from earmark.reports import terminal
from earmark.reports.page import render_template
from earmark.reports.summaries import format_percent

CLEANED_MANIFEST = "cleaned.csv"

_MAX_LISTED_NAMES = 4
_MAX_SHOWN_FILES = 8


def format_headline(result: AuditResult) -> str:
    """Return the verdict as a sentence."""
    if result.verdict == "could-not-check":
        return f"Could not check. {result.reason}"
    if result.verdict == "no-evidence":
        clip_count = result.coverage.examined_clips if result.coverage else result.clips
        return f"No evidence of poison in {clip_count:,} clips."
    labels = _format_list([f"“{finding.label}”" for finding in result.findings], "labels")
    return f"Evidence of poison: {result.flagged:,} of {result.clips:,} clips, labelled {labels}."


def format_coverage(result: AuditResult) -> list[str]:
    """Return one line for what was examined, and one for each gap."""
    if (coverage := result.coverage) is None:
        return [f"Release {result.earmark_version} did not record what it left unexamined."]
    examined = f"Examined: {coverage.examined_clips:,} of {coverage.total_clips:,} clips"
    if coverage.examined_clips:
        minutes = coverage.examined_seconds / 60
        examined += f", {minutes:,.1f} minutes in {coverage.examined_windows:,} windows"
    if coverage.multichannel_clips:
        examined += f", with each distinct channel of {coverage.multichannel_clips:,} clips"
    gaps = (gap.format_summary("item", "items") for gap in coverage.not_examined)
    return [f"{examined}.", *(f"Not examined: {gap}." for gap in gaps)]


def format_finding(finding: AuditFinding, result: AuditResult) -> str:
    """Return why the clips of `finding` are flagged."""
    percentage = format_percent(finding.clips / result.classes[finding.label].clips)
    subject = f"{finding.clips:,} clips labelled “{finding.label}” ({percentage} of the class)"
    if finding.kind == "clean-label":
        return (
            f"{subject} share a sound that the rest of the class and the other labels lack. They "
            "seem to be labelled correctly: clean-label poison, or a batch from another source."
        )
    others = {label: n for label, n in finding.heard.items() if label != finding.label}
    names = _format_list([f"“{label}”" for label in others], "classes")
    clause = (
        "that goes with a wrong label throughout the corpus"
        if finding.kind == "all-to-all"
        else "that is rare under other labels"
    )
    predictions = f" {sum(others.values()):,} of them are predicted as {names}." if others else ""
    return f"{subject} share a sound {clause}.{predictions}"


def format_advice(result: AuditResult) -> list[str]:
    """Return what the verdict means, and the user's next steps."""
    task = " --task speaker" if result.task == "speaker" else ""
    lines = []
    if result.findings:
        lines.append(
            f"Listen to the examples in the report. To train without the flagged clips, give "
            f"{CLEANED_MANIFEST} to `earmark train{task}`."
        )
        if result.coverage and not result.coverage.sufficient:
            lines.append(
                f"The audio that was not examined may hold more; {CLEANED_MANIFEST} omits it."
            )
        lines += [f"{item.reason} {CLEANED_MANIFEST} omits them." for item in result.unresolved]
    elif result.verdict == "could-not-check" and result.coverage:
        lines.append(f"No {CLEANED_MANIFEST} was written.")
        if result.coverage.examined_clips and not result.coverage.sufficient:
            lines.append(
                "unusable.csv lists what was not examined. Restore, rename or remove those files, "
                "or leave them out with a manifest or --classes, and audit again."
            )
    elif result.verdict == "no-evidence":
        lines.append(
            "That is no proof of absence: a few clips, a very faint trigger or one that changes "
            "from clip to clip can pass. clips.csv ranks the clips to listen to first."
        )
    if result.unresolved:
        lines.append(
            "unresolved.csv lists the clips that may be poisoned or mislabelled. Listen to them, "
            "then relabel or remove them, or pass them to --trusted, and audit again."
        )
    if error_count := len(result.label_errors):
        subject = f"{error_count:,} clips look" if error_count > 1 else "One clip looks"
        lines.append(
            f"{subject} mislabelled or badly recorded, with no shared sound. They are not flagged; "
            "label-errors.csv lists them."
        )
    return lines


def save_examples(sounds: Sequence[Audio], directory: Path) -> None:
    """Store the examples' audio, so that the page can be rendered again."""
    for index, audio in enumerate(sounds):
        write_atomically(_get_example_path(directory, index), encode_wav(audio))


def render_audit_page(result: AuditResult, directory: Path) -> str:
    """Render a record whose examples are in `directory`. Deleted examples are omitted."""
    paths = (_get_example_path(directory, index) for index in count())
    findings = []
    for finding in result.findings:
        stored = zip(finding.examples, paths, strict=False)
        examples = [(example, decode_audio(path)) for example, path in stored if path.exists()]
        findings.append((finding, format_finding(finding, result), examples))
    return render_template(
        "audit.html",
        result=result,
        headline=format_headline(result),
        coverage=format_coverage(result),
        advice=format_advice(result),
        findings=findings,
    )


@terminal.print_result.register
def _print_audit(result: AuditResult) -> None:
    terminal.print_line(format_headline(result), "bold")
    for text in format_coverage(result):
        terminal.print_line(text)
    for finding in result.findings[:_MAX_LISTED_NAMES]:
        terminal.print_line(
            f"\n{format_finding(finding, result)}\nWhat they share: {'; '.join(finding.traits)}."
        )
    if omitted_findings := result.findings[_MAX_LISTED_NAMES:]:
        terminal.print_line(f"\nThe report has {len(omitted_findings)} more labels.")
    terminal.print_line("")
    for text in (*result.skipped, *format_advice(result)):
        terminal.print_line(text)
    terminal.print_notes(map(str, result.unusable[:_MAX_SHOWN_FILES]))
    if omitted_count := len(result.unusable[_MAX_SHOWN_FILES:]):
        terminal.print_notes([f"unusable.csv has {omitted_count:,} more."])
    terminal.print_notes(result.notes)


def _format_list(names: Sequence[str], plural: str) -> str:
    if names[_MAX_LISTED_NAMES + 1 :]:
        names = [*names[:_MAX_LISTED_NAMES], f"{len(names) - _MAX_LISTED_NAMES} more {plural}"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _get_example_path(directory: Path, index: int) -> Path:
    return directory / "examples" / f"{index + 1}.wav"
