"""The results that arithmetic starts from: their errors, their draws and their groups' means."""

import functools
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpusample.diagnosis import Diagnosis
from gpusample.group_statistics import compute_group_stderr
from gpusample.util.arrays import Floats, Indices

_CHUNK_LENGTH = 2**12  # elements, so that temporary arrays stay small


class UnknownCorrelationError(ValueError):
    """Its argument is the reason, and what would work."""

    def __str__(self) -> str:
        return f"the correlation of these estimates is unknown, because {self.args[0]}"


class Draws(NamedTuple):
    """The positions [`start`, `stop`) that a call used in the sequence that `stream` identifies.

    Attributes:
        grouping: Whatever else determines the draws of each group of each row.
        shared: Whether every row used the same draws.
        replicated: Whether the groups are Sobol's replicates.
    """

    stream: tuple[str, tuple[int, ...]]
    start: int
    stop: int
    grouping: tuple[Hashable, ...]
    shared: bool
    replicated: bool = False


class Groups(NamedTuple):
    means: Floats  # (elements, groups)
    sizes: Floats  # (rows, groups)


class SourceKind(IntEnum):
    """Pickles store these values, so they never change."""

    MOMENTS = 0  # `stderr` comes from every sample.
    GROUPS = 1  # It comes from the groups.
    BINS = 2  # It comes from the groups, and a sum is diagnosed from its own.
    EXCESS = 3  # Independent errors that the groups do not show: rounding and widening.
    BIN_EXCESS = 4  # Those of bins, which a sum replaces with its own.


@dataclass(eq=False)
class Source:
    """The real elements of one result, flat and row by row.

    Attributes:
        n: The samples of each row.
        dof: The degrees of freedom of each row, or of all.
        draws: None if unknown. The result then counts as independent of every other.
        groups: The groups, a function that computes them, or the reason why there are none.
        epsilon: The relative rounding error of a sample's value.
        total: For bins without groups, each row's Σ element · `total_weights`, which has them.
        key: It identifies the result, in pickles too.
    """

    value: Floats
    stderr: Floats
    diagnosis: NDArray[np.int8]
    n: Indices
    dof: ArrayLike
    draws: Draws | None
    groups: Groups | Callable[[], Groups | str] | str
    kind: SourceKind = SourceKind.MOMENTS
    epsilon: float = 0.0
    total: "Source | None" = None
    total_weights: Floats | None = None
    key: bytes = field(default_factory=functools.partial(os.urandom, 16))

    @classmethod
    def from_excess(cls, stderr: Floats, key: bytes, has_bins: bool) -> "Source":
        kind = SourceKind.BIN_EXCESS if has_bins else SourceKind.EXCESS
        return cls(
            stderr, stderr, np.zeros(0, np.int8), np.ones(1, np.int64), 1, None, "", kind, key=key
        )

    @property
    def row_length(self) -> int:
        return len(self.value) // len(self.n)

    @functools.cached_property
    def sampling_key(self) -> Hashable:
        """Results with equal keys have the same samples in each group."""
        counts = np.unique(self.n) if self.draws and self.draws.shared else self.n
        return tuple(self.draws or ()), tuple(counts.tolist())

    def load_groups(self) -> Groups | str:
        if callable(groups := self.groups):
            groups = self.groups = groups()
        return groups

    def require_groups(self) -> Groups:
        if isinstance(groups := self.load_groups(), str):
            raise UnknownCorrelationError(groups)
        return groups

    @functools.cached_property
    def excess(self) -> "Source":
        """The part of each element's error that its groups do not show."""
        means, sizes = self.require_groups()
        plain = np.empty(len(means))
        for chunk in np.array_split(np.arange(len(means)), 1 + len(means) // _CHUNK_LENGTH):
            chunk_sizes = sizes[chunk // self.row_length]
            plain[chunk] = compute_group_stderr(means[chunk] * chunk_sizes, chunk_sizes)
        widening = subtract_in_quadrature(self.stderr, plain)
        if self.kind is SourceKind.MOMENTS:  # Unless it was widened, they differ only by chance.
            widening[self.diagnosis < Diagnosis.NO_HITS] = 0
        std = plain * np.sqrt(self.n.repeat(self.row_length))
        rounding = np.minimum(self.epsilon * np.hypot(self.value, std), self.stderr)
        has_bins = self.kind is SourceKind.BINS
        return Source.from_excess(np.maximum(widening, rounding), self.key + b"excess", has_bins)


def subtract_in_quadrature(total: Floats, part: Floats) -> Floats:
    """Return √(total² - part²), or 0 unless `total` is larger by more than rounding."""
    with np.errstate(all="ignore"):
        return np.where(total > part * (1 + 1e-6), total * np.sqrt(1 - (part / total) ** 2), 0)
