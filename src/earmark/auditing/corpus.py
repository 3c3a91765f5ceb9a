"""Auditing a corpus: selecting its signals and trusted clips, then screening them."""

import numpy as np
import torch

from earmark.audio.decoding import Audio
from earmark.auditing.describing import extract_features
from earmark.auditing.detection import MIN_CLASS_CLIPS
from earmark.auditing.findings import CorpusAudit
from earmark.auditing.screening import MIN_CLIPS, ClipScores, screen
from earmark.auditing.signals import ClipSignals
from earmark.corpora import Corpus
from earmark.errors import EarmarkError
from earmark.models.whisper import WhisperEncoder, WhisperUnavailableError, load_whisper_encoder
from earmark.progress import log_info
from earmark.records import OTHER_LABEL

_WITHOUT_WHISPER = "Words were classified by their spectra."


def audit_corpus(
    corpus: Corpus,
    trusted: Corpus | None,
    *,
    whisper: bool,
    device: torch.device,
    merged_classes: bool = False,
) -> CorpusAudit:
    """Audit every signal of every clip of a corpus, whatever its split.

    Args:
        corpus: The corpus to audit.
        trusted: Clips that are known to be clean. They may be some of the corpus's own.
        whisper: Whether to use Whisper if it is available. The speaker task never uses it.
        device: The device for feature extraction.
        merged_classes: Whether `--wake-word` merged the other classes into one.
    """
    signals = ClipSignals(corpus)
    entries, is_trusted = _append_trusted_clips(signals, trusted)
    if len(corpus.labels) > 1 and np.bincount(corpus.label_indices).max() < MIN_CLASS_CLIPS:
        return _build_unsearched_audit(signals, is_trusted[: len(corpus)])

    encoder, skipped = _load_encoder(corpus, whisper=whisper)
    if merged_classes:
        skipped.append(
            f"The tables and the cleaned manifest give the merged classes as {OTHER_LABEL}."
        )

    def read_signals(index: int) -> list[Audio]:
        source, clip_index = entries[index]
        if index < len(corpus):
            return signals.read_signals(clip_index)
        if source.clips[clip_index].channel is None:
            return source.read_channel_signals(clip_index)
        return [source.read_audio(clip_index)]  # the file's other channels are not trusted

    log_info(f"Auditing {len(corpus):,} clips in {len(corpus.labels):,} classes")
    features, signal_indices = extract_features(len(entries), read_signals, encoder, device)
    clips = [source.clips[index] for source, index in entries]
    label_indices = {label: index for index, label in enumerate(corpus.labels)}
    classes, speakers = [label_indices[c.label] for c in clips], [c.speaker for c in clips]
    clip_scores = screen(
        features, classes, speakers, task=corpus.task, trusted=np.array(is_trusted)
    )
    if clip_scores.agreement is not None and not clip_scores.label_errors_checked:
        skipped.append("Label errors are not listed: the reference classifier is too inaccurate.")
    return CorpusAudit(
        signals,
        clip_scores,
        features.times_s.numpy(),
        signal_indices.numpy(),
        is_trusted,
        whisper=encoder is not None,
        skipped=tuple(skipped),
    )


def _load_encoder(corpus: Corpus, *, whisper: bool) -> tuple[WhisperEncoder | None, list[str]]:
    """Return Whisper's encoder if `corpus` needs it, and a message if it is not used."""
    if corpus.task != "keyword" or len(corpus) < MIN_CLIPS:
        return None, []
    if not whisper:
        return None, [f"Whisper was turned off. {_WITHOUT_WHISPER}"]
    try:
        return load_whisper_encoder(), []
    except WhisperUnavailableError as error:
        log_info(f"{error} Going on without it.")
        return None, [f"Whisper was skipped: {error} {_WITHOUT_WHISPER}"]


def _build_unsearched_audit(signals: ClipSignals, is_trusted: list[bool]) -> CorpusAudit:
    """Return the audit of a corpus whose classes are all too small, without extracting features."""
    corpus = signals.corpus
    reason = f"No class has the {MIN_CLASS_CLIPS} clips that a search needs."
    if corpus.task == "keyword" and 2 * len(corpus.labels) > len(corpus) >= MIN_CLASS_CLIPS:
        reason += (
            f" With {len(corpus.labels):,} labels for {len(corpus):,} clips, they look like "
            "transcripts. The audit needs keywords, or speakers with --task speaker."
        )
    cause, zeros = f"it has fewer than {MIN_CLASS_CLIPS} clips", np.zeros(len(corpus), np.int64)
    scores = ClipScores.from_unsearched(np.arange(len(corpus)), corpus.label_indices, reason, cause)
    times_s = np.stack([zeros, corpus.durations_s], 1)
    return CorpusAudit(signals, scores, times_s, zeros, is_trusted, whisper=False, skipped=())


def _append_trusted_clips(
    signals: ClipSignals, trusted: Corpus | None
) -> tuple[list[tuple[Corpus, int]], list[bool]]:
    """Return `(corpus, index)` for the audited and then the other trusted clips, and a trust mask.

    An audited clip is trusted only if a trusted clip covers all of its signals. Trust in one
    channel does not extend to the file's other channels, nor to a second microphone.
    """
    corpus = signals.corpus
    entries = [(corpus, index) for index in range(len(corpus))]
    if trusted is None:
        return entries, [False] * len(entries)

    def get_key(source: Corpus, index: int) -> tuple[object, ...]:
        clip = source.clips[index]
        return (source.root / clip.path).resolve(), clip.label, clip.start_s, clip.end_s

    labels, trusted_signals = set(corpus.labels), ClipSignals(trusted)
    indices = [index for index, clip in enumerate(trusted.clips) if clip.label in labels]
    if not indices:
        raise EarmarkError(
            f"The trusted clips have none of the corpus's labels ({', '.join(corpus.labels[:10])})."
        )
    indices_by_key = {
        (get_key(trusted, index), trusted_signals.has_second_microphone(index)): index
        for index in indices
        if trusted.clips[index].channel is None or trusted.channel_signal_counts[index] == 1
    }
    matches = [
        indices_by_key.get((get_key(corpus, index), signals.has_second_microphone(index)))
        for index in range(len(corpus))
    ]
    matched = set(matches)
    external = [(trusted, index) for index in indices if index not in matched]
    return entries + external, [match is not None for match in matches] + [True] * len(external)
