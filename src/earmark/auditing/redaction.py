"""Removal of the user's absolute paths from a record that may be shared."""

import os
import re
from collections.abc import Callable
from pathlib import Path


def make_path_relativizer(root: Path) -> Callable[[str], str]:
    """Return a function that rewrites each absolute path in a text as relative to `root`."""
    replacements = {
        os.path.join(directory, ""): "../" * depth  # noqa: PTH118 (appends the separator)
        for spelling in (root.absolute(), root.resolve())
        for depth, directory in enumerate((spelling, *spelling.parents))
    }
    prefixes = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![^\s('\"])(?:{prefixes})(?=\S)")
    return lambda text: pattern.sub(lambda match: replacements[match[0]], text)
