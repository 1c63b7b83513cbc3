"""The graph: immutable SSA with concrete shapes and dtypes."""

from fusejit.ir.arrays import Array, DType, Namespace, Number, Shape
from fusejit.ir.builder import apply, apply_many, enclose, inline, mark, rewrite
from fusejit.ir.graph import (
    Cotangent,
    Graph,
    Host,
    Node,
    Op,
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
    "Namespace",
    "Node",
    "Number",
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
