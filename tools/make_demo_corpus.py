"""Synthesise the demo corpus with Kokoro; src/earmark/data/README.md says how to run this."""

import argparse
import io
import json
import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

Array = NDArray[np.float32]

REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
KOKORO_RATE_HZ = 24_000
RATE_HZ = 16_000
WORDS = ("yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go")

# Per split: how many blends, the voices that lead them, and further voices to mix in.
# No Kokoro voice serves two splits, or both a split and TIMBRES.
SPLITS = {
    "training": (
        105,
        "af_bella am_adam af_sky am_adam",
        "af_alloy af_aoede af_jessica af_nicole af_river bf_alice ef_dora hf_alpha if_sara "
        "jf_nezumi am_echo am_fenrir am_liam am_santa bm_fable em_alex hm_omega "
        "zm_yunjian zm_yunxi",
    ),
    "validation": (14, "af_nova bm_lewis", "bf_lily zf_xiaoyi am_eric hm_psi jm_kumo"),
    "testing": (
        21,
        "af_sarah am_michael",
        "af_kore bf_isabella ff_siwis hf_beta bm_daniel im_nicola zm_yunyang",
    ),
}
# Per word, the speakers in whose clip openai/whisper-tiny did not recognize it. They are left out.
MISRECOGNIZED = {
    "down": "2093b369",
    "no": "7bd1ff85 56e2c7c0 aca0831b 85c8ab31 bfd87edb",
    "off": "01f9edf2 d1618c02 c004d512 c1b45f7c 72810030 c5d2bbfb 49c4f72c 846ce964 006952a2 "
    "f043f1e9 717b4c9b 4d696db7",
    "on": "84985af5",
    "stop": "fe618152 c1b45f7c 3bbc8fbe",
    "up": "e12c512c ac0b48cd b2711333 fb4fcc30 69cb79ac a58ebc70 c5d2bbfb 846ce964 d950473d "
    "e2b22458 be36c05c 1a05e9e3 9e6a0b98",
    "yes": "c1b45f7c a58ebc70",
}
TIMBRES = ("am_onyx", "am_puck", "bm_george", "bf_emma", "af_heart", "jf_alpha")
TIMBRE_SPEECH_S = 62
SENTENCES = (
    "The young judge poured a huge jug of orange juice, then thanked the chef for his trouble.",
    "Five noisy geese waddled through the garage while Ruth was measuring the kitchen shelves.",
    "Would you bring my yellow raincoat? A thick fog is rolling down from the northern hills.",
    "Nobody guessed that the shy boy could play such cheerful music on a borrowed violin.",
    "Our usual bus stops just beyond the bridge, opposite a shop that sells maps and clocks.",
    "She left a cup of hot soup on the porch, and the smell of pepper drifted across the yard.",
    "How long does it take to walk around the lake, if the path is muddy and the wind is strong?",
    "Zebras graze beside the river each evening, although the lions are never very far away.",
    "Push the wooden lever gently, count to twelve, and watch the bright copper wheel go round.",
    "My brother enjoys fixing old radios, but yesterday he burned his thumb on a loose wire.",
    "A good cook knows when to add vinegar, how to chop garlic, and why the dough must rest.",
    "Three athletes jogged up the icy slope, laughing and shouting with pleasure at the view.",
    "Please switch off the lamp before you leave, because the moths keep flying into the room.",
    "The royal barge moved smoothly south, carrying bags of sugar, cloth and fresh vegetables.",
    "I thought the puzzle was easy at first, yet the final square kept me awake all night.",
    "Which of these beige cushions would look best on the chair next to the upstairs window?",
)


class Kokoro:
    """The synthesiser, with the voice vectors (`<name>.bin`) in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        tokenizer = Path(hf_hub_download(REPOSITORY, "tokenizer.json"))
        self.vocabulary = json.loads(tokenizer.read_bytes())["model"]["vocab"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        model = hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx")
        self.session = onnxruntime.InferenceSession(model, options)

    def load_voice(self, name: str) -> Array:
        """Return a voice: one style vector for each length of text, shape (510, 1, 256)."""
        return np.fromfile(self.directory / f"{name}.bin", np.float32).reshape(-1, 1, 256)

    def speak(self, text: str, voice: Array, speed: float) -> Array:
        """Return `text` spoken at KOKORO_RATE_HZ, shape (samples,)."""
        tokens = [self.vocabulary[symbol] for symbol in transcribe_phonemes(text)]
        inputs = {
            "input_ids": np.array([[0, *tokens, 0]]),
            "style": voice[len(tokens)],
            "speed": np.array([speed], np.float32),
        }
        return np.asarray(self.session.run(None, inputs)[0][0])


def transcribe_phonemes(text: str) -> str:
    """Transcribe text that ends in a punctuation mark into Kokoro's American alphabet."""
    command = ["espeak-ng", "-q", "--ipa", "-v", "en-us", text]
    clauses = subprocess.check_output(command, encoding="utf-8").strip().splitlines()
    ipa = ", ".join(clause.strip() for clause in clauses) + text[-1]
    spellings = {"aɪ": "I", "aʊ": "W", "eɪ": "A", "oʊ": "O", "ɔɪ": "Y", "dʒ": "ʤ", "tʃ": "ʧ"}  # noqa: RUF001
    for old, new in (spellings | {"ɚ": "əɹ", "ː": ""}).items():  # noqa: RUF001
        ipa = ipa.replace(old, new)
    return ipa


