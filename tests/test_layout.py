"""The package's layers, and what importing it costs."""

import ast
import subprocess
import sys
from pathlib import Path

import fusejit

PACKAGE = Path(fusejit.__file__).parent
# Each may import only itself and those before it.
LAYERS = [
    *(
        "errors",
        "config",
        "forks",
        "compile_thread",
        "counters",
        "lru",
        "tree",
        "ir",
        "ops",
        "autodiff",
        "regions",
        "passes",
        "fusion",
    ),
    *("lanes", "lowering", "backends", "compiler", "plans", "tracing", "surface", "capture", "transforms"),
    *("interop", "report", "api", "gradient_check", "__main__", "__init__"),
]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("fusejit."))


def test_each_layer_imports_only_those_before_it():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {layer}"
        for path in PACKAGE.rglob("*.py")
        for layer in imported_layers(path)
        if LAYERS.index(layer) > LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    ]

    assert upward == []


def test_importing_fusejit_loads_no_compiler_and_no_optional_library():
    script = "import sys, fusejit; print(*{name.partition('.')[0] for name in sys.modules})"

    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())

    assert "fusejit" in loaded
    assert not loaded & {
        "llvmlite",
        "numba",
        "cupy",
        "scipy",
        "torch",
        "pandas",
        "xarray",
        "dask",
        "ml_dtypes",
        "pygments",
    }
