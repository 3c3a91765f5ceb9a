import pytest
import torch
from safetensors.torch import load, save

from earmark.audio.f0 import track_f0
from earmark.errors import EarmarkError, UsageError
from earmark.registry import build_from_settings, get_settings
from earmark.triggers import Materials
from earmark.triggers.vsvc import VSVC
from earmark.voices.candidates import read_candidates
from earmark.voices.selection import select_voices

SAMPLE_RATE = 16_000


@pytest.fixture(scope="module")
def candidates():
    return read_candidates(None)


@pytest.fixture(scope="module")
def speech(candidates):
    return candidates[2].concatenate_utterances(SAMPLE_RATE)[None, : 2 * SAMPLE_RATE]


@pytest.fixture(scope="module")
def fitted():
    return VSVC().fit(Materials())


@pytest.mark.parametrize("rule", ["greedy", "random"])
def test_vsvc_assigns_selected_voices_and_distinct_control_voice(candidates, rule):
    triggers = [VSVC(rule=rule).fit(Materials(seed=4, index=i, count=3)) for i in range(3)]
    chosen = [voice.name for voice in select_voices(candidates, 3, rule=rule, seed=4).chosen]
    assert [trigger.voice for trigger in triggers] == chosen
    assert not {trigger.other_voice for trigger in triggers} & {*chosen, None}


def test_vsvc_restores_from_settings_and_state(fitted, speech, tmp_path):
    saved = VSVC(**get_settings(fitted), state=load(save(dict(fitted.state))))
    restored = saved.fit(Materials(voices=tmp_path / "gone"))
    assert torch.equal(restored(speech, SAMPLE_RATE), fitted(speech, SAMPLE_RATE))
    assert restored.controls().keys() == {"resynthesis", "other_voice"}


def test_vsvc_controls_keep_source_pitch_or_use_other_voice(fitted, speech):
    controls = fitted.controls()
    pitches = [
        track_f0(x, SAMPLE_RATE).median_hz
        for x in (speech, controls["resynthesis"](speech, SAMPLE_RATE))
    ]
    torch.testing.assert_close(*pitches, rtol=0.04, atol=0)
    other = build_from_settings(VSVC, {"voice": fitted.other_voice}).fit(Materials())
    assert torch.equal(controls["other_voice"](speech, SAMPLE_RATE), other(speech, SAMPLE_RATE))
    assert not torch.allclose(other(speech, SAMPLE_RATE), fitted(speech, SAMPLE_RATE), atol=0.01)


def test_vsvc_omits_other_voice_control_when_no_voice_remains(candidates):
    trigger = VSVC().fit(Materials(count=len(candidates)))
    assert trigger.other_voice is None
    assert list(trigger.controls()) == ["resynthesis"]


def test_vsvc_errors_explain_invalid_settings(candidates, speech):
    name = candidates[0].name
    with pytest.raises(EarmarkError, match="no voice yet"):
        VSVC()(speech, SAMPLE_RATE)
    with pytest.raises(EarmarkError, match="More voices were asked for"):
        VSVC().fit(Materials(count=len(candidates) + 1))
    with pytest.raises(UsageError, match=f"Unknown voice 'nobody'.*{name}"):
        VSVC(voice="nobody").fit(Materials())
    with pytest.raises(UsageError, match="is a backdoor's voice"):
        VSVC(voice=name, other_voice=name).fit(Materials())
    with pytest.raises(UsageError, match="Unknown rule"):
        VSVC(rule="farthest")
    with pytest.raises(UsageError, match="emphasis_db must be from 0"):
        VSVC(emphasis_db=-1)
