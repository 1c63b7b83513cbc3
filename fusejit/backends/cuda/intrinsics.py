"""The functions that generated numba.cuda source calls.

A thread works on several elements at once, held in a tuple of lanes. Every function takes tuples or
scalars, and repeats a shorter operand to fit a longer one. One statement thus covers all of a thread's
elements, which keeps the source short and quick for Numba to compile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from fusejit.backends.cuda.libdevice import C_FUNCTIONS
from fusejit.backends.cuda.numba_cuda import cuda, intrinsic, types

I1, I16, I32, I64 = map(ir.IntType, (1, 16, 32, 64))

NAMESPACE: dict[str, Any] = {"cuda": cuda, "inf": math.inf, "nan": math.nan, "boolean": types.boolean}
NAMESPACE |= {
    f"{kind[0]}{bits}": getattr(types, f"{kind}{bits}")
    for kind in ("int", "uint")
    for bits in (8, 16, 32, 64)
}
NAMESPACE |= {"f32": types.float32, "f64": types.float64}


class IntrinsicCall:
    """One call of an intrinsic, while its LLVM code is built."""

    def __init__(self, context: Any, builder: Any, operands: Sequence[Any]) -> None:
        self.context, self.builder, self.operands = context, builder, operands

    def type(self, scalar: Any) -> Any:
        return self.context.get_value_type(scalar)

    def external(self, name: str, result: Any, *arguments: Any) -> Any:
        module = self.builder.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [argument.type for argument in arguments]), name)
        return self.builder.call(module.globals[name], arguments)

    def libdevice(self, name: str, *arguments: Any) -> Any:
        single = isinstance(arguments[0].type, ir.FloatType)
        return self.external(f"__nv_{name}{'f' * single}", arguments[0].type, *arguments)

    def asm(self, result: Any, text: str, constraints: str, *arguments: Any, effect: bool = False) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.asm(signature, text, constraints, arguments, effect)


def scalar_of(operand: Any) -> Any:
    return types.unliteral(operand.dtype if isinstance(operand, types.UniTuple) else operand)


def width_of(operand: Any) -> int:
    return int(operand.count) if isinstance(operand, types.UniTuple) else 1


def define(
    name: str, parameters: str, result: Callable[..., Any], build: Callable[..., Sequence[Any]]
) -> None:
    """`result` gives (scalar type, lanes) from the operands' types; `build` gets each as a list of lanes.

    A parameter named in capitals is an integer literal. The code is built once for each set of types, as
    a function that NVVM inlines.
    """
    names = parameters.split()

    def typer(*given: Any) -> Any:
        if not all(
            isinstance(t, types.IntegerLiteral) for n, t in zip(names, given, strict=True) if n.isupper()
        ):
            return None
        given = tuple(t if n.isupper() else types.unliteral(t) for n, t in zip(names, given, strict=True))
        operands = [t.literal_value if n.isupper() else t for n, t in zip(names, given, strict=True)]
        scalar, width = result(*operands)
        returned = scalar if width <= 1 else types.UniTuple(scalar, width)
        symbol = "_".join([name, *("".join(filter(str.isalnum, str(operand))) for operand in operands)])

        def codegen(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
            if symbol not in builder.module.globals:
                kind = ir.FunctionType(context.get_value_type(returned), [value.type for value in values])
                function = ir.Function(builder.module, kind, symbol)
                function.linkage = "internal"
                function.attributes.add("alwaysinline")
                inner = ir.IRBuilder(function.append_basic_block())
                lanes = [
                    unpack(inner, operand, value)
                    for operand, value in zip(operands, function.args, strict=True)
                ]
                made = build(IntrinsicCall(context, inner, operands), *lanes)
                inner.ret(
                    context.make_tuple(inner, returned, made)
                    if width > 1
                    else made[0]
                    if width
                    else context.get_dummy_value()
                )
            return builder.call(builder.module.globals[symbol], values)

        return returned(*given), codegen

    # Numba reads an intrinsic's arity from its signature.
    by_arity: list[Callable[..., Any]] = [
        lambda context, a: typer(a),
        lambda context, a, b: typer(a, b),
        lambda context, a, b, c: typer(a, b, c),
        lambda context, a, b, c, d: typer(a, b, c, d),
        lambda context, a, b, c, d, e: typer(a, b, c, d, e),
    ]
    function = by_arity[len(names) - 1]
    function.__name__ = name
    NAMESPACE[name] = intrinsic(function)


def unpack(builder: Any, operand: Any, value: Any) -> Any:
    if isinstance(operand, int):
        return operand
    return (
        [builder.extract_value(value, k) for k in range(operand.count)]
        if isinstance(operand, types.UniTuple)
        else [value]
    )


def lanewise(name: str, parameters: str, build: Callable[..., Any], result: Any = None) -> None:
    """`build(call, *lanes)` makes one lane. The result has the last operand's type unless one is given."""

    def result_type(*operands: Any) -> tuple[Any, int]:
        last = operands[-1]
        scalar = last.instance_type if isinstance(last, types.NumberClass) else scalar_of(last)
        return result or scalar, max(map(width_of, operands))

    def build_all(call: IntrinsicCall, *operands: Sequence[Any]) -> list[Any]:
        return [
            build(call, *[lanes[k % len(lanes)] for lanes in operands])
            for k in range(max(map(len, operands)))
        ]

    define(name, parameters, result_type, build_all)


