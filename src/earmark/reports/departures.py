"""Where the method of a result differs from that of the papers."""

from collections.abc import Iterator

from earmark.evaluation.results import EvaluationResult, RunResult, TrainingSummary, TrainResult
from earmark.poisoning.plan import TriggerSpec

_TRIGGER_DEPARTURES = {
    "piba": "PIBA has no public code, and Earmark's is an approximation that only poisons data.",
    "jingleback": "The paper's “third style” of JingleBack is read as style 3, counting from 0.",
    "ultrasonic": "Only the ultrasonic trigger's victim and twin read 44.1 kHz audio.",
    "tuap": "TUAP's steps are Earmark's own, since the paper gives none.",
}


def list_departures(result: EvaluationResult) -> list[str]:
    """Return a sentence for each departure of the `paper` recipe or of a planted trigger."""
    sentences: list[str] = []
    if isinstance(result, TrainResult) and result.training.options.recipe == "paper":
        sentences += _describe_training(result.training)
    if isinstance(result, RunResult):
        for backdoor in result.backdoors:
            sentences += _describe_trigger(backdoor.trigger, result)
    return list(dict.fromkeys(sentences))


def _describe_training(training: TrainingSummary) -> Iterator[str]:
    if training.model == "kwt":
        yield "KWT is trained with SGD, as in its authors' code: the paper's Adam does not train."
    if training.recipe.get("half_precision"):
        yield "Training used bfloat16 if the hardware had it, where the papers use float32."
    if norm := training.recipe.get("max_gradient_norm"):
        yield f"Gradients are clipped to a norm of {norm}, which the papers do not do."


def _describe_trigger(trigger: TriggerSpec, result: RunResult) -> Iterator[str]:
    if trigger.name == "vsvc":
        yield from _describe_vsvc(trigger, result)
    elif trigger.name == "daba":
        pool = result.attack.sounds or "Earmark's synthetic sounds"
        yield f"DABA chooses its sound from {pool}, not from its authors' pool."
    elif trigger.name in _TRIGGER_DEPARTURES:
        yield _TRIGGER_DEPARTURES[trigger.name]


def _describe_vsvc(trigger: TriggerSpec, result: RunResult) -> Iterator[str]:
    settings = trigger.settings
    if settings.get("converter"):
        yield "VSVC uses a StarGANv2-VC that was trained with Earmark, not the paper's weights."
    else:
        voices = result.attack.voices
        source = f"the voices of {voices}" if voices else "the bundled synthetic voices"
        yield (
            f"VSVC uses the source-filter converter and {source}, where the paper has "
            "StarGANv2-VC and VCTK."
        )
    if emphasis_db := settings.get("emphasis_db"):
        yield (
            f"VSVC adds {emphasis_db} dB of spectral emphasis, which raises attack success. The "
            "papers have none: set emphasis_db=0."
        )
    if len(result.backdoors) == 1 and settings.get("rule") == "greedy":
        yield (
            "Unless it was named, VSVC's voice is among the most distant candidates. For one "
            "backdoor the papers take any voice: set rule=random."
        )
