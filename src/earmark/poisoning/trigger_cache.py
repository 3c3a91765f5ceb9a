"""A cache of triggered audio, shared by runs that apply the same trigger to the same clips."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from earmark.audio.decoding import Audio
from earmark.cache import compute_content_key, get_class_key, get_or_build, is_builtin_class
from earmark.devices import describe_hardware
from earmark.poisoning.plan import serialize_state
from earmark.triggers import Trigger


def compute_trigger_key(trigger: Trigger, test_input: Audio, device: torch.device) -> str | None:
    """Hash everything that determines the trigger's output; None if its source is unavailable.

    A user's trigger is also applied to `test_input`, to detect changes in files that it reads.
    """
    if (class_key := get_class_key(type(trigger))) is None:
        return None
    test_output = b""
    if not is_builtin_class(type(trigger)):
        test_output = trigger.apply_to_audio([test_input], [0], device)[0].samples.tobytes()
    environment = torch.__version__, describe_hardware(device)
    return compute_content_key(
        class_key, trigger, serialize_state(trigger), test_output, environment
    )


def get_or_build_triggered_audio(
    key: str, generate_audio: Callable[[], Sequence[Audio]]
) -> list[Audio]:
    """Return the unquantized output of `generate_audio`, calling it only if `key` is not cached."""

    def write_entry(directory: Path) -> None:
        audio_clips = generate_audio()
        np.save(directory / "index.npy", [(len(a.samples), a.sample_rate) for a in audio_clips])
        np.save(directory / "samples.npy", np.concatenate([audio.samples for audio in audio_clips]))

    def read_entry(directory: Path) -> list[Audio]:
        lengths, sample_rates = np.load(directory / "index.npy").T
        waveforms = np.split(np.load(directory / "samples.npy"), lengths.cumsum()[:-1])
        return [*map(Audio, waveforms, sample_rates.tolist())]

    return get_or_build("poison", key, write_entry, read_entry)
