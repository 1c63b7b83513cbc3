"""Loads, stores, atomics and fences."""

import numpy as np

from .decoding import Decoder, Function, Reader, Rules, Step, parts
from .floats import flush
from .grid import Array
from .memory import MemoryRequest, word_type
from .races import AccessKind
from .selection import interleave
from .syntax import TYPES, UNSIGNED, Address, Operand, PtxParameter, Register
from .threads import Threads

RULES = Rules()

_SCOPES = ("cta", "cluster", "gpu", "sys")
_CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak", "L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"),
    *(f"L{level}::evict_{policy}" for level in (1, 2) for policy in ("normal", "unchanged", "first", "last")),
)
_ATOMIC_UPDATES: dict[str, Function] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def _space(decoder: Decoder) -> str | None:
    space = decoder.take("global", "shared", "shared::cta", "local", "const")
    return space and space.removesuffix("::cta")


def _address(decoder: Decoder, operand: Operand) -> Reader:
    if not isinstance(operand, Address):
        raise decoder.unsupported("address")
    base, offset = operand.base, operand.offset
    if isinstance(base, Register) and base.storage.itemsize == 4:
        short = decoder.reader(base, TYPES["u32"])
        return lambda threads: threads.spread((short(threads).astype(np.int64) + offset) & 0xFFFFFFFF)
    read = decoder.reader(base, TYPES["s64"])
    return lambda threads: threads.spread(read(threads) + offset if offset else read(threads))


def _transfer(decoder: Decoder, elements: int, access: AccessKind) -> MemoryRequest:
    """Consume the modifiers of a load or store."""
    while decoder.take(*_CACHE_HINTS, *_SCOPES):
        pass
    # These forms are how a kernel says that it means to share a word with other threads.
    strong = decoder.take("volatile", "relaxed", "acquire")
    reads = access is AccessKind.LOAD
    return MemoryRequest(
        _space(decoder),
        elements * decoder.dtype.itemsize,
        AccessKind.ATOMIC if strong else access,
        reads=reads,
        writes=not reads,
        non_coherent=reads and bool(decoder.take("nc")),
    )


def _elements(decoder: Decoder, operand: Operand) -> tuple[Operand, ...]:
    if len(decoder.operands) != 2 or int((decoder.take("v2", "v4", "v8") or "v1")[1]) != len(parts(operand)):
        raise decoder.unsupported("operands")
    return parts(operand)


@RULES.decodes("ld", "ldu")
def _load(decoder: Decoder) -> Step:
    targets, dtype = _elements(decoder, decoder.operands[0]), decoder.dtype
    if decoder.take("param", "param::entry", "param::func"):
        return _load_parameter(decoder, targets)
    request, address = (
        _transfer(decoder, len(targets), AccessKind.LOAD),
        _address(decoder, decoder.operands[1]),
    )
    writers, word = [decoder.writer(target) for target in targets], word_type(request.size)

    def load(threads: Threads) -> None:
        loaded = np.empty(threads.ids.size, word)
        for data, words, chosen in threads.memory.resolve(request, address(threads), threads.ids):
            loaded[chosen] = data.view(word).take(words)
        elements = loaded.view(dtype)
        for position, write in enumerate(writers):
            write(threads, np.ascontiguousarray(elements[position :: len(writers)]))

    return load


@RULES.decodes("st")
def _store(decoder: Decoder) -> Step:
    sources = _elements(decoder, decoder.operands[1])
    if decoder.take("param", "param::func"):
        return _store_parameter(decoder, sources)
    request, address = (
        _transfer(decoder, len(sources), AccessKind.STORE),
        _address(decoder, decoder.operands[0]),
    )
    readers, word = [decoder.reader(source, decoder.dtype) for source in sources], word_type(request.size)

    def store(threads: Threads) -> None:
        values = threads.spread(interleave([read(threads) for read in readers]).view(word))
        for data, words, chosen in threads.memory.resolve(request, address(threads), threads.ids):
            data.view(word).put(words, values[chosen])

    return store


@RULES.decodes("prefetch")
def _prefetch(decoder: Decoder) -> Step:
    _space(decoder)
    decoder.require("L1", "L2", *_CACHE_HINTS)
    address = _address(decoder, decoder.operands[0])
    return lambda threads: threads.memory.prefetch(address(threads), threads.ids)


