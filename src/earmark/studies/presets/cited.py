"""The numbers that the papers report. They are quoted, and never mixed with measurements."""

import tomllib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from earmark.records import FrozenModel


class PublishedCorpus(FrozenModel):
    """A paper's corpus, as far as its text describes it.

    Attributes:
        name: What the paper calls it.
        clips: Training and test clips together.
        classes: How many labels it has.
        labels: Their names, if they are known.
    """

    name: str
    clips: int
    classes: int
    labels: tuple[str, ...] = ()


class PublishedResults(FrozenModel):
    """One table or figure of a paper. Numbers are percentages, as printed.

    Attributes:
        paper: The full reference.
        short: Its authors and year.
        place: Such as `Table III`.
        corpora: What it was measured on.
        rows: The dimensions whose values begin each line of `values`.
        column: The dimension that runs across.
        columns: Its values.
        values: The lines. A dash stands where the paper has one.
        only_plotted: Whether the numbers exist only in a plot, and so are unavailable.
        says: What the paper's text states about it.
    """

    paper: str
    short: str
    place: str
    corpora: tuple[PublishedCorpus, ...]
    rows: tuple[str, ...] = ()
    column: str = ""
    columns: tuple[str, ...] = ()
    values: tuple[tuple[float | str, ...], ...] = ()
    only_plotted: bool = False
    says: tuple[str, ...] = ()

    def iterate_values(self) -> Iterator[tuple[dict[str, str], float]]:
        """Yield each number with its coordinates: a value for each dimension."""
        for line in self.values:
            names, numbers = line[: len(self.rows)], line[len(self.rows) :]
            coordinates = dict(zip(self.rows, map(str, names), strict=True))
            for column, number in zip(self.columns, numbers, strict=True):
                if number != "-":
                    yield coordinates | {self.column: column}, float(number)


@cache
def load_published_results() -> Mapping[str, PublishedResults]:
    """Return every table and figure that can be cited, by a name such as `cai2024-table3`."""
    tables = {}
    for path in sorted(Path(__file__).with_name("papers").glob("*.toml")):
        paper = tomllib.loads(path.read_text("utf-8"))
        for name, table in paper["results"].items():
            corpora = [paper["corpora"][corpus] for corpus in table.pop("corpora")]
            tables[f"{path.stem}-{name}"] = PublishedResults(
                paper=paper["paper"], short=paper["short"], corpora=tuple(corpora), **table
            )
    return tables
