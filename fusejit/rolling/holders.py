"""Variables of a nest for a name whose value depends on the way taken: after a branch, or in a loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusejit import ops
from fusejit.expansion.windows import Extent, Length, Window, capacity_of, count_of
from fusejit.ir import DType, Value
from fusejit.nests.scalars import integer
from fusejit.nests.statements import Variable
from fusejit.ops.sources import INDEX
from fusejit.ops.views import inverse
from fusejit.rolling.builder import NestBuilder, flag
from fusejit.rolling.mixed import TAG, UNBOUND, Mixed, narrowed, number_type, widened
from fusejit.rolling.ragged import Ragged, extents_of
from fusejit.rolling.wide_integers import WORD, as_word, exported_word, from_word, is_unsigned
from fusejit.tracing.atoms import is_atom, same
from fusejit.tracing.layout import Order, copy_order, permuted
from fusejit.tracing.trace import active_trace, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap
from fusejit.tree import is_named_tuple

UNSET = object()  # a value that is never used


class NumberForm(NamedTuple):
    kind: Kind
    dtype: DType


class ArrayForm(NamedTuple):
    room: tuple[int, ...]
    varying: tuple[bool, ...]  # for each axis, whether its length is known only at run time
    dtype: DType
    order: Order


class PackForm(NamedTuple):
    """A tuple, or a list or dict that is made anew."""

    kind: type
    keys: tuple[object, ...] | None
    parts: tuple[Form, ...]


class FixedForm:
    """One object, such as None."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FixedForm) and (
            self.item is other.item or (is_atom(self.item) and same(self.item, other.item))
        )

    def __hash__(self) -> int:
        return hash(type(self.item))


Option: TypeAlias = NumberForm | ArrayForm | PackForm | FixedForm
Form: TypeAlias = tuple[Option, ...]
SIGNED, UNSIGNED = NumberForm(Kind.PYTHON, INDEX), NumberForm(Kind.PYTHON, WORD)


def is_array(item: object) -> bool:
    return type(item) is Ragged or (type(item) is Tracer and item.kind is Kind.ARRAY)


def is_pack(item: object) -> bool:
    return type(item) in (tuple, list, dict) or is_named_tuple(type(item))


def parts_of_pack(item: Any) -> list[object]:
    return list(item.values() if type(item) is dict else item)


def arrays_in(item: Any) -> Iterator[Any]:
    if type(item) is Mixed or isinstance(item, tuple):
        for part in item.options.values() if type(item) is Mixed else item:
            yield from arrays_in(part)
    elif is_array(item):
        yield item


def form_of(item: Any, is_fixed: Callable[[object], bool] = lambda item: False) -> Form:
    if item is UNSET:
        return ()
    if type(item) is Mixed:
        return joined([form_of(option, is_fixed) for option in item.options.values()])
    if (own := number_type(item)) is not None:
        return (NumberForm(*own),)
    if is_fixed(item):
        return (FixedForm(item),)
    if type(item) is Ragged:
        varying = tuple(isinstance(extent, Length) for extent in item.extents)
        return (
            ArrayForm(tuple(map(capacity_of, item.extents)), varying, item.dtype, tuple(range(item.ndim))),
        )
    if is_array(item):
        return (
            ArrayForm(
                item.shape, (False,) * item.ndim, item.dtype, tuple(copy_order(item.shape, item.strides))
            ),
        )
    if is_pack(item):
        parts = tuple(form_of(part, is_fixed) for part in parts_of_pack(item))
        return (PackForm(type(item), tuple(item) if type(item) is dict else None, parts),)
    if item is UNBOUND or is_atom(item):
        return (FixedForm(item),)
    raise refuse(
        f"a variable holds another {item.__class__.__name__} from step to step, which cannot be compiled."
    )


def variable_form(
    nest: NestBuilder, item: Any, is_fixed: Callable[[object], bool] = lambda item: False
) -> Form:
    """Unlike a list's item, a variable can hold an integer of 64 unsigned bits."""
    if type(item) is Mixed:
        return joined([variable_form(nest, option, is_fixed) for option in item.options.values()])
    return (UNSIGNED,) if is_unsigned(nest, item) else form_of(item, is_fixed)


def _merged(a: Option, b: Option) -> Option | None:
    """One option that covers both. None if they stay two."""
    if isinstance(a, NumberForm) and isinstance(b, NumberForm) and UNSIGNED in (a, b):
        if not {a, b} <= {SIGNED, UNSIGNED}:
            raise refuse("a variable holds now an integer of 64 unsigned bits, now another kind of number.")
        return UNSIGNED
    if type(a) is not type(b) or isinstance(a, NumberForm | FixedForm):
        return a if type(a) is type(b) and a == b else None
    if (
        isinstance(a, ArrayForm)
        and isinstance(b, ArrayForm)
        and (a.dtype, len(a.room)) == (b.dtype, len(b.room))
    ):
        varying = tuple(
            p or q or m != n for p, q, m, n in zip(a.varying, b.varying, a.room, b.room, strict=True)
        )
        order = tuple(range(len(a.room))) if any(varying) else a.order
        if any(varying) or a.order == b.order:
            return ArrayForm(tuple(map(max, a.room, b.room)), varying, a.dtype, order)
    if (
        isinstance(a, PackForm)
        and isinstance(b, PackForm)
        and (*a[:2], len(a.parts)) == (*b[:2], len(b.parts))
    ):
        return a._replace(parts=tuple(joined(pair) for pair in zip(a.parts, b.parts, strict=True)))
    raise refuse("a variable holds arrays or sequences that change their type or layout from step to step.")


