"""Objects are themselves under `jit`, and nothing that they hold goes stale."""

import collections
import dataclasses
import decimal
import enum
import sys
import types

import numpy as np
import pytest
from scenarios import (
    calls_agree,
    follows_changes,
    strict_jit,
    traces_of,
    twin,
    twin_with_fallback,
)

import fusejit


def test_id_is_that_of_the_real_array():
    def scenario(jit):
        a, b = np.ones(2), np.ones(2)
        frozen = {id(a)}

        @jit
        def step(parameters):
            for p in parameters:
                if id(p) not in frozen:
                    p -= 0.25

        for _ in range(3):
            step([a, b])
        return a, b

    twin(scenario)


def test_a_dataclass_argument_is_found_by_identity():
    @dataclasses.dataclass(eq=False)
    class Layer:
        w: np.ndarray

    def scenario(jit):
        layer = Layer(np.ones(2))
        rates = {layer: 0.5}
        f = jit(lambda layer: layer.w * rates.get(layer, 1.0))
        return [f(layer) for _ in range(4)]

    twin(scenario)


def test_a_dataclass_passed_twice_is_itself():
    @dataclasses.dataclass
    class Body:
        position: np.ndarray

    def pull(a, b):
        return np.zeros(2) if a is b else 1 / (b.position - a.position)

    body = Body(np.ones(2))
    calls_agree(pull, body, body)


def test_an_array_is_itself_among_many_others():
    arrays = [np.full(2, float(k)) for k in range(12)]
    calls_agree(
        lambda me, others: sum(1 / (other - me) for other in others if other is not me), arrays[11], arrays
    )


def test_a_nan_argument_is_np_nan():
    calls_agree(
        lambda x, fill: x if fill is np.nan else np.where(x < 0, fill, x), np.array([-5.0, 5.0]), np.nan
    )


def test_a_named_tuple_keeps_its_instance_attributes():
    class Grid(collections.namedtuple("Grid", "values")):
        scale = 1.0

    grid = Grid(np.ones(2))
    grid.scale = 10.0
    calls_agree(lambda grid: grid.values * grid.scale, grid)


def test_a_copy_keeps_the_byte_order():
    twin(lambda jit: jit(lambda x: x[::-1].copy())(np.arange(3, dtype=">i2")).tobytes())


def test_an_attribute_of_an_enum_member_is_followed():
    def build():
        Kind = enum.Enum("Kind", "WATER OIL")
        Kind.OIL.density = 1.0
        return lambda x: x * Kind.OIL.density, lambda k: setattr(Kind.OIL, "density", float(k))

    follows_changes(build)


def test_a_class_attribute_with_a_special_name_is_followed():
    def build():
        class Model:
            __config__ = {"gain": 1.0}  # noqa: RUF012

        model = Model()
        return lambda x: x * model.__config__["gain"], lambda k: Model.__config__.update(gain=float(k))

    follows_changes(build)


def test_the_decimal_context_is_followed():
    def build():
        third = decimal.Decimal(1)
        decimal.getcontext().prec = 28
        return lambda x: x * float(third / 3), lambda k: setattr(decimal.getcontext(), "prec", k)

    with decimal.localcontext():
        follows_changes(build)


def test_the_index_array_of_an_itemgetter_is_followed():
    import operator

    def build():
        index = np.zeros(3, int)
        pick = operator.itemgetter(index)
        return lambda x: pick(x), lambda k: index.fill(k % 3)

    follows_changes(build)


def test_a_module_imported_inside_is_followed():
    def install(k):
        module = sys.modules["fusejit_case_settings"] = types.ModuleType("fusejit_case_settings")
        module.SCALE = k

    def f(x):
        import fusejit_case_settings

        return x * fusejit_case_settings.SCALE

    try:
        follows_changes(lambda: install(1) or (f, install))
    finally:
        del sys.modules["fusejit_case_settings"]


def test_registration_with_an_abstract_class_is_followed():
    import abc

    def build():
        class Scaled(abc.ABC):  # noqa: B024
            pass

        class Model:
            pass

        model = Model()
        return lambda x: x * (2 if isinstance(model, Scaled) else 1), lambda k: Scaled.register(Model)

    follows_changes(build)


def test_the_time_now_is_read_in_every_call():
    f = strict_jit(lambda stamps: np.datetime64("now").astype(np.int64) - stamps)
    assert traces_of(lambda: [f(np.zeros(2, np.int64)) for _ in range(4)]) == 4


def test_a_plan_tells_arguments_that_are_one_object_from_those_that_are_alike():
    @dataclasses.dataclass(eq=False)
    class Layer:
        w: np.ndarray

    arrays, layers = [np.ones(2) for _ in range(9)], [Layer(np.ones(2)) for _ in range(3)]
    rates, default = {layers[0]: 0.5}, 0.25

    def f(x, others, layer, rate):
        return [x is other for other in others], rates.get(layer, 1.0) * layer.w, rate is default

    def scenario(jit):
        g = jit(f)
        cases = [(np.ones(2), layers[1], 1 / 4.0 + 0 * len(arrays)), (arrays[7], layers[0], default)]
        cases += [(arrays[1], layers[2], default), (arrays[8], layers[0], 0.5)]
        return [g(x, arrays, layer, rate) for x, layer, rate in cases for _ in range(3)]

    twin(scenario)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x.dtype, x[1:].dtype, (x + 1).dtype, x.sum()),
        lambda x: (x[[0, 2]], np.sort(x), x[x > 0], x.reshape(3, 1).T.copy(), np.concatenate([x, x])),
        lambda x: (np.zeros_like(x), x.astype(x.dtype), x.astype(np.int16), x.tobytes(), repr(x[::-1])),
    ],
)
def test_byte_order_is_numpys(f):
    calls_agree(f, np.arange(3, dtype=">i2"))


def test_a_python_integer_in_a_loop_never_wraps():
    def power(x, length):
        return x * float(fusejit.scan(lambda h, _: (h * 1_000_003, None), 17, length=length)[0])

    calls_agree(power, np.ones(2), 2)
    twin_with_fallback(lambda jit: jit(power)(np.ones(2), 5))
    with pytest.raises(fusejit.TraceError, match="grows past 64 bits"):
        fusejit.grad(lambda x: power(x, 5).sum())(np.ones(2))
