"""Nested containers, taken apart into leaves and put together again.

Tuples, lists, dicts, named tuples and dataclass instances are containers, and None is an empty one.
Everything else is a leaf, other subclasses of the built-in containers included.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

NoneType = type(None)
MAPPINGS = (dict, OrderedDict, defaultdict)


class MappingDetail(NamedTuple):
    key_types: tuple[type, ...]  # 1 equals True
    default_factory: Callable[[], object] | None


class Structure(NamedTuple):
    """The containers of a tree without its leaves. Equal structures rebuild equal trees."""

    kind: type | None  # None for a leaf
    keys: tuple[Any, ...] = ()  # of a mapping, or attribute names, which follow a named tuple's fields
    children: tuple[Structure, ...] = ()
    detail: MappingDetail | None = None

    @property
    def is_leaf(self) -> bool:
        return self.kind is None

    @property
    def leaf_count(self) -> int:
        return 1 if self.kind is None else sum(child.leaf_count for child in self.children)

    def unflatten(self, leaves: Iterable[object]) -> Any:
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

    def named(self) -> list[bool]:
        """For each leaf, whether a key or a field name leads to it."""
        if self.kind is tuple or self.kind is list:
            return [flag for child in self.children for flag in child.named()]
        return [not self.is_leaf] * self.leaf_count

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
        return [f".{name}" for name in (*getattr(self.kind, "_fields", ()), *self.keys)]

    def _build(self, leaves: Iterator[object]) -> object:
        kind = self.kind
        if kind is None:
            return next(leaves)
        parts = [next(leaves) if child.kind is None else child._build(leaves) for child in self.children]
        if kind is list:
            return parts
        if kind is NoneType:
            return None
        if issubclass(kind, tuple):
            fields = len(parts) - len(self.keys)
            made = tuple.__new__(kind, parts[:fields])
            for name, part in zip(self.keys, parts[fields:], strict=True):
                vars(made)[name] = part
            return made
        if kind in MAPPINGS:
            factory = [self.detail.default_factory] if self.detail and kind is defaultdict else []
            mapping: dict[object, object] = kind(*factory)
            mapping.update(zip(self.keys, parts, strict=True))
            return mapping
        # Not through __init__: __post_init__ has run once already, and may not accept these leaves.
        instance: object = object.__new__(kind)
        for name, part in zip(self.keys, parts, strict=True):
            object.__setattr__(instance, name, part)
        return instance


LEAF = Structure(None)
NOTHING = Structure(NoneType)


def flatten(tree: object, is_leaf: Callable[[object], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves in order, and the structure. `is_leaf` keeps chosen containers whole."""
    leaves: list[object] = []
    return leaves, _take_apart(tree, leaves, is_leaf)


def leaves_of(tree: object) -> list[Any]:
    return flatten(tree)[0]


def map_leaves(function: Callable[..., object], tree: T) -> T:
    leaves, structure = flatten(tree)
    mapped: T = structure.unflatten([function(leaf) for leaf in leaves])
    return mapped


def children_of(tree: object) -> tuple[list[object], Structure]:
    """Only the outermost container, taken apart."""
    return flatten(tree, lambda part: part is not tree)


def aligned(tree: object, structure: Structure) -> list[object] | None:
    """What `tree` holds at each leaf of `structure`, or None if its containers differ.

    A dict's keys may come in any order, and a list may stand for a tuple.
    """
    if structure.is_leaf:
        return [tree]
    parts, found = children_of(tree)
    kinds = found.kind, structure.kind
    alike = kinds[0] is kinds[1] or all(kind is not None and issubclass(kind, tuple | list) for kind in kinds)
    if not alike or len(found.children) != len(structure.children) or set(found.keys) != set(structure.keys):
        return None
    if structure.keys and len(structure.keys) == len(parts):
        parts = list(map(dict(zip(found.keys, parts, strict=True)).get, structure.keys))
    leaves = []
    for part, child in zip(parts, structure.children, strict=True):
        if (inner := aligned(part, child)) is None:
            return None
        leaves += inner
    return leaves


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _has_plain_instances(kind: type) -> bool:
    constructor: object = kind.__new__
    return constructor is object.__new__


def _take_apart(tree: Any, leaves: list[object], is_leaf: Callable[[object], bool] | None) -> Structure:
    kind = type(tree)
    keys: tuple[Hashable, ...] = ()
    detail = None
    parts: Sequence[object] | None = None
    if is_leaf is not None and is_leaf(tree):
        pass
    elif kind is tuple or kind is list or is_named_tuple(kind):
        attributes = vars(tree) if kind.__dictoffset__ else {}
        keys, parts = tuple(attributes), [*tree, *attributes.values()] if attributes else tree
    elif tree is None:
        return NOTHING
    elif kind in MAPPINGS:
        keys, parts = tuple(tree), list(tree.values())
        detail = MappingDetail(tuple(map(type, keys)), getattr(tree, "default_factory", None))
    elif hasattr(kind, "__dataclass_fields__") and _has_plain_instances(kind):
        names = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
        names = list(dict.fromkeys([*names, *getattr(tree, "__dict__", ())]))
        keys, parts = tuple(names), [getattr(tree, name) for name in names]
    if parts is None:
        leaves.append(tree)
        return LEAF
    return Structure(kind, keys, tuple([_take_apart(part, leaves, is_leaf) for part in parts]), detail)
