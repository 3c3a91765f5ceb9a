"""Write a study that compares readings of Table V's protocol, on validation clips.

    python benchmarks/speaker_readings.py LIBRISPEECH-DIRECTORY readings
    earmark study readings/speaker-readings.toml --out out

The paper trims each utterance to one second, and states neither which second nor a split.
`first-second.csv` keeps the first second, as its authors' feature extraction does.
`shuffled-seconds.csv` has every second, split at random, so an utterance spans several splits.
"""

import random
import sys
from pathlib import Path

from earmark.corpora import DataSpec, load_corpus
from earmark.corpora.manifests import format_manifest

STUDY = """version = 1
title = "Readings of the speaker protocol"

[settings]
task = "speaker"
trigger = "pbsm"
target = "84"
rate = 0.01
model = "lstm"
recipe = "paper"
tuning = true
seed = 73

[grid.reading]
"loudest second" = {{ data = "{corpus}", split = "utterance", pieces = 1 }}
"first second" = {{ data = "first-second.csv" }}
"every second" = {{ data = "{corpus}", split = "utterance" }}
"every second, shuffled" = {{ data = "shuffled-seconds.csv" }}

[grid.clipping]
none = {{}}
"norm 1" = {{ max_gradient_norm = 1.0 }}

[[report.tables]]
figures = ["accuracy", "twin-accuracy", "success", "twin-success"]
rows = ["reading", "clipping"]
"""
SPLITS = ("test", "validation", *["train"] * 8)


def write_study(corpus_directory: Path, output_directory: Path) -> None:
    """Write the study file and its two manifests."""
    spec = DataSpec(task="speaker", split="utterance")
    utterances = load_corpus(corpus_directory, spec, keep_utterances=True)
    seconds = load_corpus(corpus_directory, spec).clips
    shuffled = random.Random(0).sample(seconds, len(seconds))
    readings = {
        "first-second": [clip._replace(start_s=0, end_s=1) for clip in utterances.clips],
        "shuffled-seconds": [
            clip._replace(split=SPLITS[index % len(SPLITS)]) for index, clip in enumerate(shuffled)
        ],
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, clips in readings.items():
        text = format_manifest(clips, utterances.root, output_directory)
        (output_directory / f"{name}.csv").write_text(text, "utf-8")
    study = STUDY.format(corpus=corpus_directory.resolve().as_posix())
    (output_directory / "speaker-readings.toml").write_text(study, "utf-8")


if __name__ == "__main__":
    write_study(*map(Path, sys.argv[1:3]))
