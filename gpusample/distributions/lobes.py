"""Lobes with a closed-form inverse, arranged so that nothing cancels at any parameter."""

import numpy as np

from gpusample.compiler.numerics import clamp_below_one
from gpusample.compiler.ops import Value
from gpusample.distributions.directions import FLOAT32_CONCENTRATIONS, AxialLaw
from gpusample.distributions.polar import Polar


class VonMisesFisher(AxialLaw):
    """The Gaussian of the sphere: density κ exp(κ (cos θ - 1)) / (2π (1 - e^-2κ)). Shape (3,).

    Args:
        kappa: The concentration κ ≥ 0. 0 is uniform; a lobe is about 1/√κ rad wide.
        axis: The mean direction: shape (3,), or (..., 3) for one per sample. The default is +z.
    """

    kappa: Value
    _float32_density_ranges = (("kappa", FLOAT32_CONCENTRATIONS),)

    def __init__(self, kappa: object, *, axis: object = None) -> None:
        self.parameter("kappa", kappa, at_least=0)
        super().__init__(axis=axis)

    def _compute_kappa_and_mass(self) -> tuple[Value, Value]:
        kappa = np.fmax(self.kappa, 1e-20)  # Uniform to rounding already, and it avoids 0 / 0.
        return kappa, -np.expm1(-2 * kappa)

    def inverse(self, u: Value) -> Polar:
        kappa, mass = self._compute_kappa_and_mass()
        # Each hemisphere is measured from its own pole. Past κ = 40 no uniform reaches the far one.
        is_far = 1 - clamp_below_one(u) < 1 / (1 + np.exp(kappa))
        growth = np.expm1(2 * np.fmin(kappa, 40))
        log_ratio = abs(np.log1p(np.where(is_far, (1 - u) * growth, -clamp_below_one(u * mass))))
        pole_versine = np.fmin(log_ratio * (1 / kappa), 2)  # 1 - |cos θ|
        sin = np.sqrt(log_ratio * (2 - pole_versine)) * (1 / np.sqrt(kappa))
        return Polar(versine=np.where(is_far, 2 - pole_versine, pole_versine), sin=sin)

    def _compute_peak_and_exponent(self, angle: Polar) -> tuple[Value, Value]:
        kappa, mass = self._compute_kappa_and_mass()
        return kappa / (2 * np.pi * mass), -kappa * angle.versine

    def profile(self, angle: Polar) -> Value:
        peak, exponent = self._compute_peak_and_exponent(angle)
        return peak * np.exp(exponent)

    def log_profile(self, angle: Polar) -> Value:
        peak, exponent = self._compute_peak_and_exponent(angle)
        return np.log(peak) + exponent


class HenyeyGreenstein(AxialLaw):
    """The phase function (1 - g²) / (4π (1 + g² - 2g cos θ)^(3/2)). Shape (3,).

    Args:
        g: The mean cosine, -1 < g < 1. Positive values scatter forwards.
        axis: The direction of travel: shape (3,), or (..., 3). The default is +z.
    """

    g: Value
    _unbounded_forms = ("sin", "cos")

    def __init__(self, g: object, *, axis: object = None) -> None:
        self.parameter("g", g, above=-1, below=1)
        super().__init__(axis=axis)

    def inverse(self, u: Value) -> Polar:
        # The textbook inverse divides by g. Multiplied out, it has only sums of positive terms.
        plus, minus, v = 1 + self.g, 1 - self.g, 1 - u
        plus_v = plus * v
        scale = 1 / np.square(plus_v + minus * u)
        near, far = u * (plus_v + u), v * (v + minus * u)
        return Polar(
            cos=((plus * plus) * far - (minus * minus) * near) * scale,
            sin=((2 * plus * minus) * scale) * np.sqrt(near * far),
            versine=((2 * minus * minus) * scale) * near,
            vercosine=((2 * plus * plus) * scale) * far,
        )

    def profile(self, angle: Polar) -> Value:
        plus, minus = 1 + self.g, 1 - self.g
        squared = (0.5 * minus * minus) * angle.vercosine + (0.5 * plus * plus) * angle.versine
        return plus * minus / (4 * np.pi) / squared / np.sqrt(squared)