def numbers_in(form: Form) -> list[NumberForm]:
    return [option for option in form if isinstance(option, NumberForm)]


def joined(forms: Sequence[Form]) -> Form:
    options: list[Option] = []
    for option in (option for form in forms for option in form):
        for k, other in enumerate(options):
            if (both := _merged(other, option)) is not None:
                options[k] = both
                break
        else:
            options.append(option)
    return tuple(options)


def key_of(form: Form, option: Option) -> int:
    return next(k for k, own in enumerate(form) if _merged(own, option) is not None)


class ArrayHolder:
    def __init__(self, form: ArrayForm) -> None:
        self.form = form
        self.window = Window.fresh(permuted(form.room, form.order), form.dtype)
        self.lengths = {axis: Window.fresh((), INDEX) for axis, varies in enumerate(form.varying) if varies}
        self.is_input = Window.fresh((), np.dtype(bool))
        self.loaded: Any = None

    def whole_of(self, nest: NestBuilder, array: Any) -> Variable | None:
        """The variable that holds `array` just as this one would."""
        home = nest.homes.get(array.storage)
        if home is None or self.lengths or type(array) is not Tracer or home[1:] != self.window[1:]:
            return None
        return (
            home.variable
            if array.lenses == Tracer.over(array.storage, self.form.order, Kind.ARRAY).lenses
            else None
        )

    def moves(self, array: Any) -> list[tuple[Window, Value]]:
        if not self.lengths:
            return [(self.window, ops.transpose(array.value, self.form.order))]
        extents = extents_of(array)
        counts = [(window, integer(count_of(extents[axis]))) for axis, window in self.lengths.items()]
        return [(self.window._replace(extents=extents), array.value), *counts]

    def load(self, nest: NestBuilder) -> Any:
        self.loaded = self._array(nest)
        nest.stands_for_input[self.loaded.storage] = nest.load(self.is_input)
        return self.loaded

    def _array(self, nest: NestBuilder) -> Tracer | Ragged:
        form = self.form
        if not self.lengths:
            return Tracer.over(nest.housed(self.window), form.order, Kind.ARRAY)
        extents: list[Extent] = list(form.room)
        for axis, window in self.lengths.items():
            extents[axis] = Length(count := nest.load(window), form.room[axis])
            nest.ranges.known[count] = 0, form.room[axis]
        return Ragged(nest.housed(self.window._replace(extents=tuple(extents))), extents, form.dtype)

    def export(self, results: Mapping[Variable, Value]) -> Tracer:
        value = results[self.window.variable]
        for axis, window in self.lengths.items():
            value = ops.take_span(value, axis, range(int(active_trace().force(results[window.variable]))))
        array = self.loaded = wrap(
            ops.transpose(value, inverse(self.form.order)), Kind.ARRAY, self.form.order
        )
        return array

    def settle(self, results: Mapping[Variable, Value]) -> None:
        """After the export. Mostly the steps have put another array in the place of the input."""
        storage = self.loaded.storage
        storage.copies_input = bool(active_trace().force(results[self.is_input.variable]))
        for twin in [] if storage.copies_input else [x for x in storage.twins or () if x.input]:
            storage.twins.discard(twin)
            twin.twins.discard(storage)


