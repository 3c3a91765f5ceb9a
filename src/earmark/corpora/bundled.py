"""The synthetic speech that ships with Earmark."""

import tarfile
from pathlib import Path

from earmark.cache import PINNED_KIND, compute_content_key, get_or_build

CORPUS_NAMES = ("demo-words", "demo-voices")
CREDIT = "Synthetic speech, made with Kokoro-82M v1.0 by hexgrad"
LICENSE = "Apache-2.0"


def unpack_demo_words() -> Path:
    """Return a corpus directory of ten words by synthetic speakers, in Speech Commands' layout."""
    return _unpack_corpus("demo-words")


def unpack_demo_voices() -> Path:
    """Return a corpus directory of sentences, with a subdirectory for each synthetic speaker."""
    return _unpack_corpus("demo-voices")


def get_archive_path(name: str) -> Path:
    """Return the archive path for one of `CORPUS_NAMES`."""
    return Path(__file__).parents[1] / "data" / f"{name}.tar.xz"


def _unpack_corpus(name: str) -> Path:
    archive = get_archive_path(name)

    def extract_archive(directory: Path) -> None:
        with tarfile.open(archive) as tar:
            tar.extractall(directory / name, filter="data")

    return get_or_build(
        PINNED_KIND,
        compute_content_key(archive.read_bytes()),
        extract_archive,
        lambda entry: entry / name,
    )
