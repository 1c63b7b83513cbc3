"""Taking the result and the writes out of a trace, so that each call can repeat them on real objects."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fusejit.capture import contents as storage
from fusejit.capture.atoms import is_atom
from fusejit.capture.foreign import real_of
from fusejit.capture.library import is_traced
from fusejit.capture.origins import Origin, is_followed, name_of, origin_of
from fusejit.capture.writes import Write
from fusejit.tracing.trace import refuse
from fusejit.tracing.tracer import TEXT_MARK, wrap_concrete

if TYPE_CHECKING:
    from fusejit.capture.environment import Environment

# From the computed leaves, and the objects already built in this call, to one real object.
Recipe = Callable[[Sequence[Any], dict[int, Any]], Any]
Deliver = Callable[[Sequence[Any]], Any]


class Exporter:
    """Recipes hold nothing of the trace: a plan keeps them for as long as it lives."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.leaves: list[Any] = []
        self.recipes: dict[int, tuple[Any, Recipe]] = {}

    def delivery(self, result: Any, writes: list[Write]) -> Deliver:
        make_result = self.recipe(result, "returns")
        steps = [
            (write.perform, [self.recipe(part, f"stores in {write.label}") for part in write.operands])
            for write in writes
        ]

        def deliver(leaves: Sequence[Any]) -> Any:
            built: dict[int, Any] = {}
            # Everything is fetched before anything is written: a write may move what another one reads.
            answer = make_result(leaves, built)
            for perform, operands in [
                (step, [make(leaves, built) for make in parts]) for step, parts in steps
            ]:
                perform(*operands)
            return answer

        return deliver

    def recipe(self, thing: Any, use: str) -> Recipe:
        if id(thing) not in self.recipes:
            self.recipes[id(thing)] = thing, self._new_recipe(thing, use)
        return self.recipes[id(thing)][1]

    def _new_recipe(self, thing: Any, use: str) -> Recipe:
        kind = type(thing)
        if kind is str and TEXT_MARK in thing:
            raise refuse(f"the function {use} the text of a traced array, whose contents are not known yet.")
        if is_atom(thing) and not (kind is tuple and any(type(part) is str for part in thing)):
            return lambda leaves, built: thing
        if self._is_real(thing):
            return lambda leaves, built: thing
        if (link := self.environment.links.get(id(thing))) is not None:
            fetch = link.source.fetch
            return lambda leaves, built: fetch()
        if is_traced(thing) or kind is np.ndarray or hasattr(kind, "is_plan_constant"):
            position = len(self.leaves)
            self.leaves.append(wrap_concrete(thing) if kind is np.ndarray else thing)
            return lambda leaves, built: leaves[position]
        if (real := real_of(thing)) is not thing:
            self.environment.impure(f"it {use} {name_of(real)}, which is new in each call")
            return lambda leaves, built: real
        if kind is slice:
            bounds = self.recipe([thing.start, thing.stop, thing.step], use)
            return lambda leaves, built: slice(*bounds(leaves, built))
        if kind is types.MethodType:
            function, owner = self.recipe(thing.__func__, use), self.recipe(thing.__self__, use)
            return lambda leaves, built: types.MethodType(function(leaves, built), owner(leaves, built))
        original = self.environment.original(kind)
        is_local = original is kind and origin_of(kind) is Origin.USER
        if is_local or issubclass(kind, type) or not is_followed(original):
            raise refuse(
                f"the function {use} {name_of(thing)}, which cannot outlive the trace.",
                "Make it outside the function.",
            )
        return self._object_recipe(thing, original, use)

    def _is_real(self, thing: Any) -> bool:
        """Whether `thing` is an outside object that needed no stand-in."""
        if id(thing) in self.environment.seen:
            return self.environment.seen[id(thing)].stand_in is thing
        return issubclass(type(thing), type) and origin_of(thing) is not Origin.USER

    def _object_recipe(self, thing: Any, kind: type, use: str) -> Recipe:
        number = id(thing)
        is_tuple = issubclass(kind, tuple)
        like = (
            None
            if is_tuple
            else storage.blank(kind if kind is type(thing) else storage.layout_of(kind), thing)
        )
        is_own_dict = storage.is_own_dict(thing)
        items: list[Recipe] = []
        attributes: dict[str, Recipe] = {}

        def build(leaves: Sequence[Any], built: dict[int, Any]) -> Any:
            if number in built:
                return built[number]
            made: Any
            if is_tuple:
                made = built[number] = tuple.__new__(kind, [make(leaves, built) for make in items])
            else:
                made = built[number] = storage.blank(kind, like)
                if items:
                    storage.add_contents(made, *[make(leaves, built) for make in items])
            if is_own_dict:
                object.__setattr__(made, "__dict__", made)
            for name, make in attributes.items():
                storage.store_attribute(made, name, make(leaves, built))
            return made

        # Before its parts, which may lead back to it.
        self.recipes[number] = thing, build
        if storage.is_container(kind):
            items.extend(self.recipe(item, use) for item in storage.contents(thing))
        attributes.update(
            (name, self.recipe(value, use)) for name, value in storage.attributes_of(thing).items()
        )
        return build
