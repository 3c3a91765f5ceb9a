"""Terminal printers for trigger, poison and evaluation results."""

from earmark.evaluation.results import EvaluationResult, RunResult
from earmark.poisoning.results import PoisonResult, TriggerResult
from earmark.reports import defenses, summaries
from earmark.reports.terminal import (
    format_estimate,
    print_line,
    print_notes,
    print_result,
    print_skipped_files,
    print_table,
)


@print_result.register
def _print_evaluation(result: EvaluationResult) -> None:
    print_line(summaries.format_headline(result), "bold")
    header = ["", "Victim", "Clean twin"] if isinstance(result, RunResult) else ["", "Model"]
    rows = (
        [name, format_estimate(model), format_estimate(clean_model)]
        for name, model, clean_model in summaries.build_metric_rows(result)
    )
    print_table(header, (row[: len(header)] for row in rows))
    if len(targets := result.backdoors[0].answers if result.backdoors else {}) > 1:
        print_table(
            ["Clips sent to", *targets],
            (
                [
                    f"by {summaries.format_trigger_name(b.trigger)}",
                    *map(summaries.format_percent, b.answers.values()),
                ]
                for b in result.backdoors
            ),
        )
    print_notes(
        ["In brackets: 95% intervals, from resampling speakers.", *summaries.list_footnotes(result)]
    )
    for section in defenses.build_sections(result) if isinstance(result, RunResult) else ():
        print_line(f"\n{section.title}", "bold")
        cells = (
            [c if isinstance(c, str) else format_estimate(c) for c in row] for row in section.rows
        )
        print_table(section.header, cells)
        print_notes([section.note])


@print_result.register
def _print_trigger_result(result: TriggerResult) -> None:
    files = "" if result.files == 1 else f"{result.files:,} files to "
    trigger_name = summaries.format_trigger_name(result.trigger)
    print_line(
        f"Wrote {files}{result.out} with the {trigger_name} trigger.",
        "bold",
    )
    if result.clipped_share:
        clipped_count = round(result.clipped_share * result.files)
        print_line(f"Limited at full scale: {clipped_count:,} of {result.files:,}.")
    print_skipped_files(result.skipped)


@print_result.register
def _print_poison_result(result: PoisonResult) -> None:
    print_line(f"Wrote {result.clips:,} clips to {result.out}, poisoned {result.mode}.", "bold")
    for backdoor in result.backdoors:
        print_line(
            f"{summaries.format_backdoor(backdoor.trigger, backdoor.target)}: "
            f"{summaries.format_poison_statistics(backdoor.dose)}; "
            f"{summaries.format_percent(backdoor.dose.clipped_share)} of them reach full scale."
        )
    print_line(f"{result.manifest} names every poisoned file.")
    print_skipped_files(result.unusable)
    print_notes(result.notes)
