"""The options of `Sampler.integrate` and `Sampler.mean`, and their validation."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypedDict

import numpy as np

from gpusample.util.validation import Count, validate_bool, validate_integer, validate_positive

MAX_SAMPLE_COUNT = 2**62


class DaskFuture[T](Protocol):
    def result(self) -> T: ...

    def release(self) -> None: ...


class DaskClient(Protocol):
    """The methods of `dask.distributed.Client` that are used. Dask is an optional dependency."""

    def nthreads(self) -> dict[str, int]: ...

    def submit[T](
        self, func: Callable[..., T], /, *args: object, pure: bool, key: str | None = None
    ) -> DaskFuture[T]: ...


class IntegralKeywords(TypedDict, total=False):
    """The keyword arguments as the user passes them. `Sampler.integrate` documents them."""

    args: object
    rtol: float | None
    atol: float | None
    min_n: Count | None
    shared: bool
    host: bool
    client: DaskClient | None
    checkpoint: str | os.PathLike[str] | None
    progress: bool | None


@dataclass(slots=True)
class IntegralOptions:
    """Validated options. A tolerance that was not provided is 0.

    `Integrand` validates `args`, and `Checkpoint` validates `checkpoint`.

    Attributes:
        weighted: Whether f is divided by the density: True for `integrate`, False for `mean`.
    """

    weighted: bool
    n: int | None
    args: object
    rtol: float
    atol: float
    min_n: int | None
    shared: bool
    host: bool
    client: DaskClient | None
    checkpoint: str | os.PathLike[str] | None
    progress: bool | None

    @property
    def determinism_required_by(self) -> str | None:
        """The option, if any, under which the user's code must not draw random numbers."""
        if self.client is not None:
            return "client="
        return None if self.checkpoint is None else "checkpoint="


def _validate_tolerance(name: str, value: object) -> float:
    if value is None or (np.isscalar(value) and value == 0):
        return 0.0
    return validate_positive(name, value)


def _validate_sample_counts(
    n: object, min_n: object, has_tolerance: bool
) -> tuple[int | None, int | None]:
    sample_count = None if n is None else validate_integer("n", n, 1)
    if sample_count is not None and sample_count > MAX_SAMPLE_COUNT:
        raise ValueError(f"n must be at most 2^62, not {sample_count}")
    if not has_tolerance and n is None:
        raise ValueError("give n, such as n=10**6, or a tolerance above 0, such as rtol=1e-4")
    if not has_tolerance and min_n is not None:
        raise ValueError(f"min_n={min_n!r} needs rtol or atol; for a fixed count give n alone")
    return sample_count, None if min_n is None else validate_integer("min_n", min_n, 2)


def validate_options(method: str, n: object, keywords: IntegralKeywords) -> IntegralOptions:
    valid_names = IntegralKeywords.__annotations__
    if keywords and (unknown_names := keywords.keys() - valid_names.keys()):
        raise TypeError(
            f"{method} has no option {min(unknown_names)!r}; its options are "
            f"{', '.join(valid_names)}"
        )
    rtol = _validate_tolerance("rtol", keywords.get("rtol"))
    atol = _validate_tolerance("atol", keywords.get("atol"))
    sample_count, min_n = _validate_sample_counts(n, keywords.get("min_n"), bool(rtol or atol))
    client, progress = keywords.get("client"), keywords.get("progress")
    if client is not None and not hasattr(client, "nthreads"):
        raise TypeError(f"client must be a dask.distributed.Client, not {client!r}")
    return IntegralOptions(
        weighted=method == "integrate",
        n=sample_count,
        args=keywords.get("args", ()),
        rtol=rtol,
        atol=atol,
        min_n=min_n,
        shared=validate_bool("shared", keywords.get("shared", False)),
        host=validate_bool("host", keywords.get("host", False)),
        client=client,
        checkpoint=keywords.get("checkpoint"),
        progress=None if progress is None else validate_bool("progress", progress),
    )
