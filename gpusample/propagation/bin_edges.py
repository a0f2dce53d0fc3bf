"""The edges that still apply after indexing or summing. They belong to an array's last axes."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

type AxisEdges = NDArray[np.float64]
type Edges = AxisEdges | tuple[AxisEdges, ...] | None


def list_axes(edges: Edges) -> list[AxisEdges]:
    return [] if edges is None else list(edges) if isinstance(edges, tuple) else [edges]


def _join_axes(axes: Sequence[AxisEdges]) -> Edges:
    return axes[0] if len(axes) == 1 else tuple(axes) or None


def _count_indexed_axes(item: object) -> int:
    if item is None or item is Ellipsis:
        return 0
    array = np.asarray(item)
    return array.ndim if array.dtype == np.bool_ else 1


def select_edges(edges: Edges, ndim: int, index: object) -> tuple[Edges, tuple[object, ...] | None]:
    """Return the edges of `array[index]`, and the batch's index if it selects every bin."""
    if not (axes := list_axes(edges)):
        return None, None
    items = list(index) if isinstance(index, tuple) else [index]
    position = next((i for i, x in enumerate(items) if x is Ellipsis), len(items))
    items[position : position + 1] = [slice(None)] * (ndim - sum(map(_count_indexed_axes, items)))
    batch_index, bin_index = tuple(items[: -len(axes)]), items[-len(axes) :]
    selected, has_every_bin = [], True
    for axis, item in zip(axes, bin_index, strict=True):
        if isinstance(item, slice) and item.step in (None, 1):
            bins = range(len(axis) - 1)[item]
            selected.append(axis[bins.start : bins.start + len(bins) + 1])
            has_every_bin &= len(bins) == len(axis) - 1
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            has_every_bin = False
        else:
            return None, None
    return _join_axes(selected), batch_index if has_every_bin else None


def remove_axes(edges: Edges, ndim: int, removed: Collection[int]) -> Edges:
    axes = list_axes(edges)
    return _join_axes([x for i, x in enumerate(axes, ndim - len(axes)) if i not in removed])


def find_common_edges(candidates: Sequence[Edges], shape: tuple[int, ...]) -> Edges:
    """Return the edges of the operands whose bins are the last axes of `shape`, if they agree."""
    matching = [
        axes
        for axes in map(list_axes, candidates)
        if axes and tuple(len(x) - 1 for x in axes) == shape[-len(axes) :]
    ]
    longest = max(matching, key=len, default=[])
    pairs = (pair for axes in matching for pair in zip(axes[::-1], longest[::-1], strict=False))
    return _join_axes(longest) if all(np.array_equal(*pair) for pair in pairs) else None
