"""The graph: immutable SSA with concrete shapes and dtypes."""

from fusejit.ir.builder import apply, apply_many, enclose, inline, mark, rewrite
from fusejit.ir.graph import (
    Array,
    Cotangent,
    DType,
    Graph,
    Host,
    Node,
    Op,
    Shape,
    SparseCotangent,
    Term,
    Terms,
    Type,
    Value,
)
from fusejit.ir.printing import format_graph
from fusejit.ir.source import GradientSource, Source, current_source, sourced
from fusejit.ir.verifier import verify

__all__ = [
    "Array",
    "Cotangent",
    "DType",
    "GradientSource",
    "Graph",
    "Host",
    "Node",
    "Op",
    "Shape",
    "Source",
    "SparseCotangent",
    "Term",
    "Terms",
    "Type",
    "Value",
    "apply",
    "apply_many",
    "current_source",
    "enclose",
    "format_graph",
    "inline",
    "mark",
    "rewrite",
    "sourced",
    "verify",
]
