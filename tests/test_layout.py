"""The package's layers, and what importing it costs."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter
from pathlib import Path

import fusejit

PACKAGE = Path(fusejit.__file__).parent
# Each may import only itself and those before it.
LAYERS = [
    *(
        "errors",
        "introspection",
        "system",
        "cgroups",
        "config",
        "forks",
        "compile_thread",
        "counters",
        "generated",
        "lru",
        "tree",
    ),
    *(
        "ir",
        "ops",
        "autodiff",
        "regions",
        "nests",
        "passes",
        "expansion",
        "fusion",
        "lanes",
        "lowering",
        "backends",
        "compiler",
    ),
    *("plans", "tracing", "surface", "rolling", "capture", "transforms", "interop", "report"),
    *("api", "gradient_check", "__main__", "__init__"),
]
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def module_named(name):
    return next((each for each in (name, f"{name}.__init__") if each in TREES), None)


def imports_of(module):
    """Wherever they stand: in functions and under TYPE_CHECKING too, and as the text of a late import."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom):
            parents = module.split(".")[: -node.level] if node.level else []
            base = ".".join([*parents, *filter(None, [node.module])])
            yield from (module_named(f"{base}.{alias.name}") or module_named(base) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (module_named(alias.name) for alias in node.names)
        elif isinstance(node, ast.Constant) and str(node.value).startswith("fusejit."):
            yield module_named(node.value)


IMPORTS = {module: set(imports_of(module)) - {None, module} for module in TREES}


def test_each_layer_imports_only_those_before_it():
    layer = lambda module: LAYERS.index(module.split(".")[1])

    assert [(a, b) for a, imported in IMPORTS.items() for b in imported if layer(b) > layer(a)] == []


def test_no_modules_import_each_other_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(TREES)


def test_no_two_classes_have_one_name():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))

    assert [name for name, count in names.items() if count > 1] == []


def test_any_is_the_exception():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    assignments = [node for node in nodes if isinstance(node, ast.Assign | ast.AnnAssign) and node.value]
    aliases = [ast.unparse(node) for node in assignments if ast.unparse(node.value) == "Any"]
    annotations = [
        found for node in nodes if (found := getattr(node, "annotation", getattr(node, "returns", None)))
    ]
    loose = [each for each in annotations if any(getattr(part, "id", "") == "Any" for part in ast.walk(each))]

    assert aliases == []
    assert len(loose) <= 0.15 * len(annotations)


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
