"""A nest, with the operations that only its own stand-ins have."""

from __future__ import annotations

from collections.abc import Callable

from fusejit.rolling import mixed, ragged_functions, ragged_makers
from fusejit.rolling.builder import NestBuilder
from fusejit.tracing.host import Request


class TracedNest(NestBuilder):
    def for_each_type(self, function: Callable[..., object], *args: object) -> object:
        return mixed.for_each_type(function, *args)

    def make_array(self, request: Request) -> object:
        return ragged_makers.made(self, request)

    def intercept(self, request: Request) -> object:
        result = mixed.intercept(self, request)
        result = self.make_array(request) if result is NotImplemented else result
        return ragged_functions.intercept(self, request) if result is NotImplemented else result
