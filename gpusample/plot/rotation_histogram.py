"""A histogram of the angles of rotations."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import StepPatch

from gpusample.plot.inputs import Array, ArrayInput, get_or_create_axes, load_rotations
from gpusample.util.validation import Count, validate_bool, validate_integer

_UNIFORM_LABEL = "uniform distribution"
#: Scales are logarithmic if a histogram's bulk takes less than this fraction of a linear axis.
_MIN_LINEAR_FRACTION = 0.05


def _get_edges(ax: Axes | None) -> list[Array]:
    """Return the bin edges of the histograms that `ax` already has."""
    patches = ax.patches if isinstance(ax, Axes) else ()
    return [patch.get_data()[1] for patch in patches if isinstance(patch, StepPatch)]


def _needs_log_scale(angles: Array, stop: float, other_edges: list[Array]) -> bool:
    if not angles.any():
        return False
    stops = [float(edges[-1]) for edges in other_edges]
    widths = [float(np.median(angles[angles > 0])), *(x / 2 for x in stops)]
    return min(widths) < _MIN_LINEAR_FRACTION * max([stop, *stops])


def _compute_edges(angles: Array, stop: float, bins: int, log: bool) -> Array:
    if not log:
        return np.linspace(0, stop, bins + 1)
    if not angles.any():
        raise ValueError("log=True needs an angle above 0, but all are 0: pass log=False")
    return np.geomspace(min(np.quantile(angles[angles > 0], 0.001), stop / 2), stop, bins + 1)


def _format_axes(ax: Axes, log: bool, is_relative: bool) -> None:
    all_edges = _get_edges(ax)
    stop = max(edges[-1] for edges in all_edges)
    start = min(edges[edges > 0][0] for edges in all_edges) if log else 0
    if stop == np.pi and not any(line.get_label() == _UNIFORM_LABEL for line in ax.lines):
        angle = np.linspace(0, np.pi, 400)
        ax.plot(angle, (1 - np.cos(angle)) / np.pi, "k--", lw=1, zorder=3, label=_UNIFORM_LABEL)
    if log:
        heights = np.concatenate([x.get_data()[0] for x in ax.patches if isinstance(x, StepPatch)])
        limits = heights[heights > 0].min() / 2, heights.max() * 2
        ax.set(xscale="log", yscale="log", ylim=limits)
    else:
        ax.set(xscale="linear", yscale="linear")
        ax.ticklabel_format(scilimits=(-3, 4), useMathText=True)
        ax.autoscale(axis="y")
        ax.set_ylim(bottom=0)
        if stop == np.pi:
            ax.set_xticks(np.linspace(0, np.pi, 5), ["0", "π/4", "π/2", "3π/4", "π"])
    name = "angle from the mean" if is_relative else "rotation angle"
    ax.set(xlim=(start, stop), xlabel=f"{name} (rad)", ylabel="density (1/rad)")


def rotation_angles(
    q: ArrayInput,
    *,
    mean: ArrayInput | None = None,
    ax: Axes | None = None,
    scalar_first: bool = True,
    bins: Count = 60,
    log: bool | None = None,
    label: str = "samples",
    max_points: Count = 500_000,
) -> Axes:
    """Draw a histogram of the angle ω of rotations, as a density per radian.

    The bins end just above the largest angle, or at π if that exceeds π/2. A dashed line then
    shows the uniform distribution's density, (1 - cos ω) / π.

    Args:
        q: Quaternions (..., 4) of any non-zero length, or rotation matrices (..., 3, 3).
        mean: The rotation that angles are measured from, in either form. An array of them
            broadcasts to `q`. The default is the identity.
        ax: Plain 2D axes. Calls with the same axes share their range and one dashed line.
        scalar_first: Quaternions hold (w, x, y, z). If False, they hold (x, y, z, w).
        bins: The number of bins, which have equal widths on the axis.
        log: Whether both scales are logarithmic. By default they are if most of the angles of a
            histogram would lie in the first 5% of a linear axis.
        label: The histogram's name in the legend.
        max_points: With more samples than this, a fixed random subset is counted.
    """
    bins = validate_integer("bins", bins, 1)
    rotations = load_rotations(q, mean, scalar_first, max_points)
    angles = 2 * np.arctan2(rotations[1:].norm(), abs(rotations.w))
    stop = 1.05 * float(angles.max()) if 0 < angles.max() <= np.pi / 2 else np.pi
    if log is None:
        is_log_axis = isinstance(ax, Axes) and ax.get_xscale() == "log" and angles.any()
        log = bool(is_log_axis or _needs_log_scale(angles, stop, _get_edges(ax)))
    edges = _compute_edges(angles, stop, bins, validate_bool("log", log))
    heights = np.histogram(angles, edges)[0] / (len(angles) * np.diff(edges))
    ax = get_or_create_axes(ax)
    ax.stairs(heights, edges, baseline=None, linewidth=1.8, label=label)
    _format_axes(ax, log, mean is not None)
    handles = ax.get_legend_handles_labels()[0]
    ax.legend(handles=sorted(handles, key=lambda x: x.get_label() != _UNIFORM_LABEL), frameon=False)
    return ax
