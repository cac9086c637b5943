"""Lists the manual's pages, and parses their Markdown."""

from markdown_it import MarkdownIt

from tests.isolation import ROOT

PAGES = [path.relative_to(ROOT).as_posix() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]


def tokens(page):
    """Yields the page's Markdown tokens in order, each block followed by its inline tokens."""
    for block in MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text()):
        yield block
        yield from block.children or ()


def fences(page, language):
    return [token for token in tokens(page) if token.type == "fence" and token.info == language]
