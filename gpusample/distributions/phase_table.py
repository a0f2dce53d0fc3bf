"""A density of θ that is given as two columns, for `Axial.from_table`."""

import numpy as np

from gpusample.distributions.columns import scale_constant_weights, validate_entries
from gpusample.distributions.fitting import Array
from gpusample.distributions.tabulation import Cells, build_initial_edges, tabulate
from gpusample.kernel.operands import Operand
from gpusample.util.quantities import convert_to_radians

_MAX_POINT_COUNT = 2**18
_MAX_ANGLE = 3.142  # π, as a file with three decimals rounds it


def _parse_column(name: str, value: object) -> Array:
    operand = Operand(name, value)
    if len(operand.shape) != 1 or not 2 <= operand.shape[0] <= _MAX_POINT_COUNT:
        raise ValueError(
            f"{name} must be one column of 2 to 2^18 constants, not shape {operand.shape}"
        )
    return operand.copy_to_host(operand.shape).ravel()


def _validate_angles(angles: Array) -> None:
    validate_entries("theta", angles, np.isfinite(angles), "finite")
    hint = ""
    if angles.max() > _MAX_ANGLE:
        hint = ". For degrees, pass np.radians(theta)"
    elif abs(angles).max() <= 1:
        hint = ". For cosines, pass np.arccos(theta)"
    is_in_range = (angles >= 0) & (angles <= _MAX_ANGLE)
    validate_entries("theta", angles, is_in_range, "radians in [0, π]", hint)
    steps = np.diff(angles, prepend=angles[0])
    first_step = steps[(steps != 0).argmax()]
    validate_entries("theta", angles, steps * np.sign(first_step) >= 0, "ascending or descending")


def parse_phase_table(theta: object, values: object) -> tuple[Array, Array]:
    """Validate the columns. Return the angles in ascending order, and values of at most 1."""
    angles = _parse_column("theta", convert_to_radians("theta", theta))
    heights = _parse_column("values", values)
    if len(angles) != len(heights):
        raise ValueError(
            f"theta and values must have the same length, not {len(angles)} and {len(heights)}"
        )
    _validate_angles(angles)
    angles, heights = np.minimum(angles, np.pi), scale_constant_weights("values", heights)
    if angles[0] > angles[-1]:
        angles, heights = angles[::-1], heights[::-1]
    if not (np.diff(angles) * (heights[:-1] + heights[1:])).any():
        raise ValueError(
            f"values must have a positive integral over theta from {angles[0]:g} to "
            f"{angles[-1]:g}, not 0"
        )
    return angles, heights


def tabulate_points(angles: Array, heights: Array) -> Cells:
    """Return the cells of the density that is linear in θ between points, and 0 below them."""
    edges = np.union1d(build_initial_edges(angles[-1], np.empty(0)), angles)
    return tabulate(lambda theta: np.interp(theta, angles, heights, left=0), edges)
