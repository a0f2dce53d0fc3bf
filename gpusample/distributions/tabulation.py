"""Any density of θ as cells, in each of which the density is linear in cos θ."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpusample.distributions.fitting import Array
from gpusample.util.quantities import strip_units

#: A user's function of θ. It takes an array, or only a float.
type DensityFunction = Callable[[Any], object]

_INITIAL_CELL_COUNT = 4096
_MAX_CELLS = 2**20
_MAX_ITERATIONS = 480
# The cell at the axis is not split below this angle, where θ^-2 is about to overflow.
_MIN_ANGLE = 1e-135
_TOLERANCE = 5e-10  # Bounds a cell's maximum residual times its area, relative to the total mass.

# Nine points across a cell. The outer two lie just inside it, so that f is never evaluated at a
# pole or at a step that `points` lists.
_NODE_OFFSETS = np.clip(np.linspace(0, 1, 9), 2.0**-24, 1 - 2.0**-24)
_BOOLE_WEIGHTS = np.array([7, 32, 12, 32, 7]) / 90


class Cells(NamedTuple):
    """Across a cell, x runs from 0 to 1 and the density is `height · (1 + slope · (2x - 1))`."""

    start: Array  # θ
    stop: Array
    height: Array
    slope: Array

    @property
    def width(self) -> Array:
        return _subtract_cosines(self.start, self.stop)


def _subtract_cosines(start: Array, stop: Array) -> Array:
    """Return cos(start) - cos(stop), without cancellation."""
    difference: Array = 2 * np.sin((start + stop) / 2) * np.sin((stop - start) / 2)
    return difference


def _evaluate_density(f: DensityFunction, theta: Array) -> Array:
    with np.errstate(all="ignore"):
        try:
            result = f(theta.ravel().copy())
        except (TypeError, ValueError):  # f accepts only scalars.
            result = [f(t) for t in theta.ravel().tolist()]
    values = np.asarray(strip_units("the result of f", result))
    if values.dtype.kind not in "biuf" or values.shape not in ((), (theta.size,)):
        raise ValueError(
            f"f must return one real number for each angle, not {values.dtype} of shape "
            f"{values.shape} for {theta.size} angles"
        )
    values = np.broadcast_to(values.astype(np.float64), theta.size).reshape(theta.shape)
    # Tolerate rounding errors below 0, such as that of cos(θ) at π/2.
    is_invalid = ~np.isfinite(values) | (values < -1e-14 * np.nanmax(values, initial=0))
    if is_invalid.any():
        index = np.where(is_invalid, theta, np.inf).argmin()
        raise ValueError(
            f"f must be a finite density of at least 0, not {values.flat[index].item()!r} at "
            f"θ = {theta.flat[index]:.9g}. Clip it with np.maximum(..., 0), or lower max_angle. "
            "Write 1 - cos(θ), which rounds to 0 near the axis, as 2 * sin(θ / 2) ** 2"
        )
    return np.maximum(values, 0)


def _fit_cells(f: DensityFunction, start: Array, stop: Array) -> tuple[Cells, Array]:
    """Return cells that match the mass of f in each half, and a bound on each mass error."""
    width = _subtract_cosines(start, stop)[:, None]
    versine = 2 * np.sin(start / 2)[:, None] ** 2 + width * _NODE_OFFSETS
    vercosine = 2 * np.cos(stop / 2)[:, None] ** 2 + width * (1 - _NODE_OFFSETS)
    theta = 2 * np.arctan2(np.sqrt(versine), np.sqrt(vercosine))
    values = _evaluate_density(f, np.clip(theta, start[:, None], stop[:, None]))
    near, far = values[:, :5] @ _BOOLE_WEIGHTS, values[:, 4:] @ _BOOLE_WEIGHTS
    height = near / 2 + far / 2
    slope = np.clip(
        np.divide(far - near, height, out=np.zeros_like(height), where=height > 0), -1, 1
    )
    residual = abs(values - height[:, None] * (1 + slope[:, None] * (2 * _NODE_OFFSETS - 1))).max(
        axis=1
    )
    errors = residual * width[:, 0]
    for index in np.flatnonzero((start == 0) & (stop < _MIN_ANGLE)):
        if peak := _extrapolate_peak(f, stop[index]):
            height[index], slope[index], errors[index] = peak[0] / width[index, 0], 0, peak[1]
    return Cells(start, stop, height, slope), errors


def _extrapolate_peak(f: DensityFunction, stop: float) -> tuple[float, float] | None:
    """Return ∫ f θ dθ from 0 to `stop` and its error, if f θ² is a positive power of θ there.

    A peak such as θ^-1.99 has 4% of its mass below the smallest angle that can be tabulated.
    """
    theta = stop * np.array([1, 2.0**-8, 2.0**-16])
    mass_per_log_angle = _evaluate_density(f, theta) * theta * theta
    with np.errstate(all="ignore"):
        powers = np.log2(mass_per_log_angle[:-1] / mass_per_log_angle[1:]) / 8
    if not ((powers > 1e-6) & (powers < np.inf)).all():
        return None
    outer, inner = mass_per_log_angle[0] / powers
    return outer, abs(outer - inner)


def build_initial_edges(max_angle: float, points: Array) -> Array:
    """Return a uniform grid, refined geometrically towards 0, `max_angle` and `points`."""
    steps = max_angle / _INITIAL_CELL_COUNT * 0.5 ** np.arange(1, 36)
    centres = np.concatenate([[0, max_angle], points])[:, None]
    near = (centres + np.concatenate([-steps, [0], steps])).ravel()
    edges = np.concatenate([np.linspace(0, max_angle, _INITIAL_CELL_COUNT + 1), near])
    return np.unique(edges[(edges >= 0) & (edges <= max_angle)])


def tabulate(f: DensityFunction, edges: Array) -> Cells:
    """Bisect cells until every mass error is within `_TOLERANCE`, and normalise the heights."""
    cells, errors = _fit_cells(f, edges[:-1], edges[1:])
    for _ in range(_MAX_ITERATIONS):
        mass = float(cells.height @ cells.width)
        if not 0 < mass < np.inf:
            raise ValueError(
                f"f must have a positive, finite integral, not {mass}. If it is a peak narrower "
                "than 2e-4 rad, list its angle in points="
            )
        middle = (cells.start + cells.stop) / 2
        is_inaccurate = errors > _TOLERANCE * mass
        needs_split = is_inaccurate & (cells.start < middle) & (middle < cells.stop)
        needs_split &= (cells.start > 0) | (cells.stop >= _MIN_ANGLE)
        if not needs_split.any() or len(errors) > _MAX_CELLS:
            break
        starts = np.concatenate([cells.start[needs_split], middle[needs_split]])
        halves, new_errors = _fit_cells(
            f, starts, np.concatenate([middle[needs_split], cells.stop[needs_split]])
        )
        cells = Cells(
            *(np.concatenate([a[~needs_split], b]) for a, b in zip(cells, halves, strict=True))
        )
        errors = np.concatenate([errors[~needs_split], new_errors])
    if needs_split.any() or errors.max() > 1e-6 * mass:
        raise ValueError(
            f"f cannot be tabulated near θ = {cells.start[errors.argmax()]:.9g}: it is noisy "
            "there, or its integral diverges. Smooth it, or leave that angle out"
        )
    order = np.argsort(cells.start)
    cells = Cells(*(field[order] for field in cells))
    return cells._replace(height=cells.height / (2 * np.pi * mass))
