"""Time every command, and the Python function behind it, with its peak memory.

    python benchmarks/speed_commands.py SPEECH-COMMANDS-FOLDER --size 10|1x|10x [--out FILE.json]

`10` is ten clips of two classes, `1x` the corpus, and `10x` each of its clips ten times over.
Cold means that the cache holds nothing but the corpus's decoded audio; for `inspect`, which is that
decoding, nothing at all. Warm is the same command again. Each is one run in a process of its own,
and through Python only the call is timed, without the imports that precede it.
"""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import timing

MODES = ("cli-cold", "cli-warm", "python-cold", "python-warm")
SIZES = ("10", "1x", "10x")

_CALL = """
import json, sys, time, earmark
name, arguments, options = json.loads(sys.argv[1])
function = getattr(earmark, name)
start = time.perf_counter()
function(*arguments, **options)
print(time.perf_counter() - start)
"""


class Case(NamedTuple):
    """A call of a public function, and the equivalent command line.

    Attributes:
        function: Its name; None for a bare option.
        arguments: Positional.
        options: Keywords.
        dependencies: The cases whose output it reads.
    """

    function: str | None
    arguments: list[Any]
    options: dict[str, Any]
    dependencies: tuple[str, ...] = ()

    def build_command(self, interface: str) -> list[object]:
        """Return the argument vector of the call for `interface`, `cli` or `python`."""
        if interface == "python":
            return [sys.executable, "-c", _CALL, json.dumps(self[:3], default=str)]
        subcommand: list[object] = [*(self.function.split("_") if self.function else ())]
        options = (f"--{key.replace('_', '-')}={value}" for key, value in self.options.items())
        return [sys.executable, "-m", "earmark", *subcommand, *self.arguments, *options]


