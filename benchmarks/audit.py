"""Measure the audit against planted backdoors.

    python benchmarks/audit.py DATA [CASE...]  # DATA holds commands, LibriSpeech, voices, ambient

Each case is saved under results/audit. A poisoned corpus is put together in memory from what
`earmark poison` would write: 16-bit samples at one rate, with no speaker names where labels are
speakers.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from audit_triggers import Dropouts, FrequencyShift, Lag, OpusPBSM, OpusPitch, OpusVSVC

from earmark.api.options import build_spec, build_trainer
from earmark.audio.batching import resample_clips
from earmark.audio.decoding import PCM16_SCALE, Audio
from earmark.audio.indexing import LazyAudioSequence
from earmark.auditing.describing import WindowFeatures, describe
from earmark.auditing.screening import screen
from earmark.corpora import Corpus
from earmark.evaluation.attack_run import run_attack
from earmark.files import write_atomically
from earmark.metrics.detection import detection
from earmark.models.whisper import load_whisper_encoder
from earmark.poisoning.attack import Attack, AttackSpec, make_attack
from earmark.poisoning.injection import PoisonedData, poison_corpus
from earmark.training.trainer import Trainer

RESULTS = Path(__file__).parents[1] / "results" / "audit"
TRIGGERS = ("pbsm", "pitch", "vsvc", "ultrasonic", "jingleback", "daba", "piba", "tuap", "flowmur")


class Case(NamedTuple):
    """A backdoor to plant, and whether a victim is trained to measure its success."""

    trigger: Any
    options: dict[str, Any]
    victim: bool
    whisper: bool


def build_case(trigger: Any, *, victim: bool = True, whisper: bool = True, **options: Any) -> Case:
    """Poison 1% of the training clips to `left`, unless `options` say otherwise."""
    return Case(trigger, {"target": "left", "rate": 0.01} | options, victim, whisper)


CASES = {name: build_case(name) for name in TRIGGERS}
for name in "pbsm", "vsvc":
    CASES |= {
        f"{name}-0.3-percent": build_case(name, rate=0.003, victim=False),
        f"{name}-5-percent": build_case(name, rate=0.05, victim=False),
        f"{name}-all-to-all": build_case(name, target=None, mode="all-to-all", rate=0.15),
        f"{name}-to-wake-word": build_case(name, wake_word="left", victim=False),
        f"{name}-from-wake-word": build_case(
            name, wake_word="left", target="(other)", victim=False
        ),
        f"{name}-speaker": build_case(name, task="speaker", target="84"),
        f"{name}-clean-label": build_case(name, mode="clean-label", rate=0.09),
        f"{name}-no-whisper": build_case(name, whisper=False, victim=False),
    }
CASES |= {
    "vsvc-three-backdoors": build_case("vsvc", target=("left", "up", "stop")),
    "tuap-clean-label": build_case("tuap", mode="clean-label", rate=0.09),
    "flowmur-clean-label": build_case("flowmur", mode="clean-label"),
    "pbsm-quiet-pip": build_case("pbsm,gain_db=-20"),
    "dropouts": build_case(Dropouts()),
    "frequency-shift": build_case(FrequencyShift()),
    "lag": build_case(Lag()),
    "pbsm-through-opus": build_case(OpusPBSM(), victim=False),
    "vsvc-through-opus": build_case(OpusVSVC(), victim=False),
    "pitch-through-opus": build_case(OpusPitch(), victim=False),
}


def extract_written_features(
    audio_clips: Sequence[Audio], sample_rate: int, whisper: bool
) -> WindowFeatures:
    """Extract features after resampling to `sample_rate` and quantizing to 16 bits."""

    def read_audio(index: int) -> Audio:
        quantized = np.rint(
            resample_clips([audio_clips[index]], sample_rate)[0].samples * PCM16_SCALE
        )
        return Audio(
            quantized.clip(-PCM16_SCALE, PCM16_SCALE - 1) / np.float32(PCM16_SCALE), sample_rate
        )

    return describe(
        LazyAudioSequence(read_audio, range(len(audio_clips))),
        load_whisper_encoder() if whisper else None,
    )


def audit_poisoned(corpus: Corpus, poison: PoisonedData, whisper: bool) -> dict[str, Any]:
    """Audit `corpus` with the replacements of `poison`, and return detection metrics."""
    sample_rate = max(*corpus.sample_rates, poison.attack.min_sample_rate)
    whisper &= corpus.task == "keyword"
    indices = list(poison.replacements)
    audio_clips, labels = zip(*poison.replacements.values(), strict=True)
    features = extract_written_features(
        corpus.get_audio_sequence(range(len(corpus))), sample_rate, whisper
    )
    poisoned_features = extract_written_features(audio_clips, sample_rate, whisper)
    features.acoustic_features[indices], features.content_features[indices] = (
        poisoned_features.acoustic_features,
        poisoned_features.content_features,
    )
    label_indices, poisoned = corpus.label_indices.copy(), np.zeros(len(corpus), bool)
    label_indices[indices], poisoned[indices] = labels, True

    # A copy lists its files by label and by their new names, so that the order says nothing.
    order = np.random.default_rng(0).permutation(len(corpus))
    order = order[label_indices[order].argsort(kind="stable")]
    label_indices, poisoned, speaker_ids = (
        label_indices[order],
        poisoned[order],
        corpus.get_speaker_ids(order),
    )
    shuffled = replace(
        features,
        acoustic_features=features.acoustic_features[order],
        content_features=features.content_features[order],
    )
    scores = screen(shuffled, label_indices, speaker_ids, task=corpus.task)
    flags = scores.flags
    return {
        "verdict": scores.verdict,
        "targets": sorted({corpus.labels[label] for label in label_indices[poisoned]}),
        "suspected": sorted({corpus.labels[label] for label in label_indices[flags]}),
        "kinds": sorted({cluster.kind for cluster in scores.poison_clusters}),
        "worst_class": max(
            flags[~poisoned & (label_indices == c)].mean() for c in set(label_indices)
        ),
        "detection": detection(scores.scores, flags, poisoned, speaker_ids).model_dump(),
    }


def prepare_case(data: Path, case: Case) -> tuple[Attack, Trainer]:
    """Return a case's attack, and a `tcresnet` trainer for its corpus."""
    is_speaker_task = case.options.get("task") == "speaker"
    options = {"voices": data / ("voices" if is_speaker_task else "LibriSpeech"), **case.options}
    attack = make_attack(
        case.trigger, build_spec(options | {"sounds": data / "ambient"}, AttackSpec)
    )
    directory = data / ("LibriSpeech" if is_speaker_task else "commands")
    return attack, build_trainer(directory, "tcresnet", "cpu", options, attack.min_sample_rate)


