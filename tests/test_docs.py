"""The guides' examples run, links resolve, and the measurements page matches its records."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
CODE_BLOCK = re.compile(r"(<!-- not run: [^>]* -->\n)?```(\w*)\n(.*?)```", re.S)


def get_relative_path(page):
    return page.relative_to(ROOT).as_posix()


def collect_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text("utf-8")), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=get_relative_path)
def test_page_links_resolve(page):
    for link in re.findall(
        r"\]\((?!https?:)([^)]+)\)", CODE_BLOCK.sub("", page.read_text("utf-8"))
    ):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in collect_anchors(target), link


def test_every_page_is_linked_from_another():
    linked = {
        (page.parent / path).resolve()
        for page in PAGES
        for path in re.findall(r"\]\(([^)#]+\.md)", page.read_text("utf-8"))
    }
    assert [get_relative_path(page) for page in PAGES if page not in linked] == ["README.md"]


def test_measurements_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "benchmarks" / "measurements.py"))
    expected = script["render_page"]()
    assert script["PAGE"].read_text("utf-8") == expected, "Run python benchmarks/measurements.py."


@pytest.mark.slow
@pytest.mark.parametrize("guide", sorted(ROOT.glob("docs/guides/*.md")), ids=get_relative_path)
def test_guide_runs_in_empty_directory(guide, tmp_path):
    """A block that starts with `# name.py` is saved; `# exits with 3` is a command's status."""

    def run_python(arguments, status=0):
        process = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, encoding="utf-8"
        )
        assert process.returncode == status, (arguments, process.stdout, process.stderr)

    blocks = [
        (language, text)
        for skip, language, text in CODE_BLOCK.findall(guide.read_text("utf-8"))
        if not skip
    ]
    assert blocks
    for language, text in blocks:
        if file := re.match(r"# (\w+\.(?:py|toml))\n", text):
            (tmp_path / file[1]).write_text(text, "utf-8")
        elif language == "python":
            run_python(["-c", text])
        elif language == "sh":
            for line in text.replace("\\\n", "").splitlines():
                status = re.search(r"# exits with (\d)", line)
                run_python(
                    ["-m", *shlex.split(line, comments=True)], int(status[1]) if status else 0
                )
