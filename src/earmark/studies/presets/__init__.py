"""The bundled studies, and the published results that they cite."""

import re
from pathlib import Path


def _get_natural_sort_key(path: Path) -> list[str | int]:
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", path.stem)]


PRESETS = {
    path.stem: path
    for path in sorted(Path(__file__).parent.glob("*.toml"), key=_get_natural_sort_key)
}
