"""Arguments that define a table, and therefore cannot be traced or differ between samples."""

import numpy as np

from gpusample.array_ops.constraints import Interval
from gpusample.distributions.base import Distribution
from gpusample.distributions.fitting import Array
from gpusample.distributions.parameters import declare_options
from gpusample.kernel.operands import Operand

#: Eigenvalues and modes have a relative error of 1e-16, which this keeps small in an exponent.
MAX_CONCENTRATION = 1e12

type MatrixRows = tuple[tuple[float, ...], ...]


def parse_table_option(
    distribution: Distribution, name: str, value: object, shape: tuple[int, ...], interval: Interval
) -> Array:
    """Return `value` as a read-only float64 array of shape `shape`, with entries in `interval`."""
    operand = Operand(name, value, shape)
    if operand.is_traced or operand.shape:
        expected = f"one constant {' × '.join(map(str, shape))} matrix" if shape else "one constant"
        actual = "traced" if operand.is_traced else f"an array of shape {operand.array.shape}"
        raise ValueError(
            f"{name} must be {expected}, not {actual}: {type(distribution).__name__} builds a "
            "table from it. Make one distribution for each value"
        )
    interval.validate(operand)
    return np.asarray(operand.array)


def declare_matrix(distribution: Distribution, value: object) -> MatrixRows:
    """Declare the 3 × 3 option `matrix`, and return its rows, which are hashable."""
    interval = Interval(-MAX_CONCENTRATION, MAX_CONCENTRATION, True, True)
    matrix = parse_table_option(distribution, "matrix", value, (3, 3), interval)
    rows = tuple(map(tuple, (matrix + 0.0).tolist()))  # -0.0 equals 0.0 as a key, so it is dropped.
    declare_options(distribution, matrix=rows)
    vars(distribution)["matrix"] = matrix
    return rows
