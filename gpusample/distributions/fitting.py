"""Polynomial fits of inverses that have no closed form. Each is computed once, on first use."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.numerics import compute_chebyshev_nodes

type Array = NDArray[np.float64]


def fit_polynomial(values: Array, term_count: int) -> Array:
    """Return monomial coefficients of a fit to `values`, whose axis 0 is the Chebyshev nodes."""
    from numpy.polynomial import chebyshev

    nodes = compute_chebyshev_nodes(len(values))
    series = chebyshev.chebfit(nodes, values, term_count - 1)
    # One step of iterative refinement removes the solver's rounding error, of about 10 ulp.
    series += chebyshev.chebfit(nodes, values - chebyshev.chebval(nodes, series).T, term_count - 1)
    powers = [
        np.pad(chebyshev.cheb2poly(np.eye(k + 1)[k]), (0, term_count - 1 - k))
        for k in range(term_count)
    ]
    coefficients: Array = np.transpose(powers) @ series
    return coefficients


def solve_by_bisection(function: Callable[[Array], Array], target: Array, high: float) -> Array:
    """Return the x in (0, high) at which the increasing `function` equals each `target`."""
    lower, upper = np.zeros(target.shape), np.full(target.shape, high)
    for _ in range(64):
        middle = (lower + upper) / 2
        is_below_target = function(middle) < target
        lower, upper = (
            np.where(is_below_target, middle, lower),
            np.where(is_below_target, upper, middle),
        )
    return upper
