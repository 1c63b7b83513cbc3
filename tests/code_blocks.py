"""The Python code in a Markdown page."""

import re
import textwrap

FENCED = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """Each block's code, with the number of lines above it."""
    text = page.read_text(encoding="utf-8")
    return [
        (text.count("\n", 0, found.start(2)), textwrap.dedent(found[2])) for found in FENCED.finditer(text)
    ]


def as_script(blocks):
    """One program in which every line keeps its number, so that a traceback points into the page."""
    script = ""
    for lines_above, code in blocks:
        script += "\n" * (lines_above - script.count("\n")) + code
    return script
