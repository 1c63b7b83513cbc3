"""A graph at one stage of compilation, as readable Python."""

from __future__ import annotations

import re
from dataclasses import dataclass

from fusejit.ir import Graph, format_graph
from fusejit.report.markup import listing, page

MOST_LINES = 200
# IPython keeps a cell's text in a file named by its hash.
_CELL_COMMENT = re.compile(r"# \d{6,}\.py:")


@dataclass(frozen=True, repr=False)
class Stage:
    name: str
    graph: Graph

    def __repr__(self) -> str:
        return _CELL_COMMENT.sub("# cell:", format_graph(self.graph, self.name.replace(" ", "_")))

    def _repr_html_(self) -> str:
        return page(listing(str(self), "python", MOST_LINES, "stage"))
