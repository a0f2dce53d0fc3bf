"""The colours of the dots and pins on a globe: one for all, or one for each sample."""

from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, Normalize, is_color_like, to_rgba, to_rgba_array

from gpusample.geometry.vectors import Point
from gpusample.plot.inputs import Array, subsample
from gpusample.util.arrays import view_array
from gpusample.util.validation import Count


class PointColors(NamedTuple):
    rgba: Array  # shape (4,), or (m, 4) for the samples that are drawn
    scale: ScalarMappable | None = None  # for the colour bar, if the colours show numbers


def _convert_to_array(color: object) -> Array | None:
    """Return numbers as they are, and colour names as RGBA along a new last axis."""
    try:
        array: Array = color.array if isinstance(color, Point) else view_array(color)
        if array.dtype.kind in "US":
            return to_rgba_array(array.ravel().tolist()).reshape(*array.shape, 4)
    except (ValueError, BufferError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _map_values(values: Array, cmap: str | Colormap) -> PointColors:
    if not isinstance(cmap, Colormap) and not (isinstance(cmap, str) and cmap in colormaps):
        raise ValueError(f"cmap must be a matplotlib colour map, such as 'viridis', not {cmap!r}")
    colormap = colormaps.get_cmap(cmap).with_extremes(bad="0.6")
    scale = ScalarMappable(Normalize(), colormap)
    return PointColors(scale.to_rgba(np.ma.masked_invalid(values)), scale)


def load_colors(
    color: object, cmap: str | Colormap, batch_shape: tuple[int, ...], max_points: Count
) -> PointColors:
    """Return the colours of the subset that `subsample` selects from samples of `batch_shape`."""
    array = _convert_to_array(color)
    shape = None if array is None else array.shape
    # Three or four numbers are one colour in a tuple or a list, as in matplotlib.
    is_per_sample = hasattr(color, "shape") and shape and (shape == batch_shape or len(shape) > 1)
    if not is_per_sample and is_color_like(color):
        return PointColors(np.array(to_rgba(color)))  # type: ignore[arg-type]
    if array is not None and batch_shape and shape == batch_shape:
        return _map_values(subsample("color", array, 0, max_points), cmap)
    if array is None or shape not in ((*batch_shape, 3), (*batch_shape, 4)):
        actual = f"shape {shape}" if shape else f"{color!r:.80}"
        raise ValueError(
            "color must be one matplotlib colour, such as 'C1', or a number, a colour name or an "
            f"RGB(A) row for each sample of shape {batch_shape}, not {actual}"
        )
    rows = subsample("color", array, 1, max_points)
    if not (is_valid := ((rows >= 0) & (rows <= 1)).all(axis=1)).all():
        invalid_row = tuple(rows[is_valid.argmin()].tolist())
        raise ValueError(f"color must have RGB(A) values in [0, 1], not {invalid_row}")
    return PointColors(to_rgba_array(rows))