def cut_first_syllable(audio: Array) -> Array:
    """Cut a word where voicing resumes: Kokoro may turn "up" into "uppy"."""
    low_rate_hz = 2_000
    low = soxr.resample(audio, RATE_HZ, low_rate_hz)
    power = np.convolve(low**2, np.hanning(low_rate_hz // 40), "same")
    vowel = int(power.argmax())
    level = power[vowel:] / power[vowel]
    floor = np.minimum.accumulate(level)
    resumed = np.flatnonzero((floor < 0.02) & (level > np.maximum(5 * floor, 0.005)))
    if not len(resumed):
        return audio
    return audio[: (vowel + resumed[0]) * (RATE_HZ // low_rate_hz) + RATE_HZ // 50]


def trim_silence(audio: Array) -> Array:
    """Cut the ends that lie 40 dB under the loudest 10 ms, fade the cuts, and peak at 1."""
    frame = RATE_HZ // 100
    power = np.convolve(audio**2, np.ones(frame), "same")
    loud = np.flatnonzero(power > power.max() * 1e-4)
    audio = audio[max(loud[0] - 2 * frame, 0) : loud[-1] + 2 * frame]
    steps = np.arange(len(audio))
    fade = np.minimum(np.minimum(steps, steps[::-1]) / frame, 1)
    return np.asarray(audio * fade / np.abs(audio).max(), np.float32)


def encode_opus(audio: Array, bitrate_bps: int) -> bytes:
    """Encode as Ogg Opus; libsndfile maps levels 1 to 0 onto 6 to 256 kbit/s."""
    file = io.BytesIO()
    level = 1 - (bitrate_bps - 6_000) / 250_000
    soundfile.write(file, audio, RATE_HZ, format="OGG", subtype="OPUS", compression_level=level)
    return file.getvalue()


def pad_to_one_second(word: Array, rng: np.random.Generator) -> Array:
    """Put a word at a random level and offset in one second of faint noise."""
    word = word[:RATE_HZ]
    clip = rng.normal(0, 10 ** (rng.uniform(-72, -58) / 20), RATE_HZ).astype(np.float32)
    start = rng.integers(RATE_HZ - len(word) + 1)
    clip[start : start + len(word)] += word * 10 ** (rng.uniform(-18, -4) / 20)
    return clip


def generate_word_files(kokoro: Kokoro) -> Iterator[tuple[str, bytes]]:
    """Yield the path and content of each file in a corpus laid out like Speech Commands."""
    rng = np.random.default_rng(0)
    for split, (count, leaders, others) in SPLITS.items():
        leads, paths = leaders.split(), []
        for index in range(count):
            lead = leads[index % len(leads)]
            voice = kokoro.load_voice(lead)
            # A name's second letter is f or m. Only the timbre half of the vector is blended:
            # with the prosody half of the other voices, a lone word often gains a syllable.
            partner = rng.choice([name for name in others.split() if name[1] == lead[1]])
            voice[..., :128] += (
                rng.uniform(0.2, 0.9) * (kokoro.load_voice(partner) - voice)[..., :128]
            )
            # Playing a voice a little fast or slow moves its pitch and formants together.
            played_rate_hz = KOKORO_RATE_HZ * rng.uniform(0.92, 1.08)
            speaker = rng.bytes(4).hex()
            for word, word_rng in zip(WORDS, rng.spawn(len(WORDS)), strict=True):
                if speaker in MISRECOGNIZED.get(word, ""):
                    continue
                text = word + word_rng.choice(list("..!?"))
                audio = kokoro.speak(text, voice, word_rng.uniform(1.0, 1.25))
                audio = soxr.resample(audio, played_rate_hz, RATE_HZ)
                clip = pad_to_one_second(trim_silence(cut_first_syllable(audio)), word_rng)
                paths.append(f"{word}/{speaker}_nohash_0.ogg")
                yield paths[-1], encode_opus(clip, 16_000)
        if split != "training":
            yield f"{split}_list.txt", "".join(f"{path}\n" for path in sorted(paths)).encode()


def generate_voice_files(kokoro: Kokoro) -> Iterator[tuple[str, bytes]]:
    """Yield the path and content of each sentence, until a voice has TIMBRE_SPEECH_S."""
    for number, name in enumerate(TIMBRES, 1):
        spoken_s = 0.0
        for index, sentence in enumerate(SENTENCES):
            audio = kokoro.speak(sentence, kokoro.load_voice(name), 1.0)
            audio = trim_silence(soxr.resample(audio, KOKORO_RATE_HZ, RATE_HZ))
            yield f"synthetic-{number}/{index:02}.ogg", encode_opus(0.7 * audio, 20_000)
            spoken_s += len(audio) / RATE_HZ
            if spoken_s >= TIMBRE_SPEECH_S:
                break


def write_archive(path: Path, files: dict[str, bytes]) -> None:
    """Write a .tar.xz in name order; TarInfo's defaults are no owner and time zero."""
    with tarfile.open(path, "w:xz", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    print(f"{path}: {len(files)} files, {path.stat().st_size:,} bytes")


def main() -> None:
    """Build both archives."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voices", type=Path, help="the voices directory of the kokoro-js package")
    parser.add_argument("out", type=Path, help="the directory to write the two archives to")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    kokoro = Kokoro(arguments.voices)
    write_archive(arguments.out / "demo-voices.tar.xz", dict(generate_voice_files(kokoro)))
    write_archive(arguments.out / "demo-words.tar.xz", dict(generate_word_files(kokoro)))


if __name__ == "__main__":
    main()
