"""Plots of tallies and histograms: steps for one axis, and a colour mesh for two."""

from collections.abc import Iterable

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from gpusample.estimate import Estimate
from gpusample.plot.inputs import Array, get_or_create_axes
from gpusample.plot.style import (
    add_grid_and_legend,
    choose_color_scale,
    choose_unbounded_label,
    mask_empty_bins,
)
from gpusample.propagation.bin_edges import list_axes
from gpusample.util.validation import validate_bool

_MAX_ROW_COUNT = 100
_COLOR_CYCLE_LENGTH = 10  # matplotlib's default
_EMPTY_BIN_COLOR = "0.92"


def _validate_binned(estimate: object) -> list[Array]:
    """Return the edges of each axis of `estimate`, which must have a shape that can be drawn."""
    if not isinstance(estimate, Estimate):
        raise TypeError(
            "estimate must be an Estimate, such as result['absorbed'] or the result of histogram, "
            f"not the {type(estimate).__name__} {estimate!r:.80}"
        )
    axes, shape = list_axes(estimate.edges), np.shape(estimate.value)
    if not axes:
        raise ValueError(
            f"estimate must have bins, but it has shape {shape} and edges=None: "
            "pass the result of histogram, or of a Tally with bins"
        )
    if np.iscomplexobj(estimate.value):
        raise ValueError("estimate must be real: plot estimate.real or estimate.imag")
    if len(axes) > 2:
        raise ValueError(
            f"estimate must have bins on 1 or 2 axes, not {len(axes)} (shape {shape}): "
            "select a slice, as estimate[..., i], or sum an axis, as estimate.sum(-1)"
        )
    if len(shape) > 2:
        raise ValueError(
            f"estimate must have shape (bins,), (rows, bins) or (bins, bins), not {shape} with a "
            f"batch of shape {shape[: -len(axes)]}: select rows, as estimate[i]"
        )
    if 0 in shape:
        raise ValueError(f"estimate must hold at least one value, not shape {shape}")
    if len(shape) > len(axes) and shape[0] > _MAX_ROW_COUNT:
        raise ValueError(
            f"estimate must have at most {_MAX_ROW_COUNT} rows, not {shape[0]}: "
            "select rows, as estimate[::10]"
        )
    for edges in axes:
        if not np.isfinite(edges).all():
            raise ValueError(
                f"estimate must have finite edges, not {edges[0]} to {edges[-1]}: "
                "omit the infinite bins, as estimate[..., 1:-1]"
            )
    return axes


def _list_labels(label: object, row_count: int) -> list[str | None]:
    """Return one legend label for each row."""
    if label is None:
        return [None] * row_count
    labels = list(label) if isinstance(label, Iterable) and not isinstance(label, str) else [label]
    if len(labels) != row_count:
        raise ValueError(
            f"label must have one entry for each of {row_count} rows, not {label!r:.80}"
        )
    return [str(item) for item in labels]


def _draw_band(ax: Axes, edges: Array, low: Array, high: Array, color: ColorType) -> None:
    """Fill each bin from `low` to `high`. Matplotlib skips infinite bounds, so hatch those bins."""
    x = np.repeat(edges, 2)[1:-1]
    low, high = np.repeat(low, 2), np.repeat(high, 2)
    ax.fill_between(x, low, high, color=color, alpha=0.25, linewidth=0)
    if (is_unbounded := np.isinf(high)).any():
        ax.fill_between(
            x,
            0,
            1,
            where=is_unbounded.tolist(),
            transform=ax.get_xaxis_transform(),
            label=choose_unbounded_label(ax),
            facecolor="none",
            edgecolor=color,
            hatch="////",
            alpha=0.3,
            linewidth=0,
        )


def _draw_steps(
    ax: Axes, edges: Array, rows: Array, bounds: Array, labels: list[str | None]
) -> None:
    """Draw `rows` (m, bins) with their intervals `bounds` (2, m, bins)."""
    colors: list[ColorType | None] = [None] * len(rows)
    if len(rows) > _COLOR_CYCLE_LENGTH:
        colors = [colormaps["viridis"](x) for x in np.linspace(0, 0.9, len(rows))]
    for values, low, high, label, color in zip(rows, *bounds, labels, colors, strict=True):
        x, y = np.repeat(edges, 2)[1:-1], np.repeat(values, 2)
        (line,) = ax.plot(x, y, color=color, label=label, linewidth=1.2)
        line.sticky_edges.x.extend([edges[0], edges[-1]])
        _draw_band(ax, edges, low, high, line.get_color())
    ax.update_datalim([(edges[0], 1), (edges[-1], 1)], updatey=False)  # Include empty bins.
    add_grid_and_legend(ax)


def _draw_mesh(ax: Axes, axes: list[Array], values: Array, log: bool, label: str | None) -> None:
    norm, colormap = choose_color_scale(values, log)
    colormap = colormap.with_extremes(bad=_EMPTY_BIN_COLOR)
    mesh = ax.pcolormesh(*axes, values.T, norm=norm, cmap=colormap, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label=label or "")


def tally(
    estimate: Estimate,
    *,
    ax: Axes | None = None,
    log: bool = False,
    confidence: float = 0.95,
    label: str | Iterable[object] | None = None,
) -> Axes:
    """Draw a tally or a histogram over its `edges`.

    Bins on one axis are drawn as steps in the band of their confidence intervals, with one curve
    for each row of a batch. Bins whose interval is unbounded are hatched. Bins on two axes are
    drawn as a mesh with a colour bar, with the first axis horizontal.

    Args:
        estimate: Shape (bins,), (rows, bins) or (bins, bins), with `edges`.
        ax: Plain 2D axes. Each curve on them takes the next colour.
        log: Whether the scale of the values is logarithmic. An empty bin is then a gap in the
            curve, or grey in the mesh.
        confidence: The confidence level of the band, between 0 and 1.
        label: The curve's name in the legend, one for each row of a batch, or the colour bar's.
    """
    axes = _validate_binned(estimate)
    values, bounds = np.asarray(estimate.value, float), np.array(estimate.interval(confidence))
    if validate_bool("log", log):
        values = mask_empty_bins(values)
        bounds = np.where(np.isnan(values), np.nan, bounds)
    if len(axes) == 2:
        (label,) = _list_labels(label, 1)
        ax = get_or_create_axes(ax)
        _draw_mesh(ax, axes, values, log, label)
        return ax
    rows = np.atleast_2d(values)
    labels = _list_labels(label, len(rows))
    ax = get_or_create_axes(ax)
    if log:
        ax.set_yscale("log", nonpositive="clip")  # A band that includes 0 reaches the bottom.
    ax.set_ylabel(ax.get_ylabel() or f"estimate, with {100 * confidence:g}% interval")
    _draw_steps(ax, axes[0], rows, bounds.reshape(2, *rows.shape), labels)
    return ax
