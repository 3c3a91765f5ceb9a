"""A study's warnings, legend and footnotes."""

from collections.abc import Iterable, Sequence

from earmark.evaluation.results import TrainResult
from earmark.reports.departures import list_departures
from earmark.reports.study.metrics import METRICS
from earmark.reports.study.tables import StudyTable, get_published_results
from earmark.reports.summaries import describe_nonconvergence
from earmark.studies.presets.cited import PublishedResults
from earmark.studies.results import Override, StudyResult
from earmark.studies.settings import PATH_SETTINGS, format_axis_label
from earmark.training.trainer import TrainSpec

_DEMO_CORPUS_NAME = "demo-words"
_SIZE_TOLERANCE = 0.01  # the two papers count the same ten words 0.2% apart
_MAX_NAMED_LABELS = 10
_MAX_NAMED_RUNS = 3
_MAX_LIST_LENGTH = 80


def format_title(record: StudyResult) -> str:
    """Return the study's title, with the published table or figure that it cites."""
    published = get_published_results(record)
    return (
        f"{record.title}, after {published.place} of {published.short}"
        if published
        else record.title
    )


def list_warnings(record: StudyResult) -> list[str]:
    """List unconverged runs, overrides, corpus differences and missing runs.

    Every output includes these, plots too.
    """
    lines = []
    if names := [c.name for c in record.cells if c.result and describe_nonconvergence(c.result)]:
        lines.append(
            f"Not converged: a model in {len(names):,} of {len(record.cells):,} runs "
            f"({'; '.join(names[:_MAX_NAMED_RUNS])}{'; ...' if names[_MAX_NAMED_RUNS:] else ''})."
        )
    if record.narrowed:
        lines.append(f"Narrowed: {'; '.join(map(_format_override, record.narrowed))}.")
    published = get_published_results(record)
    if published and not record.preset:
        lines.append(
            f"Not the preset, so settings may not be the paper's: {_format_settings(record)}."
        )
    for result in _select_result_per_corpus(record):
        if result.corpus.name == _DEMO_CORPUS_NAME:
            lines.append(
                "The corpus is the bundled synthetic speech: it says little of real speech."
            )
        if published and (difference := _format_corpus_difference(result, published)):
            lines.append(difference)
    statuses = [cell.status for cell in record.cells]
    counts = {"failed": statuses.count("failed"), "not yet run": statuses.count("pending")}
    if missing := [f"{count:,} {status}" for status, count in counts.items() if count]:
        lines.append(f"Incomplete: of {len(statuses):,} runs, {' and '.join(missing)}.")
    return list(dict.fromkeys(lines))


def list_study_departures(record: StudyResult) -> list[str]:
    """List the departures from the paper's method that do not depend on the corpus."""
    lines = list(record.report.departures)
    if get_published_results(record):
        for result in _list_results(record):
            lines += list_departures(result)
    return list(dict.fromkeys(lines))


def list_published_claims(record: StudyResult) -> list[str]:
    """List the paper's stated claims, and whether its values are unavailable."""
    published = get_published_results(record)
    if published is None:
        return []
    plotted = f"The numbers of {published.place} exist only in its plot, and are unavailable."
    return [*([plotted] if published.only_plotted else []), *published.says]


def list_empty_tables(record: StudyResult, tables: Sequence[StudyTable]) -> list[str]:
    """Return a sentence for each requested table that has no measured value."""
    rendered_layouts = [table.layout for table in tables]
    return [
        f"Table {number} is left out: no run measured {' or '.join(layout.figures)} as it asks."
        for number, layout in enumerate(record.report.tables, 1)
        if layout not in rendered_layouts
    ]


def format_legend(tables: Sequence[StudyTable]) -> str:
    """Describe the aggregation over seeds, and define the metrics in `tables`."""
    entries = [entry for table in tables for _, entry in table.iterate_entries()]
    counts = {len(entry.readings) for entry in entries}
    summary = "Figures are percentages"
    if seeds := sorted(counts - {0, 1}):
        count = f"{seeds[0]} to {seeds[-1]}" if seeds[1:] else seeds[0]
        summary += f": the mean ± the standard deviation over {count} seeds"
    if 1 in counts:
        summary += ", or without ± from one" if seeds else ", from one seed"
    metrics = {entry.figure for entry in entries}
    definitions = (
        f"{f.name.capitalize()}: {f.description}." for f in METRICS.values() if f in metrics
    )
    has_unmeasured = any(entry.paper is not None and not entry.runs for entry in entries)
    unmeasured_notes = ["Where only the paper has a number, ours is unmeasured."] * has_unmeasured
    return " ".join([f"{summary}.", *unmeasured_notes, *definitions])


