"""Models that hold settings beside their floats: gradients, `tree_map` and `flatten`."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fusejit


@dataclass
class Model:
    weights: np.ndarray
    scale: float = 0.5
    heads: int = 2
    name: str = "tiny"
    bias: object = None
    activation: object = np.tanh
    picks: object = None


def loss(model):
    return model.scale * model.activation(model.weights.reshape(model.heads, -1)[0]).sum()


def slopes(model):
    first = np.arange(model.weights.size) < model.weights.size // model.heads
    return model.scale * first / np.cosh(model.weights) ** 2


def pulled_back(model):
    return fusejit.vjp(loss, model)[1](1.0)[0]


@pytest.mark.parametrize("gradient", [fusejit.grad(loss), pulled_back, fusejit.jit(pulled_back, strict=True)])
def test_a_gradient_passes_settings_through(gradient):
    for heads in (2, 2, 2, 3, 3, 2):
        model = Model(np.linspace(0, 1, 6), heads=heads, picks=np.arange(heads))
        found = gradient(model)

        assert_allclose(found.weights, slopes(model))
        assert_allclose(found.scale, loss(model) / model.scale)
        assert (found.heads, found.name, found.bias, found.activation) == (heads, "tiny", None, np.tanh)
        assert type(found.heads) is int and found.picks.tolist() == list(range(heads))


def test_settings_in_dicts_and_strings_in_tuples():
    def f(p):
        return sum((w**2).sum() for w, _ in p["layers"]) * p["shape"][0] * p["on"]

    found = fusejit.grad(f)({"layers": [(np.ones(2), "relu")], "shape": (3, 4), "on": True})

    assert found["layers"][0][0].tolist() == [6, 6]
    assert (found["layers"][0][1], found["shape"], found["on"]) == ("relu", (3, 4), True)


@pytest.mark.parametrize(("argument", "named"), [([2.0, 1], r"\(p\)\[1\]"), ({"n": 1}, r"\(p\)\['n'\]")])
def test_an_integer_that_is_no_setting_is_an_error(argument, named):
    with pytest.raises(TypeError, match=named + " has dtype int64"):
        fusejit.grad(lambda p: 1.0)(argument)


@pytest.mark.parametrize("wrap", [lambda f: f, fusejit.jit(strict=True)])
def test_tree_map_pairs_leaves_by_key(wrap):
    step = wrap(lambda p, g: fusejit.tree_map(lambda a, b: a - b, p, g))

    for _ in range(3):
        found = step({"a": [np.ones(2), None], "b": 3.0}, {"b": 1.0, "a": [np.arange(2.0), None]})
        assert (found["a"][0].tolist(), found["a"][1], found["b"]) == ([1, 0], None, 2.0)


def test_tree_map_names_the_nest_that_differs():
    with pytest.raises(ValueError, match=r"argument 3 .* structure \{'a': \*\}, not \{'b': \*\}"):
        fusejit.tree_map(max, {"a": 1}, {"a": 2}, {"b": 3})


def test_unflatten_restores_shapes_types_and_settings():
    nest = {
        "m": Model(np.arange(4, dtype=np.float32).reshape(2, 2).T),
        "s": np.float32(7),
        "z": np.array(8.0),
    }

    vector, unflatten = fusejit.flatten(nest)
    back = pickle.loads(pickle.dumps(unflatten))(2 * vector)

    assert vector.tolist() == [0, 2, 1, 3, 0.5, 7, 8]
    assert back["m"].weights.dtype == np.float32 and back["m"].weights.tolist() == [[0, 4], [2, 6]]
    assert [type(x) for x in (back["m"].scale, back["s"], back["z"])] == [float, np.float32, np.ndarray]
    assert (back["m"].scale, back["m"].heads, back["m"].name) == (1.0, 2, "tiny")
    assert not np.shares_memory(unflatten(vector)["z"], vector)
    with pytest.raises(ValueError, match=r"shape \(7,\), not \(6,\)"):
        unflatten(vector[1:])


def test_flatten_and_unflatten_are_traced():
    model = Model(np.linspace(0, 1, 6))
    vector, unflatten = fusejit.flatten(model)

    def doubled(model):
        vector, unflatten = fusejit.flatten(model)
        return unflatten(2 * vector)

    gradient, compiled = fusejit.grad(lambda v: loss(unflatten(v))), fusejit.jit(doubled, strict=True)
    for _ in range(3):
        assert_allclose(gradient(vector), [*slopes(model), loss(model) / model.scale])
        assert_allclose(compiled(model).weights, 2 * model.weights)
        assert (compiled(model).scale, compiled(model).heads) == (1.0, 2)


def test_flatten_takes_no_other_librarys_array_for_a_setting():
    with pytest.raises(TypeError, match=r"nest\['w'\] is a MaskedArray"):
        fusejit.flatten({"w": np.ma.ones(2)})
