"""The manual's Python examples run, and its links lead somewhere."""

import re

import pytest

from tests.support import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """An example that can't run here, such as SLURM's, is fenced as `py`."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_examples_run_as_cells(fresh_kernel, page):
    for example in examples(page):
        fresh_kernel.run(example)


@pytest.mark.parametrize("page", [ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[\w+\]\((docs/.*?)\)", README.read_text(), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]
