import hashlib
import io
import re
import stat
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import earmark
from earmark.corpora import fetching
from earmark.corpora.fetching import SOURCES, CorpusSource
from earmark.errors import EarmarkError

FILES = {"./yes/a.wav": b"one", "./no/b.wav": b"two" * 1000}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        if self.server.content is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", len(self.server.content) + self.server.missing_bytes)
        self.end_headers()
        self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """A server on the loopback address, which replaces every real address for the test."""
    monkeypatch.setattr(fetching, "SOURCES", {})
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:

        def publish(content, suffix=".tar.gz"):
            url = f"http://127.0.0.1:{server.server_port}/tiny{suffix}"
            digest = hashlib.sha256(content).hexdigest()
            fetching.SOURCES["tiny"] = CorpusSource(url, digest, "Tiny, by Ada")
            server.content = content

        server.publish, server.requests, server.missing_bytes = publish, 0, 0
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


def build_tar(files, link=None):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
        if link:
            member = tarfile.TarInfo("link")
            member.type, member.linkname = tarfile.SYMTYPE, link
            tar.addfile(member)
    return buffer.getvalue()


def build_zip(files, link=None):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
        if link:
            member = zipfile.ZipInfo("link")
            member.external_attr = stat.S_IFLNK << 16
            archive.writestr(member, link)
    return buffer.getvalue()


def read_files(directory):
    files = (file for file in directory.rglob("*") if file.is_file())
    return {f"./{file.relative_to(directory).as_posix()}": file.read_bytes() for file in files}


for_each_archive_format = pytest.mark.parametrize(
    ("pack", "suffix"), [(build_tar, ".tar.gz"), (build_zip, ".zip")]
)


@for_each_archive_format
def test_fetch_extracts_corpus_and_prints_attribution(server, cli, tmp_path, pack, suffix):
    server.publish(pack(FILES), suffix)
    result = cli("fetch", "tiny")
    assert read_files(tmp_path / "tiny") == FILES
    assert "2 files" in result.stdout
    assert "Tiny, by Ada. Licence: CC BY 4.0." in result.stdout


def test_fetch_verifies_local_archive_without_download(server, cli, tmp_path):
    server.publish(build_tar(FILES))
    (copy := tmp_path / "renamed").write_bytes(server.content)
    assert cli("fetch", "tiny", "--archive", copy, "--out", "a", "--json").json["files"] == 2
    assert read_files(tmp_path / "a") == FILES
    assert copy.read_bytes() == server.content
    copy.write_bytes(build_tar({"other": b""}))
    with pytest.raises(EarmarkError, match=r"not the official tiny\.tar\.gz"):
        earmark.fetch("tiny", archive=copy)
    with pytest.raises(EarmarkError, match="no file at"):
        earmark.fetch("tiny", archive="missing")
    assert server.requests == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"content": build_tar({"other": b""})}, "its SHA-256 is"),
        ({"missing_bytes": 5000}, "closed with 5,000 bytes missing"),
        ({"content": None}, "404"),
    ],
)
def test_failed_download_raises_and_leaves_no_files(server, tmp_path, fault, message):
    server.publish(build_tar(FILES))
    vars(server).update(fault)
    with pytest.raises(EarmarkError, match=f"{message}.*--archive"):
        earmark.fetch("tiny")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stage", ["Downloading", "Checking", "Unpacking"])
def test_interrupted_fetch_leaves_no_files(server, tmp_path, monkeypatch, stage):
    def interrupt_at_stage(items, description, total=None):
        for item in items:
            yield item
            if description == stage:
                raise KeyboardInterrupt

    server.publish(build_tar(FILES))
    monkeypatch.setattr(fetching, "track_progress", interrupt_at_stage)
    with pytest.raises(KeyboardInterrupt):
        earmark.fetch("tiny")
    assert not list(tmp_path.iterdir())


@for_each_archive_format
@pytest.mark.parametrize("name", ["../../outside", "a\\..\\..\\outside", "{tmp}/outside", None])
def test_fetch_rejects_path_traversal_and_links(server, tmp_path, pack, suffix, name):
    content = pack({**FILES, name.format(tmp=tmp_path): b""}) if name else pack(FILES, link="..")
    server.publish(content, suffix)
    with pytest.raises(EarmarkError, match="outside the output directory"):
        earmark.fetch("tiny")
    assert not list(tmp_path.iterdir())


def test_fetch_rejects_non_empty_directory_before_download(server, tmp_path):
    server.publish(build_tar(FILES))
    (tmp_path / "mine").write_text("kept")
    with pytest.raises(EarmarkError, match="already holds"):
        earmark.fetch("tiny", out=tmp_path)
    assert server.requests == 0


def test_fetch_rejects_voxceleb_and_unknown_names(server, cli):
    server.publish(b"")
    assert "iden_split.txt" in cli("fetch", "VoxCeleb1").stderr
    result = cli("fetch", "tinny")
    assert (result.exit_code, "Did you mean 'tiny'" in result.stderr) == (2, True)


def test_official_sources_have_distinct_checksums():
    hashes = {source.sha256 for source in SOURCES.values()}
    assert len(hashes) == len(SOURCES)
    assert all(re.fullmatch("[0-9a-f]{64}", digest) for digest in hashes)


def test_fetch_extracts_bundled_corpus_offline(server, tmp_path):
    fetch_result = earmark.fetch("demo-words", out="words")
    assert (fetch_result.files, server.requests) == (1365, 0)
    assert "Synthetic" in fetch_result.credit
    assert len(list(tmp_path.glob("words/*/*.ogg"))) == 1363
