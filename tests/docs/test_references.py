"""Whatever the manual names exists: pages, headings, files, modules, flags and make targets."""

import itertools
import re
from urllib.parse import unquote, urlsplit

import pytest

from asyncllm.cli.vllm.table import TABLE
from tests.docs.pages import PAGES, tokens
from tests.isolation import ROOT
from tests.promises.surface import commands

pytestmark = pytest.mark.parametrize("page", PAGES)

FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
FLAGS = {
    path: {"--help"} | {flag for one in command.params for flag in (*one.opts, *one.secondary_opts)}
    for path, command in commands()
}
# Flags of other programs, which these pages name without the program.
FOREIGN_FLAGS = {
    "docs/from-vllm.md": {"--chunk-size", "--disable-prefix-caching", "--max-num-batched-token", *TABLE.flags()},
}


def code(page):
    """Each command or other piece of code, in the text or in a block."""
    for token in tokens(page):
        if token.type == "code_inline" or (token.type == "fence" and token.info in ("sh", "")):
            for line in token.content.replace("\\\n", " ").splitlines():
                yield from map(str.strip, re.split(r" \| | && | # ", line))


def anchors(page):
    """The anchors that GitHub makes from the page's headings."""
    headings = (text for start, text in itertools.pairwise(tokens(page)) if start.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.content.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve(page):
    broken = []
    for link in filter(None, (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page))):
        if not (url := urlsplit(link)).scheme:
            target = (ROOT / page).parent / unquote(url.path) if url.path else ROOT / page
            if not target.exists() or (url.fragment and url.fragment not in anchors(target)):
                broken.append(link)
    assert not broken, f"{page} links to {broken}"


def test_files_exist(page):
    folders = "asyncllm|benchmarks|connectors|docs|kvcache|mocks|ops|scripts|tests"
    paths = {path for piece in code(page) for path in re.findall(rf"(?<!\S)(?:{folders})/[\w/.-]*", piece)}
    missing = sorted(path for path in paths if not (ROOT / path).exists())
    assert not missing, f"{page} names {missing}"


def test_modules_exist(page):
    pattern = r"(?<!\S)(?:benchmarks|tests)(?:\.\w+)+"
    modules = {module for piece in code(page) for module in re.findall(pattern, piece)}
    missing = sorted(module for module in modules if not (ROOT / f"{module.replace('.', '/')}.py").exists())
    assert not missing, f"{page} names {missing}"


def test_flags_exist(page):
    """A flag named without a command must belong to one of our commands or scripts. Other programs are not checked."""
    scripts = "".join(file.read_text() for file in (*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/*.py")))
    anyones = set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', scripts)).union(*FLAGS.values())
    unknown = set()
    for piece in code(page):
        flags = {flag.replace("_", "-") for flag in FLAG.findall(piece)}
        if own := [known for path, known in FLAGS.items() if re.search(rf"\b{path} ", piece)]:
            unknown |= flags - own[0]
        elif re.match(r"-|make |\S*python -m (benchmarks|tests)", piece):
            unknown |= flags - anyones - FOREIGN_FLAGS.get(page, set())
    assert not unknown, f"{page} names {sorted(unknown)}"


def test_make_targets_exist(page):
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    named = {match[1] for piece in code(page) if (match := re.match(r"(?:\w+=\S+ )*make ([a-z][\w-]*)", piece))}
    assert named <= targets, f"{page} names {sorted(named - targets)}"
