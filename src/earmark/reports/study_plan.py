"""A study's dry run as terminal text."""

from earmark.reports.terminal import print_line, print_notes, print_table
from earmark.studies.results import GridCell, StudyResult

_MAX_ROW_COUNT = 200


def print_plan(record: StudyResult) -> None:
    """Print a study's runs, and the estimated time of the pending ones."""
    print_line(record.title, "bold")
    print_notes(f"Changed from the study as written: {override}." for override in record.narrowed)
    first = record.cells[0].settings
    shared = {k: v for k, v in first.items() if all(c.settings.get(k) == v for c in record.cells)}
    print_line("Every run: " + ", ".join(f"{key} = {value}" for key, value in shared.items()))
    rows = (
        [*cell.at.values(), _format_estimated_time(cell)] for cell in record.cells[:_MAX_ROW_COUNT]
    )
    print_table([*record.axes, "time"], rows, text_column_count=len(record.axes))
    if record.runs > _MAX_ROW_COUNT:
        print_notes([f"And {record.runs - _MAX_ROW_COUNT:,} more; --json lists each one."])
    pending_count = sum(cell.estimated_s is not None for cell in record.cells)
    time = (
        f", about {_format_duration(record.estimated_s)} one after the other"
        if pending_count
        else ""
    )
    print_line(f"{record.runs:,} in the grid, {pending_count:,} to run{time}.", "bold")
    if pending_count:
        print_notes(
            [
                f"Timed from a few steps on this machine: {record.environment.hardware}. Fitting "
                "a trigger, defenses and judges are not counted, nor is what the cache may save."
            ]
        )


def _format_estimated_time(cell: GridCell) -> str:
    if cell.result:
        return "done"
    return "as above" if cell.estimated_s is None else _format_duration(cell.estimated_s)


def _format_duration(seconds: float | None) -> str:
    units = (("days", 86_400), ("h", 3_600), ("min", 60))
    name, size = next((unit for unit in units if (seconds or 0) >= 2 * unit[1]), ("s", 1))
    return f"{max(1, (seconds or 0) / size):,.0f} {name}"
