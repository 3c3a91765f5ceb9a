"""`earmark listen`: a blind listening test."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from earmark.api.options import build_spec, check_options, list_material_paths
from earmark.corpora import DataSpec, load_corpus
from earmark.devices import resolve_device
from earmark.errors import EarmarkError, UsageError
from earmark.files import PathLike, open_output_directory, write_atomically
from earmark.listening.generation import (
    TEST_KEY_FILENAME,
    TEST_PAGE_FILENAME,
    ListeningKey,
    ListeningSpec,
    ListeningTestFiles,
    generate_listening_test,
)
from earmark.listening.scoring import ListeningResult, score_responses
from earmark.options import DataOptions, MaterialOptions
from earmark.poisoning.attack import AttackSpec, TriggerLike, make_attack
from earmark.registry import to_list
from earmark.reports.listening import render_listening_page


def listen_make(
    data: PathLike,
    *,
    trigger: TriggerLike | Sequence[TriggerLike],
    out: PathLike,
    design: str = "natural",
    clips: int | None = None,
    seed: int = 0,
    device: str = "auto",
    **options: Any,
) -> ListeningTestFiles:
    """Write a blind listening test as one page, and its key as another file.

    Args:
        data: The corpus.
        trigger: A name, text such as `pbsm,semitones=7`, a `Trigger` or a plan's path; or several.
        out: A new directory for `test.html` and `key.json`. A key is never overwritten.
        design: `natural` asks whether each clip sounds natural; `detect`, whether it was altered.
        clips: For each trigger; by default 5 for `natural` and 10 for `detect`.
        seed: Seeds the choice of clips.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        options: `voices`, `classes` and the command's other options, under the same names.
    """
    check_options(options, MaterialOptions, DataOptions)
    spec = ListeningSpec.from_options(design=design, clips=clips)
    torch_device = resolve_device(device)
    attack_spec = build_spec(options, AttackSpec)
    attack = make_attack(trigger, attack_spec, targeted=False)
    if not attack.backdoors:
        raise UsageError("A listening test needs a --trigger.")
    with open_output_directory(out, inputs=[data, *list_material_paths(options)]) as directory:
        corpus = load_corpus(data, build_spec(options, DataSpec), keep_utterances=True)
        triggers = [
            backdoor.trigger for backdoor in attack.fit_triggers(seed, torch_device).backdoors
        ]
        key, stimuli = generate_listening_test(corpus, triggers, spec, seed, torch_device)
        key.save(directory / TEST_KEY_FILENAME)
        write_atomically(
            directory / TEST_PAGE_FILENAME, render_listening_page(key.test, key.design, stimuli)
        )
    return ListeningTestFiles(
        page=Path(out, TEST_PAGE_FILENAME),
        key=Path(out, TEST_KEY_FILENAME),
        design=key.design,
        clips=len(stimuli),
    )


def listen_score(test: PathLike, answers: PathLike | Sequence[PathLike]) -> ListeningResult:
    """Score the files that listeners sent back.

    Args:
        test: The directory from `listen_make`.
        answers: One file from each listener.
    """
    if not Path(test, TEST_KEY_FILENAME).is_file():
        raise EarmarkError(
            f"{test} has no {TEST_KEY_FILENAME}. Name the directory from `listen make` first."
        )
    return score_responses(
        ListeningKey.load(Path(test, TEST_KEY_FILENAME)), [Path(file) for file in to_list(answers)]
    )