def _parameter_fields(decoder: Decoder, address: Operand, count: int) -> list[tuple[Register, int]]:
    """Find the register, and the bit within it, of each element at `address`."""
    if not isinstance(address, Address) or not isinstance(address.base, PtxParameter):
        raise decoder.unsupported("address")
    offsets = [address.offset + position * decoder.dtype.itemsize for position in range(count)]
    return [(address.base.words[offset // 8], offset % 8 * 8) for offset in offsets]


def _load_parameter(decoder: Decoder, targets: tuple[Operand, ...]) -> Step:
    dtype, bits = decoder.dtype, UNSIGNED[decoder.dtype.itemsize]
    fields = _parameter_fields(decoder, decoder.operands[1], len(targets))
    moves = [
        (decoder.writer(target), decoder.reader(word, UNSIGNED[8]), shift)
        for target, (word, shift) in zip(targets, fields, strict=True)
    ]

    def load(threads: Threads) -> None:
        for write, read, shift in moves:
            write(threads, (read(threads) >> shift).astype(bits).view(dtype))

    return load


def _store_parameter(decoder: Decoder, sources: tuple[Operand, ...]) -> Step:
    bits = UNSIGNED[decoder.dtype.itemsize]
    mask = np.uint64(np.iinfo(bits).max)
    fields = _parameter_fields(decoder, decoder.operands[0], len(sources))
    moves = [
        (
            decoder.writer(word),
            decoder.reader(0 if bits.itemsize == 8 else word, UNSIGNED[8]),
            decoder.reader(source, bits),
            shift,
        )
        for source, (word, shift) in zip(sources, fields, strict=True)
    ]

    def store(threads: Threads) -> None:
        for write, rest, read, shift in moves:
            write(threads, rest(threads) & ~(mask << shift) | read(threads).astype(np.uint64) << shift)

    return store


@RULES.decodes("atom", "red")
def _atomic(decoder: Decoder) -> Step:
    dtype, operation = decoder.dtype, decoder.require("cas", *_ATOMIC_UPDATES)
    if decoder.types[-1] == "bf16" or decoder.types[-1].endswith("x2"):
        raise decoder.unsupported("type")
    decoder.take("noftz")
    decoder.take(*_SCOPES)
    releases = decoder.take("relaxed", "acquire", "release", "acq_rel") in ("release", "acq_rel")
    request = MemoryRequest(_space(decoder), dtype.itemsize, AccessKind.ATOMIC, reads=True, writes=True)
    target, place, *sources = decoder.operands if decoder.opcode == "atom" else [None, *decoder.operands]
    write, address = decoder.writer(target), _address(decoder, place)
    readers = [decoder.reader(source, dtype) for source in sources]
    # The adders of global memory flush subnormal float32, whatever the kernel asks.
    flushes = operation == "add" and dtype == np.float32 and request.space != "shared"

    def step(threads: Threads) -> None:
        values = [threads.spread(flush(read(threads)) if flushes else read(threads)) for read in readers]
        old = np.empty(threads.ids.size, dtype)
        for data, words, chosen in threads.memory.resolve(request, address(threads), threads.ids):
            cells, operands = data.view(dtype), [value[chosen] for value in values]
            if operation == "cas":
                old[chosen] = _compare_and_swap(cells, words, *operands)
            else:
                old[chosen] = _update_in_turn(_ATOMIC_UPDATES[operation], cells, words, *operands)
            if flushes:
                cells[words] = flush(cells[words])
        if releases:
            threads.memory.clock.fence(threads.ids)
        threads.memory.clock.atomic(threads.ids)
        write(threads, old)

    return step


def _update_in_turn(update: Function, cells: Array, words: Array, values: Array) -> Array:
    """Apply the updates as if one thread after another, and return what each thread found."""
    old = np.empty_like(values)
    order = np.argsort(words, kind="stable")
    starts = np.flatnonzero(np.diff(words[order], prepend=-1))
    ends = np.append(starts[1:], words.size)
    # Each round serves the head of every word's queue, until only a few long queues are left.
    while starts.size > (16 if isinstance(update, np.ufunc) else 0):
        served = order[starts]
        old[served] = cells[words[served]]
        cells[words[served]] = update(old[served], values[served])
        waiting = starts + 1 < ends
        starts, ends = starts[waiting] + 1, ends[waiting]
    for start, end in zip(starts, ends, strict=True):
        assert isinstance(update, np.ufunc)
        queue, word = order[start:end], words[order[start]]
        history = update.accumulate(np.append(cells[word], values[queue]), dtype=cells.dtype)
        old[queue], cells[word] = history[:-1], history[-1]
    return old


def _compare_and_swap(cells: Array, words: Array, expected: Array, new: Array) -> Array:
    """Any order of threads is legal. Here those that change nothing go first, then one for each word."""
    old, pending = np.empty_like(new), np.arange(words.size)
    while pending.size:
        old[pending] = found = cells[words[pending]]
        pending = pending[(found == expected[pending]) & (found != new[pending])]
        swapped, winners = np.unique(words[pending], return_index=True)
        cells[swapped] = new[pending[winners]]
        pending = np.delete(pending, winners)
    return old


@RULES.decodes("membar", "fence")
def _fence(decoder: Decoder) -> Step:
    decoder.take("sc", "acq_rel", "acquire", "release")
    if decoder.require("gl", *_SCOPES) in ("cta", "cluster"):  # Too narrow to order blocks.
        return lambda threads: None
    return lambda threads: threads.memory.clock.fence(threads.ids)
