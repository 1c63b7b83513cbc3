"""Graphs as readable text."""

from __future__ import annotations

import dataclasses
import os
import textwrap

from fusejit.ir.graph import Graph, Op, Value


def format_graph(graph: Graph, name: str = "graph") -> str:
    names: dict[Value, str] = {}

    def declare(value: Value) -> str:
        return f"{names.setdefault(value, f'v{len(names)}')}: {value!r}"

    lines = [f"def {name}({', '.join(map(declare, graph.inputs))}):"]
    for node in graph.nodes:
        arguments = [names[value] for value in node.inputs] + parameters(node.op)
        place = f"  # {os.path.basename(node.source.file)}:{node.source.line}" if node.source else ""
        results = ", ".join(map(declare, node.outputs))
        lines.append(f"    {results} = {node.op.name}({', '.join(arguments)}){place}")
        lines.extend(textwrap.indent(format_graph(inner, "inner"), " " * 8) for inner in node.op.graphs)
    lines.append(f"    return {', '.join(names[value] for value in graph.outputs)}")
    return "\n".join(lines)


def parameters(op: Op) -> list[str]:
    if not dataclasses.is_dataclass(op):
        return []
    shown = [(field.name, getattr(op, field.name)) for field in dataclasses.fields(op) if field.repr]
    return [f"{name}={value}" for name, value in shown if not isinstance(value, Graph)]
