"""The examples in the manual run and give what they show, and the manual's links lead somewhere."""

import re

import pytest

from tests import pages
from tests.pages import PAGES, ROOT

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def pages_with(wanted):
    found = [page for page in PAGES if any(map(wanted, pages.examples(page)))]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


@pages_with(lambda block: not block.is_slow)
def test_examples_give_what_they_show(page, sandbox, four_processes):
    pages.run([block for block in pages.examples(page) if not block.is_slow], four_processes)


@pytest.mark.slow
@pages_with(lambda block: block.is_slow or block.is_script)
def test_slow_examples_do_too_and_scripts_run_as_files(page, sandbox):
    pages.run(pages.examples(page))


def escapes(page):
    """The blocks that look like Python or like our commands, and that no test would run in full."""
    python, command = r"(?m)^\s*(>>> |import \w|from [\w.]+ import |def \w+\(|(\w+ = )?mw\.\w+\()", r"(?m)^meshwright "
    return [
        str(block)
        for block in pages.blocks(page)
        if (not block.is_python and (block.language.lower().startswith("py") or re.search(python, block.text)))
        or (block.is_python and ("doctest: +SKIP" in block.text or block.note not in ("", "slow")))
        or (block.language != "sh" and re.search(command, block.text))
    ]


@every_page
def test_no_example_escapes_the_tests(page):
    assert escapes(page) == []
    assert not re.search(r"(?m)^\s*(```|~~~|>>> )", pages.prose(page))


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"(?m)^#+ (.+)", pages.prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's file and anchor."""
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", pages.prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def broken_links(page):
    return [
        (to.name, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))
    ]


@every_page
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} - {to for to, _ in links(ROOT / "README.md")} == set()


@pytest.mark.parametrize(
    "text",
    [
        "```pycon\n>>> 1 + 1\n3\n```",
        "- In a list:\n\n  ```python\n  assert 1 + 1 == 3\n  ```",
        "```python\nprint(1 + 1)\n```\n\n```text\n3\n```",
        '```python\nif __name__ == "__main__":\n    raise SystemExit(1)\n```',
        "```sh\nmeshwright show --mesh dp=2 tp\n```",
        "```console\n$ meshwright show --mesh dp=2 dp\nanother picture\n```",
    ],
)
def test_a_wrong_example_fails(text, sandbox):
    (page := sandbox / "page.md").write_text(text)
    with pytest.raises(AssertionError):
        pages.run(pages.examples(page))


@pytest.mark.parametrize(
    "text",
    [
        "```py\n1 + 1\n```",
        "```\nimport torch\n```",
        "```pycon\n>>> 1 + 1  # doctest: +SKIP\n```",
        "```bash\nmeshwright demo\n```",
    ],
)
def test_an_example_that_would_not_run_is_noticed(text, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    assert escapes(page) == ["page.md:1"]


def test_a_broken_link_or_anchor_is_noticed(tmp_path):
    (page := tmp_path / "page.md").write_text("## A `b`, c\n[1](#a-b-c) [2](page.md#d) [`3`](gone.md) [4](https://a.b)")
    assert broken_links(page) == [("page.md", "d"), ("gone.md", "")]
