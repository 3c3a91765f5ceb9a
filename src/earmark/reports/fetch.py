"""A fetched corpus, as terminal text."""

from earmark.corpora.fetching import FetchResult
from earmark.reports.terminal import print_line, print_result


@print_result.register
def _print_fetch(result: FetchResult) -> None:
    print_line(f"Unpacked {result.files:,} files to {result.out}; the SHA-256 is right.", "bold")
    print_line(f"{result.credit}. Licence: {result.licence}.")
    print_line(f"Next: earmark inspect {result.out}", "dim")