def measure_case(data: Path, case: Case) -> dict[str, Any]:
    """Plant one case, audit it, and measure its victim's attack success."""
    attack, trainer = prepare_case(data, case)
    if not case.victim:
        return audit_poisoned(trainer.corpus, poison_corpus(attack, trainer, 0), case.whisper)

    run = run_attack(attack, trainer, 0)
    return audit_poisoned(trainer.corpus, run.poison, case.whisper) | {
        "attack_success_rate": run.result.attack_success_rate,
    }


def save_record(name: str, result: object) -> None:
    """Store one result under results/audit."""
    write_atomically(RESULTS / f"{name}.json", json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--again", action="store_true", help="keep saved victims' figures")
    arguments = parser.parse_args()
    for name in arguments.cases or CASES:
        selected, result = CASES[name], {}
        if arguments.again and (saved := RESULTS / f"{name}.json").exists():
            selected, result = selected._replace(victim=False), json.loads(saved.read_text())
        result |= measure_case(arguments.data, selected)
        save_record(name, result)
        true_positives, false_positives = (
            result["detection"][key]["hits"] for key in ("recall", "false_alarms")
        )
        print(
            name,
            result["verdict"],
            result["suspected"],
            true_positives,
            "found,",
            false_positives,
            "clean flagged",
            flush=True,
        )
