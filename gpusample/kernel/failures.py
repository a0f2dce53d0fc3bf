"""Failures inside an integrand that no NaN would reveal, such as a ray's Boolean `found`."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

from gpusample.compiler.ops import Value


class Failure(NamedTuple):
    """`mask` is traced or an array, and `raise_error` raises for an array's first true element."""

    mask: Value
    raise_error: Callable[[], None] | None = None


_failures: ContextVar[list[Failure] | None] = ContextVar("failures", default=None)


class FailureCollector:
    """A context whose value is the list of the failures that are reported inside it."""

    def __enter__(self) -> list[Failure]:
        failures: list[Failure] = []
        self._token = _failures.set(failures)
        return failures

    def __exit__(self, *exception_info: object) -> None:
        _failures.reset(self._token)


def report_failure(failure: Failure) -> None:
    if (failures := _failures.get()) is not None:
        failures.append(failure)
