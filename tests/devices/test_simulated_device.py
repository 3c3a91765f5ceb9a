import os
import subprocess
import sys
from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parent


@pytest.mark.slow
def test_cases_pass_on_the_simulated_device():
    """Run every `cases_*.py` in one subprocess, since a torch backend cannot be unregistered."""
    search_path = os.pathsep.join([str(DIRECTORY), *filter(None, [os.getenv("PYTHONPATH")])])
    plugins = "-p", "simulated_device", "-p", "no:cacheprovider"
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *plugins, *sorted(DIRECTORY.glob("cases_*.py"))],
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
