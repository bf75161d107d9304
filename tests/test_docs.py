import re
import runpy

import pytest

from autotune import Space, autotune
from tests.support import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_examples_run_and_links_lead_somewhere(page, tmp_path):
    text = page.read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    (tmp_path / "examples.py").write_text("\n".join(examples))
    runpy.run_path(str(tmp_path / "examples.py"), {"autotune": autotune, "Space": Space})
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"`+[^`]*`+", "", text)):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (file or page.name)).read_text())
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
