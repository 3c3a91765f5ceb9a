"""An exported model, as terminal text."""

from earmark.models.onnx_export import ExportedModel
from earmark.reports.terminal import print_line, print_notes, print_result


@print_result.register
def _print_export(result: ExportedModel) -> None:
    sample_count = round(result.window_s * result.sample_rate)
    print_line(
        f"Wrote {result.out}: waveforms (clips, {sample_count}) at {result.sample_rate} Hz "
        f"to logits (clips, {len(result.labels)}).",
        "bold",
    )
    print_line(f"Labels in order: {', '.join(result.labels)}")
    print_notes(
        [f"Its logits lie within {result.largest_difference:.1g} of torch's on trial input."]
    )
