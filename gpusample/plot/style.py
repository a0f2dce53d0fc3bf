"""The grid, the legend and the colour scale that plots of estimates share."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LogNorm, Normalize

from gpusample.plot.inputs import Array

_UNBOUNDED_LABEL = "unbounded error"


def choose_unbounded_label(ax: Axes) -> str | None:
    """Return the legend label for infinite errors, or None if `ax` already has it."""
    return None if _UNBOUNDED_LABEL in ax.get_legend_handles_labels()[1] else _UNBOUNDED_LABEL


def add_grid_and_legend(ax: Axes) -> None:
    ax.grid(color="0.92")
    ax.set_axisbelow(True)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False)


def mask_empty_bins(values: Array) -> Array:
    """Replace zeros, which have no logarithm, with NaN, which matplotlib does not draw."""
    if (values < 0).any() or not (values > 0).any():
        raise ValueError(
            "log=True needs values ≥ 0 and at least one > 0, but those of estimate range from "
            f"{np.nanmin(values):g} to {np.nanmax(values):g}: pass log=False"
        )
    return np.where(values > 0, values, np.nan)


def choose_color_scale(values: Array, log: bool) -> tuple[Normalize, Colormap]:
    """Return a scale that starts at 0, or that is symmetric about 0 if a value is negative."""
    if (values < 0).any():
        limit = float(abs(values[np.isfinite(values)]).max(initial=0))
        return Normalize(-limit, limit), colormaps["RdBu_r"]
    return LogNorm() if log else Normalize(vmin=0), colormaps["viridis"]
