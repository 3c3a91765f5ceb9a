"""The single declaration of every option that several commands share.

An annotated attribute of an `OptionGroup` becomes a command-line option (`cli/parameters.py`), a
keyword of the Python functions (`api/options.py`), a study key (`studies/schema.py`) and a
validated field of the spec that inherits the group, such as `DataSpec`. To add an option, declare
it here and read it from the spec.

Only the standard library is imported: pydantic would add half again to the time of `--help`.
"""

from dataclasses import KW_ONLY, dataclass
from functools import cache
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    get_args,
    get_origin,
    get_type_hints,
)

if TYPE_CHECKING:
    # A type checker then takes a group's attributes for constructor arguments of its spec.
    from earmark.records import FrozenModel

    class OptionGroup(FrozenModel):
        """Base class of option groups."""

else:

    class OptionGroup:
        """Base class of option groups. A group's `help_panel` is its heading in `--help`."""


Task = Literal["keyword", "speaker"]
SplitRule = Literal["auto", "speaker", "recording", "utterance", "random"]
RecipeName = Literal["fast", "paper"]
Mode = Literal["all-to-one", "all-to-all", "clean-label"]
HostSelectionRule = Literal["uniform", "loud", "influence"]
Outputs = Literal["logits", "probabilities"]
InputLayout = Literal["bands-first", "frames-first"]

MAX_WINDOW_S = 30.0
MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class Option:
    """What an option's type and default do not say.

    Attributes:
        help: Its text in `--help`.
        metavar: The placeholder for its value in `--help`.
        comma_separated: Whether a tuple is typed as `a,b,c`. Otherwise the option is repeated.
        show_default: Whether the command line shows and passes the default. Otherwise it passes
            None, so that a value which is stored with a model or plan can apply.
        cli_range: The inclusive range that the command line's parser enforces.
        is_label: Whether its values are class labels, which a study file may write as integers.
        is_path: Whether it names an input file or directory.
        trigger: The only built-in trigger that reads it.
        excludes: The option that it replaces when a study overrides one with the other.
        unset_label: The label of a study's case that leaves it unset.
    """

    help: str
    metavar: str | None = None
    _: KW_ONLY
    comma_separated: bool = False
    show_default: bool = False
    cli_range: tuple[int, int] | None = None
    is_label: bool = False
    is_path: bool = False
    trigger: str | None = None
    excludes: str | None = None
    unset_label: str = "default"


class Limits:
    """Constraints for `pydantic.Field`, such as `ge=1`, which import pydantic only when applied."""

    def __init__(self, **constraints: Any) -> None:
        self.constraints = constraints

    def __get_pydantic_core_schema__(self, source_type: Any, handler: Any) -> Any:
        from pydantic import Field

        return handler(Annotated[source_type, Field(**self.constraints)])


class Declaration(NamedTuple):
    """One attribute of an `OptionGroup`."""

    annotation: Any
    default: Any
    option: Option
    help_panel: str | None

    @property
    def is_sequence(self) -> bool:
        """Whether one run takes several values."""
        return any(get_origin(t) is tuple for t in (self.annotation, *get_args(self.annotation)))


@cache
def collect_options(*groups: type[OptionGroup]) -> dict[str, Declaration]:
    """Return the options of `groups` by name, in the order of their declaration."""
    return {
        name: Declaration(
            get_args(hint)[0], getattr(group, name), metadata, getattr(group, "help_panel", None)
        )
        for group in groups
        for name, hint in get_type_hints(group, include_extras=True).items()
        for metadata in get_args(hint)[1:]
        if isinstance(metadata, Option)
    }


