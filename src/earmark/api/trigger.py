"""`earmark trigger`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from earmark.api.options import build_spec, check_options, list_material_paths
from earmark.audio.decoding import Audio, DecodeError, decode_audio, encode_wav
from earmark.audio.indexing import group_indices
from earmark.corpora import SkipKind, SkippedItem
from earmark.corpora.discovery import discover_files
from earmark.corpora.loading import MAX_CLIP_S
from earmark.devices import get_batch_size, resolve_device
from earmark.errors import EarmarkError, UsageError
from earmark.files import PathLike, check_output_file, open_output_directory, write_atomically
from earmark.options import MaterialOptions
from earmark.poisoning.attack import AttackSpec, TriggerLike, make_single_trigger_attack
from earmark.poisoning.injection import is_clipped
from earmark.poisoning.plan import TriggerSpec
from earmark.poisoning.results import TriggerResult
from earmark.progress import track_progress
from earmark.seeds import derive_seed
from earmark.threads import map_threaded
from earmark.triggers import Trigger

MAX_TRIGGER_SAMPLES = 2**24  # a trigger works on a whole file at once

_MAX_DECODERS = 4  # each holds decoded files in memory


def trigger(
    source: PathLike,
    out: PathLike,
    *,
    trigger: TriggerLike,
    test_form: bool = False,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> TriggerResult:
    """Apply a trigger to a file, or to every audio file under a directory. Labels are ignored.

    Args:
        source: An audio file, or a directory.
        out: A `.wav` file; or a new directory, which gets the same relative names with `.wav`. The
            audio is mono and 16-bit, at its own length and rate unless the trigger needs more.
        trigger: A name, text such as `pbsm,semitones=7`, a `Trigger` or a plan's path.
        test_form: Use the form that goes on test clips, for a trigger that has two.
        seed: Seeds a stochastic trigger.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        overwrite: Whether an existing file `out` is replaced.
        options: `voices` and the command's other options, under the same names.
    """
    check_options(options, MaterialOptions)
    source, out, torch_device = Path(source), Path(out), resolve_device(device)
    attack = make_single_trigger_attack(trigger, build_spec(options, AttackSpec))
    if not source.exists():
        raise EarmarkError(f"There is no file or directory at {source.absolute()}.")

    def fit_trigger() -> Trigger:
        fitted = attack.fit_triggers(seed, torch_device).backdoors[0].trigger
        return fitted.for_testing() if test_form else fitted

    if source.is_dir():
        with open_output_directory(
            out, inputs=[source, *list_material_paths(options)]
        ) as output_directory:
            clipping_flags, skipped = _trigger_directory(
                source, output_directory, fitted_trigger := fit_trigger(), seed, torch_device
            )
    else:
        if out.suffix.lower() != ".wav":
            raise UsageError(f"The output is WAV audio, so name it .wav, not {out.name}.")
        check_output_file(out, inputs=[source], overwrite=overwrite)
        fitted_trigger = fit_trigger()
        (audio,) = fitted_trigger.apply_to_audio(
            [_decode_within_limit(source, fitted_trigger)],
            [derive_seed(seed, source.name)],
            torch_device,
        )
        write_atomically(out, encode_wav(audio))
        clipping_flags, skipped = [is_clipped(audio)], []
    return TriggerResult(
        out=out,
        trigger=TriggerSpec.from_trigger(fitted_trigger),
        files=len(clipping_flags),
        clipped_share=sum(clipping_flags) / len(clipping_flags),
        skipped=tuple(sorted(skipped)),
    )


def _decode_within_limit(path: Path, fitted_trigger: Trigger) -> Audio:
    audio = decode_audio(path)
    sample_rate = max(
        audio.sample_rate, fitted_trigger.sample_rate or 0, fitted_trigger.min_sample_rate
    )
    if audio.duration_s > (max_duration_s := min(MAX_CLIP_S, MAX_TRIGGER_SAMPLES // sample_rate)):
        raise DecodeError(
            path,
            f"longer than the limit of {max_duration_s / 60:.3g} minutes for a trigger that works "
            f"at {sample_rate} Hz; cut it into shorter files",
        )
    return audio


def _batch_by_duration(
    clips: Iterable[tuple[str, Audio | None]], max_duration_s: float
) -> Iterator[dict[str, Audio]]:
    """Batch decoded clips by path. A batch ends with the clip that reaches `max_duration_s`."""
    batch, duration_s = {}, 0.0
    for path, audio in clips:
        if audio:
            batch[path] = audio
            if (duration_s := duration_s + audio.duration_s) >= max_duration_s:
                yield batch
                batch, duration_s = {}, 0.0
    if batch:
        yield batch


def _trigger_directory(
    source: Path, output_directory: Path, fitted_trigger: Trigger, seed: int, device: torch.device
) -> tuple[list[bool], list[SkippedItem]]:
    """Return whether each written file is clipped, and the skipped files."""
    paths, skipped = discover_files(source)
    for name, indices in group_indices(Path(path).with_suffix(".wav") for path in paths).items():
        if len(indices) > 1:
            raise EarmarkError(
                f"{paths[indices[0]]} and {paths[indices[1]]} would both become {name}."
            )

    def try_decode(path: str) -> Audio | None:
        try:
            return _decode_within_limit(source / path, fitted_trigger)
        except DecodeError as error:
            skipped.append(SkippedItem(path, error.reason, SkipKind.DAMAGED))
            return None

    clipping_flags = []
    decoded = map_threaded(
        try_decode, track_progress(paths, "Triggering"), min(torch.get_num_threads(), _MAX_DECODERS)
    )
    for clips in _batch_by_duration(zip(paths, decoded, strict=True), 4 * get_batch_size(device)):
        seeds = [derive_seed(seed, path) for path in clips]
        for path, audio in zip(
            clips, fitted_trigger.apply_to_audio([*clips.values()], seeds, device), strict=True
        ):
            output_path = (output_directory / path).with_suffix(".wav")
            if output_path.exists():  # as on Windows and macOS, after a.wav and A.flac
                raise EarmarkError(f"{path} and another file would get names that differ in case.")
            output_path.parent.mkdir(parents=True, exist_ok=True)
            output_path.write_bytes(encode_wav(audio))
            clipping_flags.append(is_clipped(audio))
    if not clipping_flags:
        example = f" {len(skipped)} skipped, such as {max(skipped)}." if skipped else ""
        raise EarmarkError(f"{source} holds no usable audio.{example}")
    return clipping_flags, skipped
