"""Install Earmark outside the checkout, without extras, and run it offline."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions, version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TORCH_PREFIXES = ("torch", "triton", "nvidia", "cuda")
OFFLINE_SCRIPT = """
import socket, sys, earmark.cli
assert earmark.__file__.startswith(sys.prefix)
socket.socket.connect = socket.getaddrinfo = None
earmark.cli.main()
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """The interpreter of an environment with only torch, symlinked because of its size."""
    directory = tmp_path_factory.mktemp("environment")
    venv.create(directory)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    torch_distributions = [
        distribution
        for distribution in distributions()
        if distribution.name.startswith(TORCH_PREFIXES)
    ]
    for top_level_path in {
        distribution.locate_file(file.parts[0])
        for distribution in torch_distributions
        for file in distribution.files
    }:
        if top_level_path.name not in ("..", "__pycache__"):
            (site / top_level_path.name).symlink_to(top_level_path)
    return directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def build_wheel(directory):
    run_pip("wheel", "--no-deps", "--wheel-dir", directory, ROOT)
    return next(directory.glob("earmark-*.whl"))


def get_git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [build_wheel, get_git_url])
def test_installed_package_works_offline(source, python, tmp_path):
    run_pip("--python", python, "uninstall", "--yes", "earmark")
    torch_requirement = f"torch=={version('torch')}"  # so that pip never writes through the links
    run_pip("--python", python, "install", "--no-compile", torch_requirement, source(tmp_path))

    def run_earmark(*arguments):
        process = subprocess.run(
            [python, "-I", "-c", OFFLINE_SCRIPT, *arguments, "--json"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    assert run_earmark("demo")["attack_success_rate"] > 0.9
    assert (tmp_path / "earmark-demo" / "report.html").exists()
    assert "smoke" in run_earmark("list")["presets"]
