"""Write the list of compiled NumPy and SciPy functions into docs/numpy.md."""

import importlib
import pathlib
from collections import defaultdict

import numpy as np

from fusejit.ops import ELEMENTWISE, complex_forms, composites, special_calls, ufunc_calls
from fusejit.surface import registry

PAGE = pathlib.Path(__file__).parent.parent / "docs" / "numpy.md"
START, END = "<!-- surface: written by tools/surface_table.py -->", "<!-- end of surface -->"
MODULES = ("", "linalg", "fft", "lib.stride_tricks")
# Listed whichever NumPy is installed, so that the page does not depend on it.
NEWER = {"unstack", "cumulative_sum", "cumulative_prod", "matvec", "vecmat"}


def registered_names():
    """NumPy's without `numpy.`, SciPy's in full, and array methods with a leading dot."""
    names = {name.removeprefix("numpy.") for name in registry.NAMED if "._" not in name} | {
        f".{name}" for name in registry.METHODS
    }
    for module in MODULES:
        namespace = importlib.import_module(f"numpy.{module}".rstrip("."))
        for function in registry.FUNCTIONS:
            if getattr(namespace, function.__name__, None) is function:
                names.add(f"{module}.{function.__name__}".lstrip("."))
    return sorted(names | NEWER)


def rows():
    ufuncs = {*ELEMENTWISE, *composites.FORMS} - {"where", "frexp_exponent", "frexp_mantissa", "polygamma"}
    numpys = {name for name in ufuncs if isinstance(getattr(np, name, None), np.ufunc)}
    calls = set(ufunc_calls.SPECIAL_SLOPES)
    yield "NumPy ufuncs", numpys
    yield "of complex numbers, fused", (complex_forms.FORMS.keys() - ufunc_calls.COMPLEX_SLOPES.keys())
    yield "of complex numbers, between kernels", ufunc_calls.COMPLEX_SLOPES
    yield "`scipy.special` ufuncs, fused", ufuncs - numpys - calls
    yield "`scipy.special` ufuncs, between kernels", calls | special_calls.REAL.keys()
    yield "`scipy.special` of complex numbers, between kernels", special_calls.COMPLEX
    modules = defaultdict(set)
    for dotted in registered_names():
        module, dot, name = dotted.rpartition(".")
        title = module if module.startswith("scipy") else f"np.{module}".rstrip(".")
        modules["Array methods" if dot and not module else f"`{title}`"].add(name)
    yield from sorted(modules.items(), key=lambda item: item[0].strip("`").lower())


def updated(page):
    lines = [f"| {title} | {' '.join(f'`{name}`' for name in sorted(names))} |" for title, names in rows()]
    table = "\n".join([START, "| Group | Names |", "|---|---|", *lines, END])
    return page[: page.index(START)] + table + page[page.index(END) + len(END) :]


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
