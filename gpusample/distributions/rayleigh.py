"""Rayleigh scattering."""

import functools

import numpy as np

from gpusample.compiler.numerics import compute_chebyshev_nodes, evaluate_polynomial, is_float32
from gpusample.compiler.ops import Value
from gpusample.distributions.directions import AxialLaw
from gpusample.distributions.fitting import fit_polynomial
from gpusample.distributions.polar import Polar


@functools.cache
def _fit_root(use_float32: bool) -> list[float]:
    """Fit c / q as a polynomial in q²/8 - 1, where c³ + 3c = q and |q| ≤ 4."""
    q = np.sqrt(8 * (compute_chebyshev_nodes(64) + 1))
    root = 2 * np.sinh(np.arcsinh(q / 2) / 3)
    return list(map(float, fit_polynomial(root / q, 8 if use_float32 else 12)))


class Rayleigh(AxialLaw):
    """The phase function 3 (1 + cos² θ) / 16π of particles far below the wavelength. Shape (3,).

    Args:
        axis: The direction of travel: shape (3,), or (..., 3). The default is +z.
    """

    _unbounded_forms = ("sin", "cos")

    def inverse(self, u: Value) -> Polar:
        # cos θ is the root of c³ + 3c = q. A fit and one step are cheaper than Cardano's cube root.
        q = 4 - 8 * u
        cos = q * evaluate_polynomial(0.125 * q * q - 1, _fit_root(is_float32(u)))
        residual, derivative = cos * (cos * cos + 3) - q, 3 * (cos * cos) + 3
        if is_float32(u):  # Newton's step
            cos = cos - residual / derivative
        else:  # Halley's step
            cos = cos - residual * derivative / (derivative * derivative - 3 * cos * residual)
        # 8u = (1 - c)(c² + c + 4) and 8(1 - u) = (1 + c)(c² - c + 4), so sin θ does not cancel.
        product = (cos * cos) * (cos * cos + 7) + 16
        return Polar(cos=cos, sin=np.sqrt(64 * u * (1 - u) / product))

    def profile(self, angle: Polar) -> Value:
        return 3 / (16 * np.pi) * (1 + angle.cos * angle.cos)