def build_cases(data: Path, output_root: Path, device: str, epochs: int | None) -> dict[str, Case]:
    """Return the cases by name. Each writes to `output_root / name`."""
    clips = timing.list_clips(data)
    target, run, device_options = clips[-1].parent.name, output_root / "run", {"device": device}
    training = device_options | ({"epochs": epochs} if epochs else {})
    attack = {"trigger": "pbsm", "target": target, "count": max(1, round(len(clips) / 116))}
    plan_options = device_options | {"trigger": run / "plan.json"}
    cases: dict[str, Case] = {}

    def add_case(name: str, *arguments: Any, dependencies: str = "", **options: Any) -> None:
        if "out" in options:
            options["out"] = output_root / name / options["out"]
        function = name.partition(",")[0].replace(" ", "_")
        cases[name] = Case(
            function, [*arguments], options, tuple(filter(None, dependencies.split(",")))
        )

    cases["--help"] = Case(None, ["--help"], {})
    add_case("list")
    add_case("inspect", data)
    add_case("trigger", data, output_root / "trigger", trigger="pbsm", **device_options)
    add_case("poison", data, output_root / "poison", **attack, **device_options)
    add_case("train", data, out="", **training)
    add_case("run", data, out="", **attack, **training)
    add_case("evaluate", run, data, dependencies="run", **plan_options)
    add_case("audit", data, out="", **device_options)
    add_case("scan", run, dependencies="run", data=data, out="", **device_options)
    add_case("repair", run, dependencies="run", data=data, out="", **device_options)
    add_case("study", "smoke", out="", **device_options)
    add_case("report", run, dependencies="run", out="run.html")
    add_case("report, of a study", output_root / "study", dependencies="study", out="study.html")
    add_case("export", run, output_root / "export" / "model.onnx", dependencies="run")
    add_case("picture spectrograms", clips[0], trigger="pbsm", out="clip.png", **device_options)
    add_case("picture tsne", run, data, dependencies="run", out="map.png", **device_options)
    add_case(
        "air export",
        data,
        dependencies="run",
        out="",
        clips=min(100, len(clips) // 10),
        **plan_options,
    )
    playlist = output_root / "air export"
    add_case(
        "air score",
        run,
        playlist,
        playlist / "playlist.wav",
        dependencies="run,air export",
        **device_options,
    )
    add_case(
        "listen make",
        data,
        trigger="pbsm",
        out="",
        clips=min(5, len(clips) // 10),
        **device_options,
    )
    add_case(
        "listen score",
        output_root / "listen make",
        output_root / "answers.json",
        dependencies="listen make",
    )
    add_case("voices select", count=3, out="")
    add_case("fetch", "demo-voices", out="")
    if len(clips) > 10:  # ten clips leave no speakers to hold out
        add_case("voices train", data, out="", steps=20, **device_options)
    add_case(
        "voices train, a converter",
        output_root / "fetch",
        dependencies="fetch",
        count=2,
        steps=2,
        out="",
        **device_options,
    )
    add_case("demo", out="", **device_options)
    add_case("cache show")
    add_case("cache clear")
    return cases


def write_answers(test: Path, file: Path) -> None:
    """Write a placeholder answer sheet, which only gives `listen score` something to read."""
    key = json.loads((test / "key.json").read_text())
    sheet = {"format": "earmark-listening-answers", "version": 1, "test": key["test"]}
    file.write_text(json.dumps(sheet | {"listener": "none", "answers": ["no"] * len(key["clips"])}))


class CaseRunner(NamedTuple):
    """Runs cases in a workspace."""

    cases: dict[str, Case]
    output_root: Path
    cache: Path

    def run(self, name: str, interface: str = "cli") -> timing.ProcessResult:
        """Run a case afresh. Exit status 3 is a verdict, and so is 1 beside a result."""
        shutil.rmtree(self.output_root / name, ignore_errors=True)
        process = timing.run_process(self.cases[name].build_command(interface))
        if process.status and not (self.output_root / name / "result.json").exists():
            raise RuntimeError(process.errors.strip().rpartition("\n")[2])
        return process

    def prepare(self, name: str) -> None:
        """Make, untimed, whatever the case reads."""
        if name != "inspect" and not list(self.cache.glob("audio/*/")):
            self.run("inspect")
        for dependency in self.cases[name].dependencies:
            if not (self.output_root / dependency).exists():
                self.run(dependency)
        if name == "listen score":
            write_answers(self.output_root / "listen make", self.output_root / "answers.json")

    def clear_cache(self, name: str) -> None:
        """Delete all cache entries but the corpus's audio, which is the largest audio entry."""
        audio = self.cache.glob("audio/*/samples.i16")
        largest = max(audio, key=lambda file: file.stat().st_size, default=None)
        for entry in self.cache.glob("*/*/"):
            corpus = entry.parent.name == "hashes" or (largest and entry == largest.parent)
            if name == "inspect" or not corpus:
                shutil.rmtree(entry)

    def measure(self, name: str, modes: list[str]) -> Iterator[tuple[str, float]]:
        """Yield the time and peak memory for each of `modes`."""
        self.prepare(name)
        for index, mode in enumerate(modes):
            interface, _, state = mode.partition("-")
            if interface == "python" and not self.cases[name].function:
                continue
            if state == "cold":
                self.clear_cache(name)
            elif not index:
                self.run(name)
            process = self.run(name, interface)
            yield f"{mode} s", float(process.output) if interface == "python" else process.seconds
            yield f"{mode} CPU s", process.cpu_seconds
            yield f"{mode} peak GB", process.peak_gb


def main() -> None:
    """Time the chosen cases at one size."""
    parser = timing.build_parser(__doc__)
    parser.add_argument("--size", choices=SIZES, default="1x")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--epochs", type=int, help="for train and run, in place of the recipe's")
    parser.add_argument("--work", type=Path, help="a directory to keep corpora and outputs in")
    parser.add_argument("--wav", action="store_true", help="work on a WAV copy of the corpus")
    arguments = parser.parse_args()
    size = arguments.size + ", WAV" * arguments.wav
    with timing.create_workspace(arguments.work and arguments.work / size) as directory:
        data = arguments.data.resolve()
        if arguments.wav:
            data = timing.convert_to_wav(data, (arguments.work or directory).resolve() / "wav")
        if arguments.size == "10":
            data = timing.sample_corpus(data, directory / "corpus", 10, class_count=2)
        elif arguments.size == "10x":
            data = timing.repeat_corpus(data, directory / "corpus", 10)
        cases = build_cases(data, directory / "outs", arguments.device, arguments.epochs)
        runner = CaseRunner(cases, directory / "outs", directory / "cache")
        for name in timing.select_names(cases, arguments.only):
            row: timing.Row = (
                {"epochs": arguments.epochs} if "epochs" in cases[name].options else {}
            )
            try:
                row |= runner.measure(name, arguments.modes)
            except RuntimeError as error:
                row["refused"] = str(error).replace(str(directory), "")
            timing.save_row(arguments.out, f"{name} ({size})", row)


if __name__ == "__main__":
    main()
