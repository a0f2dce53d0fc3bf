"""The cells of `check`, and the integral of a density over each.

Directions and quaternions are projected on the faces of a cube. A pilot sample drives a k-d
subdivision of the faces, so cells are small wherever the density is high, however narrow its peak.
A thin ridge, such as a ring, fills little of its cells. So their integration points are drawn also
from a kernel that is fitted to the nearest pilot points.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.distributions.base import Distribution
from gpusample.geometry.vectors import Point, Quat

type Array = NDArray[Any]

MAX_PILOT_POINTS_PER_CELL = 24
INTEGRATION_POINTS_PER_CELL = 48
_KERNEL_PASS_COUNT = 4  # each with as many points as the uniform pass
_NEIGHBOUR_COUNT, _MAX_KERNEL_DIMENSIONS = 24, 3
_MAX_RIDGE_WIDTH = 1 / 16  # of its cell


class Chart(NamedTuple):
    """Coordinates on the faces of a cube, for samples with `width` components."""

    sample_class: type[Point]
    width: int

    @property
    def face_count(self) -> int:
        # q and -q are the same rotation, so opposite faces are identified.
        return {Point: 1, Quat: 4}.get(self.sample_class, 6)

    def _get_other_axes(self, faces: Array) -> Array:
        axes: Array = (faces[:, None] + np.arange(1, self.width)) % self.width
        return axes

    def project(self, points: Array) -> tuple[Array, Array]:
        if self.sample_class is Point:
            return np.zeros(len(points), np.intp), 2 * points - 1
        axes = abs(points).argmax(axis=1)
        height = np.take_along_axis(points, axes[:, None], 1)
        faces = axes if self.sample_class is Quat else axes + 3 * (height[:, 0] < 0)
        return faces, np.take_along_axis(points, self._get_other_axes(axes), 1) / height

    def unproject(self, faces: Array, coordinates: Array) -> tuple[Array, Array]:
        """Invert `project`. Also return the Jacobian: the measure per unit coordinate volume."""
        if self.sample_class is Point:
            return (coordinates + 1) / 2, np.full(len(coordinates), 0.5**self.width)
        points = np.ones((len(coordinates), self.width))
        np.put_along_axis(points, self._get_other_axes(faces), coordinates, 1)
        length = np.sqrt(np.einsum("ij,ij->i", points, points))
        points *= (np.where(faces < self.width, 1, -1) / length)[:, None]
        return points, length**-self.width / (np.pi**2 if self.sample_class is Quat else 1)


class Cells(NamedTuple):
    face: Array
    low: Array
    size: Array


def subdivide_cells(
    chart: Chart, faces: Array, coordinates: Array, pilot_count: int, epsilon: float
) -> tuple[Cells, Array]:
    """Bisect cells that hold too many of the first `pilot_count` points, down to `epsilon`.

    Return the cells, and the index of each point's cell.
    """
    shape = (chart.face_count, coordinates.shape[1])
    cells = Cells(np.arange(chart.face_count), np.full(shape, -1.0), np.full(shape, 2.0))
    cell_indices = faces
    for level in range((1 - int(np.log2(epsilon))) * shape[1]):
        axis = level % shape[1]
        is_split = (
            np.bincount(cell_indices[:pilot_count], minlength=len(cells.face))
            > MAX_PILOT_POINTS_PER_CELL
        )
        if not is_split.any():
            break
        cells.size[is_split, axis] /= 2
        midpoints = np.where(is_split, cells.low[:, axis] + cells.size[:, axis], np.inf)
        # The two halves of a cell stay adjacent, so bins are compact.
        new_indices = np.cumsum(1 + is_split) - 1 - is_split
        cell_indices = new_indices[cell_indices] + (coordinates[:, axis] >= midpoints[cell_indices])
        cells = Cells(*(np.repeat(field, 1 + is_split, axis=0) for field in cells))
        cells.low[new_indices[is_split] + 1, axis] = midpoints[is_split]
    return cells, cell_indices


class RidgeKernels(NamedTuple):
    """For each cell, a product of logistic distributions along principal axes.

    Attributes:
        is_used: Whether the cell is near a ridge.
        axes: Shape (cells, dimensions, dimensions), with a unit vector in each row.
    """

    is_used: Array
    center: Array
    axes: Array
    scales: Array

    def select(self, indices: Array) -> "RidgeKernels":
        return RidgeKernels._make(field[indices] for field in self)

    def warp(self, u: Array) -> Array:
        """Map uniforms of shape (cells, points, dimensions) to coordinates."""
        offsets = (np.log(u / (1 - u)) * self.scales[:, None]) @ self.axes
        return np.asarray(self.center[:, None] + offsets)

    def pdf(self, coordinates: Array) -> Array:
        """Return the density at `coordinates` of shape (cells, points, dimensions)."""
        offsets = (coordinates - self.center[:, None]) @ self.axes.mT
        exponentials = np.exp(-abs(offsets) / self.scales[:, None])
        return np.asarray((exponentials / (1 + exponentials) ** 2 / self.scales[:, None]).prod(-1))


def fit_ridge_kernels(
    cells: Cells, faces: Array, coordinates: Array, epsilon: float
) -> RidgeKernels:
    """Fit each cell's kernel to the pilot points that are nearest to its center."""
    from scipy.spatial import KDTree

    centers, dimension_count = cells.low + cells.size / 2, cells.low.shape[1]
    if dimension_count > _MAX_KERNEL_DIMENSIONS:
        return RidgeKernels(np.zeros(len(centers), bool), centers, centers[..., None], cells.size)
    # The face is one more coordinate, in which faces are farther apart than their diagonal.
    tree = KDTree(np.column_stack([coordinates, 4 * faces]), balanced_tree=False)
    indices = tree.query(np.column_stack([centers, 4 * cells.face]), _NEIGHBOUR_COUNT)[1]
    neighbours = coordinates[indices]
    means = neighbours.mean(axis=1)
    _, norms, axes = np.linalg.svd(neighbours - means[:, None], full_matrices=False)
    scales = np.maximum(norms / np.sqrt(_NEIGHBOUR_COUNT), epsilon / 4)
    is_used = scales.min(axis=1) < _MAX_RIDGE_WIDTH * cells.size.min(axis=1)
    return RidgeKernels(is_used, means, axes, scales)


