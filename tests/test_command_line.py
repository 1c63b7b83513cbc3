"""`python -m fusejit`, the logger, and what a type checker sees."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusejit
from fusejit.__main__ import main
from fusejit.backends import cache
from fusejit.backends.cuda.availability import problem


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["fusejit", *words])
        main()
        return capsys.readouterr().out

    monkeypatch.setenv("FUSEJIT_CACHE_DIR", str(tmp_path))
    return run


def test_it_describes_the_machine(tmp_path):
    settings = os.environ | {"FUSEJIT_CACHE_DIR": str(tmp_path), "FUSEJIT_NUM_THREADS": "3"}
    printed = subprocess.check_output([sys.executable, "-m", "fusejit"], env=settings, text=True)

    facts = {line[:10].strip(): line[10:] for line in printed.splitlines()}
    assert f"numpy {np.__version__}" in facts["versions"]
    assert "-bit vectors" in facts["cpu"]
    assert facts["threads"] == "3"
    assert facts["cache"].startswith(f"{tmp_path / 'kernels'}: 0 files")
    assert (problem() or "cuda      usable") in printed


def test_clearing_the_cache_removes_only_its_entries(command):
    cache.fetch(["a kernel"], lambda: b"code", None)
    (cache.folder() / "notes.txt").write_text("not an entry")

    assert "1 file, 36 B" in command()
    assert command("clear-cache").startswith("Removed 1 file")
    assert [path.name for path in cache.folder().iterdir()] == ["notes.txt"]


def test_it_says_when_the_cache_is_not_private(command):
    cache.folder().mkdir()
    cache.folder().chmod(0o777)
    assert "not used" in command()


def test_a_bad_setting_is_one_line_and_not_a_traceback(command, monkeypatch):
    monkeypatch.setenv("FUSEJIT_NUM_THREADS", "many")
    with pytest.raises(SystemExit, match="FUSEJIT_NUM_THREADS must be a whole number"):
        command()


def test_the_logger_gives_the_cause_of_each_trace_and_compile(caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEJIT_CACHE_DIR", str(tmp_path))
    scale = 5

    @fusejit.jit(strict=True)
    def rare(x):
        return np.floor(np.ceil(x) / 3 - np.trunc(x)) * scale

    with caplog.at_level(logging.INFO, "fusejit"):
        for scale in (5, 5, 5, 7):  # noqa: B007
            rare(np.ones(5, np.float32))

    causes = [message.rpartition("rare: ")[2] for message in caplog.messages if message.startswith("trace")]
    assert causes == [
        "new types or shapes of arguments",
        "checking that the second call agrees",
        "something that it reads from outside has changed",
    ]
    (compiled,) = [message for message in caplog.messages if message.startswith("compile")]
    assert "test_command_line.py" in compiled


TYPED = """
import fusejit

@fusejit.jit
def bare(x: float, *, name: str) -> int: ...

@fusejit.jit(strict=True)
def called(x: float) -> str: ...

class Model:
    @fusejit.jit
    def method(self, x: float) -> bytes: ...

reveal_type(bare)
reveal_type(called)
reveal_type(Model().method)
"""


@pytest.mark.slow
def test_decorated_functions_keep_their_types(tmp_path):
    options = [
        "--config-file=",
        "--follow-imports=silent",
        "--ignore-missing-imports",
        f"--cache-dir={tmp_path}",
    ]
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "--disable-error-code=empty-body", "-c", TYPED],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    revealed = checked.stdout.replace("builtins.", "")
    for signature in ("(x: float, *, name: str) -> int", "(x: float) -> str", "(x: float) -> bytes"):
        assert signature in revealed
