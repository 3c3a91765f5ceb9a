"""The files that a run reads besides its corpus: voices, sounds, plans, impulse responses."""

from pathlib import Path

from earmark.cache import compute_content_key
from earmark.corpora import DataSpec, SkipKind, load_corpus
from earmark.corpora.discovery import discover_files
from earmark.corpora.reading import read_listing
from earmark.errors import EarmarkError
from earmark.source_hash import hash_file

_IGNORED_SKIP_KINDS = (SkipKind.HIDDEN, SkipKind.HIDDEN_AUDIO)


def hash_input(key: str, path: str) -> str:
    """Hash the content that the setting `key` reads at `path`, independently of its location."""
    if key == "voices":  # the audio store caches the hashes of these many files
        return load_corpus(path, DataSpec(task="speaker"), keep_utterances=True).digest
    files = list_input_files(key, Path(path))
    return compute_content_key([(name, hash_file(file)) for name, file in files.items()])


def list_input_files(key: str, path: Path) -> dict[str, Path]:
    """List the files that the setting `key` reads at `path`, keyed relative to `path.parent`."""
    if path.is_dir():
        audio_paths, skipped = discover_files(path)
        names = [
            *audio_paths,
            *(item.path for item in skipped if item.kind not in _IGNORED_SKIP_KINDS),
        ]
        return {f"{path.name}/{name}": path / name for name in names if (path / name).is_file()}
    names = [path.name]
    if key == "voices":
        names += [clip.path for clip in read_listing(path).clips]
    if external_names := [
        name for name in names if Path(name).is_absolute() or ".." in Path(name).parts
    ]:
        raise EarmarkError(
            f"{path} names {external_names[0]}, which cannot be sent to another machine with "
            "it. Keep the audio below the manifest's directory, and name it by relative paths."
        )
    return {name: path.parent / name for name in names if (path.parent / name).is_file()}
