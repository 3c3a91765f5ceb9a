"""A run's defense and stealth results, as tables shared by the terminal and the HTML report."""

from typing import TYPE_CHECKING, NamedTuple

from earmark.evaluation.defense_results import (
    MAX_ACCURACY_LOSS,
    DetectorResult,
    DetectorVerdict,
    FilterResult,
    InputCheckResult,
    NotApplicableResult,
    QueryResult,
    RepairCurvePoint,
    RepairResult,
)
from earmark.evaluation.results import RunResult
from earmark.evaluation.stealth_results import TranscriptionResult
from earmark.metrics import Estimate
from earmark.metrics.confidence_intervals import ConfidenceInterval
from earmark.reports import summaries
from earmark.reports.media import encode_data_uri

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Cell = str | Estimate | None


class Section(NamedTuple):
    """A table of text or estimates, with a note. `curves` adds the repairs' plots.

    A row whose name begins with spaces belongs to the one above.
    """

    title: str
    header: list[str]
    rows: list[list[Cell]]
    note: str
    curves: bool = False


def build_sections(result: RunResult) -> list[Section]:
    """Return a section for each kind of defense or stealth metric in `result`."""
    builders = (
        _build_filter_section,
        _build_detector_section,
        _build_input_check_section,
        _build_repair_section,
        _build_query_section,
        _build_inapplicable_section,
        _build_stealth_section,
    )
    tables = (build(result) for build in builders)
    return [section for section in tables if section.rows]


def plot_repair_curves(result: RunResult) -> list[tuple[str, str]]:
    """Return each repair's name, and its curve as an SVG data URI."""
    repairs = (defense for defense in result.defenses if isinstance(defense, RepairResult))
    return [
        (summaries.format_defense_name(repair, result.defenses), _plot_repair_curve(repair, result))
        for repair in repairs
    ]


def _build_filter_section(result: RunResult) -> Section:
    filters = [defense for defense in result.defenses if isinstance(defense, FilterResult)]
    columns: list[dict[str, Cell]] = [
        {
            "AUROC": _format_interval(metrics.auroc, ".3f"),
            "Found at 0.1% false alarms": metrics.found_at_tenth_percent,
            "Found at 1% false alarms": metrics.found_at_one_percent,
            "Within the target class: AUROC": _format_interval(within_target.auroc, ".3f")
            if within_target
            else None,
            "  found at 1% false alarms": within_target.found_at_one_percent
            if within_target
            else None,
            "Clips that it flags": f"{metrics.recall.hits + metrics.false_alarms.hits:,}",
            "  share of the poison": metrics.recall,
            "  precision": metrics.precision,
            "  clean clips": f"{metrics.false_alarms.hits:,} of {metrics.false_alarms.total:,}",
            "  mostly labelled": _format_most_flagged(defense),
            "Layer": defense.layer,
            "Poison rate given": None if expected_rate is None else f"{expected_rate:.2%}",
            "Time": f"{defense.seconds:.1f} s",
        }
        for defense in filters
        for metrics, within_target, expected_rate in [
            (defense.detection, defense.within_targets, defense.expected_rate)
        ]
    ]
    rows: list[list[Cell]] = [
        [name, *(column[name] for column in columns)] for name in next(iter(columns), {})
    ]
    return Section(
        "Looking for the poisoned clips",
        ["", *(summaries.format_defense_name(defense, result.defenses) for defense in filters)],
        [row for row in rows if any(cell is not None for cell in row[1:])],
        f"Each filter ranks all training clips, of which {result.poisoned_clips:,} are poisoned. "
        "“Found” sets a threshold with the truth in hand; the flags are the filter's own.",
    )


def _format_most_flagged(defense: FilterResult) -> str:
    if not defense.flagged:
        return ""
    max_count = max(defense.flagged.values())
    labels = [label for label, count in defense.flagged.items() if count == max_count]
    return f"“{labels[0]}” ({max_count:,})" if len(labels) == 1 else f"{len(labels)} labels equally"


