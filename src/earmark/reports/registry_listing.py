"""Terminal printer for the registered triggers, models, defenses and presets."""

from earmark.reports.terminal import print_result, print_table
from earmark.studies.registry_listing import RegistryListing


@print_result.register
def _print_listing(result: RegistryListing) -> None:
    for kind, entries in result.details.items():
        rows = []
        for name, entry in entries.items():
            settings = ", ".join(f"{key}={value}" for key, value in entry.settings.items())
            rows.append([name, f"{entry.summary}\n{settings}".strip()])
        print_table([kind.capitalize(), ""], rows, text_column_count=2)
