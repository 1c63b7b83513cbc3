"""A process for each contender, so that none shares threads or memory and a crash costs one row."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from suite import avx2
from suite.contenders import Contender
from suite.measuring import Bench

CACHE_VARIABLES = ("FUSEJIT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR")
REQUEST_SECONDS = 180


class Failure(Exception):
    """A request raised, crashed its process or ran out of time."""


class Worker:
    """Calls the methods of a `Bench` in another process, which it starts when needed."""

    def __init__(self, kind: type[Contender], on_gpu: bool, caches: Path) -> None:
        self.kind, self.on_gpu, self.caches = kind, on_gpu, caches
        self.deadline = float("inf")  # on the monotonic clock
        self._process: Any = None
        self._cannot_start: Failure | None = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def ask(self, method: str, *args: Any) -> Any:
        if self._cannot_start is not None:
            raise self._cannot_start
        if time.monotonic() > self.deadline:
            raise Failure("the time limit came first")
        if self._process is None:
            self._start()
        try:
            return self._request(method, args)
        except Failure:
            self._close_if_broken()
            raise

    def hang_up(self) -> None:
        """Let the process end, without waiting for it."""
        if self._process is not None:
            self._connection.close()

    def close(self, patience: float = 5) -> None:
        if self._process is not None:
            self.hang_up()
            self._process.join(patience)
            self._process.kill()
            self._process.join(5)
            self._process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self.kind, self.on_gpu, self.caches))
        self._process.start()
        theirs.close()
        try:
            self._reply()
        except Failure as failure:
            self._cannot_start = failure
            self.close()
            raise

    def _request(self, method: str, args: tuple[Any, ...]) -> Any:
        with contextlib.suppress(ConnectionError):  # `_reply` says how the process ended
            self._connection.send((method, args))
        return self._reply()

    def _reply(self) -> Any:
        patience = max(1, min(REQUEST_SECONDS, self.deadline - time.monotonic()))
        if not self._connection.poll(patience):
            self.close(patience=0)
            raise Failure(f"no answer in {patience:.0f} s")
        try:
            value, problem = self._connection.recv()
        except (EOFError, ConnectionError):
            process = self._process
            self.close()
            raise Failure(f"the process ended with code {process.exitcode}") from None
        if problem is not None:
            raise Failure(problem)
        return value

    def _close_if_broken(self) -> None:
        if self._process is not None:
            try:
                self._request("check_health", ())
            except Failure:
                self.close()


def _serve(connection: Connection, kind: type[Contender], on_gpu: bool, caches: Path) -> None:
    faulthandler.enable()
    os.environ.update({name: str(caches / name.lower()) for name in CACHE_VARIABLES})
    os.environ.pop("FUSEJIT_DISABLE", None)
    avx2.hold_llvm()
    try:
        bench = Bench(kind, on_gpu)
    except Exception as error:
        connection.send((None, _describe(error)))
        return
    connection.send((None, None))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, args = connection.recv()
            try:
                reply = getattr(bench, method)(*args), None
                bench.contender.free_memory()
            except Exception as error:
                reply = None, _describe(error)
            connection.send(reply)


def _describe(error: Exception) -> str:
    """One line for the tables, then the traceback."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}\n{traceback.format_exc()}"
