"""From Python 3.14 an annotation is evaluated only when it is asked for, and so may name a missing type."""

import sys

import pytest
from child_process import run_script


@pytest.mark.parametrize("spelling", ["'Missing'", "Missing"])
def test_annotations_may_name_what_is_imported_only_for_type_checking(spelling, tmp_path):
    if spelling == "Missing" and sys.version_info < (3, 14):
        pytest.skip("needs Python 3.14")
    script = f"""
        import dataclasses, functools

        def logged(function):
            @functools.wraps(function)
            def call(x: {spelling}):
                return function(x)
            return call

        @dataclasses.dataclass
        class Model:
            weight: {spelling}

            def __call__(self, x: {spelling}) -> {spelling}:
                return self.weight * x

        @fusejit.custom_vjp
        def double(x: {spelling}):
            return 2 * x

        double.defvjp(lambda x: (2 * x, None), lambda saved, g: (2 * g,))

        @logged
        def helper(x: {spelling}) -> {spelling}:
            return double(x)

        def loss(model: {spelling}, x: {spelling}):
            return helper(model(x)).sum()

        def closing(x: np.ndarray):
            def inner(y: {spelling}):
                return x + y
            def typed(y: float):
                return y
            return inner, typed

        model, x = Model(np.full(3, 5.0)), np.ones(3)
        compiled, closures = fusejit.jit(loss, strict=True), fusejit.jit(closing, strict=True)
        print(*{{compiled(model, x) for _ in range(4)}}, fusejit.stats().traces)
        print(fusejit.grad(loss)(model, x).weight[0], fusejit.vmap(helper)(x)[0])
        inner, typed = [closures(x * k) for k in (1, 2)][1]
        print(inner(1)[0], typed.__annotations__ == {{"y": float}})
        print(len(fusejit.explain(loss, model, x).kernels))
    """

    assert run_script(script, tmp_path) == ["30.0", "2", "2.0", "2.0", "3.0", "True", "1"]
