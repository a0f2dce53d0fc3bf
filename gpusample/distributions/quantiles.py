"""Quantile functions of smooth densities, as piecewise polynomials that need no search.

The coordinate is z / (c + |z|) for the logit z = log(p / (1 - p)). A quantile is smooth in z at
both ends, whether the density ends in a tail or a power, and cells widen as the tail mass falls.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gpusample.compiler.numerics import (
    compute_chebyshev_nodes,
    economize_series,
    evaluate_polynomial,
    get_epsilon,
    is_float32,
)
from gpusample.compiler.ops import Value
from gpusample.compiler.record_table import RecordTable
from gpusample.distributions.fitting import Array

#: An unnormalised density, which takes an array of any shape.
type Density = Callable[[Array], Array]

_MIN_PROBABILITY = 2.0**-54  # A float64 uniform is a multiple of 2^-53.
_MAX_LOGIT = 37.5
_LOGIT_SCALE = 6.0  # c
_MAX_COORDINATE = _MAX_LOGIT / (_LOGIT_SCALE + _MAX_LOGIT)
_DEGREES = {True: 3, False: 5}  # by whether the dtype is float32
_NODES = (1 - compute_chebyshev_nodes(_DEGREES[False] + 1)) / 2  # ascending, in (0, 1)

_PANEL_ORDER = 8
#: The order of the quadrature over each move of Newton's method. The first is from a panel's edge.
_NEWTON_ORDERS = (_PANEL_ORDER, 3, 1)


@functools.cache
def _compute_gauss_rule(order: int) -> tuple[Array, ...]:
    return tuple(x[:, None] for x in np.polynomial.legendre.leggauss(order))


def _integrate_panels(density: Density, start: Array, stop: Array, order: int) -> Array:
    (nodes, weights), half_width = _compute_gauss_rule(order), (stop - start) / 2
    values = density(start + half_width + half_width * nodes)
    masses: Array = (values * weights).sum(axis=0) * half_width
    return masses


class NumericalCdf:
    """The CDF of a density on (low, high), whose narrow features lie at either end or at `peak`.

    Attributes:
        mass: The integral of the density.
    """

    def __init__(self, density: Density, low: float, high: float, peak: float = 0.0) -> None:
        steps = (high - low) * 2.0 ** -np.arange(0, 52, 1 / 3)
        edges = np.concatenate(
            [np.linspace(low, high, 65), low + steps, high - steps, peak + steps, peak - steps]
        )
        self._density, self._edges = density, np.unique(edges.clip(low, high))
        self._masses = _integrate_panels(density, self._edges[:-1], self._edges[1:], _PANEL_ORDER)
        self.mass = float(self._masses.sum())

    def compute_quantiles(self, logits: Array) -> Array:
        """Return the quantile at each logit. Each tail is integrated from its own end."""
        log_masses, is_upper = np.log(self.mass) - np.logaddexp(0, abs(logits)), logits > 0
        quantiles = np.empty_like(logits)
        quantiles[~is_upper] = _invert_lower_tail(
            self._density, self._edges, self._masses, log_masses[~is_upper]
        )
        quantiles[is_upper] = -_invert_lower_tail(
            lambda x: self._density(-x),
            -self._edges[::-1],
            self._masses[::-1],
            log_masses[is_upper],
        )
        return quantiles


@np.errstate(all="ignore")
def _invert_lower_tail(density: Density, edges: Array, masses: Array, log_masses: Array) -> Array:
    """Return the x below which the mass is exp(`log_masses`), by Newton's method on its log."""
    cumulative = np.append(0, np.cumsum(masses))
    log_cumulative = np.log(np.maximum(cumulative, 1e-300))
    panel = np.searchsorted(log_cumulative, log_masses) - 1
    start, stop = edges[panel], edges[panel + 1]
    x: Array = np.interp(log_masses, log_cumulative, edges)
    previous, mass = start, cumulative[panel]
    for order in _NEWTON_ORDERS:
        mass = mass + _integrate_panels(density, previous, x, order)
        step = (log_masses - np.log(mass)) * mass / density(x)
        previous, x = x, np.clip(x + np.where(np.isfinite(step), step, 0), start, stop)
    return x


class LogitGrid(NamedTuple):
    """The numbers of cells below and above the median. An even density needs none below."""

    lower_count: int
    upper_count: int

    def compute_nodes(self) -> Array:
        """Return the logits at which a table is fitted."""
        positions = (np.arange(-self.lower_count, self.upper_count)[:, None] + _NODES).ravel()
        coordinates = _MAX_COORDINATE * positions / np.where(positions < 0, *self)
        logits: Array = _LOGIT_SCALE * coordinates / (1 - abs(coordinates))
        return logits

    def compute_position(self, logit: Value) -> Value:
        """Return the signed distance from the median, in cells."""
        scaled = logit * (self.upper_count / _MAX_COORDINATE)
        if 0 < self.lower_count < self.upper_count:
            scaled = np.fmax(scaled, logit * (self.lower_count / _MAX_COORDINATE))
        return scaled / (_LOGIT_SCALE + abs(logit))


