"""The checks of the manual that start no process. tests/manual runs its commands and examples."""

import ast
import re
import runpy

import pytest

from scripts import write_reference
from tests.manual.transcripts import CHECKOUT, PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_snippets_run_and_links_lead_somewhere(page, tmp_path):
    text = page.read_text()
    snippets = re.findall(r"```python\n(?!# \w+\.py)(.*?)```", text, re.DOTALL)
    (tmp_path / "snippets.py").write_text("\n".join(snippets))
    runpy.run_path(str(tmp_path / "snippets.py"))
    prose = re.sub(r"`+[^`]*`+", "", text)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / (file or page.name)
        assert linked.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", line).replace(" ", "-") for line in headings]


def test_the_lists_of_shapes_read_as_they_are_said_to(cli, tmp_path):
    counts = []
    for text in re.findall(r"```shapes\n(.*?)```", write_reference.PAGE.read_text(), re.DOTALL):
        (tmp_path / "list").write_text(text)
        counts.append(len(cli.json("problems", "list")))
    assert counts == [1, 6]


def test_the_reference_is_up_to_date():
    page = write_reference.PAGE.read_text()
    assert page == write_reference.refreshed(page), "run `python -m scripts.write_reference`"


def test_troubleshooting_quotes_messages_that_the_source_has():
    strings = "\n".join(
        node.value
        for file in (CHECKOUT / "autotune").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    quoted = re.findall(r"(?m)^\| `(.*?)` \|", (CHECKOUT / "docs/troubleshooting.md").read_text())
    assert quoted
    assert [message for message in quoted if message not in strings] == []
