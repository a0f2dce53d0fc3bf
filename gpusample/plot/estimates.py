"""Plots of one integral's estimates against the sample count."""

import math
import numbers
from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from gpusample.estimate import Estimate
from gpusample.plot.inputs import get_or_create_axes
from gpusample.plot.style import add_grid_and_legend, choose_unbounded_label


def _validate_estimates(estimates: object) -> list[Estimate]:
    """Return `estimates` as a list, sorted by sample count."""
    requirement = "estimates must be two or more Estimates, as [s.mean(f, dist, n) for n in counts]"
    if not isinstance(estimates, Iterable):
        raise TypeError(
            f"{requirement}, not the single {type(estimates).__name__} {estimates!r:.80}"
        )
    items = list(estimates)
    for estimate in items:
        if not isinstance(estimate, Estimate):
            raise TypeError(f"{requirement}, but it holds {estimate!r:.80}")
        if np.iscomplexobj(estimate.value):
            raise ValueError("estimates must be real: plot estimate.real or estimate.imag")
        if shape := np.shape(estimate.value):
            raise ValueError(
                f"estimates must each hold one value, not shape {shape}: "
                "select one row and one output, as estimate[i]"
            )
    if len(items) < 2:
        raise ValueError(f"{requirement}, not {len(items)}")
    return sorted(items, key=lambda estimate: estimate.n)


def _validate_exact(exact: object) -> None:
    message = f"exact must be one finite number, or None, not {exact!r:.80}"
    if not isinstance(exact, numbers.Real | None):
        raise TypeError(message)
    if exact is not None and not math.isfinite(exact):
        raise ValueError(message)


def _mark_unbounded(ax: Axes, estimates: list[Estimate], color: ColorType) -> None:
    """Matplotlib skips infinite values, so draw a full-height line at each infinite `stderr`."""
    for estimate in estimates:
        if math.isinf(estimate.stderr):
            label = choose_unbounded_label(ax)
            ax.axvline(estimate.n, color=color, linestyle=":", lw=1, label=label)


def _style_axes(ax: Axes, ylabel: str) -> Axes:
    ax.set(xscale="log", xlabel="samples", ylabel=ylabel)
    add_grid_and_legend(ax)
    return ax


def convergence(
    estimates: Iterable[Estimate],
    exact: float | None = None,
    *,
    ax: Axes | None = None,
    confidence: float = 0.95,
    label: str | None = None,
) -> Axes:
    """Draw estimates against their number of samples, in the band of their confidence intervals.

    A dotted vertical line marks each estimate whose interval is unbounded.

    Args:
        estimates: Two or more of one integral, each with a single value, in any order.
        exact: The exact value, drawn as a dashed line.
        ax: Plain 2D axes. Each call on them takes the next colour.
        confidence: The confidence level of the band, between 0 and 1.
        label: The curve's name in the legend.
    """
    ordered = _validate_estimates(estimates)
    _validate_exact(exact)
    low, high = np.transpose([estimate.interval(confidence) for estimate in ordered])
    counts = [estimate.n for estimate in ordered]
    ax = get_or_create_axes(ax)
    if exact is not None:
        is_labeled = any(line.get_label() == "exact" for line in ax.lines)
        ax.axhline(exact, color="k", linestyle="--", lw=1, label=None if is_labeled else "exact")
    (line,) = ax.plot(counts, [estimate.value for estimate in ordered], ".-", label=label)
    ax.fill_between(counts, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    _mark_unbounded(ax, ordered, line.get_color())
    return _style_axes(ax, f"estimate, with {100 * confidence:g}% interval")


def error(
    estimates: Iterable[Estimate],
    exact: float | None = None,
    *,
    ax: Axes | None = None,
    label: str | None = None,
) -> Axes:
    """Draw the standard error against the number of samples n, on log scales, as a line.

    The legend gives the power of n that fits it: -0.5 for plain Monte Carlo. A dotted
    vertical line marks each estimate whose error is unbounded.

    Args:
        estimates: Two or more of one integral, each with a single value, in any order.
        exact: The exact value. Dots then show the actual errors, |value - exact|.
        ax: Plain 2D axes. Each call on them takes the next colour.
        label: The line's name in the legend.
    """
    ordered = _validate_estimates(estimates)
    _validate_exact(exact)
    counts, values, errors = np.array([(e.n, e.value, e.stderr) for e in ordered], float).T
    is_valid = (errors > 0) & (errors < np.inf)
    if len(set(counts[is_valid])) > 1:
        exponent = np.polyfit(np.log(counts[is_valid]), np.log(errors[is_valid]), 1)[0]
        label = f"{label or 'standard error'}, $n^{{{exponent:.2f}}}$"
    ax = get_or_create_axes(ax)
    ax.set_yscale("log", nonpositive="mask")
    (line,) = ax.plot(counts, errors, label=label)
    _mark_unbounded(ax, ordered, line.get_color())
    if exact is None:
        return _style_axes(ax, "standard error")
    ax.plot(counts, abs(values - exact), ".", color=line.get_color(), alpha=0.6)
    return _style_axes(ax, "standard error (line), actual error (dots)")
