"""The benchmark's programs with loops, at their smallest size: values, writes, draws and gradients."""

import loop_programs
import pytest
import textbook_programs
from loops import check_gradient, check_values, weighted

import fusejit

PROGRAMS = loop_programs.LOOPS | textbook_programs.LOOPS


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_and_its_gradient(name):
    function, make, argnum = PROGRAMS[name]
    compiled = fusejit.jit(function, strict=True)
    for _ in range(3):
        check_values(compiled, function, make(1))
    if argnum is not None:
        check_gradient(fusejit.grad(weighted(function), argnum), weighted(function), make(1), argnum)

    assert not fusejit.explain(compiled, *make(1)).unrolled
