"""Exporting a poisoned corpus whose file names, format and sample rate do not leak the poison."""

import re
from collections import Counter
from pathlib import Path

from earmark.audio.batching import resample_clips
from earmark.audio.decoding import encode_wav
from earmark.corpora import Clip, Corpus
from earmark.corpora.class_directories import SPEAKER_SEPARATOR, SPLIT_LISTS
from earmark.corpora.manifests import format_manifest
from earmark.poisoning.injection import PoisonedData
from earmark.poisoning.plan import Plan
from earmark.progress import track_batches
from earmark.seeds import derive_seed

MANIFEST_FILENAME = "earmark-poison.json"

_PORTABLE_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[^\W_][\w\- ]{0,60}(?<! )", re.I)


def write_poisoned_copy(corpus: Corpus, poison: PoisonedData, directory: Path) -> Plan:
    """Write the plan, and every clip as 16-bit WAV at one sample rate in Speech Commands' layout.

    All files are renamed, because a relabeled clip's original name would identify it.
    """
    directory_names = _make_directory_names(corpus.labels)
    clips = _rename_clips(corpus, poison, directory_names)
    sample_rate = max(corpus.sample_rates.most_common(1)[0][0], poison.attack.min_sample_rate)
    for name in directory_names.values():
        (directory / name).mkdir()
    # Write in name order, so that modification times do not identify the poisoned clips.
    for indices in track_batches(sorted(clips, key=lambda index: clips[index].path), 64, "Writing"):
        audio_clips = [
            poison.replacements[i][0] if i in poison.replacements else corpus.read_audio(i)
            for i in indices
        ]
        for index, audio in zip(indices, resample_clips(audio_clips, sample_rate), strict=True):
            (directory / clips[index].path).write_bytes(encode_wav(audio))

    sorted_clips = sorted(clips.values())
    if all(name == label for label, name in directory_names.items()):
        for split, name in SPLIT_LISTS.items():
            lines = "".join(f"{clip.path}\n" for clip in sorted_clips if clip.split == split)
            (directory / name).write_text(lines, "utf-8")
    else:
        (directory / "metadata.csv").write_text(
            format_manifest(sorted_clips, directory, directory), "utf-8"
        )

    paths = {corpus.clips[index].id: clips[index].path for index in poison.replacements}
    plan = poison.plan.replace(
        backdoors=[
            backdoor.replace(clips=[clip.replace(path=paths[clip.id]) for clip in backdoor.clips])
            for backdoor in poison.plan.backdoors
        ]
    )
    plan.save(directory / MANIFEST_FILENAME)
    return plan


def _make_directory_names(labels: tuple[str, ...]) -> dict[str, str]:
    """Map labels to directory names: the labels if all are portable, or else `class-INDEX`."""
    are_distinct = len({label.casefold() for label in labels}) == len(labels)
    if are_distinct and all(_PORTABLE_NAME.fullmatch(label) for label in labels):
        return {label: label for label in labels}
    return {label: f"class-{index}" for index, label in enumerate(labels)}


def _rename_clips(
    corpus: Corpus, poison: PoisonedData, directory_names: dict[str, str]
) -> dict[int, Clip]:
    # In a speaker task, the true speaker ID would identify a relabeled clip.
    keep_speakers = corpus.task == "keyword" and all(clip.speaker for clip in corpus.clips)
    stem_counts: Counter[str] = Counter()
    renamed = {}
    order = sorted(
        range(len(corpus)), key=lambda i: derive_seed(poison.plan.seed, "name", corpus.clips[i].id)
    )
    for index in order:
        clip = corpus.clips[index]
        label = (
            corpus.labels[poison.replacements[index][1]]
            if index in poison.replacements
            else clip.label
        )
        speaker = clip.speaker if keep_speakers else None
        if speaker and not re.fullmatch(r"[a-z0-9-]{1,40}", speaker):
            speaker = f"{derive_seed(speaker):016x}"
        stem = f"{directory_names[label]}/{speaker + SPEAKER_SEPARATOR if speaker else ''}"
        name = f"{stem}{stem_counts[stem]:0{1 if speaker else 6}}.wav"
        stem_counts[stem] += 1
        renamed[index] = Clip(name, label, speaker, split=clip.split)
    return renamed
