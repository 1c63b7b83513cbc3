"""Taking objects out of a trace: recipes that build the real ones, now or in every call."""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusejit.capture import contents as raw
from fusejit.capture.cells import bind_cell, contents_of
from fusejit.capture.environment import Environment, Globals, converted
from fusejit.capture.foreign import is_foreign, subject_of
from fusejit.capture.loops.rewriting import ORIGINALS
from fusejit.capture.origins import Origin, is_followed, name_of, origin_of
from fusejit.capture.writes import Write
from fusejit.introspection import annotations_field
from fusejit.plans.steps import Deliver
from fusejit.tracing.atoms import are_atoms, is_atom
from fusejit.tracing.conversion import is_traced
from fusejit.tracing.trace import refuse
from fusejit.tree import Structure, flatten, is_named_tuple

# From the real leaves, and the objects already built in this call, to one real object.
Recipe = Callable[[Sequence[object], dict[int, object]], Any]
DEEPEST_SEARCH = 4  # for stand-ins, inside an object that cannot be rebuilt


def finish(environment: Environment, result: object) -> tuple[object, Deliver | None]:
    """A plain tree for the plan to compute and, unless that is all, what turns it into the answer."""
    if environment.finalised:
        gc.collect()  # so that a cycle's finalisers run while their writes can still be seen
    writes = environment.writes()
    environment.guard_aliases(bool(writes))
    if not writes:
        leaves, structure = flatten(result, is_leaf=lambda part: id(part) in environment.links)
        if _is_plain(structure) and all(is_traced(leaf) or is_atom(leaf) for leaf in leaves):
            return converted(structure, environment.original).unflatten(leaves), None
    exporter = Exporter(environment)
    make = exporter.delivery(result, writes, "returns")
    return tuple(exporter.leaves), lambda leaves: make(leaves, {})


def _is_plain(structure: Structure) -> bool:
    is_finalised = hasattr(structure.kind, "__del__")
    return not is_finalised and are_atoms(structure.keys) and all(map(_is_plain, structure.children))


def _fixed(thing: object) -> Recipe:
    return lambda leaves, built: thing


