"""A density of one number that is linear between given points."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpusample.array_ops.constraints import WEIGHTS, VectorConstraint
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.numerics import clamp_below_one
from gpusample.compiler.ops import Value
from gpusample.distributions import columns
from gpusample.distributions.columns import Column, Entries, LogColumn
from gpusample.distributions.parameters import declare_options, declare_parameter
from gpusample.distributions.scalars import ScalarLaw, is_within_bounds
from gpusample.geometry.vectors import Point
from gpusample.util.cache import evict_on_deletion


def _are_ascending(inputs: list[tuple[Value, ...]]) -> tuple[Value]:
    (x,) = inputs
    is_valid = (x[-1] > x[0]) & (x[-1] - x[0] < np.inf)
    for left, right in itertools.pairwise(x):
        is_valid = is_valid & (left <= right)
    return (is_valid,)


_ASCENDING = VectorConstraint(_are_ascending, "finite and ascending")


class _Columns(NamedTuple):
    """Each has one entry for each point."""

    x: Column
    height: Column  # the normalised density
    cdf: Column
    log_height: LogColumn


def _take_endpoints(
    column: Column | LogColumn, index: Value, dtype: np.dtype[Any]
) -> tuple[Value, Value]:
    return column.take(index, dtype), column.take(index + 1, dtype)


def _compute_masses(x: Entries, density: Entries) -> Entries:
    masses: Entries = (x[1:] - x[:-1]) * ((density[:-1] + density[1:]) / 2)
    return masses


def _build_columns(
    x: Entries, density: Entries | Point, scaled: Entries, build: Callable[[Entries], Column]
) -> _Columns:
    """`scaled` is `density` divided by its maximum."""
    cdf, total = columns.compute_cdf(_compute_masses(x, scaled))
    log_height = LogColumn(density, total[0])
    return _Columns(build(x), build(scaled / total), build(columns.prepend_zero(cdf)), log_height)


def _validate_constants(x: Entries, density: Entries) -> Entries:
    """Return `density` divided by its maximum, or raise ValueError."""
    is_valid = np.isfinite(x) & np.append(True, x[1:] >= x[:-1])
    columns.validate_entries("x", x, is_valid, _ASCENDING.description)
    scaled = columns.scale_constant_weights("density", density)
    with np.errstate(all="ignore"):
        mass = _compute_masses(x, scaled).sum()
    if not 0 < mass < np.inf:
        raise ValueError(
            f"density must have a positive, finite integral over x from {x[0]:g} to {x[-1]:g}, "
            f"not {mass * density.max():g}"
        )
    return scaled


class Tabulated(ScalarLaw):
    """A density that is linear between the points (x, density), and 0 outside them. Shape ().

    The CDF is inverted in closed form, and `pdf` is the normalised density. With up to 64 points,
    either argument may be a list of traced values, or have shape (..., k) for per-sample values.

    Args:
        x: Shape (k,), with k from 2 to 2^24, in ascending order. A repeated value gives a step.
        density: Shape (k,): at least 0. It need not be normalised.
    """

    _tables: _Columns | None = None
    _point_count: int
    x: Value

    def __init__(self, x: object, density: object) -> None:
        points = columns.parse_entries("x", x, 2)
        heights = columns.parse_entries("density", density, 2)
        if points.length != heights.length:
            raise ValueError(
                f"x and density must have the same length, not {points.length} and {heights.length}"
            )
        declare_options(self, _point_count=points.length)
        if points.constant is not None and heights.constant is not None:
            scaled = _validate_constants(points.constant, heights.constant)
            if columns.needs_tables(points, heights):
                vars(self).update(x=points.constant, density=heights.constant)
                declare_options(
                    self,
                    table=columns.describe_entries(points.constant, heights.constant),
                    _tables=_build_columns(points.constant, heights.constant, scaled, LookupTable),
                )
                self._register_cache_eviction()
                return
        declare_parameter(self, points.build_operand(), _ASCENDING)
        declare_parameter(self, heights.build_operand(), WEIGHTS)

    def _register_cache_eviction(self) -> None:
        if self._tables:
            evict_on_deletion(self, self._tables)

    def _get_columns(self) -> _Columns:
        density = vars(self)["density"]  # It hides the method.
        return self._tables or _build_columns(
            columns.stack_entries(self.x.components),
            density,
            columns.stack_scaled_weights(density),
            columns.UnrolledColumn,
        )

    def _invert_cdf(self, u: Value) -> tuple[Value, Value]:
        """Return the sample and its density."""
        table, u = self._get_columns(), clamp_below_one(u)
        index = table.cdf.search(u)
        (x0, x1), (h0, h1), (cdf0, cdf1) = (
            _take_endpoints(column, index, u.dtype) for column in table[:3]
        )
        fraction = (u - cdf0) / (cdf1 - cdf0)
        # With a + b = 1, the root t of 2 a t + (b - a) t² = fraction that does not cancel.
        a, b = h0 / (h0 + h1), h1 / (h0 + h1)
        root = np.sqrt((1 - fraction) * (a * a) + fraction * (b * b))
        t = fraction / np.maximum(1e-30, a + root)
        return np.minimum(x1, x0 + t * (x1 - x0)), root * (h0 + h1)

    def _compute_value(self, u: Point) -> Value:
        return self._invert_cdf(u[0])[0]

    def _compute_sample_density(self, u: Point, x: Value) -> Value:
        return self._invert_cdf(u[0])[1]

    def _find_interval(self, table: _Columns, x: Value) -> tuple[Value, Value, Value]:
        """Return the index of the interval of `x`, its offset t, and an accurate 1 - t."""
        index = np.minimum(table.x.search(x), self._point_count - 2)
        x0, x1 = _take_endpoints(table.x, index, x.dtype)
        # In an interval of width 0 both quotients are NaN, and become t = 0.
        t = np.fmin(np.fmax((x - x0) / (x1 - x0), 0.0), 1.0)
        return index, t, np.fmax(np.fmin((x1 - x) / (x1 - x0), 1.0), 0.0)

    def _compute_value_log_density(self, x: Value, tolerance: float) -> Value:
        table = self._get_columns()
        index, t, complement = self._find_interval(table, x)
        log_h0, log_h1 = _take_endpoints(table.log_height, index, x.dtype)
        log_density = np.logaddexp(np.log(complement) + log_h0, np.log(t) + log_h1)
        return np.where(is_within_bounds(x, self.x[0], self.x[-1], tolerance), log_density, -np.inf)

    def _compute_value_density(self, x: Value, tolerance: float) -> Value:
        table = self._get_columns()
        index, t, _ = self._find_interval(table, x)
        h0, h1 = _take_endpoints(table.height, index, x.dtype)
        is_inside = is_within_bounds(x, self.x[0], self.x[-1], tolerance)
        return np.where(is_inside, (1 - t) * h0 + t * h1, 0.0)