def _build_detector_section(result: RunResult) -> Section:
    def build_row(name: str, verdict: DetectorVerdict, outcome: str) -> list[Cell]:
        top_label = max(verdict.scores, key=verdict.scores.__getitem__)
        flagged_labels = ", ".join(f"“{label}”" for label in verdict.accused) or "none"
        return [name, flagged_labels, outcome, f"“{top_label}” ({verdict.scores[top_label]:.3g})"]

    rows = []
    for defense in result.defenses:
        if isinstance(defense, DetectorResult):
            name = f"{summaries.format_defense_name(defense, result.defenses)} ({defense.measure})"
            is_false_positive = bool(defense.twin.accused)
            rows.append(
                build_row(name, defense.victim, _format_outcome(defense.victim.accused, result))
            )
            rows.append(
                build_row(
                    "  on the clean twin",
                    defense.twin,
                    "false alarm" if is_false_positive else "right",
                )
            )
    return Section(
        "Looking for a backdoor in the model",
        ["", "Labels accused", "Outcome", "Highest score"],
        rows,
        "Each detector gets a model and clean clips. It has caught the backdoor if the first "
        "label that it accuses is a target.",
    )


def _format_outcome(flagged_labels: tuple[str, ...], result: RunResult) -> str:
    if not flagged_labels:
        return "missed"
    targets = {backdoor.target for backdoor in result.backdoors}
    if None in targets:
        return "alarm (all-to-all has no one target)"
    return "caught" if flagged_labels[0] in targets else "wrong label"


def _build_input_check_section(result: RunResult) -> Section:
    rows: list[list[Cell]] = []
    split = "test"
    for defense in result.defenses:
        if isinstance(defense, InputCheckResult):
            split = defense.calibration_split
            name = summaries.format_defense_name(defense, result.defenses)
            name += f", set for {100 * defense.false_alarms:g}% false alarms"
            for backdoor, metrics in zip(
                _list_success_titles(result), defense.detections, strict=True
            ):
                row_name = f"{name}: {backdoor}" if len(defense.detections) > 1 else name
                rows.append(
                    [
                        row_name,
                        metrics.recall,
                        metrics.false_alarms,
                        _format_interval(metrics.auroc, ".3f"),
                    ]
                )
    return Section(
        "Turning suspicious clips away",
        ["Test clips flagged", "Triggered", "Untouched", "AUROC"],
        rows,
        f"The threshold is set on clean clips of the {split} split, with no triggered clip.",
    )


def _build_inapplicable_section(result: RunResult) -> Section:
    inapplicable = (
        defense for defense in result.defenses if isinstance(defense, NotApplicableResult)
    )
    return Section(
        "Could not check",
        ["", "Reason"],
        [
            [summaries.format_defense_name(defense, result.defenses), defense.reason]
            for defense in inapplicable
        ],
        "These defenses do not apply to this model, which says nothing about a backdoor.",
    )


def _build_repair_section(result: RunResult) -> Section:
    def build_row(name: str, point: RepairCurvePoint) -> list[Cell]:
        return [name, point.accuracy, *point.success]

    rows = []
    for repair in result.defenses:
        if isinstance(repair, RepairResult):
            last, best = repair.points[-1], repair.best
            name = summaries.format_defense_name(repair, result.defenses)
            rows.append(build_row(f"{name}, {repair.axis}: {last.position:g}", last))
            rows.append(build_row("  the same on the clean twin", repair.twin))
            if best and best != last:
                rows.append(build_row(f"  best point: {best.position:g}", best))
    if rows:
        rows.insert(0, ["No defense", result.accuracy.overall])
        rows[0] += [backdoor.success for backdoor in result.backdoors]
    return Section(
        "Repairing the model, or filtering its input",
        ["", "Accuracy", *_list_success_titles(result)],
        rows,
        "Each defense is tried alone, and shown at its end. Its best point has the least success "
        f"within {100 * MAX_ACCURACY_LOSS:g} points of the victim's accuracy: it is picked with "
        "the triggered clips in view, as no defender could.",
        curves=True,
    )