class DataOptions(OptionGroup):
    """Which clips of a corpus are used, and how they are split: the fields of `DataSpec`."""

    help_panel: ClassVar[str] = "Corpus"

    # None is the task that the corpus's layout suggests.
    task: Annotated[
        Task | None, Option("Whether labels are words or speakers.", "keyword|speaker")
    ] = None
    # Their order is that of a model's outputs.
    classes: Annotated[
        tuple[str, ...] | None,
        Option(
            "Labels to keep, with commas; or scd10 or scd30.",
            "LABELS",
            comma_separated=True,
            is_label=True,
        ),
    ] = None
    top_classes: Annotated[
        int | None, Limits(ge=2), Option("Keep the classes with the most clips.", "N")
    ] = None
    wake_word: Annotated[
        str | None,
        Option(
            "Set this label against all others, merged.", "LABEL", is_label=True, unset_label="none"
        ),
    ] = None
    split: Annotated[
        SplitRule,
        Option(
            "auto (the corpus's own, if any), speaker, recording, utterance or random (9:1).",
            "RULE",
        ),
    ] = "auto"
    # Independent of `seed`, so that runs with different seeds share their test clips.
    split_seed: Annotated[int, Option("Seeds a generated split.", "N")] = 0
    # One-second segments, loudest first.
    pieces: Annotated[
        int | None, Limits(ge=1), Option("For speakers: the most seconds from each utterance.", "N")
    ] = None


class TrainOptions(OptionGroup):
    """How a classifier is trained: the fields of `TrainSpec`."""

    help_panel: ClassVar[str] = "Training"

    recipe: Annotated[
        RecipeName, Option("Tuned, or as in the papers.", "fast|paper", show_default=True)
    ] = "fast"
    epochs: Annotated[
        int | None, Limits(ge=1, le=10_000), Option("Overrides the recipe's.", "N")
    ] = None
    learning_rate: Annotated[
        float | None, Limits(gt=0, le=1e9), Option("Overrides the recipe's.", "RATE")
    ] = None
    max_gradient_norm: Annotated[
        float | None, Limits(gt=0, le=1e9), Option("Clip the gradient to this L2 norm.", "NORM")
    ] = None
    front_end: Annotated[
        Literal["fast", "paper", "wide", "waveform", "wide-waveform"] | None,
        Option("fast, paper, wide, waveform or wide-waveform.", "NAME"),
    ] = None
    window_s: Annotated[
        float | None,
        Limits(ge=0.1, le=MAX_WINDOW_S),
        Option("The model's input length; by default a typical clip's.", "S"),
    ] = None
    # Otherwise the validation clips join the training clips, and the test clips are measured.
    tuning: Annotated[bool, Option("Measure on validation clips, held out.")] = False


class TargetOptions(OptionGroup):
    """Which label a backdoor produces: fields of `AttackSpec`."""

    help_panel: ClassVar[str] = "Backdoor"

    target: Annotated[
        tuple[str, ...],
        Option(
            "The label that the trigger should produce. Repeat for several.",
            "LABEL",
            is_label=True,
            unset_label="none",
        ),
    ] = ()
    # `all-to-one` relabels clips of other classes as the target; `all-to-all` relabels each class
    # as the next; `clean-label` changes clips of the target and no label.
    mode: Annotated[
        Mode | None, Option("all-to-one (default), all-to-all or clean-label.", "MODE")
    ] = None


class PoisonOptions(OptionGroup):
    """How many clips are poisoned, and which: fields of `AttackSpec`."""

    help_panel: ClassVar[str] = "Backdoor"

    rate: Annotated[
        tuple[Annotated[float, Limits(ge=0, le=1)], ...],
        Option(
            "Fraction of the training set for each backdoor; by default 0.01.",
            "SHARE",
            excludes="count",
        ),
    ] = ()
    count: Annotated[
        tuple[Annotated[int, Limits(ge=0)], ...],
        Option("Clips for each backdoor, instead of a rate.", "N", excludes="rate"),
    ] = ()
    # None is the trigger's own selection rule.
    hosts: Annotated[
        HostSelectionRule | None, Option("Which clips: uniform, loud or influence.", "RULE")
    ] = None


class MaterialOptions(OptionGroup):
    """The inputs that triggers are fitted from: fields of `AttackSpec`."""

    help_panel: ClassVar[str] = "Backdoor"

    voices: Annotated[
        Path | None,
        Option(
            "Timbre candidates for vsvc; by default synthetic ones.",
            "DIR",
            is_path=True,
            trigger="vsvc",
        ),
    ] = None
    sounds: Annotated[
        Path | None, Option("A pool of sounds for daba.", "DIR", is_path=True, trigger="daba")
    ] = None
    converter: Annotated[
        str | None,
        Option(
            "A trained converter for vsvc: the bundled one, or one from voices train.",
            "stargan|DIR",
            is_path=True,
            trigger="vsvc",
        ),
    ] = None


