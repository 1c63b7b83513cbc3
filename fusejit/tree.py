"""Nested containers, taken apart into leaves and put together again.

Tuples, lists, dicts, named tuples and dataclass instances are containers, and None is an empty one.
Everything else is a leaf, other subclasses of the built-in containers included.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

NoneType = type(None)
MAPPINGS = (dict, OrderedDict, defaultdict)


class Structure(NamedTuple):
    """The containers of a tree without its leaves. Equal structures rebuild equal trees."""

    kind: type | None  # None for a leaf
    keys: tuple[Any, ...] = ()  # of a mapping, or a dataclass's attribute names
    children: tuple[Structure, ...] = ()
    detail: Hashable = None  # of a mapping: its keys' types (1 equals True), and its default factory

    @property
    def is_leaf(self) -> bool:
        return self.kind is None

    @property
    def leaf_count(self) -> int:
        return 1 if self.kind is None else sum(child.leaf_count for child in self.children)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        remaining = iter(leaves)
        try:
            tree = self._build(remaining)
        except StopIteration:
            raise ValueError(f"too few leaves for {self}") from None
        for _ in remaining:
            raise ValueError(f"too many leaves for {self}")
        return tree

    def paths(self, root: str = "") -> list[str]:
        """How Python reaches each leaf from `root`, as in `params['w'][0].bias`."""
        if self.kind is None:
            return [root]
        steps = zip(self._steps(), self.children, strict=True)
        return [path for step, child in steps for path in child.paths(root + step)]

    def __str__(self) -> str:
        if self.kind is None or self.kind is NoneType:
            return "*" if self.kind is None else "None"
        parts = [str(child) for child in self.children]
        if self.kind is list:
            return f"[{', '.join(parts)}]"
        if self.kind is tuple:
            return f"({', '.join(parts)}{',' * (len(parts) == 1)})"
        if self.kind in MAPPINGS:
            items = ", ".join(f"{key!r}: {part}" for key, part in zip(self.keys, parts, strict=True))
            return f"{{{items}}}" if self.kind is dict else f"{self.kind.__name__}({{{items}}})"
        fields = ", ".join(f"{step[1:]}={part}" for step, part in zip(self._steps(), parts, strict=True))
        return f"{self.kind.__name__}({fields})"

    def _steps(self) -> list[str]:
        if self.kind in MAPPINGS:
            return [f"[{key!r}]" for key in self.keys]
        if self.kind is tuple or self.kind is list:
            return [f"[{position}]" for position in range(len(self.children))]
        return [f".{name}" for name in self.keys or getattr(self.kind, "_fields", ())]

    def _build(self, leaves: Iterator[Any]) -> Any:
        kind: Any = self.kind
        if kind is None:
            return next(leaves)
        parts = [next(leaves) if child.kind is None else child._build(leaves) for child in self.children]
        if kind is list:
            return parts
        if kind is NoneType:
            return None
        if issubclass(kind, tuple):
            return tuple.__new__(kind, parts)
        if kind in MAPPINGS:
            mapping = kind(self.detail[1]) if kind is defaultdict else kind()  # type: ignore[index]
            mapping.update(zip(self.keys, parts, strict=True))
            return mapping
        # Not through __init__: __post_init__ has run once already, and may not accept these leaves.
        instance = object.__new__(kind)
        for name, part in zip(self.keys, parts, strict=True):
            object.__setattr__(instance, name, part)
        return instance


LEAF = Structure(None)
NOTHING = Structure(NoneType)


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves in order, and the structure. `is_leaf` keeps chosen containers whole."""
    leaves: list[Any] = []
    return leaves, _take_apart(tree, leaves, is_leaf)


def leaves_of(tree: Any) -> list[Any]:
    return flatten(tree)[0]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.unflatten([function(leaf) for leaf in leaves])


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _has_plain_instances(kind: Any) -> bool:
    return kind.__new__ is object.__new__


def _take_apart(tree: Any, leaves: list[Any], is_leaf: Callable[[Any], bool] | None) -> Structure:
    kind = type(tree)
    keys: tuple[Any, ...] = ()
    detail: Hashable = None
    parts: Sequence[Any] | None = None
    if is_leaf is not None and is_leaf(tree):
        pass
    elif kind is tuple or kind is list or is_named_tuple(kind):
        parts = tree
    elif tree is None:
        return NOTHING
    elif kind in MAPPINGS:
        keys, parts = tuple(tree), list(tree.values())
        detail = tuple(map(type, keys)), getattr(tree, "default_factory", None)
    elif hasattr(kind, "__dataclass_fields__") and _has_plain_instances(kind):
        names = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
        keys = tuple(dict.fromkeys([*names, *getattr(tree, "__dict__", ())]))
        parts = [getattr(tree, name) for name in keys]
    if parts is None:
        leaves.append(tree)
        return LEAF
    return Structure(kind, keys, tuple([_take_apart(part, leaves, is_leaf) for part in parts]), detail)
