from earmark.corpora import Clip, SkipKind, load_corpus, reading
from earmark.corpora.formats import CorpusFormat
from earmark.corpora.listing import Listing


def read_index_directory(contents):
    if not (names := contents.find_side_files(["clips.index"])):
        return None
    lines = (contents.root / names[0]).read_text().splitlines()
    clips = [Clip(*line.split()) for line in lines]
    return Listing(contents.root, "index", clips=clips, used_files=set(names))


def test_registered_format_is_read_and_unlisted_audio_is_reported(
    tmp_path, write_tone, monkeypatch
):
    index_format = CorpusFormat(read_directory=read_index_directory)
    monkeypatch.setattr(reading, "FORMATS", (*reading.FORMATS, index_format))
    for name in "a.wav", "b.wav":
        write_tone(tmp_path / name)
    (tmp_path / "clips.index").write_text("a.wav yes")
    corpus = load_corpus(tmp_path)
    assert (corpus.layout, corpus.labels) == ("index", ("yes",))
    assert [(item.path, item.kind) for item in corpus.skipped] == [("b.wav", SkipKind.UNLISTED)]
