import numpy as np

from earmark.audio.decoding import Audio
from earmark.reports.media import MAX_EXCERPT_S, select_excerpt
from earmark.reports.page import _TEMPLATES


def test_select_excerpt_returns_short_audio_unchanged():
    audio = Audio(np.ones(8_000, "f"), 8_000)
    assert select_excerpt(audio) == (audio, 0)


def test_player_embeds_only_the_loudest_seconds_of_a_long_recording():
    samples = np.zeros(600 * 8_000 - 2_000, "f")
    samples[-4_000:] = 0.5
    recording = Audio(samples, 8_000)
    excerpt, start_s = select_excerpt(recording)
    assert (start_s, excerpt.samples.sum()) == (600 - MAX_EXCERPT_S, 2_000)
    page = _TEMPLATES.from_string(
        '{% from "parts.html" import player %}{% call player(sound) %}{% endcall %}'
    ).render(sound=recording)
    assert len(page) < 300_000
    assert "592 to 600 of 600 s" in page
