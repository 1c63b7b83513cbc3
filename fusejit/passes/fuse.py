"""Fusion."""

from fusejit.ir import Graph


def fuse(graph: Graph) -> Graph:
    return graph
