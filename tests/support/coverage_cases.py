"""Integrals with closed forms, for the coverage tests and for benchmarks/coverage.py."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

import gpusample as gs

#: The sample count at which the rare events have their expected number of hits.
SAMPLE_COUNT = 2**16
LINE, SQUARE, SPHERE = gs.UnitCube(1), gs.UnitCube(2), gs.UniformSphere()


class Case(NamedTuple):
    f: Callable
    dist: gs.Distribution | tuple[gs.Distribution, ...]
    expected: float
    method: str = "mean"


def _hits_opposite_face(u, d):
    return (abs(u[0] + d.x / d.z - 0.5) < 0.5) & (abs(u[1] + d.y / d.z - 0.5) < 0.5)


def make_power_tail(exponent):
    return Case(lambda u: u[0] ** -exponent, LINE, 1 / (1 - exponent))


def make_event(hits, offset=0.0, height=1.0):
    probability = hits / SAMPLE_COUNT
    return Case(
        lambda u: offset + height * (u[0] < probability), LINE, offset + height * probability
    )


def _make_cosine_integral(dist):
    return Case(lambda d: d.z, dist, math.pi, "integrate")


def _make_area_integral(dist):
    return Case(lambda d: 1.0, dist, 4 * math.pi, "integrate")


ORDINARY_CASES = {
    "smooth": Case(
        lambda d: np.exp(d.x + 2 * d.y),
        gs.CosineHemisphere(),
        2 * special.i1(math.sqrt(5)) / math.sqrt(5),
    ),
    "step": Case(lambda d: d.z > 0.3, SPHERE, 0.35),
    "view factor": Case(_hits_opposite_face, (SQUARE, gs.CosineHemisphere()), 0.1998248957),
    "peaked": Case(lambda d: np.exp(100 * (d.dot((0.6, 0, 0.8)) - 1)), SPHERE, 1 / 200),
}

#: Singular or rare, but with enough effective hits to keep the plain standard error.
MILD_CASES = {
    "log u": Case(lambda u: np.log(u[0]), LINE, -1),
    "u^-0.2": make_power_tail(0.2),
    "1000 hits": make_event(1000.3),
}

TAIL_CASES = {
    **{f"u^-{exponent}": make_power_tail(exponent) for exponent in (0.5, 0.6, 0.75, 0.9)},
    "30 v + u^-0.9": Case(lambda u: 30 * u[1] + u[0] ** -0.9, SQUARE, 25),
    "(v - 0.3) u^-0.75": Case(lambda u: (u[1] - 0.3) * u[0] ** -0.75, SQUARE, 0.8),
    "z under PowerCosine(5)": _make_cosine_integral(gs.PowerCosine(5)),
    "z under PowerCosine(20)": _make_cosine_integral(gs.PowerCosine(20)),
    "z under GGX(0.01)": _make_cosine_integral(gs.GGX(0.01)),
    "1 under VonMisesFisher(5)": _make_area_integral(gs.VonMisesFisher(5)),
    "1 under VonMisesFisher(50)": _make_area_integral(gs.VonMisesFisher(50)),
    "1 under HenyeyGreenstein(0.999)": _make_area_integral(gs.HenyeyGreenstein(0.999)),
}

EVENT_CASES = {
    **{f"{hits} hit{'s' * (hits != 1)}": make_event(hits) for hits in (0.01, 1, 3, 10, 30)},
    "3 misses": make_event(3, offset=1, height=-1),
    "0.1 + 1 hit": make_event(1, offset=0.1),
    "2 + 1 hit of height 1000": make_event(1, offset=2, height=1000),
    "10 hits of height v": Case(
        lambda u: u[1] * (u[0] < 10 / SAMPLE_COUNT), SQUARE, 5 / SAMPLE_COUNT
    ),
}


def estimate_repeatedly(case, row_count, sequence="xorshift64*", dtype="float64", **options):
    """Independent estimates of `case`, as the rows of a batch."""
    sampler = gs.Sampler(1, device="cpu", sequence=sequence, dtype=dtype)
    return getattr(sampler, case.method)(
        lambda *x: case.f(*x[:-1]), case.dist, args=(np.zeros(row_count),), **options
    )


def compute_coverage(estimate, expected, confidence=0.95):
    """The fraction of the rows whose interval contains `expected`."""
    low, high = estimate.interval(confidence)
    return np.mean((low <= expected) & (expected <= high), axis=-1)
