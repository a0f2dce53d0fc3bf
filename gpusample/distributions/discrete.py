"""A random index, with given weights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpusample.array_ops.constraints import WEIGHTS
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.numerics import clamp_below_one, clamp_index
from gpusample.compiler.ops import Value
from gpusample.distributions import columns
from gpusample.distributions.columns import Column, Entries, LogColumn
from gpusample.distributions.parameters import declare_options, declare_parameter
from gpusample.distributions.scalars import ScalarLaw
from gpusample.geometry.vectors import Point
from gpusample.util.cache import evict_on_deletion


class _Columns(NamedTuple):
    start_cdf: Column
    probability: Column
    log_probability: LogColumn


def _build_columns(
    weights: Entries | Point, scaled: Entries, build: Callable[[Entries], Column]
) -> _Columns:
    """`scaled` is `weights` divided by the largest."""
    cdf, total = columns.compute_cdf(scaled)
    return _Columns(
        build(columns.prepend_zero(cdf[:-1])), build(scaled / total), LogColumn(weights, total[0])
    )


class Discrete(ScalarLaw):
    """The index i, from 0, with probability wᵢ / Σ wᵢ. Shape ().

    `Sampler.sample` returns int64. A function receives a whole float, which can index a `Table`,
    and is NaN if traced weights are invalid. `pdf` is the probability of an index, so `integrate`
    estimates a sum over the indices whose weight is not 0.

    Args:
        weights: Shape (k,), with k up to 2^24: at least 0, and not all 0. With k up to 64, it may
            have shape (..., k) for per-sample weights, or be a list with a traced value or an
            array for each index.
    """

    _has_integer_samples = True
    _tables: _Columns | None = None
    _index_count: int
    weights: Value

    def __init__(self, weights: object) -> None:
        parsed = columns.parse_entries("weights", weights, 1)
        declare_options(self, _index_count=parsed.length)
        if parsed.constant is None or not columns.needs_tables(parsed):
            declare_parameter(self, parsed.build_operand(), WEIGHTS)
            return
        scaled = columns.scale_constant_weights("weights", parsed.constant)
        vars(self)["weights"] = parsed.constant
        declare_options(
            self,
            table=columns.describe_entries(parsed.constant),
            _tables=_build_columns(parsed.constant, scaled, LookupTable),
        )
        self._register_cache_eviction()

    def _register_cache_eviction(self) -> None:
        if self._tables:
            evict_on_deletion(self, self._tables)

    def _get_columns(self) -> _Columns:
        return self._tables or _build_columns(
            self.weights, columns.stack_scaled_weights(self.weights), columns.UnrolledColumn
        )

    def _compute_value(self, u: Point) -> Value:
        return self._get_columns().start_cdf.search(clamp_below_one(u[0])).astype(u[0].dtype)

    def _look_up(self, column: Column | LogColumn, x: Value, outside: float) -> Value:
        """Return the entry of `column` at `x`, or `outside` if `x` is not an index."""
        index = np.floor(clamp_index(x, self._index_count))
        entry = column.take(index.astype(np.uint32) if self._tables else index, x.dtype)
        return np.where(x == index, entry, outside)

    def _compute_value_density(self, x: Value, tolerance: float) -> Value:
        return self._look_up(self._get_columns().probability, x, 0.0)

    def _compute_value_log_density(self, x: Value, tolerance: float) -> Value:
        return self._look_up(self._get_columns().log_probability, x, -np.inf)
