"""`earmark inspect`."""

from typing import Any

from earmark.api.options import build_spec, check_options
from earmark.corpora import DataSpec, load_corpus
from earmark.corpora.inventory import Inventory
from earmark.files import PathLike
from earmark.options import DataOptions


def inspect(data: PathLike, **options: Any) -> Inventory:
    """Decode a corpus, and account for every file in it.

    Args:
        data: The corpus: a directory or a manifest.
        options: `classes`, `split` and the command's other options, under the same names. A
            speaker's utterances are counted whole, unless `pieces` is given.
    """
    check_options(options, DataOptions)
    spec = build_spec(options, DataSpec)
    return Inventory.from_corpus(load_corpus(data, spec, keep_utterances=spec.pieces is None))
