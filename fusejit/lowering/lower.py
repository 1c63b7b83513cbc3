"""The second half of lowering: a draft's numbers become launch arguments, which leaves a `Kernel`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusejit.fusion.accesses import TINY
from fusejit.ir import DType
from fusejit.ir.affine import Affine, Atom, Axis, Lookup
from fusejit.lowering.draft import Scalar, real_dtype
from fusejit.lowering.kernel import Buffer, Code, Instruction, Kernel, Launch, Linear, Param, Size, Store
from fusejit.lowering.shaping import Addresses
from fusejit.ops.sources import INDEX

# Offsets this close to another are compiled in as a difference: a stencil's neighbours, a pixel's channels.
NEAR = 4


@dataclass(frozen=True)
class Binding:
    """The memory behind a kernel's inputs and outputs. Those that share a buffer are updated in place."""

    buffer_of: Sequence[int]
    dtypes: Sequence[DType]
    host_scalars: Sequence[bool]


def lower(addresses: Addresses, binding: Binding, fastmath: bool) -> Launch:
    return Lowering(addresses, binding).launch(fastmath)


class Lowering:
    def __init__(self, addresses: Addresses, binding: Binding) -> None:
        self.addresses, self.binding = addresses, binding
        self.nest = addresses.nest()
        axes = self.nest.parallel + self.nest.swept
        self.sizes = [self.nest.extents[axis] for axis in axes]
        self.params: dict[Hashable, Param] = {}
        self.constants: list[Any] = []
        self.code = [Instruction(Code.AXIS, INDEX) for _ in axes]
        self.numbers: dict[Scalar | Atom, int] = {axis: number for number, axis in enumerate(axes)}
        self.bases: dict[Hashable, list[int]] = {}
        self.interior = range(self.nest.extents[self.nest.vector] if self.nest.vector else 0)
        self.has_interior = False

    def param(self, role: Hashable, value: int) -> Param:
        """Equal numbers share an argument only in one role, so that a coincidence makes no new kernel."""
        if (role, value) not in self.params:
            self.params[role, value] = Param(len(self.sizes))
            self.sizes.append(value)
        return self.params[role, value]

    def add(self, key: Scalar | Atom, instruction: Instruction) -> int:
        self.numbers[key] = len(self.code)
        self.code.append(instruction)
        return self.numbers[key]

    def number_of(self, key: Scalar | Atom | None) -> int | None:
        return None if key is None else self.numbers[key]

    def atom(self, atom: Atom) -> int | None:
        if isinstance(atom, Axis) or atom in self.numbers:
            return self.numbers.get(atom)  # None for an axis that was merged into the one inside it
        if isinstance(atom, Lookup):
            return self.numbers[self.addresses.draft.pulled[atom.array, atom.index, None]]
        divisor = self.param("divisor", atom.divisor)
        return self.add(
            atom, Instruction(Code.QUOTIENT, INDEX, (), divisor, self.linear(atom.dividend, None))
        )

    def linear(self, form: Affine, buffer: int | None) -> Linear:
        terms: list[tuple[int, Size]] = []
        for atom, factor in form.terms.items():
            if (number := self.atom(atom)) is not None:
                is_literal = abs(factor) <= (TINY if atom is self.nest.vector else 1)
                terms.append((number, factor if is_literal else self.param(number, factor)))
        terms.sort(key=lambda term: term[0])
        bases = self.bases.setdefault((buffer, *terms), [])
        base = next((base for base in bases if abs(form.constant - base) <= NEAR), None)
        if base is None:
            bases.append(base := form.constant)
        return Linear(
            self.param((buffer, *terms), base) if base else None, form.constant - base, tuple(terms)
        )

    def interior_value(self, form: Affine, extent: int) -> bool | None:
        """Shrink the interior until `0 <= form < extent` has one value in it, and give that value."""
        vector = self.nest.vector
        if vector is None or form.terms not in ({vector: 1}, {vector: -1}):
            return None
        start = -form.constant if form.terms[vector] == 1 else form.constant - extent + 1
        low, high = self.interior.start, self.interior.stop
        holds = range(max(low, start), min(high, start + extent))
        fails = max(range(low, min(high, start)), range(max(low, start + extent), high), key=len)
        self.interior, self.has_interior = max(holds, fails, key=len), True
        return len(holds) >= len(fails)

    def instruction(self, step: Scalar) -> Instruction:
        args, detail, linear = tuple(self.numbers[arg] for arg in step.args), step.detail, None
        if step.code is Code.LOAD:
            detail = self.binding.buffer_of[step.detail.array]
            linear = self.linear(self.addresses.of(step.detail), detail)
        elif step.code is Code.CONSTANT:
            detail = len(self.constants)
            self.constants.append(np.frombuffer(step.detail, step.dtype)[0])
        elif step.code is Code.CARRY:
            detail = step.detail[1]
        elif step.form is not None:
            linear = self.linear(step.form, None)
            if step.code is Code.WITHIN:
                detail = self.param("extent", step.detail), self.interior_value(step.form, step.detail)
        return Instruction(step.code, step.dtype, args, detail, linear)

    def rows_meet(self) -> bool:
        """They do not if each axis but the lanes' is, by itself, one index of every scatter."""
        draft = self.addresses.draft
        places = [set(parts) for parts in zip(*draft.scatters, strict=False)]
        rows = [axis for axis in draft.loops.parallel if axis is not self.nest.vector] + draft.loops.swept
        return bool(draft.scatters) and any({Affine.of(axis)} not in places for axis in rows)

    def launch(self, fastmath: bool) -> Launch:
        addresses, binding, draft = self.addresses, self.binding, self.addresses.draft
        for step in addresses.steps:
            self.add(step, self.instruction(step))
        stores = []
        for element, step, mode, mask in draft.results:
            buffer = binding.buffer_of[element.array]
            address = self.linear(addresses.of(element), buffer)
            stores.append(Store(buffer, address, self.numbers[step], mode, self.number_of(mask)))
        interior = None
        if self.has_interior:
            interior = self.param("start", self.interior.start), self.param("stop", self.interior.stop)
        written = {store.buffer for store in stores}
        kernel = Kernel(
            buffers=tuple(
                Buffer(real_dtype(dtype), number in written, on_host)
                for number, (dtype, on_host) in enumerate(
                    zip(binding.dtypes, binding.host_scalars, strict=True)
                )
            ),
            constants=tuple(constant.dtype for constant in self.constants),
            size_count=len(self.sizes),
            parallel=len(self.nest.parallel),
            swept=len(self.nest.swept),
            vector=self.number_of(self.nest.vector),
            code=tuple(self.code),
            stores=tuple(stores),
            interior=interior,
            steps=tuple((self.numbers[carry], self.numbers[after]) for carry, after in draft.recurrence),
            running=self.number_of(draft.running),
            scatters=bool(draft.scatters),
            rows_meet=self.rows_meet(),
            fastmath=fastmath,
        )
        reach = max(
            [abs(end) for form in addresses.forms for end in form.bounds()] + [*map(abs, self.sizes), 0]
        )
        cost = sum(step.cost for step in addresses.steps) + len(stores)
        return Launch(kernel, tuple(self.sizes), tuple(self.constants), cost, reach)