def compute_parameter_nodes(cell_count: int) -> Array:
    """Return the values in (0, 1) of a table's parameter at which it is fitted."""
    nodes: Array = (np.arange(cell_count)[:, None] + _NODES).ravel() / cell_count
    return nodes


@functools.cache
def _compute_log_series(use_float32: bool) -> list[float]:
    """Return log((1 + s) / (1 - s)) / s as a polynomial in s², for |s| ≤ 1/5."""
    return economize_series([2 / (2 * k + 1) for k in range(14)], 0, 0.04, 4 if use_float32 else 6)


def _compute_log_ratio(a: Value, b: Value) -> Value:
    """Return log(a / b) for a and b in [2^-54, 1], with one division where that form takes two."""
    int_type, exponent_step = (np.int32, 2**23) if is_float32(a) else (np.int64, 2**52)
    # The difference of the bits rounds to k steps, such that a / (b 2^k) is in [2/3, 3/2].
    b_bits = b.view(int_type)
    shift = (a.view(int_type) - b_bits + exponent_step // 2) & -exponent_step
    scaled = (b_bits + shift).view(a.dtype)
    s = (a - scaled) / (a + scaled)
    series = evaluate_polynomial(s * s, _compute_log_series(is_float32(a)))
    return shift.astype(a.dtype) * (math.log(2) / exponent_step) + s * series


def _evaluate_descending(x: Value, coefficients: Iterable[Value]) -> Value:
    """Apply Horner's rule, consuming one coefficient at a time from the highest power."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients)


class QuantileTable:
    """A quantile function, which may depend on a parameter in [0, 1].

    Args:
        quantiles: Its values at the nodes of `grid`, with a row for each of
            `compute_parameter_nodes` if it has a parameter.
        grid: The cells of one row.
    """

    def __init__(self, quantiles: Array, grid: LogitGrid) -> None:
        self._has_parameter = quantiles.ndim == 2
        parameter_nodes = _NODES if self._has_parameter else _NODES[:1]
        self._grid, self._row_length = grid, sum(grid)
        blocks = quantiles.reshape(-1, len(parameter_nodes), self._row_length, len(_NODES))
        self._row_count = len(blocks)
        values = blocks.swapaxes(1, 2).reshape(self._row_count * self._row_length, -1)
        self._tables = {}
        for use_float32 in _DEGREES:
            monomials = [
                np.outer(parameter_nodes**j, _NODES**i).ravel()
                for j, term_count in enumerate(self._get_term_counts(use_float32))
                for i in range(term_count)
            ]
            # Subtracting one value keeps the fit's rounding errors below that of the constant.
            coefficients = (values - values[:, :1]) @ np.linalg.pinv(monomials)
            coefficients[:, 0] += values[:, 0]
            self._tables[use_float32] = RecordTable(coefficients[:, ::-1])

    def _get_term_counts(self, use_float32: bool) -> range:
        """Return the number of powers of the logit's offset, for each power of the parameter's."""
        degree = _DEGREES[use_float32]
        return range(degree + 1, 0 if self._has_parameter else degree, -1)

    def evaluate(self, u: Value, parameter: Value = None) -> Value:
        """Return the quantile at the probability `u`. The density is not symmetric."""
        u = np.fmin(np.fmax(u, _MIN_PROBABILITY), 1.0)
        return self._evaluate_at_odds(u, 1 - u, parameter)

    def evaluate_symmetric(self, centered: Value, parameter: Value = None) -> Value:
        """Return the quantile at the probability 1/2 + `centered`."""
        distance = np.fmin(abs(centered), 0.5)
        quantile = self._evaluate_at_odds(0.5 + distance, 0.5 - distance, parameter)
        return np.copysign(quantile, centered)

    def _evaluate_at_odds(self, below: Value, above: Value, parameter: Value) -> Value:
        dtype = below.dtype
        # A probability that rounds to 1 stands for an interval, and not for the end of the tail.
        logit = _compute_log_ratio(below, np.fmax(above, get_epsilon(below) / 4))
        position = self._grid.compute_position(logit)
        cell = np.floor(position)
        offset, row_offset, median_cell = position - cell, None, self._grid.lower_count
        if self._has_parameter:
            row_position = parameter.astype(dtype) * self._row_count
            row = np.floor(np.fmin(np.fmax(row_position, 0.0), self._row_count - 1.0))
            median_cell, row_offset = median_cell + row * self._row_length, row_position - row
        term_counts = self._get_term_counts(is_float32(below))
        index = (cell + median_cell).astype(np.uint32)
        entries = self._tables[is_float32(below)].take(index, dtype)
        rows = (
            _evaluate_descending(offset, itertools.islice(entries, n)) for n in term_counts[::-1]
        )
        return _evaluate_descending(row_offset, rows)


def tabulate_quantiles(cdf: NumericalCdf, scale: float, is_symmetric: bool) -> QuantileTable:
    """Return the table of `scale` times the quantile of one distribution."""
    grid = LogitGrid(0 if is_symmetric else 128, 128)
    return QuantileTable(scale * cdf.compute_quantiles(grid.compute_nodes()), grid)
