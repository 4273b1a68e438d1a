"""The manual is short, and its links, source paths, commands, flags and doubts match the tree."""

import re
import shlex
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from cloneward.cli.commands import app

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "cloneward"
MOST_WORDS = 48_000
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


@cache
def tokens(page):
    """Blocks in order, each followed by its inline parts."""
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def anchors(page):
    """As GitHub makes them from headings."""
    seen, found = Counter(), set()
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children if part.type in ("text", "code_inline"))
            slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def links(page):
    for token in tokens(page):
        if token.type in ("link_open", "image"):
            yield token.attrs.get("href") or token.attrs["src"]
        elif token.type in ("html_block", "html_inline"):
            yield from re.findall(r'(?:href|src)="([^"]+)"', token.content)


def broken_links(page):
    for link in links(page):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        has_anchor = url.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and unquote(url.fragment) not in anchors(target)):
            yield link


def missing_source_paths(page):
    """A Python file in backticks must be in the tree, and so must a folder inside one of our packages."""
    for name in (token.content for token in tokens(page) if token.type == "code_inline"):
        if not re.fullmatch(r"[\w/.-]+(\.py|/)", name):
            continue
        is_ours = name.endswith(".py") or (PACKAGE / name.partition("/")[0]).is_dir()
        if is_ours and not (PACKAGE / name).exists() and not (ROOT / name).exists():
            yield name


@cache
def flags_by_command():
    return {
        name: {"--help", *(flag for param in command.params for flag in (*param.opts, *param.secondary_opts))}
        for name, command in get_command(app).commands.items()
    }


def unknown_commands_and_flags(page):
    code = "\n".join(token.content for token in tokens(page) if token.type == "fence").replace("\\\n", " ")
    for name, rest in re.findall(r"^[$ ]*(?:\S*/)?cloneward +([a-z]\S*)(.*)", code, re.MULTILINE):
        if name not in flags_by_command():
            yield name
            continue
        flags = [word.partition("=")[0] for word in shlex.split(rest, comments=True) if word.startswith("--")]
        yield from (f"{name} {flag}" for flag in flags if flag not in flags_by_command()[name])


@each_page
def test_relative_links_and_anchors_resolve(page):
    assert list(broken_links(page)) == []


@each_page
def test_commands_and_their_flags_exist(page):
    assert list(unknown_commands_and_flags(page)) == []


@each_page
def test_the_source_paths_exist(page):
    assert list(missing_source_paths(page)) == []


def test_every_doubt_is_explained():
    source = "".join(path.read_text(encoding="utf-8") for path in (PACKAGE / "evaluation").glob("*.py"))
    ids = set(re.findall(r'Doubt\(\s*"([a-z-]+)"', source))
    explained = {token.content for token in tokens(ROOT / "docs" / "report.md")}
    assert len(ids) > 20 and ids - explained == set()


def test_the_manual_keeps_within_its_words():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) <= MOST_WORDS


def test_mistakes_in_a_page_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `--out`, at last\n"
        '[here](#--out-at-last) [a](#nowhere) [b](page.md#gone) [c](lost.md) <img src="lost.png">\n'
        "`errors.py`, `tests/toy.py`, `data/readers/`, `photos/`, `data/gone/` and `lost.py`\n"
        "```sh\n"
        "cloneward audit m --data d --no-defense-aware \\\n    --pol p  # not --this\n"
        "cloneward export m --out=o --budget 5\n"
        "cloneward steal m\n"
        "```\n"
    )
    assert list(broken_links(page)) == ["#nowhere", "page.md#gone", "lost.md", "lost.png"]
    assert list(missing_source_paths(page)) == ["data/gone/", "lost.py"]
    assert list(unknown_commands_and_flags(page)) == ["audit --pol", "export --budget", "steal"]
