"""A gradient has all of its terms, or is refused."""

import functools
import io
import itertools
import json
import math
import types

import numpy as np
import pytest

import fusejit


def through_text(a):
    return a * a + float(f"{a:.17g}") ** 3


def through_json(a):
    return a * a + json.loads(json.dumps(float(a))) ** 3


def through_a_host_call(a):
    return a * a + np.unique(np.array([a, 1.0])).sum()


def through_a_solver(a):
    from scipy.optimize import linprog

    return linprog([a], bounds=(1, 2)).fun


MEMO = {2.0: math.exp(2.0)}
LAST = types.SimpleNamespace(key=2.0, keys=np.array([2.0, 4.0]), pair=(2.0, 4.0), value=math.exp(2.0))


def through_a_memo(a):
    return a * a + (MEMO[a] if a in MEMO else math.exp(a))


@functools.cache
def cached_exp(a):
    return math.exp(a)


def through_a_cache(a):
    return a * a + cached_exp(a)


def through_the_last_number(a):
    return a * a + (LAST.value if a == LAST.key else math.exp(a))


def through_the_last_tuple(a):
    return a * a + (math.exp(a) if (a, 2 * a) != LAST.pair else LAST.value)


def through_the_last_array(a):
    return a * a + (LAST.value if np.array_equal(LAST.keys, np.array([a, 2 * a])) else math.exp(a))


def through_shared_state(a):
    LAST.given = a * 1
    return a * a + next(READER)


READER = (LAST.given**3 for _ in itertools.count())
LOSING = [through_text, through_json, through_a_host_call, through_a_solver, through_a_memo, through_a_cache]
CACHING = [through_the_last_number, through_the_last_tuple, through_the_last_array]


@pytest.mark.parametrize("loss", [*LOSING, *CACHING, through_shared_state])
@pytest.mark.parametrize("a", [2.0, np.float64(2.0)], ids=["float", "float64"])
def test_a_gradient_that_would_miss_a_term_is_refused_with_its_line(loss, a):
    for derivative in (fusejit.grad(loss), lambda a: fusejit.jvp(loss, (a,), (1.0,))):
        with pytest.raises(fusejit.TraceError, match=r"\.py:\d+: a value that is being differentiated"):
            derivative(a)


@pytest.mark.parametrize("loss", CACHING)
def test_a_cache_is_refused_only_when_it_is_hit(loss):
    gradient = fusejit.grad(loss)
    for _ in range(3):
        assert gradient(1.0) == pytest.approx(2 + math.e)
    with pytest.raises(fusejit.TraceError, match="as a cache does"):
        gradient(2.0)


def test_a_branch_on_a_literal_has_the_gradient_of_the_side_taken():
    assert fusejit.grad(lambda a: 3 * a if a == 2.0 else a * a)(2.0) == 3


def test_a_finished_loss_may_leave_in_any_way():
    notes, file = [], io.StringIO()

    def loss(w):
        total = (w * w).sum()
        notes.append(f"{total:.1f}")
        json.dump({"loss": float(total), "kinds": np.unique(w).size}, file)
        return total

    assert fusejit.grad(loss)(np.array([1.0, 2.0])).tolist() == [2, 4]
    assert (notes, file.getvalue()) == (["5.0"], '{"loss": 5.0, "kinds": 2}')


def test_whole_numbers_and_stopped_values_may_come_back():
    def stopped(w):
        return (w * np.unique(fusejit.stop_gradient(w)).sum() * np.lexsort([w])[0]).sum()

    assert fusejit.grad(stopped)(np.array([2.0, 1.0])).tolist() == [3, 3]
