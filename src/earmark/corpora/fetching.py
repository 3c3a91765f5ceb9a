"""Download, verify and extract the official corpora."""

import hashlib
import http.client
import math
import stat
import tarfile
import urllib.request
import zipfile
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from earmark.corpora import bundled
from earmark.errors import EarmarkError, UsageError, format_unknown_name
from earmark.files import is_disk_full, make_partial_path
from earmark.progress import log_info, track_progress
from earmark.records import FrozenModel

_BLOCK_BYTES = 2**20
_TIMEOUT_S = 60
_MANUAL_DOWNLOAD_HINT = "If you can get the archive in another way, pass it as --archive."


class CorpusSource(NamedTuple):
    """A corpus archive's URL, checksum, attribution and license."""

    url: str
    sha256: str
    credit: str
    licence: str = "CC BY 4.0"
    bundled_archive: Path | None = None  # set if the archive is package data


SOURCES = {
    "speech-commands-v1": CorpusSource(
        "http://download.tensorflow.org/data/speech_commands_v0.01.tar.gz",
        "743935421bb51cccdb6bdd152e04c5c70274e935c82119ad7faeec31780d811d",
        "Speech Commands v0.01, by Pete Warden, Google",
    ),
    "speech-commands-v2": CorpusSource(
        "http://download.tensorflow.org/data/speech_commands_v0.02.tar.gz",
        "af14739ee7dc311471de98f5f9d2c9191b18aedfe957f4a6ff791c709868ff58",
        "Speech Commands v0.02, by Pete Warden, Google",
    ),
    "librispeech": CorpusSource(
        "http://www.openslr.org/resources/12/dev-clean.tar.gz",
        "76f87d090650617fca0cac8f88b9416e0ebf80350acb97b343a85fa903728ab3",
        "LibriSpeech dev-clean, by Panayotov, Chen, Povey and Khudanpur",
    ),
    "vctk": CorpusSource(
        "https://datashare.ed.ac.uk/bitstream/handle/10283/3443/VCTK-Corpus-0.92.zip",
        "f96258be9fdc2cbff6559541aae7ea4f59df3fcaf5cf963aae5ca647357e359c",
        "CSTR VCTK 0.92, by Yamagishi, Veaux and MacDonald, University of Edinburgh",
    ),
}


class FetchResult(FrozenModel):
    """A corpus extracted to `out`, with its file count, archive checksum and license."""

    name: str
    out: Path
    files: int
    sha256: str
    credit: str
    licence: str


def get_source(name: str) -> CorpusSource:
    """Return the source of the corpus `name`, or raise if it has no public one."""
    if name.lower().startswith("voxceleb"):
        raise EarmarkError(
            "VoxCeleb1 has no public URL: ask its authors, the Visual Geometry Group at Oxford. "
            "Earmark reads your copy as it is: put iden_split.txt beside its wav directory, and "
            "pass the directory that holds both as DATA."
        )
    if name in bundled.CORPUS_NAMES:
        archive = bundled.get_archive_path(name)
        return CorpusSource(
            archive.name, _compute_sha256(archive), bundled.CREDIT, bundled.LICENSE, archive
        )
    if name not in SOURCES:
        raise UsageError(format_unknown_name("corpus", name, [*SOURCES, *bundled.CORPUS_NAMES]))
    return SOURCES[name]


def fetch_corpus(directory: Path, source: CorpusSource, archive: Path | None) -> int:
    """Verify the archive's SHA-256, extract it into `directory`, and return the file count.

    Args:
        directory: A temporary directory, which also holds the download. The caller removes it on
            failure.
        source: The corpus.
        archive: A local copy of the archive, used in place of a download.
    """
    archive = archive or source.bundled_archive
    if archive and not archive.is_file():
        raise EarmarkError(f"There is no file at {archive.absolute()}.")
    file = archive or _download_file(source.url, make_partial_path(directory))
    if (actual_sha256 := _compute_sha256(file)) != source.sha256:
        raise EarmarkError(
            f"{archive or source.url} is not the official {source.url.rpartition('/')[2]}, so it "
            f"was not unpacked: its SHA-256 is {actual_sha256}, and should be {source.sha256}."
            + ("" if archive else f" {_MANUAL_DOWNLOAD_HINT}")
        )
    file_count = (_extract_zip if source.url.endswith(".zip") else _extract_tar)(file, directory)
    if not archive:
        file.unlink()
    return file_count


def _download_file(url: str, file: Path) -> Path:
    log_info(f"Downloading {url}")
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_S) as response, file.open("wb") as output:
            blocks = iter(lambda: response.read(_BLOCK_BYTES), b"")
            block_count = math.ceil(response.length / _BLOCK_BYTES) if response.length else None
            output.writelines(track_progress(blocks, "Downloading", block_count))
            if response.length:
                raise ConnectionError(
                    f"the connection closed with {response.length:,} bytes missing"
                )
    except (OSError, http.client.HTTPException) as error:
        if is_disk_full(error):
            raise
        raise EarmarkError(f"Cannot download {url}: {error}. {_MANUAL_DOWNLOAD_HINT}") from None
    return file


def _compute_sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        for _ in track_progress(range(0, file.stat().st_size, _BLOCK_BYTES), "Checking"):
            digest.update(stream.read(_BLOCK_BYTES))
    return digest.hexdigest()


def _extract_tar(file: Path, directory: Path) -> int:
    file_count = 0
    with tarfile.open(file) as tar:
        for member in track_progress(tar, "Unpacking"):
            _check_member(member.name, is_regular=member.isfile() or member.isdir())
            tar.extract(member, directory, filter="data")
            file_count += member.isfile()
    return file_count


def _extract_zip(file: Path, directory: Path) -> int:
    with zipfile.ZipFile(file) as archive:
        for member in track_progress(archive.infolist(), "Unpacking"):
            _check_member(member.filename, is_regular=not stat.S_ISLNK(member.external_attr >> 16))
            archive.extract(member, directory)
        return sum(not member.is_dir() for member in archive.infolist())


def _check_member(name: str, *, is_regular: bool) -> None:
    path = PureWindowsPath(name)  # parses both separators, and drive letters
    if not is_regular or path.anchor or ".." in path.parts:
        raise EarmarkError(
            f"The archive holds {name!r}, which is a link, a device or a path outside the output "
            "directory. Nothing was unpacked."
        )
