"""The paths of recorded walks."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from gpusample.plot.globe import DEFAULT_VIEW, project
from gpusample.plot.inputs import (
    Array,
    ArrayInput,
    get_or_create_axes,
    load_paths,
    validate_color,
)
from gpusample.util.validation import Count

_FIGURE_SIZE = (4.6, 4.2)


def _prepare_3d_axes(ax: Axes | None, view: tuple[float, float]) -> Axes:
    if ax is None:
        ax = plt.figure(figsize=_FIGURE_SIZE, layout="constrained").add_subplot(projection="3d")
        ax.set_box_aspect(None, zoom=0.85)  # type: ignore[call-arg]  # room for the z label
    elevation, azimuth = np.degrees(view)
    ax.view_init(elevation, azimuth)  # type: ignore[union-attr]
    ax.set(xlabel="x", ylabel="y", zlabel="z")
    return ax


def _draw_lines(ax: Axes, points: Array, color: ColorType | None) -> None:
    """Draw each path of `points` (m, k + 1, d), up to a dot at its last finite position."""
    for path in points:
        has_moved = (path[1:] != path[:-1]).any(axis=1) & ~np.isnan(path[1:, 0])
        end = int(np.flatnonzero(has_moved).max(initial=-1)) + 1
        coordinates = list(path[: end + 1].T)
        if len(coordinates) == 1:
            coordinates.insert(0, np.arange(end + 1))
        ax.plot(*coordinates, ".-", color=color, lw=0.8, alpha=0.8, ms=5, markevery=[end])


def paths(
    positions: ArrayInput,
    *,
    ax: Axes | None = None,
    color: ColorType | None = None,
    view: tuple[float, float] = DEFAULT_VIEW,
    max_paths: Count = 50,
) -> Axes:
    """Draw walks from `sample_walks(..., recorded_steps=k)`, with a dot at each last position.

    Three coordinates are drawn on 3D axes, or projected if `ax` is plain 2D axes. Two are drawn
    in their plane, and one against the step index. Positions that are not finite are omitted.

    Args:
        positions: Shape (..., n, k + 1, d), with d = 1, 2 or 3.
        ax: Plain 2D axes, or for d = 3 also 3D axes.
        color: One matplotlib colour. By default each path takes the next colour.
        view: For d = 3, the viewer's elevation above the xy-plane and azimuth from +x, in radians.
        max_paths: With more walks than this, a fixed random subset is drawn.
    """
    points = load_paths(positions, max_paths)
    if color is not None:
        validate_color(color)
    coordinate_count = points.shape[-1]
    if coordinate_count == 1:
        ax = get_or_create_axes(ax)
        _draw_lines(ax, points, color)
        ax.set_xlabel("step")
        return ax
    if coordinate_count == 2:
        ax = get_or_create_axes(ax, _FIGURE_SIZE)
    else:
        projected = project(points, view)[..., :2]  # It also validates `view`.
        if ax is None or getattr(ax, "name", None) == "3d":
            ax = _prepare_3d_axes(ax, view)
        else:
            ax, points = get_or_create_axes(ax), projected
    _draw_lines(ax, points, color)
    ax.set_aspect("equal", adjustable="datalim" if ax.name == "3d" else None)
    return ax