class Holder:
    def __init__(self, form: Form) -> None:
        self.form = form
        numbers = [option.dtype for option in numbers_in(form)]
        self.payload = Window.fresh((), np.result_type(*numbers)) if numbers else None
        self.tag = Window.fresh((), TAG) if len(form) > 1 else None
        self.array = next((ArrayHolder(option) for option in form if isinstance(option, ArrayForm)), None)
        self.parts = [
            Holder(part) for option in form if isinstance(option, PackForm) for part in option.parts
        ]

    def everything(self) -> Iterator[Holder]:
        yield self
        for part in self.parts:
            yield from part.everything()

    def windows(self) -> list[Window]:
        found: list[Window | None] = []
        for each in self.everything():
            found += [
                each.payload,
                each.tag,
                *([each.array.window, *each.array.lengths.values()] if each.array else []),
            ]
        return [window for window in found if window is not None]

    def moves(
        self, nest: NestBuilder, item: Any, arrays: dict[ArrayHolder, Any]
    ) -> list[tuple[Window, Value]]:
        """The writes that put `item` here, but for its arrays, which are left in `arrays`."""
        options = dict(item.options) if type(item) is Mixed else {} if item is UNSET else {0: item}
        keys = {own: self._key(option) for own, option in options.items()}
        moves = []
        if self.tag is not None:
            tag = ops.const(next(iter(keys.values()), 0), TAG)
            for own, key in list(keys.items())[1:]:
                tag = ops.where(item.holds(own), ops.const(key, TAG), tag)
            moves.append(
                (self.tag, item.tag if len(keys) > 1 and all(a == b for a, b in keys.items()) else tag)
            )
        if self.payload is not None:
            numbers = [option for option in options.values() if number_type(option)]
            number = wrap(item.payload) if len(numbers) > 1 else numbers[0] if numbers else 0
            dtype = self.payload.dtype
            held = as_word(nest, number) if UNSIGNED in self.form else widened(nest, number, dtype)
            moves.append((self.payload, held if numbers else ops.const(0, dtype)))
        kept = [option for own, option in options.items() if not isinstance(self.form[keys[own]], FixedForm)]
        if self.array is not None:
            if (array := next(filter(is_array, kept), None)) is not None:
                arrays[self.array] = array
            else:  # a write, though of nothing, tells where its life begins
                moves += [(window, integer(0)) for window in self.array.lengths.values()]
                moves.append((self.array.is_input, flag(False)))
                start = self.array.window._replace(extents=(), strides=())
                moves += [(start, ops.const(0, start.dtype))] * bool(start.variable.size)
        pack = next(filter(is_pack, kept), None)
        for holder, part in zip(
            self.parts, [UNSET] * len(self.parts) if pack is None else parts_of_pack(pack), strict=True
        ):
            moves += holder.moves(nest, part, arrays)
        return moves

    def _key(self, item: object) -> int:
        fixed = [k for k, own in enumerate(self.form) if isinstance(own, FixedForm) and own.item is item]
        if fixed:
            return fixed[0]
        if is_pack(item):
            return next(k for k, own in enumerate(self.form) if isinstance(own, PackForm))
        return key_of(self.form, form_of(item)[0])

    def _keys(self, possible: Form | None) -> list[int]:
        return sorted({key_of(self.form, option) for option in (self.form if possible is None else possible)})

    def _packed(self, option: PackForm, parts: list[object]) -> object:
        if option.keys is not None:
            return dict(zip(option.keys, parts, strict=True))
        return parts if option.kind is list else tuple.__new__(option.kind, parts)

    def load(self, nest: NestBuilder, possible: Form | None = None) -> object:
        payload = self.payload and nest.load(self.payload)
        options: dict[int, Any] = {}
        for key in self._keys(possible):
            option = self.form[key]
            if isinstance(option, NumberForm):
                assert payload is not None
                options[key] = from_word(nest, payload) if option == UNSIGNED else narrowed(payload, *option)
            elif isinstance(option, PackForm):
                options[key] = self._packed(option, [part.load(nest) for part in self.parts])
            else:
                options[key] = (
                    option.item if isinstance(option, FixedForm) else self.array and self.array.load(nest)
                )
        if len(options) < 2:
            return next(iter(options.values()), UNSET)
        assert self.tag is not None
        return Mixed(options, nest.load(self.tag), payload)

    def export(self, results: Mapping[Variable, Value], possible: Form | None = None) -> object:
        """Outside the nest a variable has one type, so the plan is guarded on it."""
        trace, keys = active_trace(), self._keys(possible)
        if not keys:
            return UNSET
        numbers = [option for key in keys if isinstance(option := self.form[key], NumberForm)]
        if len(numbers) == len(keys) > 1 and self.payload is not None and not trace.scopes.can_force:
            # As in the body of a `scan`, which cannot branch, the types are promoted.
            is_weak = all(option.kind is Kind.PYTHON for option in numbers)
            dtype = np.result_type(
                *[x.dtype.type(0).item() if x.kind is Kind.PYTHON else x.dtype for x in numbers]
            )
            return wrap(
                ops.cast(results[self.payload.variable], dtype), Kind.PYTHON if is_weak else Kind.SCALAR
            )
        key = keys[0] if len(keys) == 1 or self.tag is None else int(trace.force(results[self.tag.variable]))
        option = self.form[key]
        if isinstance(option, NumberForm):
            assert self.payload is not None
            if option == UNSIGNED:
                return exported_word(results[self.payload.variable])
            number = wrap(ops.cast(results[self.payload.variable], option.dtype), option.kind)
            return (
                bool(number) if option == (Kind.PYTHON, np.dtype(bool)) and trace.scopes.can_force else number
            )
        if isinstance(option, PackForm):
            return self._packed(option, [part.export(results) for part in self.parts])
        return option.item if isinstance(option, FixedForm) else self.array and self.array.export(results)
