"""Earmark tests speech classifiers against backdoors.

Each command is a function of the same name here. They are imported when first used, so that
`earmark --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from earmark.errors import EarmarkError

if TYPE_CHECKING:
    from earmark import defenses, triggers
    from earmark.api.air import air_export, air_score
    from earmark.api.audit import audit
    from earmark.api.cache import cache_clear, cache_show
    from earmark.api.demo import demo
    from earmark.api.evaluate import evaluate
    from earmark.api.export import export
    from earmark.api.fetch import fetch
    from earmark.api.inspect import inspect
    from earmark.api.list import list
    from earmark.api.listen import listen_make, listen_score
    from earmark.api.picture import picture_spectrograms, picture_tsne
    from earmark.api.poison import poison
    from earmark.api.repair import repair
    from earmark.api.report import report
    from earmark.api.run import run
    from earmark.api.scan import scan
    from earmark.api.study import study
    from earmark.api.train import train
    from earmark.api.trigger import trigger
    from earmark.api.voices import voices_select, voices_train

__version__ = "0.3.0"
__all__ = [
    "EarmarkError",
    "air_export",
    "air_score",
    "audit",
    "cache_clear",
    "cache_show",
    "defenses",
    "demo",
    "evaluate",
    "export",
    "fetch",
    "inspect",
    "list",
    "listen_make",
    "listen_score",
    "picture_spectrograms",
    "picture_tsne",
    "poison",
    "repair",
    "report",
    "run",
    "scan",
    "study",
    "train",
    "trigger",
    "triggers",
    "voices_select",
    "voices_train",
]


def __getattr__(name: str) -> Any:
    if name in ("defenses", "triggers"):
        return import_module(f"earmark.{name}")
    if name in __all__:
        return getattr(import_module(f"earmark.api.{name.partition('_')[0]}"), name)
    raise AttributeError(f"module 'earmark' has no attribute {name!r}")


def __dir__() -> Any:
    return __all__