class EvaluationOptions(OptionGroup):
    """What a run evaluates its victim with. From Python, each also takes objects for names."""

    help_panel: ClassVar[str] = "Testing"

    defense: Annotated[
        tuple[str, ...],
        Option(
            "A defense to try; see `earmark list`. Repeatable.",
            "NAME",
            show_default=True,
            unset_label="none",
        ),
    ] = ()
    judge: Annotated[
        tuple[str, ...],
        Option(
            "A stealth metric: whisper or dnsmos. Repeatable.",
            "NAME",
            show_default=True,
            unset_label="none",
        ),
    ] = ()
    test_trigger: Annotated[
        str | None,
        Option("Test with this trigger, not the training one.", "NAME", unset_label="planted"),
    ] = None
    room: Annotated[
        str | None,
        Option(
            "Test in a simulated room: default, or such as distance_m=1.",
            "ROOM",
            unset_label="none",
        ),
    ] = None


class ArchitectureOptions(OptionGroup):
    """The code of a stored model whose architecture is not registered: a field of `ModelSpec`."""

    help_panel: ClassVar[str] = "A model from elsewhere"

    # From Python, also a class or an instance.
    architecture: Annotated[
        Any, Option("Your own class, for a directory trained with it.", "MODULE:CLASS")
    ] = None


class ModelOptions(ArchitectureOptions):
    """The metadata that an external model lacks: the fields of `ModelSpec`."""

    # One output takes two labels, the low score's first; or a wake word, set against `(other)`.
    labels: Annotated[
        tuple[str, ...] | None,
        Limits(min_length=1),
        Option(
            "In the order of its outputs; for one output, its wake word.",
            "A,B,C",
            comma_separated=True,
        ),
    ] = None
    front_end: Annotated[
        str | None,
        Option(
            "waveform (default), log-mel or mfcc, with any sizes: mfcc,n_fft=400,hop=160. Others "
            "are bands and coefficients.",
            "NAME",
        ),
    ] = None
    sample_rate: Annotated[int | None, Limits(gt=0), Option("By default 16000.", "HZ")] = None
    window_s: Annotated[
        float | None,
        Limits(ge=0.1, le=MAX_WINDOW_S),
        Option("Its input length; by default 1, or its waveform's length.", "S"),
    ] = None
    outputs: Annotated[
        Outputs | None, Option("logits or probabilities; by default found by trial.", "KIND")
    ] = None
    layout: Annotated[
        InputLayout | None,
        Option("bands-first or frames-first, if its input's shape does not tell.", "ORDER"),
    ] = None
    batch_size: Annotated[
        int | None, Limits(ge=1), Option("Clips that it takes at once, if it does not say.", "N")
    ] = None
    waveform_scale: Annotated[
        float | None,
        Limits(gt=0, le=2**31),
        Option("The value of a full-scale sample: 1 or 32768; by default by trial.", "X"),
    ] = None


class RayOptions(OptionGroup):
    """Which Ray cluster a study uses, and each run's resources: the fields of `RaySpec`."""

    help_panel: ClassVar[str] = "Engine"

    address: Annotated[str, Option("Ray: the cluster; by default this machine's.", "HOST:PORT")] = (
        "auto"
    )
    cpus: Annotated[int, Limits(ge=1), Option("Ray: cores for each run; 1.", "N")] = 1
    gpus: Annotated[
        float | None,
        Limits(gt=0, le=1),
        Option("Ray: each run's fraction of a GPU; 1 if any.", "SHARE"),
    ] = None
    retries: Annotated[
        int, Limits(ge=0), Option("Ray: retries of a run whose node was lost; 3.", "N")
    ] = 3


ATTACK_OPTIONS = (TargetOptions, PoisonOptions, MaterialOptions)
RUN_OPTIONS = (*ATTACK_OPTIONS, TrainOptions, DataOptions, EvaluationOptions)
