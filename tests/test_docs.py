"""The links in the README and under docs/ lead somewhere, and the test files that they name exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors_of(page):
    """The anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def is_broken(link, page):
    file, _, anchor = link.partition("#")
    linked = page.parent / file if file else page
    return not linked.exists() or (anchor != "" and anchor not in anchors_of(linked))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_exist(page):
    without_code = re.sub(r"`[^`]*`", "", prose_of(page))
    links = [link for link in re.findall(r"\]\(([^)]+)\)", without_code) if "://" not in link]
    assert [link for link in links if is_broken(link, page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_test_files_exist(page):
    paths = re.findall(r"`(tests/[\w/]+\.py)`", prose_of(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []
