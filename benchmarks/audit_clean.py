"""Count false evidence on corpora that hold no poison.

    python benchmarks/audit_clean.py DATA  # DATA holds commands and LibriSpeech; needs espeak-ng

Every second corpus has 2% of its labels swapped at random. Some name no speakers.
"""

import io
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from audit import extract_written_features, save_record

from earmark.audio.decoding import Audio
from earmark.auditing.describing import WindowFeatures
from earmark.auditing.screening import screen
from earmark.corpora import load_corpus

# How many classes, which share of the speakers, and whether they are named.
KEYWORDS = [
    *((10, 1.0, True), (10, 1.0, False), (10, 0.5, True), (10, 0.25, True), (10, 0.1, False)),
    *((10, 0.03, True), (7, 0.6, False), (5, 1.0, True), (5, 0.3, False), (5, 0.08, True)),
    *((3, 0.7, False), (3, 0.15, True), (2, 1.0, True), (2, 0.4, False), (2, 0.1, True)),
]
# How many speakers, and whether utterances are whole or in one-second pieces.
SPEAKERS = [(40, True), (40, False), (20, False), (10, True), (4, False)]
LANGUAGES = {
    "es": "sí no arriba abajo izquierda derecha",
    "fr": "oui non haut bas gauche droite",
    "pl": "tak nie góra dół lewo prawo",
    "tr": "evet hayır yukarı aşağı",  # noqa: RUF001
    "fi": "kyllä ei",
}
VARIANTS = ("m1", "m3", "m5", "m6", "f1", "f2", "f4", "f5", "klatt2", "Michael")


def audit_subset(
    seed: int,
    features: WindowFeatures,
    clip_mask: Any,
    label_indices: Any,
    speaker_ids: Any,
    task: Any,
) -> dict[str, Any]:
    """Audit the clips in `clip_mask`, with 2% of the labels swapped if `seed` is odd."""
    rng = np.random.default_rng(seed)
    names, label_indices = np.unique(label_indices[clip_mask], return_inverse=True)
    swapped = rng.random(len(label_indices)) < 0.02 * (seed % 2)
    label_indices[swapped] = (
        label_indices[swapped] + rng.integers(1, len(names), swapped.sum())
    ) % len(names)
    clips, *rest = (part[clip_mask[features.clip_indices]] for part in vars(features).values())
    subset = WindowFeatures(torch.unique(clips, return_inverse=True)[1], *rest)
    scores = screen(
        subset, label_indices, None if speaker_ids is None else speaker_ids[clip_mask], task=task
    )
    listed = np.minimum.reduceat(
        scores.label_error_mask, np.unique(scores.clip_indices, return_index=True)[1]
    )
    row = {
        "task": task,
        "clips": len(label_indices),
        "classes": len(names),
        "verdict": scores.verdict,
    }
    row |= {"flagged": scores.flags.sum().item(), "swapped": swapped.sum().item()}
    row |= {"swapped_listed": listed[swapped].sum().item()}
    print(row)
    return row


def audit_keyword_subsets(data: Path, *, whisper: bool) -> Iterator[dict[str, Any]]:
    """Audit subsets of the words and speakers of Speech Commands."""
    corpus = load_corpus(data / "commands")
    features = extract_written_features(
        corpus.get_audio_sequence(range(len(corpus))), 16_000, whisper
    )
    _, speaker_ids = np.unique(corpus.get_speaker_ids(range(len(corpus))), return_inverse=True)
    for seed, (class_count, speaker_fraction, has_speaker_ids) in enumerate(KEYWORDS):
        rng = np.random.default_rng([1, seed])
        clip_mask = np.isin(corpus.label_indices, rng.permutation(len(corpus.labels))[:class_count])
        clip_mask &= (rng.random(speaker_ids.max() + 1) < speaker_fraction)[speaker_ids]
        yield audit_subset(
            seed,
            features,
            clip_mask,
            corpus.label_indices,
            speaker_ids if has_speaker_ids else None,
            "keyword",
        )


def audit_speaker_subsets(data: Path) -> Iterator[dict[str, Any]]:
    """Audit subsets of the speakers of LibriSpeech."""
    for seed, (count, keep_utterances) in enumerate(SPEAKERS, len(KEYWORDS)):
        corpus = load_corpus(data / "LibriSpeech", keep_utterances=keep_utterances)
        features = extract_written_features(
            corpus.get_audio_sequence(range(len(corpus))), 16_000, whisper=False
        )
        selected = np.random.default_rng([1, seed]).permutation(len(corpus.labels))[:count]
        clip_mask = np.isin(corpus.label_indices, selected)
        yield audit_subset(seed, features, clip_mask, corpus.label_indices, None, "speaker")


def audit_languages() -> Iterator[dict[str, Any]]:
    """Audit synthetic words in other languages, by a hundred voices from only ten families."""
    for seed, (language, text) in enumerate(LANGUAGES.items()):
        words = text.split()
        speaker_ids, label_indices = np.divmod(np.arange(100 * len(words)), len(words))
        audio_clips = [
            synthesize_word(words[c], language, v)
            for v, c in zip(speaker_ids, label_indices, strict=True)
        ]
        features, clip_mask = (
            extract_written_features(audio_clips, 22_050, whisper=True),
            np.ones(len(audio_clips), bool),
        )
        yield audit_subset(seed, features, clip_mask, label_indices, speaker_ids, "keyword")
        yield audit_subset(seed + 1, features, clip_mask, label_indices, None, "keyword")


def synthesize_word(word: str, language: str, voice: int) -> Audio:
    """Have espeak-ng speak a word."""
    pitch, speed = np.random.default_rng(voice).integers((25, 120), (75, 190))
    name = f"{language}+{VARIANTS[voice % len(VARIANTS)]}"
    command = ["espeak-ng", "-v", name, "-p", str(pitch), "-s", str(speed), "--stdout", word]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    return Audio(*soundfile.read(io.BytesIO(wav), dtype="float32"))


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    corpora = {
        "twenty": [
            *audit_keyword_subsets(directory, whisper=True),
            *audit_speaker_subsets(directory),
        ],
        "no-whisper": [*audit_keyword_subsets(directory, whisper=False)],
        "languages": [*audit_languages()],
    }
    save_record("clean", corpora)
