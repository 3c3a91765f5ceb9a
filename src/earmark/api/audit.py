"""`earmark audit`."""

from pathlib import Path
from typing import Any

from earmark.api.options import build_spec, check_options
from earmark.auditing.corpus import audit_corpus
from earmark.auditing.results import AuditResult
from earmark.corpora import DataSpec, load_corpus
from earmark.corpora.manifests import format_manifest
from earmark.corpora.tables import format_csv
from earmark.devices import resolve_device
from earmark.evaluation.results import RESULT_FILENAME
from earmark.files import PathLike, open_output_directory, write_atomically
from earmark.options import DataOptions
from earmark.output_files import AUDIT_FILES
from earmark.progress import log_info
from earmark.reports.audit import CLEANED_MANIFEST, render_audit_page, save_examples
from earmark.reports.page import REPORT_FILENAME


def audit(
    data: PathLike,
    *,
    out: PathLike,
    trusted: PathLike | None = None,
    whisper: bool = True,
    device: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> AuditResult:
    """Search a corpus for poisoned clips, with no knowledge of the trigger, target or rate.

    Args:
        data: The corpus: a directory or a manifest. Every split is audited.
        out: The directory for `result.json`, `report.html`, `clips.csv`, `windows.csv`,
            `label-errors.csv`, `unresolved.csv`, `unusable.csv` and, unless the verdict is
            `could-not-check`, `cleaned.csv`: a manifest of the clips that the audit cleared.
        trusted: A corpus of clips that are known to be clean, with the same labels.
        whisper: Whether to classify keywords with Whisper-tiny, which is downloaded once.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        overwrite: Whether earlier results in `out` are replaced.
        options: `task` and the other options that say how a corpus is read.
    """
    check_options(options, DataOptions)
    spec, torch_device = build_spec(options, DataSpec), resolve_device(device)
    with open_output_directory(
        out, inputs=[data, trusted], overwrite=overwrite, patterns=AUDIT_FILES
    ) as directory:
        corpus = load_corpus(data, spec, keep_utterances=True, allow_long_clips=True)
        trusted_spec = DataSpec.from_options(task=corpus.task, wake_word=spec.wake_word)
        trusted_corpus = (
            load_corpus(trusted, trusted_spec, keep_utterances=True, allow_long_clips=True)
            if trusted
            else None
        )
        corpus_audit = audit_corpus(
            corpus,
            trusted_corpus,
            whisper=whisper,
            device=torch_device,
            merged_classes=spec.wake_word is not None,
        )
        result = corpus_audit.build_result(Path(data).resolve().name)

        result.save(directory / RESULT_FILENAME)
        errors = (
            (error.path, error.label, error.heard) for error in corpus_audit.find_label_errors()
        )
        write_atomically(
            directory / "label-errors.csv", format_csv(("path", "label", "heard"), errors)
        )
        unresolved = (
            (corpus.clips[index].id, record.reason)
            for record, clip_indices in corpus_audit.unresolved
            for index in clip_indices
        )
        write_atomically(directory / "unresolved.csv", format_csv(("path", "reason"), unresolved))
        unexamined = ((item.path, item.reason) for item in corpus_audit.assessment.unexamined)
        write_atomically(directory / "unusable.csv", format_csv(("path", "reason"), unexamined))
        write_atomically(directory / "clips.csv", corpus_audit.format_score_table(by_file=True))
        write_atomically(directory / "windows.csv", corpus_audit.format_score_table(by_file=False))
        if result.verdict != "could-not-check":
            cleaned = format_manifest(corpus_audit.select_cleaned_clips(), corpus.root, Path(out))
            write_atomically(directory / CLEANED_MANIFEST, cleaned)
        save_examples(corpus_audit.read_example_audio(), directory)
        write_atomically(directory / REPORT_FILENAME, render_audit_page(result, directory))
    log_info(f"Report: {Path(out) / REPORT_FILENAME}")
    return result
