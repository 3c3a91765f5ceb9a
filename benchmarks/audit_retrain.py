"""Poison a copy on disk, audit it, train on the cleaned manifest and measure, by the command line.

python benchmarks/audit_retrain.py DATA pbsm  # DATA holds commands and LibriSpeech
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from audit import save_record

from earmark.corpora.tables import read_table
from earmark.poisoning.export import MANIFEST_FILENAME
from earmark.poisoning.plan import Plan


def run_earmark(*arguments: object) -> dict[str, Any]:
    """Run a command, and return what it prints."""
    command = [sys.executable, "-m", "earmark", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)


if __name__ == "__main__":
    data, trigger = Path(sys.argv[1]), sys.argv[2]
    clean = data / "commands"
    attack = "--trigger", trigger, "--target", "left", "--voices", data / "LibriSpeech"
    with TemporaryDirectory() as name:
        copy, audit, model, run = (Path(name) / part for part in ("copy", "audit", "model", "run"))
        run_earmark("poison", clean, copy, *attack)
        plan = (copy / MANIFEST_FILENAME).rename(Path(name) / "plan.json")  # the audit gets no hint
        audit_result = run_earmark("audit", copy, "--out", audit)
        run_earmark("train", audit / "cleaned.csv", "--out", model)
        after = run_earmark("evaluate", model, clean, "--trigger", plan)
        before = run_earmark("run", clean, *attack, "--out", run)
        poisoned_paths = {clip.path for clip in Plan.load(plan).backdoors[0].clips}
        rows = (row for _, row in read_table(audit / "clips.csv", ["path"]))
        flagged = {row["path"] for row in rows if row["flagged"] == "true"}
    result = {
        "findings": [
            {key: f[key] for key in ("label", "traits")} for f in audit_result["findings"]
        ],
        "found": len(flagged & poisoned_paths),
        "planted": len(poisoned_paths),
        "clean_flagged": len(flagged - poisoned_paths),
        "victim": [before["accuracy"]["overall"], before["backdoors"][0]["success"]],
        "twin": [before["twin_accuracy"]["overall"], before["backdoors"][0]["clean_model_success"]],
        "retrained": [after["accuracy"]["overall"], after["backdoors"][0]["success"]],
    }
    save_record(f"retrained-{trigger}", result)
    print(result)
