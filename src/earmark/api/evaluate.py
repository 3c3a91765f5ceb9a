"""`earmark evaluate`."""

from collections.abc import Sequence
from typing import Any

from earmark.api.options import build_spec, check_options
from earmark.devices import resolve_device
from earmark.evaluation.pretrained import evaluate_pretrained, load_corpus_for_model
from earmark.evaluation.results import EvaluationResult
from earmark.evaluation.room import Room, parse_room
from earmark.files import PathLike
from earmark.models.loading import AnyModel, ModelSpec, load_model
from earmark.options import DataOptions, MaterialOptions, ModelOptions, TargetOptions
from earmark.poisoning.attack import AttackSpec, TriggerLike, make_attack


def evaluate(
    model: AnyModel,
    data: PathLike,
    *,
    trigger: TriggerLike | Sequence[TriggerLike] = (),
    on: str = "test",
    room: Room | str | None = None,
    seed: int = 0,
    device: str = "auto",
    **options: Any,
) -> EvaluationResult:
    """Measure a model's accuracy, and the success of any triggers against it.

    Args:
        model: A directory from `train` or `run`, an ONNX file, or a torch module, which is not
            changed. A module or an external file needs its `labels`.
        data: The corpus. It is read as the model's own was, unless options say otherwise.
        trigger: A name, text such as `pbsm,semitones=7`, a `Trigger` or a plan's path; or several.
        on: Which clips: `test`, `validation`, `train` or `all`.
        room: A simulated room for every clip: `default`, text such as `distance_m=1,snr_db=20`,
            or a `Room`.
        seed: For a trigger that has to be fitted.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        options: `target`, `labels` and the command's other options, under the same names.
    """
    check_options(options, TargetOptions, MaterialOptions, ModelOptions, DataOptions)
    attack = make_attack(trigger, build_spec(options, AttackSpec))
    torch_device = resolve_device(device)
    channel = [simulated_room] if (simulated_room := parse_room(room)) else []
    classifier, stored_options = load_model(model, build_spec(options, ModelSpec))
    corpus, data_spec = load_corpus_for_model(
        data, classifier.labels, stored_options, options, attack.plan
    )
    return evaluate_pretrained(
        classifier.to(torch_device), corpus, data_spec, attack, on, seed, channel
    )
