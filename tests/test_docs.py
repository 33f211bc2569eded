"""The Markdown pages link only to files and headings that exist."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def tokens(page: Path) -> list[Token]:
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page: Path) -> Iterator[str]:
    """Yields the anchor that GitHub gives each heading."""
    for opening, text in itertools.pairwise(tokens(page)):
        if opening.type == "heading_open":
            yield re.sub(r"[^\w -]", "", text.content.lower()).replace(" ", "-")


def relative_links(page: Path) -> Iterator[tuple[Path, str]]:
    """Yields the file and the anchor of each link or image that names no other site."""
    for block in tokens(page):
        for token in block.children or []:
            target = str(token.attrs.get("href") or token.attrs.get("src") or "")
            if target and ":" not in target:
                path, _, anchor = target.partition("#")
                yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page: Path) -> None:
    broken = [
        f"{file}#{anchor}"
        for file, anchor in relative_links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page() -> None:
    listed = {file for file, _ in relative_links(ROOT / "README.md")}
    assert [page for page in PAGES if page.resolve() not in listed] == [ROOT / "README.md"]