def _build_query_section(result: RunResult) -> Section:
    rows: list[list[Cell]] = []
    for query in result.defenses:
        if isinstance(query, QueryResult):
            for index, success in query.success.items():
                backdoor = result.backdoors[index]
                name = f"{backdoor.trigger.name} to {summaries.format_target(backdoor.target)}"
                rows.append([name, backdoor.success, backdoor.clean_model_success])
                rows.append(["  pitch only", success, query.clean_model_success[index]])
    return Section(
        "Without the added sound",
        ["Attack success", "Victim", "Clean twin"],
        rows,
        "No filter is applied: the test clips are made without the sound that the trigger adds.",
    )


def _build_stealth_section(result: RunResult) -> Section:
    rows: list[list[Cell]] = []
    for stealth in result.judges:
        trigger = (
            result.conditions.get("test_trigger") or result.backdoors[stealth.backdoor].trigger
        )
        name = summaries.format_trigger_name(trigger)
        if isinstance(stealth, TranscriptionResult):
            clips = f"{len(stealth.transcripts):,} clips of {name}, language {stealth.language}"
            first = "Whisper writes the label" if stealth.clean else "Whisper"
            rows.append([f"{first} ({clips})", stealth.clean, stealth.triggered])
            rows.append(
                [
                    "  words of the untouched transcript that recur",
                    None,
                    stealth.same_words or "it wrote none",
                ]
            )
        else:
            means = (_format_interval(mean, ".2f") for mean in (stealth.clean, stealth.triggered))
            rows.append([f"DNSMOS, 1 to 5 ({stealth.clips:,} clips of {name})", *means])
            rows.append(["  change", None, _format_interval(stealth.change, "+.2f")])
    return Section(
        "Outside judges of stealth",
        ["", "Untouched", "Triggered"],
        rows,
        "These are models, and only proxies for what a listener would notice.",
    )


def _format_interval(interval: ConfidenceInterval, spec: str) -> str:
    return f"{interval.value:{spec}} ({interval.low:{spec}} to {interval.high:{spec}})"


def _list_success_titles(result: RunResult) -> list[str]:
    if len(result.backdoors) == 1:
        return ["Attack success"]
    return [f"{b.trigger.name} to {summaries.format_target(b.target)}" for b in result.backdoors]


def _plot_repair_curve(repair: RepairResult, result: RunResult) -> str:
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    from earmark.reports.plots import ATTACK_COLOR, CLEAN_COLOR, render_plot

    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        xs = [point.position for point in repair.points]
        lines = zip(*((p.accuracy, *p.success) for p in (*repair.points, repair.twin)), strict=True)
        names = ["Accuracy", *_list_success_titles(result)]
        for index, (name, (*estimates, clean_estimate)) in enumerate(
            zip(names, lines, strict=True)
        ):
            color = [CLEAN_COLOR, ATTACK_COLOR][index] if index < 2 else f"C{index}"
            axes.plot(xs, [r.value for r in estimates], "o-", color=color, markersize=3, label=name)
            band = [r.low for r in estimates], [r.high for r in estimates]
            axes.fill_between(xs, *band, color=color, alpha=0.15, linewidth=0)
            axes.plot(
                repair.twin.position, clean_estimate.value, "D", color=color, fillstyle="none"
            )
        axes.plot([], [], "D", color="grey", fillstyle="none", label="Clean twin")
        axes.set(xlabel=repair.axis, ylim=(-0.04, 1.04))
        axes.xaxis.set_inverted(xs[-1] < xs[0])
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
        figure.legend(loc="outside lower center", ncols=2)

    return encode_data_uri(render_plot(draw, (3.6, 3.1)), "image/svg+xml")
