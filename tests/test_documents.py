"""The code in the manual and the examples runs, and links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from torch_tiers.cli import make_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUNNABLE = ["README.md", "docs/inference.md", "docs/modules.md", "docs/architecture.md"]


def blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", path.read_text(), re.M | re.S)


def run(*arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "TiersWarning" not in done.stderr
    return done.stdout


@pytest.mark.parametrize("page", RUNNABLE)
def test_the_code_of_a_page_runs(page, tmp_path):
    assert run("-c", "\n".join(blocks(ROOT / page, "python")), folder=tmp_path).strip()


@pytest.mark.slow
def test_the_tour_runs(tmp_path):
    output = run(ROOT / "examples" / "tour.py", folder=tmp_path)
    assert output.count("same bits: True") == 3 and "99 hits" in output


@pytest.mark.slow
def test_the_generation_example_answers(tmp_path):
    assert "Paris" in run(ROOT / "examples" / "generate.py", folder=tmp_path)


def test_every_command_in_the_manual_parses():
    shell = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"^torch-tiers (.*)", shell, re.M)
    assert commands
    for command in commands:
        make_parser().parse_args(shlex.split(command, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_a_page_and_its_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
