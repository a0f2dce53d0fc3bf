"""Directions and rotations on a globe, in orthographic projection."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Colormap
from matplotlib.patches import Circle
from matplotlib.typing import ColorType

from gpusample.plot.inputs import (
    Array,
    ArrayInput,
    get_or_create_axes,
    load_rotations,
    load_unit_vectors,
    validate_real_array,
    view_rotations,
)
from gpusample.plot.point_colors import PointColors, load_colors
from gpusample.util.arrays import asnumpy
from gpusample.util.validation import Count

DEFAULT_VIEW = (0.45, 0.6)
_FIGURE_SIZE = (4.0, 4.0)
_FAR_SIDE_OPACITY = 0.16
_GLOBE_GID = "gpusample.globe"


def project(points: ArrayInput, view: tuple[float, float] = DEFAULT_VIEW) -> Array:
    """Project points (..., 3) into a plot made by `sphere` or `rotations`, to draw over it.

    Args:
        points: Positions in space. The globe has radius 1.
        view: The viewer's elevation above the xy-plane and azimuth from +x, in radians.

    Returns:
        A NumPy array (..., 3): right and up in the axes' data coordinates, then the distance
        towards the viewer, which is negative on the far side.
    """
    array = asnumpy(validate_real_array("points", points))
    angles = asnumpy(validate_real_array("view", view))
    if array.shape[-1:] != (3,):
        raise ValueError(f"points must have shape (..., 3), not {array.shape}")
    if angles.shape != (2,) or not (abs(angles[0]) <= np.pi / 2 and np.isfinite(angles[1])):
        raise ValueError(
            f"view must be (elevation, azimuth) in radians, with |elevation| ≤ π/2, not {view!r}"
        )
    (sin_elevation, sin_azimuth), (cos_elevation, cos_azimuth) = np.sin(angles), np.cos(angles)
    right = (-sin_azimuth, cos_azimuth, 0.0)
    forward = (cos_elevation * cos_azimuth, cos_elevation * sin_azimuth, sin_elevation)
    return np.asarray(array @ np.column_stack([right, np.cross(forward, right), forward]))


def _build_graticule() -> Array:
    """Return meridians and parallels 30° apart, as short segments (m, 2, 3)."""
    varying, fixed = np.meshgrid(np.linspace(0, 2 * np.pi, 121), np.arange(6) * np.pi / 6)
    theta, phi = np.vstack([varying, fixed[1:]]), np.vstack([fixed, varying[1:]])
    lines = np.stack([np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)], -1)
    return np.stack([lines[:, :-1], lines[:, 1:]], axis=2).reshape(-1, 2, 3)


def _draw_globe(ax: Axes | None, view: tuple[float, float]) -> Axes:
    """Draw an empty globe unless `ax` already has one, so that several calls can share it."""
    ax = get_or_create_axes(ax, _FIGURE_SIZE)
    if any(patch.get_gid() == _GLOBE_GID for patch in ax.patches):
        return ax
    ax.add_patch(Circle((0, 0), 1, fc="#f6f8fb", ec="0.6", lw=0.8, zorder=0, gid=_GLOBE_GID))
    segments = project(_build_graticule(), view)
    near_segments = segments[segments[..., 2].mean(axis=1) > 0, :, :2]
    ax.add_collection(LineCollection(list(near_segments), colors="0.8", linewidths=0.5, zorder=0.5))
    for name, (x, y, _) in zip("xyz", project(np.eye(3), view), strict=True):
        ax.plot([x, 1.22 * x], [y, 1.22 * y], color="0.25", linewidth=1, zorder=4)
        ax.text(1.33 * x, 1.33 * y, name, color="0.15", ha="center", va="center", style="italic")
    ax.set(xlim=(-1.2, 1.2), ylim=(-1.1, 1.3), aspect="equal")
    ax.set_axis_off()
    return ax


def _add_color_bar(ax: Axes, colors: PointColors) -> None:
    if colors.scale is not None:
        ax.figure.colorbar(colors.scale, ax=ax, shrink=0.7)


def _fade_far_side(point_colors: PointColors, depth: Array) -> Array:
    """Return an RGBA colour for each point, with reduced opacity where `depth` is negative."""
    colors = np.broadcast_to(point_colors.rgba, (len(depth), 4)).copy()
    colors[depth < 0, 3] *= _FAR_SIDE_OPACITY
    return colors


def sphere(
    samples: ArrayInput,
    *,
    ax: Axes | None = None,
    color: ColorType | ArrayInput = "C0",
    cmap: str | Colormap = "viridis",
    view: tuple[float, float] = DEFAULT_VIEW,
    max_points: Count = 3000,
) -> Axes:
    """Draw directions as dots on a globe. Those on the far side are faint.

    Args:
        samples: Shape (..., 3). Any non-zero length.
        ax: Plain 2D axes. Calls with the same axes and view share one globe.
        color: One matplotlib colour, or one for each sample: names (...), RGB(A) rows (..., 3) or
            (..., 4), or numbers (...), which get a colour bar.
        cmap: The colour map for numbers.
        view: The viewer's elevation above the xy-plane and azimuth from +x, in radians.
        max_points: With more samples than this, a fixed random subset is drawn.
    """
    x, y, depth = project(load_unit_vectors("samples", samples, max_points), view).T
    batch_shape = validate_real_array("samples", samples).shape[:-1]
    point_colors = load_colors(color, cmap, batch_shape, max_points)
    colors, area = _fade_far_side(point_colors, depth), np.clip(150 / np.sqrt(len(x)), 1, 30)
    ax = _draw_globe(ax, view)
    ax.scatter(x, y, s=area, c=colors, linewidths=0, zorder=2)
    _add_color_bar(ax, point_colors)
    return ax


def rotations(
    q: ArrayInput,
    *,
    mean: ArrayInput | None = None,
    ax: Axes | None = None,
    scalar_first: bool = True,
    color: ColorType | ArrayInput = "C0",
    cmap: str | Colormap = "viridis",
    view: tuple[float, float] = DEFAULT_VIEW,
    max_points: Count = 1000,
) -> Axes:
    """Draw rotations as pins on a globe, which shows all three degrees of freedom.

    A pin's head lies where the rotation maps +z, and its tail points where it maps +x.

    Args:
        q: Quaternions (..., 4) of any non-zero length, or rotation matrices (..., 3, 3).
        mean: A rotation in either form, or an array that broadcasts to `q`. Pins show mean⁻¹ q.
        scalar_first: Quaternions hold (w, x, y, z). If False, they hold (x, y, z, w).
        ax, color, cmap, view, max_points: As in `sphere`.
    """
    relative = load_rotations(q, mean, scalar_first, max_points)
    heads, tails = (relative.apply(axis).array for axis in ((0, 0, 1), (1, 0, 0)))
    length = np.clip(2 / np.sqrt(len(heads)), 0.03, 0.2)
    pins = project(np.stack([heads, heads + length * tails], axis=1), view)
    point_colors = load_colors(color, cmap, view_rotations("q", q)[1], max_points)
    colors = _fade_far_side(point_colors, pins[:, 0, 2])
    ax = _draw_globe(ax, view)
    ax.add_collection(LineCollection(list(pins[..., :2]), colors=colors, linewidths=0.7, zorder=2))
    ax.scatter(pins[:, 0, 0], pins[:, 0, 1], s=100 * length, c=colors, linewidths=0, zorder=2)
    _add_color_bar(ax, point_colors)
    return ax
