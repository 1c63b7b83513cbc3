"""A diagram as SVG, laid out by Graphviz. The page's style sheet gives it its colours."""

from __future__ import annotations

import html
import importlib.util
import re
import subprocess
import sys
from collections.abc import Iterator

from fusejit.report.diagram import Box, Cluster, Diagram

TINTS = 8
TIMEOUT_SECONDS = 20

# In a process of its own, a layout that crashes or never ends cannot take a notebook's kernel with it.
LAYOUT = (
    "import sys, pygraphviz;"
    "graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode());"
    "sys.stdout.buffer.write(graph.draw(format='svg', prog='dot'))"
)
SETTINGS = """
graph [bgcolor=transparent newrank=true ranksep=0.22 nodesep=0.22 fontname=Helvetica fontsize=11 labeljust=l]
node [shape=box style=rounded fontname=Helvetica fontsize=10 height=0.24 width=0.5 margin="0.1,0.04"]
edge [arrowsize=0.55]
"""


class NoDrawing(Exception):
    """Says why there is no picture."""


def draw(diagram: Diagram) -> str:
    if importlib.util.find_spec("pygraphviz") is None:
        raise NoDrawing('The graph is drawn with pygraphviz: pip install "fusejit[notebook]"')
    try:
        finished = subprocess.run(
            [sys.executable, "-P", "-c", LAYOUT],
            input=dot_source(diagram).encode(errors="replace"),
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise NoDrawing(f"Graphviz could not lay out this graph ({type(error).__name__}).") from error
    svg = finished.stdout.decode()
    # Titles would show as tooltips, and ids would clash between two reports in one notebook.
    svg = re.sub(r"<!--.*?-->\n|<title>.*?</title>\n?", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    return re.sub(r'<g id="\w+"', "<g", svg)


def dot_source(diagram: Diagram) -> str:
    names: dict[Box, str] = {}
    lines = ["digraph {", SETTINGS, *contents(diagram.root, names, "")]
    has_forward = any(box.kind != "end" and not box.is_backward for box in names)
    for start, end in diagram.arrows:
        if has_forward and start.is_backward and end.is_backward:
            # The backward pass climbs beside the forward pass, each op near the one it differentiates.
            lines.append(f"{names[end]} -> {names[start]} [dir=back class=backward]")
        elif has_forward and end.is_backward:
            lines.append(f"{names[start]} -> {names[end]} [constraint=false class=saved]")
        else:
            lines.append(
                f"{names[start]} -> {names[end]} [class={'backward' if start.is_backward else 'forward'}]"
            )
    return "\n".join([*lines, "}"])


def contents(frame: Cluster, names: dict[Box, str], path: str) -> Iterator[str]:
    sides = [[box for box in frame.boxes.values() if box.is_backward == side] for side in (False, True)]
    is_divided = frame.tint is not None and all(sides)
    for side, boxes in zip(("forward", "backward"), sides, strict=True):
        if is_divided:
            yield f"subgraph cluster{path}_{side} {{ label={side} class=side fontsize=9 margin=4"
        for box in boxes:
            names[box] = f"n{len(names)}"
            yield f'{names[box]} [label={quoted(box.lines)} class="{box.kind} {side}"]'
        yield "}" * is_divided
    for number, inner in enumerate(frame.frames.values()):
        kind = "loop" if inner.tint is None else f"kernel t{inner.tint % TINTS}"
        yield f'subgraph cluster{path}_{number} {{ label={quoted([inner.title])} class="{kind}" style=rounded'
        yield from contents(inner, names, f"{path}_{number}")
        yield "}"


def quoted(lines: list[str]) -> str:
    """Graphviz expands entities in a label, and gives a meaning to backslashes."""
    printable = ("".join(c if c.isprintable() else "?" for c in line) for line in lines if line)
    return '"' + "\\n".join(html.escape(line).replace("\\", "\\\\") for line in printable) + '"'
