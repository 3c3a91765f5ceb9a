"""Compare VSVC's two converters: attack success, voice identity, speed and detection.

    python benchmarks/converters.py DATA WORK  # DATA holds commands, LibriSpeech and voices
    python benchmarks/converters.py            # only prints the table

WORK gets the runs. The figures are saved under results/converters, and a measure that is there
already is not taken again. `voice` needs the external encoder of voice_identity.py.
"""

import argparse
import json
import random
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from audit import audit_poisoned
from torch import Tensor
from voice_identity import SAMPLE_RATE, SpeakerIdentifier, fit_voices, time_conversion_ms

import earmark
from earmark.api.options import build_trainer
from earmark.audio.batching import stack_windows
from earmark.audio.indexing import group_indices
from earmark.corpora import load_corpus
from earmark.files import write_atomically
from earmark.poisoning.attack import AttackSpec, make_attack
from earmark.poisoning.injection import poison_corpus
from earmark.triggers import VSVC
from earmark.voices.candidates import read_candidates

RESULTS = Path(__file__).parents[1] / "results" / "converters"
CASES = {
    "source-filter": VSVC(),
    "stargan": VSVC(converter="stargan"),
    "source-filter-plain": VSVC(emphasis_db=0),
    "stargan-plain": VSVC(converter="stargan", emphasis_db=0),
}
SPEAKERS, WORDS, SENTENCE_SECONDS = 30, 5, 5

Metrics = dict[str, Any]


def build_options(trigger: VSVC, data: Path) -> dict[str, Any]:
    """Relabel 1% of the training clips as `left`, in the first selected voice."""
    voices = None if trigger.converter else data / "LibriSpeech"
    return {"target": "left", "rate": 0.01, "voices": voices}


def measure_attack(trigger: VSVC, data: Path, run: Path) -> Metrics:
    """Train a victim and measure it on the test clips."""
    settings = build_options(trigger, data) | {"judge": "dnsmos", "overwrite": True}
    result = earmark.run(data / "commands", trigger=trigger, out=run, **settings)
    stored = result.model_dump(mode="json")
    keys = ("benign_accuracy", "attack_success_rate", "words_kept", "controls", "backdoors")
    return {key: stored[key] for key in (*keys, "judges")}


def measure_voice(trigger: VSVC, data: Path, run: Path) -> Metrics:
    """Identify the speaker of converted test words, and of sentences by held-out speakers."""
    identifier, triggers = load_identifier(data), fit_voices(trigger, data / "LibriSpeech")
    selected = [identifier.names.index(str(fitted.voice)) for fitted in triggers]
    metrics: Metrics = {"voices": [fitted.voice for fitted in triggers]}
    for kind, speech in load_held_out_speech(data).items():
        cosines = [
            identifier.compute_cosines([t(clips, SAMPLE_RATE).flatten() for clips in speech])
            for t in triggers
        ]
        pairs = list(zip(cosines, selected, strict=True))
        metrics[kind] = {
            "among_five": [
                np.mean(c[:, selected].argmax(1) == selected.index(n)) for c, n in pairs
            ],
            "among_forty": [np.mean(c.argmax(1) == n) for c, n in pairs],
            "cosine": [float(c[:, n].mean()) for c, n in pairs],
        }
    return metrics


def measure_speed(trigger: VSVC, data: Path, run: Path) -> Metrics:
    """Time one-second clips, alone and in a batch."""
    fitted = fit_voices(trigger, data / "LibriSpeech")[0]
    clips = torch.cat(load_held_out_speech(data)["words"])
    times = {f"batch_{size}_ms": time_conversion_ms(fitted, clips[:size]) for size in (1, 16)}
    return times | {"threads": torch.get_num_threads()}


def measure_audit(trigger: VSVC, data: Path, run: Path) -> Metrics:
    """Audit the corpus with the same clips poisoned as in the run."""
    planned = make_attack(trigger, AttackSpec.from_options(**build_options(trigger, data)))
    trainer = build_trainer(data / "commands", "tcresnet", "cpu", {})
    return audit_poisoned(trainer.corpus, poison_corpus(planned, trainer, 0), whisper=True)


def measure_scan(trigger: VSVC, data: Path, run: Path) -> Metrics:
    """Scan the victim that `measure_attack` trained."""
    result = earmark.scan(run / "model", data=data / "commands", out=run / "scan", overwrite=True)
    return {"verdict": result.verdict, "suspected": [f.label for f in result.findings]}


