import json

import numpy as np
import pytest
import soundfile

from earmark.corpora import load_corpus
from earmark.corpora.manifests import format_manifest

LEFT, RIGHT = np.random.default_rng(0).integers(-4000, 4000, (2, 800)) / 2**14


@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        ([LEFT], [LEFT]),
        ([LEFT, LEFT, LEFT], [LEFT]),
        ([LEFT, RIGHT], [(LEFT + RIGHT) / 2, LEFT, RIGHT]),
        ([LEFT, RIGHT, RIGHT, LEFT], [(LEFT + RIGHT) / 2, LEFT, RIGHT]),
        ([LEFT, -LEFT], [LEFT, -LEFT]),
        ([LEFT, -LEFT / 2 - LEFT / 4], [LEFT, -LEFT * 0.75, LEFT / 8]),
    ],
)
def test_read_channel_signals_returns_each_distinct_signal(
    tmp_path, write_tone, channels, expected
):
    soundfile.write(tmp_path / "a.wav", np.stack(channels, 1), 8000, "FLOAT")
    write_tone(tmp_path / "b.wav")
    (tmp_path / "m.csv").write_text("path,label,start,end\na.wav,x,0.01,0.05\nb.wav,y,,\n")
    corpus = load_corpus(tmp_path / "m.csv")
    signals = [audio.samples for audio in corpus.read_channel_signals(0)]
    np.testing.assert_allclose(signals, np.array(expected)[:, 80:400], atol=1e-5)
    np.testing.assert_array_equal(signals[0], corpus.read_audio(0).samples)
    assert corpus.channel_signal_counts.tolist() == [len(expected), 1]
    expected_tone = soundfile.read(tmp_path / "b.wav")[0]
    np.testing.assert_array_equal(corpus.read_audio(1).samples, expected_tone)


@pytest.mark.parametrize("channel", ["0", "A"])
def test_kaldi_channel_of_mono_file_changes_no_digest(tmp_path, write_tone, channel):
    write_tone(tmp_path / "r.wav", seconds=10)
    (tmp_path / "wav.scp").write_text("r r.wav")
    (tmp_path / "text").write_text("".join(f"u{index} w{index % 2}\n" for index in range(10)))
    digests = set()
    for suffix in "", channel:
        lines = (f"u{index} r {index} {index + 1} {suffix}\n" for index in range(10))
        (tmp_path / "segments").write_text("".join(lines))
        digests.add(load_corpus(tmp_path).digest)
    assert len(digests) == 1


def test_missing_channel_of_mono_file_is_unusable(tmp_path, write_tone):
    write_tone(tmp_path / "a.wav")
    (tmp_path / "m.csv").write_text("path,label,channel_index\na.wav,x,0\na.wav,y,3\n")
    corpus = load_corpus(tmp_path / "m.csv")
    assert [clip.id for clip in corpus.clips] == ["a.wav"]
    assert [*map(str, corpus.unusable)] == ["a.wav#channel=3: the file has no channel 3"]


def test_lhotse_supervisions_on_two_channels_are_two_clips(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.stack([LEFT, RIGHT], 1), 8000, "FLOAT")
    source = {"type": "file", "channels": [0, 1], "source": "a.wav"}
    span = {"id": "s", "recording_id": "r", "start": 0, "duration": 0.1}
    cut = {
        "id": "c",
        "recording": {"id": "r", "sources": [source], "duration": 0.1},
        "supervisions": [
            {**span, "channel": 0, "text": "no"},
            {**span, "channel": 1, "text": "on"},
        ],
    }
    (tmp_path / "cuts.jsonl").write_text(json.dumps(cut))
    corpus = load_corpus(tmp_path)
    assert [clip.id for clip in corpus.clips] == ["a.wav#channel=0", "a.wav#channel=1"]
    np.testing.assert_array_equal(
        [audio.samples for audio in corpus.get_audio_sequence([0, 1])], [LEFT, RIGHT]
    )
    signals = [audio.samples for audio in corpus.read_channel_signals(1)]
    np.testing.assert_array_equal(signals, [RIGHT, (LEFT + RIGHT) / 2, LEFT])
    (tmp_path / "m.csv").write_text(format_manifest(corpus.clips, tmp_path, tmp_path))
    assert load_corpus(tmp_path / "m.csv").clips == corpus.clips
