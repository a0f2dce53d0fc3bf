"""A binary bounding volume hierarchy, built top-down by the binned surface area heuristic (SAH).

All nodes of one depth are split together, so the number of NumPy calls grows with the depth only.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.util.arrays import Floats, Indices

MAX_DEPTH = 40
_MAX_BIN_COUNT = 32
_MIN_COST = 1e-30

#: Axis-aligned boxes along the last axes. Rows 0 to 2 are the lower corner and rows 3 to 5 the
#: negated upper corner, so that the union of boxes is their minimum.
type _Boxes = NDArray[np.float32]


class BinaryTree(NamedTuple):
    """A hierarchy of axis-aligned boxes. Nodes are in breadth-first order, from the root at 0.

    Attributes:
        lower, upper: Shape (nodes, 3): the exact bounds of each node's faces.
        children: Shape (nodes, 2): two consecutive node indices, or -1 twice for a leaf.
        face_start, face_count: Shape (nodes,). The faces below any node, leaf or not, are
            `face_order[face_start : face_start + face_count]`.
        face_order: The face indices, sorted by leaf.
        level_start: The nodes of depth d are `level_start[d] : level_start[d + 1]`.
    """

    lower: Floats
    upper: Floats
    children: Indices
    face_start: Indices
    face_count: Indices
    face_order: Indices
    level_start: Indices

    @property
    def depth(self) -> int:
        """The number of edges from the root to the deepest leaf: at most `MAX_DEPTH`."""
        return len(self.level_start) - 2


def build_tree(lower: Floats, upper: Floats, max_leaf_size: int = 4) -> BinaryTree:
    """Return a tree over the boxes of n faces, whose corners have shape (n, 3) and lie in [-1, 1].

    A node is a leaf if and only if it has at most `max_leaf_size` faces.
    """
    face_order = np.arange(len(lower))
    starts, counts = [np.zeros(1, np.intp)], [np.array([len(lower)])]
    # The faces of the nodes that are being split, sorted by node.
    faces = face_order.copy()
    exact_boxes = np.ascontiguousarray(np.concatenate([lower.T, -upper.T]))
    boxes = exact_boxes.astype(np.float32)
    while (is_inner := counts[-1] > max_leaf_size).any():
        start, count = starts[-1][is_inner], counts[-1][is_inner]
        is_right, left_count = _find_sah_splits(boxes, count)
        # A child of m faces needs up to log2(m) more levels, if all further splits are medians.
        max_child_size = max_leaf_size << (MAX_DEPTH - len(counts))
        larger_count = np.maximum(left_count, count - left_count)
        use_median = (larger_count == count) | (larger_count > max_child_size)
        if use_median.any():
            selected = np.flatnonzero(np.repeat(use_median, count))
            rescaled = _rescale_boxes(exact_boxes.take(faces[selected], axis=1), count[use_median])
            boxes[:, selected] = rescaled
            is_right[selected] = _find_median_splits(rescaled, count[use_median])
            left_count[use_median] = count[use_median] // 2
        starts.append(np.stack([start, start + left_count], axis=1).ravel())
        counts.append(np.stack([left_count, count - left_count], axis=1).ravel())
        order = _partition_faces(is_right, counts[-1])
        is_leaf = counts[-1] <= max_leaf_size
        if is_leaf.any():
            in_leaf = np.repeat(is_leaf, counts[-1])
            leaf_slots = _concatenate_ranges(starts[-1][is_leaf], counts[-1][is_leaf])
            face_order[leaf_slots] = faces[order[in_leaf]]
            order = order[~in_leaf]
        faces, boxes = faces.take(order), boxes.take(order, axis=1)

    face_start, face_count = np.concatenate(starts), np.concatenate(counts)
    children = np.full((len(face_count), 2), -1)
    children[face_count > max_leaf_size] = np.arange(1, len(face_count)).reshape(-1, 2)
    level_start = np.cumsum([0, *map(len, counts)])
    empty = np.empty((len(face_count), 3))
    tree = BinaryTree(
        empty, empty.copy(), children, face_start, face_count, face_order, level_start
    )
    _fill_bounds(tree, tree.lower, lower, np.minimum)
    _fill_bounds(tree, tree.upper, upper, np.maximum)
    return tree


def _get_offsets(counts: Indices) -> Indices:
    return np.cumsum(counts) - counts


def _concatenate_ranges(starts: Indices, counts: Indices) -> Indices:
    return np.repeat(starts - _get_offsets(counts), counts) + np.arange(counts.sum())


def _partition_faces(is_right: NDArray[np.bool_], child_counts: Indices) -> Indices:
    """Return the stable permutation that puts each node's left faces before its right faces."""
    is_right_slot = np.repeat(np.tile([False, True], len(child_counts) // 2), child_counts)
    order = np.empty(len(is_right), np.intp)
    order[is_right_slot] = np.flatnonzero(is_right)
    order[~is_right_slot] = np.flatnonzero(~is_right)
    return order


def _generate_split_coordinates(boxes: _Boxes) -> Iterator[NDArray[np.float32]]:
    """Yield each axis of the centroids, and then the boxes' sizes.

    CAD meshes mix large faces with fine detail. Splits by position alone would leave a large face
    in many nodes, and each of them would be as large as that face.
    """
    for axis in range(3):
        yield boxes[axis] - boxes[axis + 3]
    yield (boxes[0] + boxes[3]) + (boxes[1] + boxes[4]) + (boxes[2] + boxes[5])


def _find_sah_splits(boxes: _Boxes, counts: Indices) -> tuple[NDArray[np.bool_], Indices]:
    """Return whether each face goes to the right child, and each node's count of left faces.

    A node gets an empty child if its boxes coincide in float32, or their areas underflow.
    """
    node_count = len(counts)
    bin_count = int(np.clip(boxes.shape[1] // node_count // 2, 4, _MAX_BIN_COUNT))
    nodes, offsets = np.arange(node_count), _get_offsets(counts)
    face_nodes = np.repeat(nodes, counts)
    is_right = np.zeros(boxes.shape[1], bool)
    best_cost, left_count = np.full(node_count, np.inf, np.float32), counts.copy()
    for coordinates in _generate_split_coordinates(boxes):
        coordinates -= np.repeat(np.minimum.reduceat(coordinates, offsets), counts)
        extent = np.maximum(np.maximum.reduceat(coordinates, offsets), 1e-30)
        coordinates *= np.repeat(0.999 * bin_count / extent, counts)
        bins = coordinates.astype(np.uint8)
        keys = bins * np.intp(node_count) + face_nodes
        bin_boxes = np.full((6, bin_count, node_count), 2, np.float32)
        for row, values in zip(bin_boxes.reshape(6, -1), boxes, strict=True):
            np.minimum.at(row, keys, values)
        bin_sizes = np.bincount(keys, minlength=bin_count * node_count).reshape(bin_count, -1)
        left_sizes = np.cumsum(bin_sizes[:-1], axis=0)
        costs = _sweep_areas(bin_boxes[:, :-1]) * left_sizes.astype(np.float32)
        costs += _sweep_areas(bin_boxes[:, :0:-1])[::-1] * (counts - left_sizes).astype(np.float32)
        costs[left_sizes == counts] = np.inf
        last_left_bin = costs.argmin(axis=0)
        cost = costs[last_left_bin, nodes]
        is_better = cost < best_cost
        best_cost = np.minimum(cost, best_cost)
        left_count = np.where(is_better, left_sizes[last_left_bin, nodes], left_count)
        is_right_on_axis = bins > np.repeat(last_left_bin.astype(np.uint8), counts)
        np.copyto(is_right, is_right_on_axis, where=np.repeat(is_better, counts))
    return is_right, np.where(best_cost > _MIN_COST, left_count, counts)


def _sweep_areas(bin_boxes: _Boxes) -> NDArray[np.float32]:
    """Return half the surface area of the union of the first 1, 2, ... bins of each node."""
    areas = np.empty(bin_boxes.shape[1:], np.float32)
    union = bin_boxes[:, 0].copy()
    for index in range(len(areas)):
        np.minimum(union, bin_boxes[:, index], out=union)
        x, y, z = union[:3] + union[3:]
        areas[index] = x * (y + z) + y * z
    return areas


def _rescale_boxes(exact_boxes: Floats, counts: Indices) -> _Boxes:
    """Return each node's boxes moved and scaled into [0, 1], so that float32 resolves them."""
    bounds = np.minimum.reduceat(exact_boxes, _get_offsets(counts), axis=1)
    size = np.maximum(-(bounds[:3] + bounds[3:]).min(axis=0), 1e-300)
    exact_boxes -= np.repeat(np.concatenate([bounds[:3], -bounds[:3]]), counts, axis=1)
    exact_boxes /= np.repeat(size, counts)
    return exact_boxes.astype(np.float32)


def _find_median_splits(boxes: _Boxes, counts: Indices) -> NDArray[np.bool_]:
    """Return whether each rescaled box is in the upper half of its node, on the longest axis."""
    offsets, indices = _get_offsets(counts), np.arange(boxes.shape[1])
    axes = np.repeat(np.minimum.reduceat(boxes[3:], offsets, axis=1).argmin(axis=0), counts)
    centroids = (boxes[:3] - boxes[3:])[axes, indices]
    # Non-negative floats have the order of their bits.
    order = np.argsort(
        np.repeat(offsets << 32, counts) | abs(centroids).view(np.uint32), kind="stable"
    )
    is_right = np.empty(len(centroids), bool)
    is_right[order] = indices >= np.repeat(offsets + counts // 2, counts)
    return is_right


def _fill_bounds(tree: BinaryTree, bounds: Floats, corners: Floats, combine: np.ufunc) -> None:
    """Write the `combine` of each node's `corners` to `bounds`, from the leaves to the root."""
    leaves = np.flatnonzero(tree.children[:, 0] < 0)
    leaves = leaves[np.argsort(tree.face_start[leaves])]
    bounds[leaves] = combine.reduceat(corners[tree.face_order], tree.face_start[leaves])
    for depth in reversed(range(tree.depth)):
        start, stop, child_stop = tree.level_start[depth : depth + 3]
        inner = start + np.flatnonzero(tree.children[start:stop, 0] >= 0)
        bounds[inner] = combine(bounds[stop:child_stop:2], bounds[stop + 1 : child_stop : 2])
