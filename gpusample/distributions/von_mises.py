"""The angle φ with density ∝ exp(-k sin² φ), for any concentration k ≥ 0.

2φ has the von Mises distribution of concentration k / 2. It is the conditional angle of `Kent`,
`Bingham` and `MatrixFisher`, whose k differs for each sample, so one table covers every k.
"""

import functools

import numpy as np

from gpusample.compiler.numerics import sincos_quarter_turn
from gpusample.compiler.ops import Value
from gpusample.distributions.fitting import Array
from gpusample.distributions.quantiles import (
    LogitGrid,
    NumericalCdf,
    QuantileTable,
    compute_parameter_nodes,
)

_GRID, _ROW_COUNT = LogitGrid(0, 56), 56
#: c in the table's parameter c / (c + k). The square root of that is proportional to φ's width.
_CONCENTRATION_SCALE = 5.0


def compute_mean_factor(concentration: Array | float) -> Array:
    """Return the mean of exp(-k sin² φ) over φ, which is exp(-k/2) I₀(k/2)."""
    from scipy.special import i0e

    return np.asarray(i0e(concentration / 2))


@functools.cache
def _build_table() -> QuantileTable:
    """Tabulate φ in turns, divided by the square root of the parameter."""
    logits = _GRID.compute_nodes()

    def compute_row(parameter: float) -> Array:
        concentration = _CONCENTRATION_SCALE * (1 / parameter - 1)
        cdf = NumericalCdf(lambda x: np.exp(-concentration * np.sin(x) ** 2), -np.pi / 2, np.pi / 2)
        return cdf.compute_quantiles(logits) / (2 * np.pi * float(np.sqrt(parameter)))

    rows = [compute_row(x) for x in compute_parameter_nodes(_ROW_COUNT)]
    return QuantileTable(np.array(rows), _GRID)


def invert_half_circle(centered: Value, concentration: Value) -> tuple[Value, Value]:
    """Return sin φ and cos φ for the φ in [-π/2, π/2] whose CDF is 1/2 + `centered`."""
    parameter = _CONCENTRATION_SCALE / (_CONCENTRATION_SCALE + concentration)
    turns = _build_table().evaluate_symmetric(centered, parameter) * np.sqrt(parameter)
    return sincos_quarter_turn(turns)


def invert_circle(u: Value, concentration: Value) -> tuple[Value, Value]:
    """Return sin φ and cos φ for the φ in [0, 2π] whose CDF is `u`. For k = 0 it is 2π u."""
    nearest_mode = np.rint(2 * u)  # in half turns
    sin, cos = invert_half_circle(2 * u - nearest_mode, concentration)
    sign = 2 * abs(nearest_mode - 1) - 1
    return sign * sin, sign * cos
