"""The schema of a study file.

```toml
version = 1
title = "Semitones"

[settings]                       # for every run
trigger = "pbsm"
target = "left"

[grid]                           # every combination
"trigger.semitones" = [3, 5, 7]
seed = [0, 1, 2]

[grid.victim]                    # an axis of named cases, whose settings vary together
small = { model = "tcresnet" }
recurrent = { model = "lstm", epochs = 40 }
```
"""

from pydantic import JsonValue

from earmark.options import RUN_OPTIONS, collect_options
from earmark.records import FrozenModel
from earmark.studies.presets.presentation import ReportSpec

VERSION = 1
MAX_RUNS = 10_000
NONE = "none"

PARAMETERIZED_KEYS = ("trigger", "test_trigger", "room", "defense")
RUN_DECLARATIONS = collect_options(*RUN_OPTIONS)
SETTING_KEYS = ("data", "model", "seed", "trigger", *RUN_DECLARATIONS)

Settings = dict[str, JsonValue]


class Study(FrozenModel):
    """A study file, with dotted keys written out and every axis turned into cases.

    Attributes:
        name: The file's name without its suffix.
        title: A heading for the reports.
        description: A paragraph for them.
        settings: What every run is given, unless an axis says otherwise.
        axes: For each axis, the settings of each of its values, by the value's label.
        cased: The axes of named cases, as opposed to those that list a setting's values.
        report: How the results are laid out.
    """

    name: str
    title: str
    description: str
    settings: Settings
    axes: dict[str, dict[str, Settings]]
    cased: tuple[str, ...]
    report: ReportSpec
