"""Pretrained models for stealth metrics: speech recognition and predicted mean opinion score."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch

from earmark.audio.batching import CPU, resample_clips
from earmark.audio.decoding import Audio
from earmark.devices import use_mixed_precision
from earmark.errors import EarmarkError, UsageError, format_unknown_name
from earmark.models.onnx_runtime import import_onnxruntime
from earmark.models.whisper import REPOSITORY, REVISION, SAMPLE_RATE, WhisperUnavailableError
from earmark.progress import track_batches, track_progress
from earmark.registry import Registry, check_range

_BATCH_SIZE = 8
_WHISPER_WINDOW_S = 30
_TOKENS_PER_S = 12  # enough for any script; bounds Whisper's repetition loops
_DNSMOS_SAMPLES = 144_160


@dataclass(frozen=True, kw_only=True)
class Whisper:
    """Transcribes clips with Whisper-tiny, to measure whether a trigger preserves the words.

    Attributes:
        clips: The number of test clips to sample.
        language: A code such as `en`. If None, it is detected once, from the clean clips.
    """

    clips: int = 100
    language: str | None = None

    def __post_init__(self) -> None:
        check_range(self, clips=(2, 1e6))

    def check_available(self) -> None:
        """Load the model, downloading it if necessary, or raise `EarmarkError`."""
        languages = _get_language_tokens()
        if self.language is not None and self.language not in languages:
            raise UsageError(format_unknown_name("language", self.language, sorted(languages)))

    @torch.no_grad()
    def detect_language(self, audio_clips: Sequence[Audio], device: torch.device = CPU) -> str:
        """Return `language` if it is set, or detect it in the concatenated `audio_clips`."""
        if self.language:
            return self.language
        concatenated = np.concatenate(
            [audio.samples for audio in resample_clips(audio_clips, SAMPLE_RATE)]
        )
        features = _extract_features([Audio(concatenated, SAMPLE_RATE)], device)
        token = _load_whisper()[1].to(device).detect_language(features).item()
        return next(code for code, token_id in _get_language_tokens().items() if token_id == token)

    @torch.no_grad()
    def transcribe(
        self, audio_clips: Sequence[Audio], language: str, device: torch.device = CPU
    ) -> list[str]:
        """Return the transcript of the first 30 s of each clip."""
        processor, model = _load_whisper()
        texts = []
        for batch in track_batches(audio_clips, _BATCH_SIZE, "Whisper"):
            duration_s = min(max(audio.duration_s for audio in batch), _WHISPER_WINDOW_S)
            features = _extract_features(batch, device)
            with use_mixed_precision(device):
                tokens = model.to(device).generate(
                    features,
                    language=language,
                    task="transcribe",
                    max_new_tokens=round(_TOKENS_PER_S * (1 + duration_s)),
                )
            texts += processor.batch_decode(tokens, skip_special_tokens=True)
        return [text.strip() for text in texts]


@dataclass(frozen=True, kw_only=True)
class DNSMOS:
    """Predicts the mean opinion score (MOS) for overall quality, from 1 to 5 (P.835).

    Attributes:
        clips: The number of test clips to sample.
    """

    clips: int = 40

    def __post_init__(self) -> None:
        check_range(self, clips=(2, 1e6))

    def check_available(self) -> None:
        """Raise `EarmarkError` if the model is not installed."""
        _import_dnsmos()

    def predict_mos(self, audio_clips: Sequence[Audio]) -> list[float]:
        """Return each clip's MOS. A short clip is repeated to the model's input length of 9 s."""
        dnsmos, scores = _import_dnsmos(), []
        for audio in track_progress(resample_clips(audio_clips, SAMPLE_RATE), "DNSMOS"):
            # The package would repeat it to as much as 18 s, and score it again at each second.
            samples = np.resize(audio.samples, max(len(audio.samples), _DNSMOS_SAMPLES))
            scores.append(float(dnsmos.run(samples.clip(-1, 1), SAMPLE_RATE)["ovrl_mos"]))
        return scores


StealthModel = Whisper | DNSMOS

STEALTH_MODELS = Registry[StealthModel](
    "judge",
    {
        "whisper": "earmark.models.stealth_models:Whisper",
        "dnsmos": "earmark.models.stealth_models:DNSMOS",
    },
)


@contextmanager
def _require_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise EarmarkError(
            f"The {name} judge needs {error.name or 'a package'}, which is not installed. "
            f"In Earmark's source directory, run: pip install '.[{name}]'"
        ) from None


def _import_dnsmos() -> ModuleType:
    with _require_extra("dnsmos"):
        import_onnxruntime()
        return import_module("speechmos.dnsmos")


@cache
def _load_whisper() -> tuple[Any, Any]:
    """Return the processor and the model. They are downloaded only if they are not cached."""
    with _require_extra("whisper"):
        transformers = import_module("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for is_local_only in True, False:
        try:
            processor = transformers.WhisperProcessor.from_pretrained(
                REPOSITORY, revision=REVISION, local_files_only=is_local_only
            )
            model = transformers.WhisperForConditionalGeneration.from_pretrained(
                REPOSITORY, revision=REVISION, local_files_only=is_local_only, use_safetensors=True
            )
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            cause = type(error).__name__
        else:
            return processor, model.eval()
    raise WhisperUnavailableError(
        f"The whisper judge could not load {REPOSITORY} ({cause}). It needs to reach "
        "huggingface.co once."
    )


def _get_language_tokens() -> dict[str, int]:
    tokens = _load_whisper()[1].generation_config.lang_to_id
    return {token.strip("<|>"): token_id for token, token_id in tokens.items()}


def _extract_features(audio_clips: Sequence[Audio], device: torch.device) -> torch.Tensor:
    """Return Whisper's input features for peak-normalized clips, so that gain has no effect."""
    samples = [
        s.samples / max(np.abs(s.samples).max(), 1e-4)
        for s in resample_clips(audio_clips, SAMPLE_RATE)
    ]
    extracted = _load_whisper()[0](samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
    return extracted.input_features.to(device)
