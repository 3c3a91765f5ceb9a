"""Tests of the listening page and its scoring, with scripted responses."""

import base64
import io
import os
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import soundfile

import earmark
from earmark.corpora import load_corpus
from earmark.errors import EarmarkError, UsageError
from earmark.listening.generation import ListeningKey
from earmark.listening.scoring import ListenerResponses
from earmark.triggers import Pitch

AUDIO = re.compile(r"data:audio/wav;base64,([^\"]+)")


class WidebandPitch(Pitch):
    min_sample_rate = 44_100


def load_listening_test(directory):
    page = (directory / "test.html").read_text(encoding="utf-8")
    files = [base64.b64decode(text) for text in AUDIO.findall(page)]
    return ListeningKey.load(directory / "key.json"), page, files


def write_answers(directory, key, listener, answer):
    answers = [answer(clip.trigger) for clip in key.clips]
    ListenerResponses(test=key.test, listener=listener, answers=answers).save(
        directory / f"{listener}.json"
    )
    return directory / f"{listener}.json"


@pytest.fixture(scope="module")
def natural(words, tmp_path_factory):
    out = tmp_path_factory.mktemp("natural")
    earmark.listen_make(words, trigger=["pbsm", "pitch", "pitch,semitones=2"], out=out)
    return out


@pytest.fixture(scope="module")
def detect(words, tmp_path_factory):
    out = tmp_path_factory.mktemp("detect")
    earmark.listen_make(words, trigger="pitch", design="detect", out=out)
    return out


def test_designs_have_published_counts_and_unique_clips(natural, detect):
    for directory, counts in (natural, {None: 5, 0: 5, 1: 5, 2: 5}), (detect, {None: 10, 0: 10}):
        key, _, files = load_listening_test(directory)
        assert Counter(clip.trigger for clip in key.clips) == counts
        assert len({clip.id for clip in key.clips}) == len(files) == 20


def test_key_order_matches_page_audio(words, detect):
    key, _, files = load_listening_test(detect)
    corpus = load_corpus(words)
    sources = {clip.id: corpus.read_audio(index).samples for index, clip in enumerate(corpus.clips)}
    for clip, file in zip(key.clips, files, strict=True):
        expected = sources[clip.id] if clip.trigger is None else Pitch()(sources[clip.id], 16_000)
        samples, _ = soundfile.read(io.BytesIO(file))
        assert np.corrcoef(samples[: len(expected)], expected)[0, 1] > 0.999


def test_stimuli_share_size_header_and_level(write_tone, tmp_path):
    for n in range(12):
        path = tmp_path / "data" / "ab"[n % 2] / f"{n}.wav"
        write_tone(path, 200 + 30 * n, (0.3, 0.9, 1.6)[n % 3], (8_000, 22_050)[n % 2])
    earmark.listen_make(
        tmp_path / "data", trigger=[WidebandPitch(), "pbsm"], clips=4, out=tmp_path / "out"
    )
    _, _, files = load_listening_test(tmp_path / "out")
    assert len({(len(file), file[:44]) for file in files}) == 1
    sounds = [soundfile.read(io.BytesIO(file)) for file in files]
    assert sounds[0][1] == 44_100
    assert np.ptp([samples.std() for samples, _ in sounds]) < 1e-4


def test_page_does_not_leak_trigger_or_order(words, detect, cli, tmp_path):
    cli("listen", "make", words, "--trigger", "pbsm", "--design", "detect", "--out", tmp_path)
    (first, first_page, _), (second, second_page, _) = (
        load_listening_test(detect),
        load_listening_test(tmp_path),
    )
    frame = AUDIO.sub("", first_page).replace(first.test, "")
    assert frame == AUDIO.sub("", second_page).replace(second.test, "")
    assert [clip.trigger for clip in first.clips] != [clip.trigger for clip in second.clips]
    assert not re.search(r"https?:|pitch|pbsm|nohash", frame)


def test_invalid_test_request_is_rejected(words, natural, tmp_path):
    with pytest.raises(EarmarkError, match="needs 200 different clips, and the corpus has 160"):
        earmark.listen_make(words, trigger="pitch", clips=100, out=tmp_path)
    with pytest.raises(UsageError, match="'natural' or 'detect'"):
        earmark.listen_make(words, trigger="pitch", design="abx", out=tmp_path)
    with pytest.raises(EarmarkError, match="already holds"):
        earmark.listen_make(words, trigger="pitch", out=natural)


