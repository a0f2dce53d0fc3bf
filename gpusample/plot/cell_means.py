"""Cells of equal solid angle, and the mean of a density over each.

Two area-preserving maps are composed. Lambert's azimuthal projection maps a spherical cap to a
disc, on which a direction's radius is the length of the chord that joins it to the axis. The
concentric map of Shirley and Chiu (1997) maps the disc to a square, which is divided into a grid.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpusample.plot.inputs import Array

_POINTS_PER_SIDE = 4  # of the midpoint rule in a square
#: A square is split while its error bound exceeds this fraction of its cell's mass, or of the
#: median mass: a cell that only touches the support would otherwise be split without end.
_TOLERANCE = 0.001
_MIN_CELL_MASS = 1e-14  # A smaller mass is below any colour scale, and is not refined.
_MAX_DEPTH = 40
_MAX_SPLIT_COUNT = 2**13  # at each depth


def map_square_to_disc(a: Array, b: Array) -> tuple[Array, Array]:
    is_horizontal = abs(a) >= abs(b)
    radius, offset = np.where(is_horizontal, a, b), np.where(is_horizontal, b, a)
    angle = np.pi / 4 * offset / np.where(radius == 0, 1, radius)
    angle = np.where(is_horizontal, angle, np.pi / 2 - angle)
    return radius * np.cos(angle), radius * np.sin(angle)


def _map_disc_to_square(radius: Array, azimuth: Array) -> tuple[Array, Array]:
    """The inverse of `map_square_to_disc`, from polar coordinates with |azimuth| ≤ π."""
    octants = azimuth * (4 / np.pi)
    a, b = 2 - abs(octants), np.copysign(2 - abs(abs(octants) - 2), octants)
    return radius * a.clip(-1, 1), radius * b.clip(-1, 1)


def compute_chords(directions: Array, center: Array) -> Array:
    """Return 2 sin(θ/2) for unit vectors (m, 3) at the angle θ from `center`."""
    offsets = directions - center
    return np.asarray(np.minimum(np.sqrt(np.einsum("ij,ij->i", offsets, offsets)), 2))


class CellGrid(NamedTuple):
    """bins² cells on a spherical cap. Grid coordinates are (row, column), from 0 to `bins`."""

    frame: Array  # Its rows are the map's right, its up and its centre.
    rim_radius: float
    bins: int

    @property
    def cell_solid_angle(self) -> float:
        return np.pi * (self.rim_radius / self.bins) ** 2

    def locate(self, directions: Array) -> tuple[Array, Array]:
        """Return which unit vectors (m, 3) are on the cap, and the coordinates (2, k) of those."""
        chords = compute_chords(directions, self.frame[2])
        is_inside = chords <= self.rim_radius
        x, y = self.frame[:2] @ directions[is_inside].T
        a, b = _map_disc_to_square(chords[is_inside] / self.rim_radius, np.arctan2(y, x))
        coordinates = (np.stack([b, a]) + 1) * (self.bins / 2)
        return is_inside, np.minimum(coordinates, np.nextafter(self.bins, 0))

    def compute_directions(self, rows: Array, columns: Array) -> Array:
        """Return the unit vectors at grid coordinates."""
        a, b = (x * (2 / self.bins) - 1 for x in np.broadcast_arrays(columns, rows))
        x, y = (self.rim_radius * coordinate for coordinate in map_square_to_disc(a, b))
        versine = (x * x + y * y) / 2
        cos_half = np.sqrt(np.maximum(1 - versine / 2, 0))
        return np.asarray(np.stack([x * cos_half, y * cos_half, 1 - versine], -1) @ self.frame)

    def get_cell_indices(self, coordinates: Array) -> Array:
        rows, columns = coordinates.astype(np.intp)
        return np.asarray(rows * self.bins + columns)


def count_samples(grid: CellGrid, directions: Array) -> Array:
    """Return the number of unit vectors in each cell: shape (bins, bins)."""
    counts = np.bincount(grid.get_cell_indices(grid.locate(directions)[1]), minlength=grid.bins**2)
    return counts.reshape(grid.bins, grid.bins)


def _evaluate_squares(
    grid: CellGrid, pdf: Callable[[Array], Array], corners: Array, side: float
) -> tuple[Array, Array, Array]:
    """Return each square's mean pdf, its maximum, and its largest deviation from bilinear."""

    def evaluate(offsets: Array) -> Array:
        rows, columns = corners[..., None] + side * offsets
        values = pdf(grid.compute_directions(rows[:, :, None], columns[:, None, :]))
        return values.reshape(len(rows), -1)

    midpoints = (np.arange(_POINTS_PER_SIDE) + 0.5) / _POINTS_PER_SIDE
    values, corner_values = evaluate(midpoints), evaluate(np.array([0.0, 1.0]))
    weights = np.stack([1 - midpoints, midpoints])
    with np.errstate(invalid="ignore"):  # An infinite pdf gives NaN.
        deviations = abs(values - corner_values @ np.kron(weights, weights)).max(axis=1)
    return (
        values.mean(axis=1),
        np.maximum(values.max(axis=1), corner_values.max(axis=1)),
        deviations,
    )


def compute_mean_pdf(grid: CellGrid, pdf: Callable[[Array], Array], probes: Array) -> Array:
    """Return the mean of `pdf` over each cell, by the midpoint rule on a quadtree: (bins, bins).

    The pdf at the unit vectors `probes` reveals peaks that lie between the midpoints. It selects
    the squares to split and never enters a mean, so a faulty sampler cannot bias the result.
    """
    is_inside, probe_coordinates = grid.locate(probes)
    probe_values = pdf(probes[is_inside])
    probe_squares = grid.get_cell_indices(probe_coordinates)
    corners = np.indices((grid.bins, grid.bins), float).reshape(2, -1)
    means, min_mean = np.zeros(grid.bins**2), _MIN_CELL_MASS / grid.cell_solid_angle
    for depth in range(_MAX_DEPTH + 1):
        side, cells = 0.5**depth, grid.get_cell_indices(corners)
        square_means, peaks, deviations = _evaluate_squares(grid, pdf, corners, side)
        contributions = square_means * side**2
        estimates = means + np.bincount(cells, contributions, means.size)
        significant = estimates[estimates > min_mean]
        estimates = np.fmax(estimates, np.median(significant) if significant.size else min_mean)
        with np.errstate(invalid="ignore"):  # An infinite mean is not refined.
            np.fmax.at(deviations, probe_squares, probe_values - peaks[probe_squares])
            errors = deviations * side**2 / estimates[cells]
        is_split = (errors > _TOLERANCE) & (depth < _MAX_DEPTH)
        is_split[np.argsort(-errors)[_MAX_SPLIT_COUNT:]] = False
        means += np.bincount(cells[~is_split], contributions[~is_split], means.size)
        if not is_split.any():
            break
        # The children of the k-th split square are squares 4k to 4k + 3, in row-major order.
        is_kept = is_split[probe_squares]
        probe_coordinates, probe_values = probe_coordinates[:, is_kept], probe_values[is_kept]
        parents = probe_squares[is_kept]
        row_halves, column_halves = probe_coordinates >= corners[:, parents] + side / 2
        probe_squares = 4 * (np.cumsum(is_split) - 1)[parents] + 2 * row_halves + column_halves
        child_offsets = np.indices((2, 2)).reshape(2, 1, 4) * (side / 2)
        corners = (corners[:, is_split, None] + child_offsets).reshape(2, -1)
    return means.reshape(grid.bins, grid.bins)
