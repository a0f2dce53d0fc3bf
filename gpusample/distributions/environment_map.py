"""Directions in proportion to the luminance of a latitude-longitude image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.array_ops.constraints import replace_invalid
from gpusample.array_ops.elementwise import apply_elementwise
from gpusample.compiler.dtypes import DType
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.numerics import clamp_below_one, get_epsilon, sincos_uniform
from gpusample.compiler.ops import Value
from gpusample.distributions.directions import BuiltInDirectionLaw, clamp_direction
from gpusample.distributions.environment_tables import EnvironmentTables, copy_image
from gpusample.distributions.parameters import declare_options
from gpusample.geometry.vectors import Point, Vec3, is_component_list
from gpusample.kernel.operands import Operand
from gpusample.util.cache import evict_on_deletion

#: The distance that samples keep from the edges of their pixel, in epsilons of half a turn. It
#: exceeds the rounding errors of sampling and of `lookup`, which would otherwise give a sample of
#: the sky the radiance of the adjacent sun.
_EDGE_MARGIN = 8


def _invert_cdf(cdf: LookupTable, first: Value, cell_count: int, u: Value) -> tuple[Value, Value]:
    """Return the index in `cdf` of the cell that holds `u`, and the fraction of it below `u`.

    The search covers `cell_count` cells from index `first`. An empty cell is never selected.
    """
    index, u = first, clamp_below_one(u)
    while cell_count > 1:
        candidate = index + cell_count // 2
        index = np.where(cdf.take(candidate, u.dtype) <= u, candidate, index)
        cell_count -= cell_count // 2
    start, stop = cdf.take(index, u.dtype), cdf.take(index + 1, u.dtype)
    return index, (u - start) / (stop - start)


def _clamp_fraction(fraction: Value, pixels_per_half_turn: float) -> Value:
    margin = _EDGE_MARGIN * get_epsilon(fraction) * pixels_per_half_turn
    return np.fmin(np.fmax(fraction, margin), 1 - margin)


def _locate_pixel(tables: EnvironmentTables, d: Point) -> tuple[Value, Value]:
    """Return the flat index of the pixel in direction `d`, and whether `d` is a direction."""
    x, y, z = d.normalized()
    theta, turns = np.arctan2(np.sqrt(x * x + y * y), z), np.arctan2(y, x) * (1 / (2 * np.pi))
    coordinates = theta * (tables.height / np.pi), (turns - np.floor(turns)) * tables.width
    row, column = (
        np.fmin(coordinate, length - 1.0).astype(np.uint32)
        for coordinate, length in zip(coordinates, (tables.height, tables.width), strict=True)
    )
    return row * tables.width + column, theta == theta


def _read_pixel(tables: EnvironmentTables, pixel: Value, dtype: np.dtype[Any]) -> list[Value]:
    count = len(tables.luminance_weights)
    return [tables.pixels.take(pixel * count + channel, dtype) for channel in range(count)]


def _read_constants(tables: EnvironmentTables, pixel: Value, dtype: np.dtype[Any]) -> list[Value]:
    return [
        tables.constants.take((pixel & 0) + i, dtype) for i in range(tables.constants.array.size)
    ]


def _get_dtype(d: Point) -> np.dtype[Any]:
    return np.result_type(*(component.dtype for component in d))


def _read_direction(tables: EnvironmentTables, d: Point) -> list[Value]:
    pixel, is_valid = _locate_pixel(tables, d)
    return [replace_invalid(x, is_valid) for x in _read_pixel(tables, pixel, _get_dtype(d))]


class EnvironmentMap(BuiltInDirectionLaw):
    """Directions with a density proportional to an image's luminance. Shape (3,).

    The density is constant within each pixel. u2 selects the row and u1 the column, each by
    inverting a CDF, so the map keeps the stratification of Sobol points.

    Args:
        image: A latitude-longitude image of shape (h, w), or (h, w, 3) for linear RGB. Row 0 is at
            +z, and column 0 starts at +x, with φ increasing towards +y. Its values must be finite,
            at least 0 and not all 0. It is copied.
    """

    table: EnvironmentTables

    def __init__(self, image: object) -> None:
        declare_options(self, table=EnvironmentTables(copy_image(image)))
        self._register_cache_eviction()

    def _register_cache_eviction(self) -> None:
        evict_on_deletion(self, self.table)

    @property
    def image(self) -> NDArray[np.floating]:
        """The read-only copy of the image."""
        return self.table.image

    def lookup(self, d: object) -> Value:
        """Return the pixels in directions of shape (..., 3): shape (...), or (..., 3) for RGB.

        Directions need not have length 1, and a zero or non-finite one gives NaN. The result has
        the device and the float dtype of `d`. For a `Vec3` or a tuple of per-sample components, as
        in an integrand, it is a number or a `Vec3`.
        """
        tables, directions = self.table, Operand("d", d, (3,))
        event_shape = tables.image.shape[2:]
        if directions.is_traced:
            channels = _read_direction(tables, Vec3(*directions.components))
            return Vec3(*channels) if event_shape else channels[0]

        def read(inputs: list[tuple[Value, ...]]) -> Sequence[Value]:
            return _read_direction(tables, Vec3(*inputs[0]))

        dtype = DType.FLOAT32 if directions.is_float32 else DType.FLOAT64
        key = ("lookup", tables)
        pixels = apply_elementwise(read, key, [directions], event_shape, DType.FLOAT64, dtype)
        has_components = isinstance(d, Point) or (directions.shape and is_component_list(d, 3))
        return Vec3(pixels) if event_shape and has_components else pixels

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        tables, dtype = self.table, u[0].dtype
        column_cdf = tables.get_column_cdf(dtype)  # First, since `row_cdf` reuses its row sums.
        zero = (u[1] != u[1]).astype(np.uint32) & 0
        row, row_fraction = _invert_cdf(tables.row_cdf, zero, tables.height, u[1])
        first = row * (tables.width + 1)
        index, fraction = _invert_cdf(column_cdf, first, tables.width, u[0])
        column = (index - first).astype(dtype) + _clamp_fraction(fraction, tables.width / 2)
        sin, cos = sincos_uniform(column * (1 / tables.width))
        # cos θ is uniform within the row. Measuring it from both poles keeps sin θ precise.
        fraction = _clamp_fraction(row_fraction, tables.height)
        extent, mirrored_row = tables.row_extent.take(row, dtype), tables.height - 1 - row
        versine = tables.row_versine.take(row, dtype) + extent * fraction
        vercosine = tables.row_versine.take(mirrored_row, dtype) + extent * (1 - fraction)
        radius = np.sqrt(versine * vercosine)
        sample = clamp_direction((radius * cos, radius * sin, 0.5 * (vercosine - versine)))
        return sample, self._compute_pixel_density(index - row, dtype) if with_density else None

    def _compute_pixel_density(self, pixel: Value, dtype: np.dtype[Any]) -> Value:
        tables = self.table
        wide_dtype = np.promote_types(dtype, tables.image.dtype)
        channels = Point.of(*_read_pixel(tables, pixel, wide_dtype))
        inverse_total, _, *weights = _read_constants(tables, pixel, wide_dtype)
        return (channels.dot(Point.of(*weights)) * inverse_total).astype(dtype)

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        pixel, is_valid = _locate_pixel(self.table, x)
        return replace_invalid(self._compute_pixel_density(pixel, _get_dtype(x)), is_valid)

    def _compute_log_density(self, x: Point, tolerance: float) -> Value:
        tables, dtype = self.table, _get_dtype(x)
        pixel, is_valid = _locate_pixel(tables, x)
        channels = _read_pixel(tables, pixel, np.promote_types(dtype, tables.image.dtype))
        luminance = sum(a * b for a, b in zip(channels, tables.luminance_weights, strict=True))
        log_density = np.log(luminance).astype(dtype) - _read_constants(tables, pixel, dtype)[1]
        return replace_invalid(log_density, is_valid)