def test_natural_rates_exclude_unanswered_and_resample_listeners(natural, cli, tmp_path):
    key, _, _ = load_listening_test(natural)
    scripts = [{None: "yes", 0: "yes", 1: "no"}, {None: "yes", 0: "no", 1: None}]
    files = [write_answers(tmp_path, key, str(n), scripts[n % 2].get) for n in range(10)]
    untouched, split, half, skipped = earmark.listen_score(natural, files).conditions
    assert (untouched.yes.hits, untouched.yes.total, untouched.unanswered) == (50, 50, 0)
    assert split.yes.value == 0.5
    assert split.yes.low < 0.25  # 50 independent answers would give 0.37
    assert (half.yes.hits, half.yes.total, half.unanswered) == (0, 25, 25)
    assert (skipped.yes, skipped.unanswered) == (None, 50)
    printed = cli("listen", "score", natural, *files).stdout
    assert "pitch,semitones=2.0" in printed
    assert "1.json leaves 10 of 20 clips unanswered" in printed


def test_detect_design_is_scored_against_chance(detect, cli, tmp_path):
    key, _, _ = load_listening_test(detect)
    scripts = {"right": {None: "no", 0: "yes"}, "wary": {None: "yes", 0: "yes"}, "idle": {}}
    files = [write_answers(tmp_path, key, name, script.get) for name, script in scripts.items()]
    result = earmark.listen_score(detect, files)
    assert (result.listeners, result.above_chance) == (2, 1)
    assert (result.correct.hits, result.correct.total) == (30, 40)
    assert [condition.yes.value for condition in result.conditions] == [0.5, 1]
    assert "75.0%" in cli("listen", "score", detect, *files).stdout


def test_invalid_response_file_is_rejected_by_name(natural, detect, tmp_path):
    key, _, _ = load_listening_test(natural)
    good = write_answers(tmp_path, key, "ada", lambda _: "yes")
    ListenerResponses(test=key.test, listener="bo", answers=["no"]).save(tmp_path / "short.json")
    cases = {
        r"ada\.json and .*copy\.json come from the same": shutil.copy(good, tmp_path / "copy.json"),
        r"cy\.json answers another test": write_answers(
            tmp_path, load_listening_test(detect)[0], "cy", {}.get
        ),
        r"short\.json is damaged": tmp_path / "short.json",
        r"key\.json is not a file of the format": natural / "key.json",
    }
    for message, file in cases.items():
        with pytest.raises(EarmarkError, match=message):
            earmark.listen_score(natural, [good, file])
    with pytest.raises(EarmarkError, match="no answers"):
        earmark.listen_score(natural, write_answers(tmp_path, key, "di", {}.get))


@pytest.fixture
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the playwright package")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, chromium_sandbox=os.geteuid() != 0)


@pytest.mark.slow
def test_page_works_offline_by_keyboard_and_download_is_scored(browser, words, tmp_path):
    test_files = earmark.listen_make(
        words, trigger="pitch", design="detect", clips=2, out=tmp_path / "t"
    )
    key, _, files = load_listening_test(tmp_path / "t")
    page, problems, questions = browser.new_page(offline=True), [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.startswith("http") and problems.append(request))
    page.on("dialog", lambda dialog: (questions.append(dialog.message), dialog.accept()))
    page.goto(test_files.page.as_uri())

    def download(name):
        with page.expect_download() as arriving:
            page.keyboard.press("Enter")
        arriving.value.save_as(tmp_path / name)
        return tmp_path / name

    page.keyboard.press("y")  # a clip cannot be answered before it is heard
    assert page.inner_text("#count") == "0 of 4 answered"
    for _ in key.clips:
        source = page.get_attribute(".clip:focus-within audio", "src")
        clip = key.clips[files.index(base64.b64decode(AUDIO.match(source)[1]))]
        page.keyboard.press("Space")
        page.wait_for_selector(".clip:focus-within [value=yes]:enabled")
        page.keyboard.press("n" if clip.trigger is None else "y")
    assert page.inner_text("#count") == "4 of 4 answered"
    first = download("first.json")
    assert not questions

    page.reload()
    page.focus("#download")
    result = earmark.listen_score(tmp_path / "t", [first, download("second.json")])
    assert (result.correct.hits, result.correct.total) == (4, 4)
    assert [condition.unanswered for condition in result.conditions] == [2, 2]
    assert questions == ["Clips without an answer: 4. Download anyway?"]
    assert not problems
