"""Terminal printers for playlists and the scores of their recordings."""

from earmark.over_the_air.playlist import PlaylistExport
from earmark.over_the_air.scoring import OverTheAirResult
from earmark.reports import summaries
from earmark.reports.terminal import (
    format_estimate,
    print_line,
    print_notes,
    print_result,
    print_table,
)


@print_result.register
def _print_export(result: PlaylistExport) -> None:
    minutes, seconds = divmod(round(result.seconds), 60)
    print_line(
        f"Wrote {result.playlist}: {result.untouched_clips:,} untouched and "
        f"{result.triggered_clips:,} triggered clips, {minutes} min {seconds} s.",
        "bold",
    )
    print_line("Start recording, play all of it as loud as a conversation, and then run:")
    print_line(f"  earmark air score MODEL {result.playlist.parent} RECORDING")
    print_notes(result.notes)


@print_result.register
def _print_scores(result: OverTheAirResult) -> None:
    names = [
        summaries.format_backdoor(backdoor.trigger, backdoor.target)
        for backdoor in result.backdoors
    ]
    success = "mean attack success" if names[1:] else "attack success"
    print_line(
        f"On the recording, {success} is {summaries.format_percent(result.attack_success_rate)} "
        f"and accuracy on untouched clips is {summaries.format_percent(result.benign_accuracy)}.",
        "bold",
    )
    titles = ["Accuracy", *(f"Attack success: {name}" for name in names)]
    for model, rates in ("Model", result.model), ("Clean model", result.clean_model):
        if rates:
            rows = zip(titles, [rates.accuracy, *rates.success], strict=True)
            print_table(
                [model, "Recorded", "Digital"],
                (
                    [title, format_estimate(estimates.recorded), format_estimate(estimates.digital)]
                    for title, estimates in rows
                ),
            )
    print_notes(
        [
            "In brackets: 95% intervals, from resampling speakers.",
            f"Alignment: a delay of {result.delay_s:.2f} s, a clock drift of "
            f"{round(result.drift_ppm):+} ppm and a gain of {result.gain_db:+.1f} dB.",
            *([] if result.clean_model else ["For a control, pass --clean-model."]),
            *result.notes,
        ]
    )
