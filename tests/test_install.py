"""Installed outside the checkout with only the core dependencies, which pip fetches."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from code_blocks import python_blocks

CHECKOUT = Path(__file__).parents[1]

INSPECTION = """
from importlib import metadata
import numpy as np, fusejit

assert {each.name for each in metadata.distributions()} == {"fusejit", "llvmlite", "numpy"}
files = [str(path) for path in metadata.files("fusejit")]
assert "fusejit/py.typed" in files and all(path.startswith("fusejit") for path in files)
assert fusejit.stats().compiles and not fusejit.stats().fallbacks
assert "fusejit[notebook]" in fusejit.explain(lambda x: x * 2, np.ones(3))._repr_html_()
"""


def run(*command, cwd):
    settings = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    settings["FUSEJIT_CACHE_DIR"] = str(cwd / "cache")
    finished = subprocess.run(command, cwd=cwd, env=settings, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def as_wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ".", cwd=source)
    (wheel,) = (source / "dist").glob("*.whl")
    return wheel


def as_git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    settings = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run("git", *settings, "commit", "-m", "Copy the checkout", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_the_readmes_example_runs(package, tmp_path):
    source, python = tmp_path / "source", tmp_path / "env/bin/python"
    leftovers = shutil.ignore_patterns(".venv*", ".git", ".*_cache", "__pycache__", "*.egg-info", "build")
    shutil.copytree(CHECKOUT, source, ignore=leftovers, symlinks=True)
    venv.create(tmp_path / "env", symlinks=True)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-compile",
        package(source),
        cwd=tmp_path,
    )
    shutil.rmtree(source)

    _, example = python_blocks(CHECKOUT / "README.md")[0]
    (tmp_path / "example.py").write_text(example + INSPECTION, encoding="utf-8")
    run(python, "example.py", cwd=tmp_path)
    assert "not usable: CuPy does not import" in run(python, "-m", "fusejit", cwd=tmp_path)
