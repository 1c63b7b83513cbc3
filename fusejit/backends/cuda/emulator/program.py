"""A kernel ready to run: basic blocks of closures, and when each register stops being needed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from . import accesses, collectives, conversions, floats, integers, selection
from .decoding import PREDICATE, Decoder, Reader, Step
from .grid import Array
from .parser import COLLECTIVES, parse
from .syntax import Label, PtxInstruction, Register
from .threads import Subset, Threads

_RULES = {**integers.RULES, **conversions.RULES, **selection.RULES, **accesses.RULES, **collectives.RULES}


@dataclass(slots=True)
class Operation:
    run: Step
    text: str
    reads: set[Register]
    writes: set[Register]
    # Dropping values as they die keeps a long kernel's working set in the host's cache.
    last_uses: tuple[Register, ...] = ()


@dataclass(eq=False)
class BasicBlock:
    """A basic block. Its threads go on to `taken` where `condition` holds, and otherwise to `following`."""

    operations: list[Operation] = field(default_factory=list)
    ready: Callable[[Threads, Array], Array] | None = None  # set if the first operation waits for others
    condition: Reader | None = None
    condition_reads: set[Register] = field(default_factory=set)
    taken: "BasicBlock | None" = None
    following: "BasicBlock | None" = None  # None only for the exit
    rank: int = 0  # Running the lowest rank first lets threads that diverged meet again.
    live: set[Register] = field(default_factory=set)  # on entry
    dead: set[Register] = field(default_factory=set)  # left over on entry, for the sake of another path

    @property
    def successors(self) -> list["BasicBlock"]:
        return [block for block in (self.taken, self.following) if block]


class PtxProgram:
    """The PTX of one kernel, parsed and decoded."""

    def __init__(self, ptx: str) -> None:
        self.kernel = parse(ptx)
        blocks = _basic_blocks(self.kernel.instructions)
        self.entry = blocks[0]
        _find_lifetimes(_rank(blocks))


def _basic_blocks(instructions: list[PtxInstruction]) -> list[BasicBlock]:
    end = len(instructions)

    def target(branch: PtxInstruction) -> int:
        (label,) = branch.operands
        assert isinstance(label, Label)
        return label.position if label.position >= 0 else end

    starts = {0, end}
    for position, instruction in enumerate(instructions):
        if instruction.opcode == "bra":
            starts |= {position + 1, target(instruction)}
        elif instruction.opcode in COLLECTIVES:
            starts.add(position)
    blocks = {start: BasicBlock() for start in sorted(starts)}
    for start, stop in pairwise(blocks):
        block = blocks[start]
        block.following = blocks[stop]
        for instruction in instructions[start:stop]:
            decoder = Decoder(instruction)
            if instruction.opcode != "bra":
                block.operations.append(_decode(decoder))
                block.ready = block.ready or decoder.ready
            elif instruction.guard:
                block.condition = decoder.reader(instruction.guard, PREDICATE)
                block.condition_reads, block.taken = decoder.reads, blocks[target(instruction)]
            else:
                block.following = blocks[target(instruction)]
    return list(blocks.values())


def _decode(decoder: Decoder) -> Operation:
    is_float = not floats.FLOAT_TYPES.isdisjoint(decoder.types)
    rule = (floats.RULES.get(decoder.opcode) if is_float else None) or _RULES.get(decoder.opcode)
    if rule is None:
        raise decoder.unsupported(f"instruction {decoder.opcode}")
    step = rule(decoder)
    decoder.finish()
    if guard := decoder.instruction.guard:
        step = _guarded(step, decoder.reader(guard, PREDICATE), decoder.writes)
        decoder.reads |= decoder.writes  # Threads that skip it keep their old values.
    return Operation(step, decoder.instruction.text, decoder.reads, decoder.writes)


def _guarded(step: Step, guard: Reader, writes: set[Register]) -> Step:
    def run(threads: Threads) -> None:
        enabled = guard(threads)
        count = np.count_nonzero(enabled)
        if count == enabled.size:
            step(threads)
        elif count:
            subset = Subset(threads, np.flatnonzero(enabled))
            step(subset)
            subset.write_back(writes)

    return run


def _rank(blocks: list[BasicBlock]) -> list[BasicBlock]:
    """Rank the reachable blocks in reverse postorder, and return them in postorder.

    That puts a join after both of its arms, wherever the compiler has laid them out. Visiting the
    later successor first puts a loop's exit after its body.
    """
    position = {block: index for index, block in enumerate(blocks)}
    postorder, seen, path = [], {blocks[0]}, [blocks[0]]
    while path:
        unseen = [block for block in path[-1].successors if block not in seen]
        if unseen:
            path.append(max(unseen, key=position.__getitem__))
            seen.add(path[-1])
        else:
            postorder.append(path.pop())
    for rank, block in enumerate(reversed(postorder)):
        block.rank = rank
    return postorder


def _find_lifetimes(postorder: list[BasicBlock]) -> None:
    changed = True
    while changed:
        changed = False
        for block in postorder:
            live = block.condition_reads.union(*(successor.live for successor in block.successors))
            for successor in block.successors:
                successor.dead |= live
            for operation in reversed(block.operations):
                operation.last_uses = tuple((operation.reads | operation.writes) - live)
                live -= operation.writes
                live |= operation.reads
            changed |= live != block.live
            block.live = live
    for block in postorder:
        block.dead -= block.live
