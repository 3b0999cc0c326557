"""The links of the manual resolve, and its generated pages are current."""

import re
from pathlib import Path
from runpy import run_path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {
    page: page.read_text(encoding="utf-8") for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}


def list_anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?ms)^```.*?^```$", "", PAGES[page]))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_exist(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
    for path in re.findall(r"(?<![\w/.])(?:\w+/)+\w+\.py", PAGES[page]):
        assert (ROOT / path).exists() or (ROOT / "holo" / path).exists(), path


def test_readme_lists_every_page():
    assert not [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in PAGES[ROOT / "README.md"]
    ]


def test_generated_pages_match_the_code():
    pages = run_path(str(ROOT / "docs/generate_reference.py"))["build_pages"]()
    assert [name for name, content in pages.items() if PAGES[ROOT / "docs" / name] != content] == [], (
        "make docs"
    )


def test_contributing_shows_the_tested_error_type():
    _, source = (ROOT / "tests/plugins/word_order.py").read_text().split('"""\n\n', 1)
    assert source in PAGES[ROOT / "CONTRIBUTING.md"]