class Exporter:
    """Recipes hold nothing of the trace, nor any outside object, since a plan keeps them."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.leaves: list[object] = []  # traced values, arrays and slots
        self.recipes: dict[int, tuple[object, Recipe]] = {}

    def delivery(self, result: object, writes: Sequence[Write], use: str) -> Recipe:
        make_result = self.recipe(result, use)
        steps = [
            (write.perform, [self.recipe(part, f"stores in {write.label}") for part in write.operands])
            for write in writes
        ]

        def deliver(leaves: Sequence[object], built: dict[int, object]) -> object:
            answer = make_result(leaves, built)
            for perform, parts in steps:
                perform(*[make(leaves, built) for make in parts])
            return answer

        return deliver

    def recipe(self, thing: object, use: str) -> Recipe:
        if id(thing) not in self.recipes:
            self.recipes[id(thing)] = thing, self._new_recipe(thing, use)
        return self.recipes[id(thing)][1]

    def leaf(self, item: object) -> Recipe:
        position = len(self.leaves)
        self.leaves.append(item)
        return lambda leaves, built: leaves[position]

    def _new_recipe(self, thing: Any, use: str) -> Recipe:
        environment, kind = self.environment, type(thing)
        if is_atom(thing) or (
            issubclass(kind, type) and id(thing) not in environment.links and _is_library(thing)
        ):
            return _fixed(thing)
        if (link := environment.links.get(id(thing)) or environment.seen.get(id(thing))) is not None:
            return self.leaf(environment.fetch(link.real, link.place))
        if is_traced(thing) or kind is np.ndarray or hasattr(kind, "is_plan_constant"):
            return self.leaf(thing)
        if is_foreign(thing):
            subject = subject_of(thing)
            if subject.slot is None:
                environment.trace.retrace_always(
                    f"it {use} {name_of(subject.real)}, which is new in each call"
                )
            return self.leaf(subject.slot or environment.trace.recording.slot(subject.real))
        if (parts := _constructor_arguments(thing)) is not None:
            given = self.recipe(parts, use)
            return lambda leaves, built: kind(*given(leaves, built)[0], **given(leaves, built)[1])
        if kind is types.FunctionType and isinstance(thing.__globals__, Globals):
            return self._function_recipe(thing, use)
        if kind is types.CellType:
            return self._cell_recipe(thing, use)
        original = environment.original(kind)
        is_local = original is kind and origin_of(kind) is Origin.USER
        if is_local or issubclass(kind, type) or not (is_followed(original) or is_named_tuple(kind)):
            return self.without_recipe(thing, use)
        return self._object_recipe(thing, original, use)

    def without_recipe(self, thing: object, use: str) -> Recipe:
        raise refuse(
            f"the function {use} {name_of(thing)}, which cannot outlive the trace.",
            "Make it outside the function.",
        )

    def _function_recipe(self, function: Any, use: str) -> Recipe:
        code = ORIGINALS.get(function.__code__, function.__code__)
        namespace, number = function.__globals__.real, id(function)
        names = (
            "__name__",
            "__qualname__",
            "__defaults__",
            "__kwdefaults__",
            annotations_field(function),
            "__dict__",
            "__doc__",
        )
        cells: list[Recipe] = []
        attributes: dict[str, Recipe] = {}

        def build(leaves: Sequence[object], built: dict[int, object]) -> object:
            if number not in built:
                closure = tuple(make(leaves, built) for make in cells)
                # A recursive function has been built by now, for its own cell.
                made = built.setdefault(number, types.FunctionType(code, namespace, None, None, closure))
                for name, make in attributes.items():
                    setattr(made, name, make(leaves, built))
            return built[number]

        self.recipes[number] = function, build
        cells.extend(self.recipe(cell, use) for cell in function.__closure__ or ())
        attributes.update((name, self.recipe(getattr(function, name), use)) for name in names)
        return build

    def _cell_recipe(self, cell: types.CellType, use: str) -> Recipe:
        number, contents = id(cell), list[Recipe]()

        def build(leaves: Sequence[object], built: dict[int, object]) -> object:
            if number not in built:
                made = built[number] = types.CellType()
                bind_cell(made, contents[0](leaves, built))
            return built[number]

        self.recipes[number] = cell, build
        contents.append(self.recipe(contents_of(cell), use))
        return build

    def _object_recipe(self, thing: object, kind: type, use: str) -> Recipe:
        number, is_tuple, is_own_dict = id(thing), issubclass(kind, tuple), raw.is_own_dict(thing)
        like = None if is_tuple else raw.blank(raw.layout_of(kind), thing)
        items: list[Recipe] = []
        attributes: dict[str, Recipe] = {}
        if hasattr(kind, "__del__"):
            self.environment.survivors.append(thing)
            self.environment.finalised.pop(number, None)

        def build(leaves: Sequence[object], built: dict[int, object]) -> object:
            if number in built:
                return built[number]
            if is_tuple:
                made: object = built.setdefault(
                    number, tuple.__new__(kind, [make(leaves, built) for make in items])
                )
            else:
                made = built[number] = raw.blank(kind, like)
                if items:
                    raw.add_contents(made, *[make(leaves, built) for make in items])
            if is_own_dict:
                object.__setattr__(made, "__dict__", made)
            for name, make in attributes.items():
                raw.store_attribute(made, name, make(leaves, built))
            return made

        # Before its parts, which may lead back to it.
        self.recipes[number] = thing, build
        if raw.is_container(kind):
            items.extend([self.recipe(item, use) for item in raw.contents(thing)])
        attributes.update((name, self.recipe(value, use)) for name, value in raw.attributes_of(thing).items())
        return build


def _is_library(kind: type) -> bool:
    return origin_of(kind) is not Origin.USER


def _constructor_arguments(thing: Any) -> tuple[list[object], dict[str, object]] | None:
    """Of Python's small immutable objects, which are rebuilt by calling their class."""
    kind = type(thing)
    if kind is slice:
        return [thing.start, thing.stop, thing.step], {}
    if kind is types.MethodType:
        return [thing.__func__, thing.__self__], {}
    if kind is functools.partial:
        return [thing.func, *thing.args], thing.keywords
    return ([list(thing)], {}) if kind is frozenset else None


def holds_stand_ins(environment: Environment, thing: object, depth: int = DEEPEST_SEARCH) -> bool:
    if environment.is_inside(thing):
        return True
    if depth == 0 or issubclass(
        type(thing), type | types.ModuleType | types.FunctionType | types.TracebackType
    ):
        return False
    parts: Iterator[object] = iter(gc.get_referents(thing))
    return any(holds_stand_ins(environment, part, depth - 1) for part in parts if not is_atom(part))
