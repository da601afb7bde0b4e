"""Every example in the docs runs, and every link and path leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(blocks(page, "python"))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code, tmp_path, monkeypatch):
    if "import torch" in code:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    exec(compile(code, "example", "exec"), {"__name__": "__main__"})


def test_examples_that_change_the_process_run_in_their_own():
    (code,) = blocks(ROOT / "docs/migrating.md", 'python title="a process of its own"')
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_example_of_fusion_shows_what_the_command_prints(tmp_path, monkeypatch):
    """Only the lowered form is the same on every processor."""
    page = ROOT / "docs/architecture.md"
    (code,), (transcript,) = blocks(page, "python"), blocks(page, "console")
    test_example_runs(code, tmp_path, monkeypatch)
    command, shown = transcript.removeprefix("$ ").split("\n", 1)
    printed = subprocess.check_output([sys.executable, "-m", *command.split()], text=True)
    assert printed.strip() == shown.strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_named_paths_exist():
    """A page may leave out the folders that a path begins with."""
    folders = ("src", "tests", "scripts", "benchmarks", "examples")
    paths = [f"/{path.relative_to(ROOT).as_posix()}" for folder in folders for path in (ROOT / folder).rglob("*")]
    named = {name for page in PAGES for name in re.findall(r"`(\w[\w/]*(?:\.py|/))`", page.read_text("utf-8"))}
    assert [name for name in named if not any(path.endswith("/" + name.rstrip("/")) for path in paths)] == []