def list_sources(record: StudyResult) -> list[str]:
    """List the corpora, the environments and the cited paper."""
    lines = [
        f"Corpus: {r.corpus.name}, with {len(r.labels)} classes, {r.corpus.training_clips:,} "
        f"training clips and {r.corpus.test_clips:,} {r.corpus.measured_on} clips."
        for r in _select_result_per_corpus(record)
    ]
    lines += [
        f"Measured with Earmark {environment.earmark} and torch {environment.torch} "
        f"on {environment.hardware}."
        for environment in (result.environment for result in _list_results(record))
    ]
    if published := get_published_results(record):
        lines.append(f"The paper: {published.paper}, {published.place}.")
    return list(dict.fromkeys([*lines, *record.notes]))


def list_failures(record: StudyResult) -> list[str]:
    """List each distinct error once, with the runs that raised it."""
    names_by_error: dict[str, list[str]] = {}
    for cell in record.cells:
        if cell.status == "failed":
            names_by_error.setdefault(cell.error or "", []).append(cell.name)
    return [
        f"{names[0]}{f', and {len(names) - 1:,} more' if names[1:] else ''}: {error}"
        for error, names in names_by_error.items()
    ]


def build_sections(record: StudyResult, tables: Sequence[StudyTable]) -> dict[str, list[str]]:
    """Return the lists that follow the tables, by heading, leaving out the empty ones."""
    sections = {
        "Failed runs": list_failures(record),
        "Empty tables": list_empty_tables(record, tables),
        "Notes from the runs": list(
            dict.fromkeys(n for r in _list_results(record) for n in r.notes)
        ),
        "What the paper says": list_published_claims(record),
        "Departures": list_study_departures(record),
        "Sources": list_sources(record),
    }
    return {title: lines for title, lines in sections.items() if lines}


def format_run_counts(record: StudyResult) -> str:
    """Format the number of runs by status."""
    runs = "1 run" if record.runs == 1 else f"{record.runs:,} runs"
    return (
        f"{runs}: {record.trained:,} trained, {record.reused:,} reused, {record.failed:,} failed."
    )


def _format_settings(record: StudyResult) -> str:
    """List the settings that no table shows, since they are not axes."""
    values: dict[str, dict[str, None]] = {}
    for cell in record.cells:
        for key, value in ({"recipe": TrainSpec().recipe} | cell.settings).items():
            if key not in (*record.axes, *PATH_SETTINGS):
                values.setdefault(key, {})[format_axis_label(key, value)] = None
    return "; ".join(f"{key} is {', '.join(labels)}" for key, labels in values.items())


def _format_override(override: Override) -> str:
    if len("".join(override.was)) > _MAX_LIST_LENGTH:
        override = override.replace(was=(f"the file's {len(override.was)} values",))
    return str(override)


def _list_results(record: StudyResult) -> list[TrainResult]:
    return [cell.result for cell in record.cells if cell.result]


def _select_result_per_corpus(record: StudyResult) -> Iterable[TrainResult]:
    return {result.corpus.digest: result for result in _list_results(record)}.values()


def _format_corpus_difference(result: TrainResult, published: PublishedResults) -> str:
    """Compare a corpus with the paper's by all that its text gives: size and labels."""
    corpus, labels = result.corpus, result.labels
    published_corpus = min(published.corpora, key=lambda other: abs(other.classes - len(labels)))
    clip_count, differences = corpus.training_clips + corpus.test_clips, []
    if abs(clip_count - published_corpus.clips) > _SIZE_TOLERANCE * published_corpus.clips:
        differences.append(f"has {clip_count:,} clips (the paper, {published_corpus.clips:,})")
    if len(labels) != published_corpus.classes:
        differences.append(f"has {len(labels)} classes (the paper, {published_corpus.classes})")
    if missing := [label for label in published_corpus.labels if label not in labels]:
        differences.append(f"lacks {_format_labels(missing)}")
    if published_corpus.labels and (
        added := [label for label in labels if label not in published_corpus.labels]
    ):
        differences.append(f"adds {_format_labels(added)}")
    start = f"Not the paper's corpus, {published_corpus.name}: {corpus.name}"
    return f"{start} {'; '.join(differences)}." if differences else ""


def _format_labels(labels: Sequence[str]) -> str:
    more = f" and {len(labels) - _MAX_NAMED_LABELS:,} more" if labels[_MAX_NAMED_LABELS:] else ""
    return ", ".join(f"“{label}”" for label in labels[:_MAX_NAMED_LABELS]) + more