def is_real(call: IntrinsicCall) -> bool:
    return isinstance(scalar_of(call.operands[0]), types.Float)


def is_signed(call: IntrinsicCall) -> bool:
    return bool(getattr(scalar_of(call.operands[0]), "signed", False))


def arithmetic(name: str) -> Callable[..., Any]:
    def build(call: IntrinsicCall, a: Any, b: Any) -> Any:
        if not is_real(call):
            return getattr(call.builder, name if name != "div" else "sdiv" if is_signed(call) else "udiv")(
                a, b
            )
        if name == "div":
            return call.builder.fdiv(a, b)
        # Only the forms that name their rounding are never contracted into a fused multiply-add.
        letter = "f" if isinstance(a.type, ir.FloatType) else "d"
        return call.external(f"__nv_{letter}{name}_rn", a.type, a, b)

    return build


def comparison(symbol: str) -> Callable[..., Any]:
    def build(call: IntrinsicCall, a: Any, b: Any) -> Any:
        builder = call.builder
        if is_real(call):
            return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, a, b)
        return (builder.icmp_signed if is_signed(call) else builder.icmp_unsigned)(symbol, a, b)

    return build


def convert(call: IntrinsicCall, x: Any, _: Any) -> Any:
    source, target = scalar_of(call.operands[0]), call.operands[1].instance_type
    if isinstance(source, types.Float) and isinstance(target, types.Integer):
        # Unlike LLVM's, PTX's conversion is defined for every float.
        wide = I64 if target.bitwidth == 64 else I32
        sign = "s" if target.signed or target.bitwidth < 32 else "u"
        constraints = f"={'l' if wide is I64 else 'r'},{'f' if source.bitwidth == 32 else 'd'}"
        whole = call.asm(wide, f"cvt.rzi.{sign}{wide.width}.f{source.bitwidth} $0, $1;", constraints, x)
        return call.builder.trunc(whole, call.type(target))
    if isinstance(source, types.Boolean):
        return call.builder.select(x, call.type(target)(1), call.type(target)(0))
    return call.context.cast(call.builder, x, source, target)


def high_product(call: IntrinsicCall, a: Any, b: Any) -> Any:
    builder = call.builder
    return builder.trunc(builder.lshr(builder.mul(builder.zext(a, I64), builder.zext(b, I64)), I64(32)), I32)


def divide_by_magic(call: IntrinsicCall, x: Any, magic: Any, shift: Any) -> Any:
    return call.builder.lshr(call.builder.add(high_product(call, x, magic), x), shift)


def shuffle_xor(call: IntrinsicCall, offset: Any, x: Any) -> Any:
    builder = call.builder
    bits = 1 if x.type == I1 else scalar_of(call.operands[1]).bitwidth
    raw = builder.zext(builder.bitcast(x, ir.IntType(bits)), I64)
    words = [builder.trunc(builder.lshr(raw, I64(shift)), I32) for shift in range(0, bits, 32)]
    text = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    result = I64(0)
    for k, word in enumerate(words):
        moved = call.asm(I32, text, "=r,r,r", word, builder.trunc(offset, I32), effect=True)
        moved.attributes.add("convergent")
        result = builder.or_(result, builder.shl(builder.zext(moved, I64), I64(32 * k)))
    return builder.bitcast(builder.trunc(result, ir.IntType(bits)), x.type)


