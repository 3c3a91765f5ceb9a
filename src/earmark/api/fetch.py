"""`earmark fetch`."""

from pathlib import Path

from earmark.corpora.fetching import FetchResult, fetch_corpus, get_source
from earmark.files import PathLike, open_output_directory


def fetch(
    name: str, *, out: PathLike | None = None, archive: PathLike | None = None
) -> FetchResult:
    """Download an official corpus, check its SHA-256 and unpack it atomically.

    Args:
        name: `speech-commands-v1`, `speech-commands-v2`, `librispeech` (dev-clean) or `vctk`; or
            `demo-words` or `demo-voices`, synthetic speech that needs no download.
        out: A new directory; by default `name` in the working directory.
        archive: A copy of the official archive, in place of a download.
    """
    source, out = get_source(name), Path(out or name)
    with open_output_directory(out, inputs=[archive]) as directory:
        file_count = fetch_corpus(directory, source, Path(archive) if archive else None)
    return FetchResult(
        name=name,
        out=out,
        files=file_count,
        sha256=source.sha256,
        credit=source.credit,
        licence=source.licence,
    )
