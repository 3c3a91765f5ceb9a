"""Check each clip's span and channel against the audio that its file decodes to."""

from earmark.corpora.listing import Clip, Listing, SkipKind
from earmark.corpora.store import AudioStore, open_store
from earmark.errors import EarmarkError

_ROUNDING_S = 0.05  # manifests round a file's duration


def drop_redundant_channels(listing: Listing) -> None:
    """Set `channel` to None where it equals the file's mono signal.

    `Clip.id` seeds the split and enters the digest, so naming a mono file's only channel must not
    change it. Only the files whose clips name a channel are decoded.
    """
    paths = dict.fromkeys(clip.path for clip in listing.clips if clip.channel is not None)
    if not paths:
        return
    store = open_store([listing.root.absolute() / path for path in paths])
    counts = dict(zip(paths, store.index[["signal_count", "channel_count"]].tolist(), strict=True))
    for index, clip in enumerate(listing.clips):
        if clip.channel is None:
            continue
        signal_count, channel_count = counts[clip.path]  # both are 0 for a damaged file
        if signal_count <= 1 and clip.channel < max(channel_count, 1):
            listing.clips[index] = clip._replace(channel=None)
            if clip.id in listing.file_duration_ids:
                listing.file_duration_ids.add(listing.clips[index].id)


def select_decodable_clips(
    listing: Listing,
    clips: list[Clip],
    file_indices: dict[str, int],
    store: AudioStore,
    max_s: float,
) -> list[Clip]:
    """Return the clips that hold audio of at most `max_s`, and record the rest in `listing`.

    Raises:
        EarmarkError: Most end times lie far past their files' ends, so their unit is not seconds.
    """
    valid_clips, clamped_ids, unit_errors = [], [], []
    truncated_paths: dict[str, None] = {}
    timed_clip_count = 0
    records = store.index[["length", "rate", "truncated"]].tolist()
    for clip in clips:
        if reason := store.failures.get(file_index := file_indices[clip.path]):
            listing.mark_unusable(clip, reason, SkipKind.DAMAGED)
            continue
        file_length, sample_rate, is_truncated = records[file_index]
        file_duration_s = file_length / sample_rate
        if (
            clip.id in listing.file_duration_ids
            and (clip.end_s or 0) > file_duration_s - _ROUNDING_S
        ):
            clip = clip._replace(end_s=None)
        end_s = file_duration_s if clip.end_s is None else clip.end_s
        sample_count = min(file_length, round(end_s * sample_rate)) - round(
            clip.start_s * sample_rate
        )
        has_time = clip.end_s is not None or clip.start_s > 0
        timed_clip_count += has_time
        if (latest_s := max(clip.start_s, end_s)) > 2 * file_duration_s + 1:
            unit_errors.append(
                f"{clip.path} lasts {file_duration_s:g} s, but has the time {latest_s:g}"
            )
            reason = "its span lies far past the file's end; times are read as seconds"
            listing.mark_unusable(clip, reason, SkipKind.DAMAGED)
        elif sample_count <= 0:
            listing.mark_unusable(clip, "its start and end enclose no samples", SkipKind.DAMAGED)
        elif not store.has_channel(file_index, clip.channel):
            listing.mark_unusable(clip, f"the file has no channel {clip.channel}", SkipKind.DAMAGED)
        elif sample_count > max_s * sample_rate:
            limit = f"the limit of {max_s / 60:g} minutes for a keyword's clip"
            reason = f"longer than {limit}; give its start and end in a manifest"
            listing.mark_unusable(clip, reason, SkipKind.TOO_LONG)
        else:
            valid_clips.append(clip)
            if end_s > file_duration_s + _ROUNDING_S:
                clamped_ids.append(clip.id)
            if is_truncated:
                truncated_paths[clip.path] = None
    if 2 * len(unit_errors) > timed_clip_count:
        raise EarmarkError(
            f"{listing.time_source}: {len(unit_errors):,} of {timed_clip_count:,} spans lie far "
            f"past their files' ends when read as seconds: {unit_errors[0]}. If the unit is "
            "milliseconds, name the columns start_ms and end_ms. If it is samples, as in "
            "SpeechBrain, divide by the sample rate. If the files are already cut, drop the times."
        )
    for names, problem in (
        (clamped_ids, "Clips that end past their file's end, and are cut there"),
        (
            [*truncated_paths],
            "Truncated files, shorter than their header says, and read as far as they go",
        ),
    ):
        if names:
            listing.notes.append(f"{problem}: {len(names):,}, such as {', '.join(names[:5])}.")
    # Dropping a rounded duration or a redundant channel can make two entries the same clip.
    clips_by_id: dict[str, Clip] = {}
    for clip in valid_clips:
        if clips_by_id.setdefault(clip.id, clip) != clip:
            raise EarmarkError(f"{listing.time_source}: {clip.id} has two labels or splits.")
    return [*clips_by_id.values()]