def any_lane(call: IntrinsicCall, lanes: Sequence[Any]) -> list[Any]:
    found = lanes[0]
    for lane in lanes[1:]:
        found = call.builder.or_(found, lane)
    return [found]


def fan(call: IntrinsicCall, lanes: Sequence[Any], count: int, step: int) -> list[Any]:
    """Each lane becomes `count` of them, `step` apart."""
    add = call.builder.add
    return [add(x, x.type(k * step), flags=["nsw"]) if k * step else x for x in lanes for k in range(count)]


for _name in ("add", "sub", "mul", "div"):
    lanewise(_name, "a b", arithmetic(_name))
for _name, _symbol in {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}.items():
    lanewise(_name, "a b", comparison(_symbol), types.boolean)
for _name, _parameters in C_FUNCTIONS.items():
    lanewise(_name, _parameters, lambda call, *lanes, name=_name: call.libdevice(name, *lanes))

lanewise("fast_add", "a b", lambda call, a, b: call.builder.fadd(a, b))
lanewise("fast_sub", "a b", lambda call, a, b: call.builder.fsub(a, b))
lanewise("fast_mul", "a b", lambda call, a, b: call.builder.fmul(a, b))
lanewise("fast_div", "a b", lambda call, a, b: call.asm(a.type, "div.full.f32 $0, $1, $2;", "=f,f,f", a, b))
lanewise(
    "neg", "x", lambda call, x: call.builder.fsub(x.type(-0.0), x) if is_real(call) else call.builder.neg(x)
)
lanewise("and_", "a b", lambda call, a, b: call.builder.and_(a, b))
lanewise("or_", "a b", lambda call, a, b: call.builder.or_(a, b))
lanewise("xor", "a b", lambda call, a, b: call.builder.xor(a, b))
lanewise("not_", "x", lambda call, x: call.builder.not_(x))
lanewise("shl", "x n", lambda call, x, n: call.builder.shl(x, n))
lanewise("shr", "x n", lambda call, x, n: (call.builder.ashr if is_signed(call) else call.builder.lshr)(x, n))
lanewise("select", "c a b", lambda call, c, a, b: call.builder.select(c, a, b))
lanewise("convert", "x to", convert)
lanewise(
    "bitcast", "x to", lambda call, x, _: call.builder.bitcast(x, call.type(call.operands[1].instance_type))
)
lanewise(
    "from_half",
    "x",
    lambda call, x: call.asm(ir.FloatType(), "cvt.f32.f16 $0, $1;", "=f,h", x),
    types.float32,
)
lanewise("to_half", "x", lambda call, x: call.asm(I16, "cvt.rn.f16.f32 $0, $1;", "=h,f", x), types.uint16)
lanewise("max_nan", "a b", lambda call, a, b: call.asm(a.type, "max.NaN.f32 $0, $1, $2;", "=f,f,f", a, b))
lanewise("min_nan", "a b", lambda call, a, b: call.asm(a.type, "min.NaN.f32 $0, $1, $2;", "=f,f,f", a, b))
lanewise(
    "offset",
    "x by base",
    lambda call, x, by, base: call.builder.add(call.builder.mul(x, by, flags=["nsw"]), base, flags=["nsw"]),
)
for _name, _opcode in {"estimate_reciprocal": "rcp", "estimate_inverse_root": "rsqrt"}.items():
    lanewise(
        _name, "x", lambda call, x, op=_opcode: call.asm(x.type, f"{op}.approx.ftz.f32 $0, $1;", "=f,f", x)
    )
lanewise("divide_by_magic", "x magic shift", divide_by_magic)
lanewise("shuffle_xor", "offset x", shuffle_xor)

define("any_lane", "x", lambda x: (types.boolean, 1), any_lane)
define("fan", "x COUNT STEP", lambda x, count, step: (scalar_of(x), width_of(x) * count), fan)
define(
    "pick",
    "x START COUNT STEP",
    lambda x, start, count, step: (scalar_of(x), count),
    lambda call, x, start, count, step: [x[(start + k * step) % len(x)] for k in range(count)],
)
define(
    "transposed",
    "x COLUMNS",
    lambda x, columns: (scalar_of(x), width_of(x)),
    lambda call, x, columns: [lane for k in range(columns) for lane in x[k::columns]],
)
