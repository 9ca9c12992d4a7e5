"""Runs the Python blocks of the README and the manual, each page in one namespace."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

from batchrules._core import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def run_page(page, module):
    text = page.read_text(encoding="utf-8")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == len(re.findall(r"^[ >]*```py", text, re.MULTILINE)), "a malformed fence"
    for block in blocks:
        # The blank lines make a traceback point at the page's own line.
        source = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        exec(compile(source, page, "exec"), vars(module))


@pytest.fixture
def module(tmp_path, monkeypatch):
    """A namespace for one page. The files that it writes and the rules that it adds go away."""
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_links", list(registry._links))
    yield module
    registry.disable()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, module):
    run_page(page, module)


def test_blocks_share_names_and_a_failure_points_at_its_line(tmp_path, module):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n```sh\nls\n```\n- then\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run_page(page, module)
    assert page.read_text().splitlines()[caught.traceback[-1].lineno] == "  1 / x"
