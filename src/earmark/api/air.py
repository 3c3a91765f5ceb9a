"""`earmark air`: over-the-air evaluation of a backdoor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from earmark.api.options import build_spec, check_options, list_material_paths
from earmark.audio.decoding import decode_audio
from earmark.corpora import DataSpec, load_corpus
from earmark.devices import resolve_device
from earmark.errors import UsageError
from earmark.evaluation.pretrained import (
    get_plan_data_options,
    list_plan_warnings,
    select_split_indices,
)
from earmark.files import PathLike, open_output_directory
from earmark.models.loading import AnyModel, ModelSpec, load_model
from earmark.options import DataOptions, MaterialOptions, ModelOptions, TargetOptions
from earmark.output_files import PLAYLIST_FILES
from earmark.over_the_air.playlist import (
    PLAYLIST_AUDIO_FILENAME,
    PlaylistExport,
    read_playlist,
    write_playlist,
)
from earmark.over_the_air.scoring import OverTheAirResult, align_recording, score_recording
from earmark.poisoning.attack import AttackSpec, TriggerLike, make_attack


def air_export(
    data: PathLike,
    *,
    trigger: TriggerLike | Sequence[TriggerLike],
    out: PathLike,
    clips: int = 100,
    on: str = "test",
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> PlaylistExport:
    """Write a playlist of clean and triggered clips with sync marks, to play and record.

    Args:
        data: The corpus. It is read as a plan's own was; else give the model's options.
        trigger: A plan's path, a name, text such as `pbsm,semitones=7` or a `Trigger`; or several.
        out: The directory for `playlist.wav` and its key, `playlist.json`.
        clips: The number of clean clips, and of clips with each trigger.
        on: Which clips: `test`, `validation`, `train` or `all`.
        seed: Seeds the choice and order of the clips.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        overwrite: Whether an earlier playlist in `out` is replaced.
        options: `target`, `classes` and the command's other options, under the same names.
    """
    check_options(options, TargetOptions, MaterialOptions, DataOptions)
    attack = make_attack(trigger, build_spec(options, AttackSpec))
    torch_device = resolve_device(device)
    if clips < 1 or not attack.backdoors:
        raise UsageError("A playlist needs a --trigger, and --clips of 1 or more.")
    inputs = [data, *list_material_paths(options)]
    with open_output_directory(
        out, inputs=inputs, overwrite=overwrite, patterns=PLAYLIST_FILES
    ) as directory:
        user_options = {key: value for key, value in options.items() if value is not None}
        data_spec = build_spec(
            {**get_plan_data_options(attack.plan, data), **user_options}, DataSpec
        )
        corpus = load_corpus(data, data_spec)
        for _, target in attack.backdoors:
            if target is not None:
                corpus.get_label_index(target)
        indices, attack = select_split_indices(corpus, on), attack.fit_triggers(seed, torch_device)
        playlist = write_playlist(
            directory,
            corpus,
            data_spec,
            indices,
            attack,
            max_clip_count=clips,
            seed=seed,
            device=torch_device,
        )
    clean_count = sum(clip.backdoor is None for clip in playlist.clips)
    return PlaylistExport(
        playlist=Path(out) / PLAYLIST_AUDIO_FILENAME,
        seconds=playlist.seconds,
        untouched_clips=clean_count,
        triggered_clips=len(playlist.clips) - clean_count,
        notes=(*corpus.notes, *list_plan_warnings(attack.plan, corpus, data_spec)),
    )


def air_score(
    model: AnyModel,
    playlist: PathLike,
    recording: PathLike,
    *,
    clean_model: AnyModel | None = None,
    device: str = "auto",
    **options: Any,
) -> OverTheAirResult:
    """Align and cut a recording of a playlist, and measure a model on it and on the playlist.

    Args:
        model: A directory from `train` or `run`, an ONNX file, or a torch module.
        playlist: The directory from `air_export`.
        recording: An audio file of any format and rate that holds the whole playlist.
        clean_model: A model without the backdoor, as the control.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        options: How external models are read, as for `evaluate`. They apply to both.
    """
    check_options(options, ModelOptions)
    spec, torch_device = build_spec(options, ModelSpec), resolve_device(device)
    classifier, stored_options = load_model(model, spec)
    control = (
        None if clean_model is None else load_model(clean_model, spec).classifier.to(torch_device)
    )
    key, audio = read_playlist(Path(playlist))
    segmented_recording = align_recording(key, audio, decode_audio(Path(recording)))

    model_data, notes = DataSpec.from_options(**stored_options), []
    if (model_data.split, model_data.split_seed) != (key.data.split, key.data.split_seed):
        notes.append(
            "The model's corpus was split in another way than the playlist's, so it may have been "
            "trained on these clips. Export with the same --split and --split-seed."
        )
    return score_recording(key, segmented_recording, classifier.to(torch_device), control, notes)
