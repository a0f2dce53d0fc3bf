"""Validation of the plots' inputs: arrays, which are also subsampled, and matplotlib axes."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import is_color_like
from numpy.typing import ArrayLike, NDArray

from gpusample.geometry.quaternions import (
    convert_from_matrix,
    is_rotation_matrix,
    unpack_quaternion,
)
from gpusample.geometry.vectors import Point, Quat
from gpusample.util.arrays import asnumpy, get_array_module, move_to_device_of, view_array
from gpusample.util.validation import Count, validate_bool, validate_integer

type Array = NDArray[Any]
#: An array of any library and device, a nested sequence, a `Vec3` or a `Quat`.
type ArrayInput = ArrayLike | Point


def validate_axes(ax: object) -> Axes:
    if not isinstance(ax, Axes) or ax.name != "rectilinear":
        raise TypeError(f"ax must be plain 2D axes, such as plt.subplots()[1], not {ax!r}")
    return ax


def get_or_create_axes(ax: Axes | None, figure_size: tuple[float, float] = (5.5, 3.4)) -> Axes:
    if ax is None:
        ax = plt.subplots(figsize=figure_size, layout="constrained")[1]
    return validate_axes(ax)


def validate_color(color: object) -> None:
    if not is_color_like(color):
        raise ValueError(f"color must be one matplotlib colour, such as 'C1', not {color!r:.80}")


def validate_real_array(name: str, value: object) -> Array:
    """Return `value` as an array of real numbers, without moving it to another device."""
    try:
        array: Array | None = value.array if isinstance(value, Point) else view_array(value)
    except ValueError:  # a ragged list
        array = None
    if array is None or array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be an array of real numbers, not {value!r:.80}")
    return array


def subsample(name: str, array: Array, event_ndim: int, max_points: Count) -> Array:
    """Return at most `max_points` samples, in float64 on the host, along one leading axis.

    Arrays with the same leading shape give the same subset.
    """
    max_count = validate_integer("max_points", max_points, 1)
    batch_shape = array.shape[: array.ndim - event_ndim]
    if (count := math.prod(batch_shape)) == 0:
        raise ValueError(f"{name} must hold at least one sample, not shape {array.shape}")
    if count > max_count:
        # Stratified: one random index per interval. A fixed stride would select a correlated
        # subset of Sobol points, and a prefix would select only the first rows of a batch.
        bounds = np.arange(max_count + 1) * count // max_count
        selected = np.random.default_rng(0).integers(bounds[:-1], bounds[1:])
        indices = np.unravel_index(selected, batch_shape)
        array = array[tuple(move_to_device_of(index, array) for index in indices)]
    return asnumpy(array).astype(float).reshape(-1, *array.shape[array.ndim - event_ndim :])


def _normalize_rows(name: str, rows: Array) -> Array:
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    if not (is_valid := (lengths > 0) & (lengths < np.inf)).all():
        invalid_row = tuple(rows[is_valid.argmin()].tolist())
        raise ValueError(f"{name} must be finite and not zero, not {invalid_row}")
    return np.asarray(rows / lengths[:, None])


def load_unit_vectors(name: str, value: ArrayInput, max_points: Count) -> Array:
    """Convert directions (..., 3) to at most `max_points` unit vectors (m, 3) on the host."""
    array = validate_real_array(name, value)
    if array.shape[-1:] != (3,):
        hint = "; plot.rotations takes quaternions" if array.shape[-1:] == (4,) else ""
        raise ValueError(f"{name} must have shape (..., 3), not {array.shape}{hint}")
    return _normalize_rows(name, subsample(name, array, 1, max_points))


def load_paths(positions: ArrayInput, max_paths: Count) -> Array:
    """Return at most `max_paths` host paths (m, k + 1, d). Points that are not finite are NaN."""
    array = validate_real_array("positions", positions)
    if array.ndim < 3 or not 1 <= array.shape[-1] <= 3 or array.shape[-2] == 0:
        raise ValueError(
            f"positions must have shape (..., n, k + 1, d) with d = 1, 2 or 3, not {array.shape}: "
            "pass a field of sample_walks(..., recorded_steps=k), a scalar one as field[..., None]"
        )
    points = subsample("positions", array, 2, validate_integer("max_paths", max_paths, 1))
    return np.where(np.isfinite(points).all(axis=-1, keepdims=True), points, np.nan)


def view_rotations(name: str, value: ArrayInput) -> tuple[Array, tuple[int, ...]]:
    """Return quaternions (..., 4) or matrices (..., 3, 3) as an array, and its leading shape."""
    array = validate_real_array(name, value)
    if array.shape[-1:] == (4,):
        return array, array.shape[:-1]
    if array.shape[-2:] != (3, 3):
        raise ValueError(f"{name} must have shape (..., 4) or (..., 3, 3), not {array.shape}")
    return array, array.shape[:-2]


def _load_quaternions(name: str, array: Array, scalar_first: bool, max_points: Count) -> Quat:
    if array.shape[-1] == 4:
        rows = _normalize_rows(name, subsample(name, array, 1, max_points))
        return unpack_quaternion(tuple(rows.T), scalar_first)
    matrices = subsample(name, array, 2, max_points)
    entries = tuple(matrices.reshape(-1, 9).T)
    with np.errstate(all="ignore"):
        is_rotation = is_rotation_matrix(entries)
    if not is_rotation.all():
        raise ValueError(
            f"{name} must hold rotation matrices (orthonormal, with determinant 1), "
            f"not {matrices[is_rotation.argmin()].tolist()}"
        )
    return convert_from_matrix(entries)


def load_rotations(
    q: ArrayInput, mean: ArrayInput | None, scalar_first: bool, max_points: Count
) -> Quat:
    """Return at most `max_points` rotations mean⁻¹ q, with host components of shape (m,)."""
    validate_bool("scalar_first", scalar_first)
    array, batch_shape = view_rotations("q", q)
    rotations = _load_quaternions("q", array, scalar_first or isinstance(q, Quat), max_points)
    if mean is None:
        return rotations
    means, mean_shape = view_rotations("mean", mean)
    try:
        means = get_array_module(means).broadcast_to(
            means, batch_shape + means.shape[len(mean_shape) :]
        )
    except ValueError:
        raise ValueError(
            f"mean must be one rotation, or broadcast to q of shape {array.shape}, not shape "
            f"{means.shape}"
        ) from None
    is_scalar_first = scalar_first or isinstance(mean, Quat)
    relative: Quat = (
        _load_quaternions("mean", means, is_scalar_first, max_points).inverse() * rotations
    )
    return relative
