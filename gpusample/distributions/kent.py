"""The Kent distribution: a lobe with elliptical contours."""

import functools
from typing import NamedTuple

import numpy as np

from gpusample.array_ops.constraints import Interval
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.numerics import sincos_quarter_turn
from gpusample.compiler.ops import Value
from gpusample.distributions import von_mises
from gpusample.distributions.directions import (
    BuiltInDirectionLaw,
    clamp_direction,
    declare_direction,
)
from gpusample.distributions.fitting import Array
from gpusample.distributions.parameters import declare_options
from gpusample.distributions.polar import Polar
from gpusample.distributions.quantiles import NumericalCdf, QuantileTable, tabulate_quantiles
from gpusample.distributions.table_options import MAX_CONCENTRATION, parse_table_option
from gpusample.distributions.tangent_frame import build_frame, declare_tangent
from gpusample.geometry.vectors import Point

_CONCENTRATIONS = Interval(0, MAX_CONCENTRATION, True, True)


class _Exponent(NamedTuple):
    """The log density is log_peak - slope v - β (v - peak_versine)² - 2β y², for v = 1 - cos θ.

    That is κ cos θ + β (x² - y²) plus a constant, arranged so that no terms cancel.
    """

    beta: Value
    slope: Value
    peak_versine: Value
    log_peak: Value

    def evaluate(self, versine: Value, y: Value) -> Value:
        offset = versine - self.peak_versine
        return self.log_peak - self.slope * versine - self.beta * (offset * offset + 2 * y * y)


class _Tables(NamedTuple):
    half_polar_turns: QuantileTable
    exponent: LookupTable


@functools.lru_cache(64)
def _build_tables(kappa: float, beta: float) -> _Tables:
    peak_versine = 1 - kappa / (2 * beta) if 2 * beta > kappa else 0.0
    exponent = _Exponent(beta, max(kappa - 2 * beta, 0.0), peak_versine, 0.0)

    def compute_marginal(theta: Array) -> Array:
        sin, versine = np.sin(theta), 2 * np.sin(theta / 2) ** 2
        azimuth_factor = von_mises.compute_mean_factor(2 * beta * sin * sin)
        return np.asarray(2 * np.pi * sin * np.exp(exponent.evaluate(versine, 0)) * azimuth_factor)

    cdf = NumericalCdf(compute_marginal, 0, np.pi, 2 * np.arcsin(np.sqrt(peak_versine / 2)))
    return _Tables(
        tabulate_quantiles(cdf, 1 / (4 * np.pi), is_symmetric=False),
        LookupTable(np.array(exponent._replace(log_peak=-np.log(cdf.mass)))),
    )


class Kent(BuiltInDirectionLaw):
    """An elliptical lobe: density ∝ exp(κ z + β (x² - y²)) in the frame of its axes. Shape (3,).

    u2 is the CDF of θ, and u1 that of the azimuth given θ. `kappa` and `beta` are tabulated, so
    each is one number.

    Args:
        kappa: The concentration, 0 ≤ κ ≤ 1e12.
        beta: The ellipticity, 0 ≤ β ≤ 1e12. At 0 it is `VonMisesFisher`. Above κ/2 it has two
            modes, on either side of `axis`.
        axis: The mean direction z: shape (3,), or (..., 3) for one per sample. The default is +z.
        tangent: Its part perpendicular to `axis` is x, along which the lobe is widest. Shape (3,)
            or (..., 3). The default is +x for the default axis.
    """

    kappa: float
    beta: float
    axis: Value
    tangent: Value

    def __init__(
        self, kappa: object, beta: object, *, axis: object = None, tangent: object = None
    ) -> None:
        declare_options(
            self,
            kappa=parse_table_option(self, "kappa", kappa, (), _CONCENTRATIONS).item(),
            beta=parse_table_option(self, "beta", beta, (), _CONCENTRATIONS).item(),
        )
        declare_direction(self, "axis", axis)
        declare_tangent(self, tangent)

    def _read_exponent(self, like: Value) -> _Exponent:
        return _Exponent(*_build_tables(self.kappa, self.beta).exponent.read_entries(like))

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        exponent = self._read_exponent(u[0])
        turns = _build_tables(self.kappa, self.beta).half_polar_turns.evaluate(u[1])
        half_sin, half_cos = sincos_quarter_turn(turns)
        radius, versine = 2 * half_sin * half_cos, 2 * half_sin * half_sin
        sin, cos = von_mises.invert_circle(u[0], 2 * exponent.beta * (radius * radius))
        local = (radius * cos, radius * sin, (half_cos - half_sin) * (half_cos + half_sin))
        sample = clamp_direction(build_frame(self.axis, self.tangent).to_world(*local))
        return sample, np.exp(exponent.evaluate(versine, local[1])) if with_density else None

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        return np.exp(self._compute_log_density(x, tolerance))

    def _compute_log_density(self, x: Point, tolerance: float) -> Value:
        d = build_frame(self.axis, self.tangent).to_local(x.normalized())
        versine = Polar(cos=d.z, sin=np.sqrt(d.x * d.x + d.y * d.y)).versine
        return self._read_exponent(versine).evaluate(versine, d.y)
