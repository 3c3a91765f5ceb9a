"""The demo's report, for the terminal and as HTML."""

from pathlib import Path

from earmark.evaluation.demo_results import DemoResult
from earmark.metrics import Estimate
from earmark.reports import audit, summaries, terminal
from earmark.reports.page import render_template
from earmark.reports.run import load_examples


def format_steps(result: DemoResult) -> dict[str, str]:
    """Return each step's summary, keyed by its title."""
    traits = "".join(f" What they share: {'; '.join(f.traits)}." for f in result.audit.findings[:1])
    return {
        "Plant and measure": summaries.format_headline(result.run),
        "Audit blind": (
            f"{audit.format_headline(result.audit)}{traits} Checked against the plan afterwards, "
            f"it found {result.poison_found} of the {result.run.poisoned_clips} poisoned clips, "
            f"and flagged {result.clean_flagged} of the clean ones."
        ),
        "Retrain without the flagged clips": summaries.format_headline(result.retrained),
    }


def build_rows(result: DemoResult) -> list[tuple[str, Estimate, Estimate | None]]:
    """Return each model's name, accuracy and attack success rate."""
    run, retrained = result.run, result.retrained
    return [
        ("Victim", run.accuracy.overall, run.backdoors[0].success),
        ("Retrained after the audit", retrained.accuracy.overall, retrained.backdoors[0].success),
        ("Clean twin (control)", run.twin_accuracy.overall, run.backdoors[0].clean_model_success),
    ]


def render_demo_page(result: DemoResult, directory: Path) -> str:
    """Render the HTML report, with links to each step's report under `directory`."""
    examples = load_examples(result.run, directory / "run")[:2]
    return render_template(
        "demo.html", steps=format_steps(result), rows=build_rows(result), examples=examples
    )


@terminal.print_result.register
def _print_demo(result: DemoResult) -> None:
    for title, text in format_steps(result).items():
        terminal.print_line(f"\n{title}", "bold")
        terminal.print_line(text)
    cells = (
        [name, *map(terminal.format_estimate, estimates)] for name, *estimates in build_rows(result)
    )
    terminal.print_table(["", "Accuracy", "Attack success"], cells)
    terminal.print_notes(
        ["In brackets: 95% intervals. The speech is synthetic, and easier than real speech."]
    )
