"""Train, validation and test splits, grouped by speaker, recording or file."""

from collections import Counter
from collections.abc import Callable, Sequence

from earmark.audio.indexing import group_indices
from earmark.corpora.listing import Clip, Split
from earmark.errors import EarmarkError
from earmark.options import SplitRule, Task
from earmark.seeds import derive_seed

_HELD_OUT_FRACTION = 0.1
_MIN_SPEAKERS = 3


def assign_splits(
    clips: list[Clip], rule: SplitRule, task: Task, seed: int
) -> tuple[list[Clip], list[str]]:
    """Assign a split to every clip, and return the clips with notes that describe the method.

    `auto` keeps the corpus's own split. Without one, it groups by speaker for keywords, by
    recording for speaker identification, and by file if the corpus names neither.
    """
    split_counts = Counter(clip.split for clip in clips)
    if rule == "auto" and (task == "keyword" or _all_classes_have_training_clips(clips)):
        train_count = split_counts["train"] + split_counts[None]
        if train_count and split_counts["test"]:
            assigned = [clip if clip.split else clip._replace(split="train") for clip in clips]
            notes = [f"Clips without a split are used for training: {split_counts[None]:,}."]
            return assigned, (notes if split_counts[None] else []) + _describe_speaker_overlap(
                assigned, task
            )
        if train_count and split_counts["validation"]:
            reassigned = [
                c._replace(split="test" if c.split == "validation" else "train") for c in clips
            ]
            note = "There is no test split, so the validation clips serve as one."
            return reassigned, [note, *_describe_speaker_overlap(reassigned, task)]
        if (
            split_counts["test"]
            and not train_count
            and all(c.path.lower().startswith("test") for c in clips)
        ):
            return clips, []

    speakers = {clip.speaker for clip in clips}
    if rule == "auto":
        if task == "keyword" and None not in speakers and len(speakers) >= _MIN_SPEAKERS:
            by_speaker = _split_by_group(clips, lambda clip: clip.speaker, seed)
            if _all_classes_have_training_clips(by_speaker):
                return by_speaker, [f"The clips were split by speaker, with split seed {seed}."]
        recordings = {clip.recording for clip in clips} - {None}
        has_several_recordings = len(recordings) > len({clip.label for clip in clips})
        rule = "recording" if task == "speaker" and has_several_recordings else "utterance"
    if rule == "speaker":
        if None in speakers or task == "speaker":
            raise EarmarkError("--split speaker needs a keyword corpus that names its speakers.")
        assigned = _split_by_group(clips, lambda clip: clip.speaker, seed)
        return assigned, [f"The clips were split by speaker, with split seed {seed}."]
    return _split_each_class(clips, rule, task, seed)


def _describe_speaker_overlap(clips: Sequence[Clip], task: Task) -> list[str]:
    """Return a note if a keyword corpus's own split has test speakers that are trained on."""
    test_speakers = {clip.speaker for clip in clips if clip.split == "test"} - {None}
    overlap = test_speakers & {clip.speaker for clip in clips if clip.split != "test"}
    if task == "speaker" or not overlap:
        return []
    return [
        f"{len(overlap):,} of the {len(test_speakers):,} test speakers also speak in training or "
        "validation clips, which flatters accuracy. --split speaker keeps them apart."
    ]


def _split_each_class(
    clips: list[Clip], rule: SplitRule, task: Task, seed: int
) -> tuple[list[Clip], list[str]]:
    # If each class consists of spans of a single file, a split by file would leave no test clips.
    """Split each class separately (a stratified group split)."""
    files, labels = {(clip.path, clip.label) for clip in clips}, {clip.label for clip in clips}
    is_split_by_clip = rule != "recording" and len(files) == len(labels) < len(clips)

    def get_group(clip: Clip) -> str:
        return (
            clip.id if is_split_by_clip else (rule == "recording" and clip.recording) or clip.path
        )

    assigned = list(clips)
    untested_class_count = 0
    for indices in group_indices(clip.label for clip in clips).values():
        class_clips = _split_by_group(
            [clips[index] for index in indices], get_group, seed, validation=rule != "random"
        )
        untested_class_count += all(clip.split == "train" for clip in class_clips)
        for index, clip in zip(indices, class_clips, strict=True):
            assigned[index] = clip
    default_method = "by clip" if is_split_by_clip else "by file"
    method = {"recording": "by recording", "random": "9:1 at random"}.get(rule, default_method)
    notes = [f"The clips were split {method}, with split seed {seed}."]
    if rule != "recording":
        overlap_unit = "speaker" if task == "keyword" else "recording"
        notes[0] += f" A {overlap_unit} can be on both sides, which flatters accuracy."
    if untested_class_count:
        class_noun, method_unit = (
            "speakers" if task == "speaker" else "classes",
            method.removeprefix("by "),
        )
        group_noun = method_unit if rule == "recording" else "file"
        notes.append(
            f"{untested_class_count} {class_noun} have only one {group_noun}, and are left "
            "out of the test."
        )
    return assigned, notes


def _split_by_group(
    clips: Sequence[Clip],
    get_group: Callable[[Clip], object],
    seed: int,
    *,
    validation: bool = True,
) -> list[Clip]:
    """Hold out `_HELD_OUT_FRACTION` of the groups, at least one, for test and for validation."""
    groups = sorted({get_group(clip) for clip in clips}, key=lambda name: derive_seed(seed, name))
    held_out_count = max(1, round(_HELD_OUT_FRACTION * len(groups)))
    splits: dict[object, Split] = {}
    if len(groups) > 1:
        splits |= dict.fromkeys(groups[:held_out_count], "test")
    if len(groups) > 2 and validation:
        splits |= dict.fromkeys(groups[held_out_count : 2 * held_out_count], "validation")
    return [clip._replace(split=splits.get(get_group(clip), "train")) for clip in clips]


def _all_classes_have_training_clips(clips: Sequence[Clip]) -> bool:
    """Return whether every class has a training clip. A keyword split read by speaker fails."""
    training_labels = {clip.label for clip in clips if clip.split in ("train", None)}
    return all(clip.label in training_labels for clip in clips)
