"""The benchmarks' integrals, for gpusample and for its peers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.peer_checks import make_mean_check
from benchmarks.peers.formulas import TAU, compute_components


class Integral(NamedTuple):
    distribution_name: str
    integrand: Callable
    #: The function of `(xp, distribution_name, u)` that a peer averages over the uniforms `u`.
    peer_integrand: Callable


def make_integral_check(distribution_name, estimate):
    """Return a check of a peer's mean against gpusample's integral of the same sample count."""
    # A peer omits the constant density, since that costs one division in all.
    density = 1 / TAU if distribution_name == "hemisphere" else 1
    return make_mean_check(density * estimate.value, density * estimate.stderr)


def evaluate_cos_cubed(xp, name, u):
    z = 1 - u[1] if name == "hemisphere" else xp.sqrt(1 - u[1])
    return z * z * z if name == "hemisphere" else z * z * z / (z / math.pi)


def evaluate_algebraic(xp, x, y, z):
    return xp.maximum(0.3 * x + 0.5 * y + 0.8 * z, 0 * z) ** 2 / (1.5 + x * y) + z * z


def evaluate_transcendental(xp, x, y, z):
    return xp.exp(-1.7 * x * x) * xp.cos(5 * y) + xp.log(1.2 + x) * (z + 0.01) ** 2.3


def _make_hemisphere_integral(f):
    return Integral(
        "hemisphere",
        lambda d: f(np, *d),
        lambda xp, name, u: f(xp, *compute_components(xp, name, u)),
    )


INTEGRALS = {
    "cos³ by hemisphere": Integral("hemisphere", lambda d: d.z**3, evaluate_cos_cubed),
    "cos³ by cosine": Integral("cosine", lambda d: d.z**3, evaluate_cos_cubed),
    "algebraic": _make_hemisphere_integral(evaluate_algebraic),
    "transcendental": _make_hemisphere_integral(evaluate_transcendental),
}