def _draw_latin_hypercubes(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return uniforms (cells, points, dimensions) for `shape` (cells, dimensions)."""
    count = INTEGRATION_POINTS_PER_CELL
    strata = rng.permuted(np.tile(np.arange(count), (shape[1], 1)), axis=1).T
    return np.asarray((strata / count + rng.random((shape[0], 1, shape[1]))) % 1)


def integrate_density(
    distribution: Distribution,
    chart: Chart,
    cells: Cells,
    kernels: RidgeKernels,
    rng: np.random.Generator,
) -> Array:
    """Estimate each cell's mass from uniform points and its kernel's, by the balance heuristic."""

    def estimate_masses(indices: Array, coordinates: Array) -> Array:
        offsets = coordinates - cells.low[indices, None]
        is_inside = ((offsets >= 0) & (offsets <= cells.size[indices, None])).all(axis=-1)
        faces = np.broadcast_to(cells.face[indices, None], is_inside.shape)
        points, jacobian = chart.unproject(faces[is_inside], coordinates[is_inside])
        masses = compute_point_volumes(cells, kernels, indices, coordinates)
        masses[is_inside] *= distribution.pdf(chart.sample_class(points)) * jacobian
        return np.asarray(masses.sum(axis=1, where=is_inside) / INTEGRATION_POINTS_PER_CELL)

    u = _draw_latin_hypercubes(cells.low.shape, rng)
    masses = estimate_masses(np.arange(len(u)), cells.low[:, None] + cells.size[:, None] * u)
    if len(ridges := np.flatnonzero(kernels.is_used)):
        for _ in range(_KERNEL_PASS_COUNT):
            u = _draw_latin_hypercubes(cells.low[ridges].shape, rng)
            masses[ridges] += estimate_masses(ridges, kernels.select(ridges).warp(u))
    return masses


def compute_point_volumes(
    cells: Cells, kernels: RidgeKernels, indices: Array, coordinates: Array
) -> Array:
    """Return 1 / the summed densities of a cell's integration points, at its `coordinates`.

    `coordinates` has shape (len(indices), points, dimensions).
    """
    densities = np.ones(coordinates.shape[:2]) / cells.size.prod(axis=1)[indices, None]
    if (is_used := kernels.is_used[indices]).any():
        used_kernels = kernels.select(indices[is_used])
        densities[is_used] += _KERNEL_PASS_COUNT * used_kernels.pdf(coordinates[is_used])
    return np.asarray(1 / densities)
