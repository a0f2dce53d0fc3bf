"""An equal-area map of the density of directions."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import colormaps, patheffects
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import Normalize
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator

from gpusample.distributions import EnvironmentMap
from gpusample.distributions.base import Distribution, validate_distribution
from gpusample.distributions.evaluation import has_direction_samples
from gpusample.plot.cell_means import (
    CellGrid,
    compute_mean_pdf,
    count_samples,
    map_square_to_disc,
)
from gpusample.plot.inputs import (
    Array,
    ArrayInput,
    load_unit_vectors,
    subsample,
    validate_axes,
    validate_real_array,
)
from gpusample.plot.map_layout import (
    PLUS_Z,
    choose_center,
    choose_grid,
    choose_norm,
    get_reference_index,
)
from gpusample.util.validation import Count, validate_bool, validate_integer, validate_positive

_MAX_BINS = 256
_PROBE_COUNT = 2**16  # from the samples, and as many from the distribution


def _load_axis(axis: ArrayInput) -> Array:
    if (shape := validate_real_array("axis", axis).shape) != (3,):
        raise ValueError(f"axis must be one vector of shape (3,), not shape {shape}")
    return np.asarray(load_unit_vectors("axis", axis, 1)[0])


def _draw_probes(dist: Distribution, directions: Array) -> Array:
    """Return directions that reveal the peaks of `dist`, which `directions` may not come from."""
    probes = dist.warp(np.random.default_rng(0).random((_PROBE_COUNT, dist.draws)))
    probes = probes[np.isfinite(probes).all(axis=1)]
    return np.concatenate([probes, subsample("samples", directions, 1, _PROBE_COUNT)])


def _draw_polar_rings(ax: Axes, rim_radius: float) -> None:
    rim_degrees = np.degrees(2 * np.arcsin(rim_radius / 2))
    outline = [patheffects.withStroke(linewidth=1.5, foreground="0.2")]
    for degrees in MaxNLocator(4, steps=[1, 1.5, 3, 4.5, 6, 10]).tick_values(0, rim_degrees):
        radius = 2 * np.sin(np.radians(degrees) / 2)
        if 0 < radius < 0.96 * rim_radius and degrees < rim_degrees:
            ax.add_patch(Circle((0, 0), radius, fill=False, ec="w", lw=0.6, alpha=0.6))
            style: dict[str, Any] = {"size": 8, "color": "w", "ha": "center", "va": "center"}
            ax.text(0, -radius, f"{degrees:g}°", path_effects=outline, **style)


def _draw_azimuth_labels(ax: Axes, grid: CellGrid) -> None:
    style: dict[str, Any] = {"size": 8, "color": "0.3", "ha": "center", "va": "center"}
    for degrees in range(0, 360, 45):
        azimuth = np.radians(degrees)
        x, y = grid.rim_radius * np.cos(azimuth), grid.rim_radius * np.sin(azimuth)
        ax.plot([x, 1.04 * x], [y, 1.04 * y], color="0.3", linewidth=0.6)
        reference = f"\n+{'xy'[get_reference_index(grid.frame[2])]}" if degrees == 0 else ""
        ax.text(1.17 * x, 1.12 * y, f"{degrees}°{reference}", **style)


def _build_caption(grid: CellGrid, values: Array, norm: Normalize) -> str:
    """Name a centre other than +z, a mass below 1 on the map, and a peak above the scale."""
    center, mass = grid.frame[2], values.sum() * grid.cell_solid_angle
    coordinates = ", ".join(f"{x:g}" for x in center.round(3) + 0.0)
    parts = [] if (center == PLUS_Z).all() else [f"centre ({coordinates})"]
    if grid.rim_radius < 2 and mass < 0.998:
        parts.append(f"{mass:.1%} shown")
    if norm.vmax is not None and values.max() > norm.vmax:
        parts.append(f"peak {values.max():.3g}/sr")
    return ", ".join(parts)


def _draw_map(ax: Axes, grid: CellGrid, values: Array, norm: Normalize) -> QuadMesh:
    edges = np.linspace(-1, 1, grid.bins + 1)
    x, y = (grid.rim_radius * x for x in map_square_to_disc(*np.meshgrid(edges, edges)))
    colormap = colormaps["viridis"].with_extremes(bad="black", under="black", over="red")
    mesh = ax.pcolormesh(x, y, values, norm=norm, cmap=colormap, rasterized=True)
    if norm.vmax is not None and values.max() > norm.vmax:  # One cell is easy to overlook.
        row, column = np.unravel_index(values.argmax(), values.shape)
        peak = (float(corners[row : row + 2, column : column + 2].mean()) for corners in (x, y))
        ax.plot(*peak, "o", markersize=12, markerfacecolor="none", markeredgecolor="red")
    _draw_polar_rings(ax, grid.rim_radius)
    _draw_azimuth_labels(ax, grid)
    style: dict[str, Any] = {"size": 8, "color": "0.3", "ha": "center", "va": "top"}
    ax.text(0.5, 0, _build_caption(grid, values, norm), transform=ax.transAxes, **style)
    limit = 1.27 * grid.rim_radius
    ax.set(aspect="equal", xlim=(-limit, limit), ylim=(-limit, 0.95 * limit))
    ax.set_axis_off()
    return mesh


def _validate_direction_distribution(dist: Distribution) -> None:
    if not has_direction_samples(validate_distribution("dist", dist)):
        raise TypeError(
            f"dist must be a distribution of directions, such as UniformSphere(), not {dist!r}"
        )
    if dist.shape:
        raise ValueError(f"dist has parameters of shape {dist.shape}: plot one row at a time")


def _get_or_create_panels(ax: object, count: int) -> tuple[Axes, ...]:
    if ax is None:
        ax = plt.subplots(1, count, figsize=(3.8 * count + 1, 4.0), layout="constrained")[1]
    panels = tuple(map(validate_axes, ax if isinstance(ax, Sequence | np.ndarray) else [ax]))
    if len(panels) != count:
        expected = "two axes when dist is given" if count == 2 else "one axes when dist is None"
        raise ValueError(
            f"ax must be {expected}, such as plt.subplots(1, {count})[1], not {len(panels)}"
        )
    return panels


def density(
    samples: ArrayInput,
    dist: Distribution | None = None,
    *,
    ax: Axes | Sequence[Axes] | Array | None = None,
    axis: ArrayInput | None = None,
    max_angle: float | None = None,
    bins: Count | None = None,
    log: bool | None = None,
    max_points: Count = 2_000_000,
) -> tuple[Axes, ...]:
    """Map the density of directions per steradian, beside the pdf of `dist` on the same scale.

    The map is Lambert's equal-area disc, seen from the tip of `axis`, with rings that mark the
    angle θ from it and the azimuth around its rim. A direction lies at radius 2 sin(θ/2), so area
    in data coordinates is solid angle. About +z, +x is to the right and +y is up. The pdf is
    averaged over each cell, so a peak that is narrower than a cell keeps its mass.

    Args:
        samples: Shape (..., 3). Any non-zero length.
        dist: An unbatched distribution of directions, or None to plot only the samples.
        ax: Two plain 2D axes, or one if `dist` is None.
        axis: The direction at the centre, shape (3,). The default is the axis of `dist`. Without
            one it is +z, or the mean direction if the samples are concentrated away from +z.
        max_angle: θ at the rim, in radians: 0 < max_angle ≤ π. The default includes every sample,
            or at least 99% of those of a narrow lobe with a wide tail.
        bins: The map has bins² cells, of equal solid angle. From 4 to 256; the default depends on
            the samples.
        log: Whether the colour scale is logarithmic, with empty cells in black. By default it is
            if fewer than a tenth of the non-empty cells exceed 5% of the peak. An isolated peak,
            such as a sun, is then red and circled, and the caption gives its density.
        max_points: With more samples than this, a fixed random subset is counted.

    Returns:
        The axes of the samples, then those of the pdf if `dist` is given.
    """
    if dist is not None:
        _validate_direction_distribution(dist)
    if max_angle is not None and validate_positive("max_angle", max_angle) > np.float32(np.pi):
        raise ValueError(f"max_angle must be in (0, π] radians, not {max_angle!r}")
    if bins is not None and validate_integer("bins", bins, 4) > _MAX_BINS:
        raise ValueError(f"bins must be at most {_MAX_BINS}, not {bins!r}")
    if log is not None:
        validate_bool("log", log)
    axis = getattr(dist, "axis", None) if axis is None else axis
    center = PLUS_Z if axis is None else _load_axis(axis)
    directions = load_unit_vectors("samples", samples, max_points)
    if max_angle is None and isinstance(dist, EnvironmentMap):  # A sun may get every sample.
        max_angle = np.pi
    if axis is None and max_angle is None and not hasattr(dist, "axis"):
        center = choose_center(directions)
    grid = choose_grid(directions, center, max_angle, bins)
    maps = {"samples": count_samples(grid, directions) / (len(directions) * grid.cell_solid_angle)}
    if dist is not None:
        maps["pdf"] = compute_mean_pdf(grid, dist.pdf, _draw_probes(dist, directions))

    panels, norm = _get_or_create_panels(ax, len(maps)), choose_norm([*maps.values()], log)
    for panel, (title, values) in zip(panels, maps.items(), strict=True):
        mesh = _draw_map(panel, grid, values, norm)
        panel.set_title(title)
    is_clipped = any((values > norm.vmax).any() for values in maps.values())
    panels[0].figure.colorbar(
        mesh,
        ax=panels,
        label="density (1/sr)",
        shrink=0.85,
        extend="max" if is_clipped else "neither",
    )
    return panels
