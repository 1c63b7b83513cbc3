"""Every example in the README and the docs runs: each page from top to bottom, in a process of its own."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from code_blocks import as_script, python_blocks
from conftest import GPU

import fusejit

CHECKOUT = Path(__file__).parents[1]
PAGES = [
    page for page in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))) if python_blocks(page)
]
IMPORTS_CUPY = re.compile(r"^\s*(import .*\bcupyx?\b|from cupyx?\b)", re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    blocks = [(line, code) for line, code in python_blocks(page) if GPU or not IMPORTS_CUPY.search(code)]
    if not blocks:
        pytest.skip("needs CuPy and a CUDA device")
    script = tmp_path / f"{page.stem}_examples.py"
    script.write_text(as_script(blocks), encoding="utf-8")

    finished = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_blocks_are_found_and_keep_their_line_numbers(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  b = 2\n  ```\n")
    assert as_script(python_blocks(page)) == "\na = 1\n\n\n\n\n\n\nb = 2\n"


@pytest.mark.parametrize("name", fusejit.__all__)
def test_the_reference_gives_each_public_name_with_its_signature(name):
    thing, spelled = getattr(fusejit, name), name
    if not (isinstance(thing, type) and issubclass(thing, Exception)):
        parameters = inspect.signature(thing).parameters.values()
        spelled += str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
    assert f"### `{spelled}`" in (CHECKOUT / "docs/api.md").read_text(encoding="utf-8")
