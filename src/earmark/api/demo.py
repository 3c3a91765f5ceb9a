"""`earmark demo`."""

from pathlib import Path
from typing import Any

from earmark.api.audit import audit
from earmark.api.evaluate import evaluate
from earmark.api.poison import poison
from earmark.api.run import run
from earmark.api.train import train
from earmark.corpora.bundled import unpack_demo_words
from earmark.corpora.tables import read_table
from earmark.errors import EarmarkError
from earmark.evaluation.demo_results import DemoResult
from earmark.evaluation.results import RESULT_FILENAME
from earmark.files import PathLike, open_output_directory, write_atomically
from earmark.output_files import DEMO_FILES
from earmark.poisoning.plan import Plan
from earmark.progress import log_info, suppress_info
from earmark.reports.audit import CLEANED_MANIFEST
from earmark.reports.demo import render_demo_page
from earmark.reports.page import REPORT_FILENAME

_EPOCHS = 25
_SETTINGS: dict[str, Any] = {"target": "stop", "rate": 0.05, "epochs": _EPOCHS}


def demo(
    *, out: PathLike = "earmark-demo", seed: int = 0, device: str = "auto", overwrite: bool = False
) -> DemoResult:
    """Inject PBSM into the bundled synthetic speech, evaluate, audit and retrain, offline.

    Args:
        out: The directory for the report, and for each step's own results.
        seed: Seeds the choice of poisoned clips, the initial weights and the batch order.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        overwrite: Whether an earlier demo in `out` is replaced.
    """
    corpus_path = unpack_demo_words()
    with open_output_directory(out, overwrite=overwrite, patterns=DEMO_FILES) as directory:
        log_info("1/3 Planting a backdoor, and training a victim and a clean model")
        with suppress_info():
            run_result = run(
                corpus_path,
                trigger="pbsm",
                out=directory / "run",
                seed=seed,
                device=device,
                **_SETTINGS,
            )
            poisoned_copy = poison(
                corpus_path,
                directory / "poisoned",
                trigger="pbsm",
                seed=seed,
                device=device,
                **_SETTINGS,
            )
        log_info("2/3 Auditing the poisoned corpus, told nothing")
        with suppress_info():
            audit_result = audit(
                poisoned_copy.out, out=directory / "audit", whisper=False, device=device
            )
        if audit_result.verdict == "could-not-check":
            raise EarmarkError(
                f"With seed {seed}, the audit could not check. {audit_result.reason}"
            )
        log_info("3/3 Training again on the clips that the audit kept")
        with suppress_info():
            cleaned_manifest = directory / "audit" / CLEANED_MANIFEST
            model = directory / "retrained"
            train(cleaned_manifest, out=model, seed=seed, device=device, epochs=_EPOCHS)
            retrained = evaluate(model, corpus_path, trigger=poisoned_copy.manifest, device=device)

        poisoned_paths = {
            clip.path for clip in Plan.load(poisoned_copy.manifest).backdoors[0].clips
        }
        retained_paths = {
            row["path"].removeprefix("../poisoned/")
            for _, row in read_table(cleaned_manifest, ["path"])
        }
        result = DemoResult(
            benign_accuracy=run_result.benign_accuracy,
            attack_success_rate=run_result.attack_success_rate,
            poison_found=len(poisoned_paths - retained_paths),
            clean_flagged=audit_result.flagged - len(poisoned_paths - retained_paths),
            run=run_result,
            audit=audit_result,
            retrained=retrained,
        )
        result.save(directory / RESULT_FILENAME)
        write_atomically(directory / REPORT_FILENAME, render_demo_page(result, directory))
    log_info(f"Report: {Path(out) / REPORT_FILENAME}")
    return result