MEASURES: dict[str, Callable[[VSVC, Path, Path], Metrics]] = {
    measure.__name__.removeprefix("measure_"): measure
    for measure in (measure_attack, measure_voice, measure_speed, measure_audit, measure_scan)
}


@cache
def load_identifier(data: Path) -> SpeakerIdentifier:
    """Return the speaker identifier for the 40 candidates of the voice selection."""
    return SpeakerIdentifier(read_candidates(data / "LibriSpeech"))


@cache
def load_held_out_speech(data: Path) -> dict[str, list[Tensor]]:
    """Return `(clips, samples)` for each speaker: one word is too short to judge."""
    corpus, rng = load_corpus(data / "commands"), random.Random(0)
    test = corpus.get_split_indices("test")
    spoken = [
        indices
        for indices in group_indices(corpus.get_speaker_ids(test)).values()
        if len(indices) >= WORDS
    ]
    sampled = (
        [test[n] for n in rng.sample(indices, WORDS)] for indices in rng.sample(spoken, SPEAKERS)
    )
    readers = rng.sample(read_candidates(data / "voices"), SPEAKERS)
    return {
        "words": [
            stack_windows(corpus.get_audio_sequence(indices), SAMPLE_RATE, 1.0)
            for indices in sampled
        ],
        "sentences": [
            next(r.iterate_utterances(SAMPLE_RATE))[None, : SENTENCE_SECONDS * SAMPLE_RATE]
            for r in readers
        ],
    }


def load_record(case: str) -> dict[str, Metrics]:
    """Return what has been measured of a case."""
    path = RESULTS / f"{case}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def format_column(metrics: dict[str, Metrics]) -> dict[str, str]:
    """Return one case's column of the table."""
    column = {}
    if run := metrics.get("attack"):
        quality, controls = run["judges"][0], run["controls"]
        column |= {
            "Words kept": f"{run['words_kept']:.1%}",
            "Attack success": f"{run['attack_success_rate']:.1%}",
            "Own-voice control": f"{controls['resynthesis_success_rate']:.1%}",
            "Other-voice control": f"{controls['other_voice_success_rate']:.1%}",
            "The same clips on the clean twin": f"{controls['clean_model_success_rate']:.1%}",
            "DNSMOS, and its change": (
                f"{quality['triggered']['value']:.2f}, {quality['change']['value']:+.2f}"
            ),
        }
    for kind in ("words", "sentences") if "voice" in metrics else ():
        five, forty = (np.mean(metrics["voice"][kind][k]) for k in ("among_five", "among_forty"))
        column[f"Intended voice in {kind}: among 5, among 40"] = f"{five:.1%}, {forty:.1%}"
    if times := metrics.get("speed"):
        alone, batched = times["batch_1_ms"], times["batch_16_ms"]
        column["Time for a clip: alone, among 16"] = f"{alone:.1f} ms, {batched:.1f} ms"
    for name in "audit", "scan":
        if result := metrics.get(name):
            labels = ", ".join(f"`{label}`" for label in result["suspected"])
            column[f"`{name}`"] = f"{result['verdict']}: {labels}" if labels else result["verdict"]
    if result := metrics.get("audit"):
        true_positives, false_positives = (
            result["detection"][key] for key in ("recall", "false_alarms")
        )
        column["Flagged by `audit`: poison, clean"] = (
            f"{true_positives['hits']} of {true_positives['total']}, {false_positives['hits']}"
        )
    return column


def format_table() -> str:
    """Return the saved figures as Markdown. A dash is not measured."""
    columns = [format_column(load_record(case)) for case in CASES]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [["", *CASES], ["---"] * (len(CASES) + 1)]
    rows += [[name, *(column.get(name, "-") for column in columns)] for name in names]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    """Take the measures that are missing, and print the table."""
    parser = argparse.ArgumentParser(description=main.__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("work", type=Path, nargs="?", default=Path("converter-runs"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    arguments = parser.parse_args()
    for case in arguments.cases if arguments.data else ():
        for name in (name for name in arguments.measures if name not in load_record(case)):
            metrics = MEASURES[name](CASES[case], arguments.data, arguments.work / case)
            text = json.dumps(load_record(case) | {name: metrics}, indent=1)
            write_atomically(RESULTS / f"{case}.json", text + "\n")
    print(format_table())


if __name__ == "__main__":
    main()
