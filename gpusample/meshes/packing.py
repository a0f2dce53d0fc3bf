"""A mesh as kernels read it: a tree with four children for each node, and the faces' records.

The tree is one table of cache lines. A reference is the index of a node's or a leaf's first line.

- A node is 2 lines: float32 packs of its children's lower x, upper x, lower y, ... upper z, then
  a pack of their references, with the unused high bits set. An unused child has an empty box.
  The root has the reference 0.
- A leaf is up to 4 faces: a pack of their indices times 2, then packs of the x of their first,
  second and third vertices, then y and z. An unused face has NaN vertices.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.packs import PACK_SIZE, WORD_DTYPE
from gpusample.meshes.bvh import BinaryTree, build_tree
from gpusample.meshes.slivers import Proxies, find_proxies, straighten_junctions
from gpusample.meshes.snapping import RECORD_LENGTH, fill_records
from gpusample.meshes.splitting import build_face_boxes, compute_half_area
from gpusample.meshes.surface import Surface
from gpusample.meshes.tolerances import BOX_PADDING, get_tolerances
from gpusample.util.arrays import Floats, Indices
from gpusample.util.host_memory import CACHE_LINE_BYTES, allocate_aligned_zeros

_LINE_WORDS = CACHE_LINE_BYTES // WORD_DTYPE.itemsize
_NODE_LINES = 2
_CHUNK_SIZE = 2**12  # leaves whose temporary arrays fit in the processor's cache


@dataclass(frozen=True, eq=False)
class PackedMesh:
    """The tables for one precision, in local coordinates: (world - center) / scale.

    Attributes:
        first_leaf: The lowest reference of a leaf. Nodes have lower ones.
        reference_mask: The low bits, which can hold any reference and are not one themselves.
    """

    dtype: np.dtype[Any]
    center: Floats
    scale: float
    face_count: int
    tree: LookupTable
    records: LookupTable
    first_leaf: int
    reference_mask: int


def count_leaf_lines(dtype: np.dtype[Any]) -> int:
    return math.ceil(PACK_SIZE * (WORD_DTYPE.itemsize + 9 * dtype.itemsize) / CACHE_LINE_BYTES)


def _allocate_lines(line_count: int) -> NDArray[np.uint32]:
    """Return zeroed words that start at a cache line."""
    return allocate_aligned_zeros(line_count * CACHE_LINE_BYTES, np.uint32)


def _build_binary_tree(surface: Surface, proxies: Proxies) -> BinaryTree:
    """Return a tree with the user's face indices. A face may be in several leaves."""
    is_used = surface.is_distinct & (surface.areas[proxies.faces] > 0)
    boxes = build_face_boxes(surface, np.flatnonzero(is_used))
    tree = build_tree(boxes.lower, boxes.upper, PACK_SIZE)
    return tree._replace(face_order=boxes.faces[tree.face_order])


def _collapse_tree(tree: BinaryTree) -> tuple[Indices, Indices]:
    """Return the binary nodes that become wide nodes, and their children (nodes, 4), or -1.

    A node twice replaces its inner child of the largest surface area by that child's children.
    """
    is_inner = np.append(tree.children[:, 0] >= 0, False)  # The last entry serves index -1.
    priorities = np.where(is_inner, np.append(compute_half_area(tree.upper - tree.lower), 0), -1)
    levels, level_children = [np.zeros(1, np.intp)], []
    while (parents := levels[-1]).size:
        children = np.full((len(parents), PACK_SIZE), -1)
        children[:, 0] = parents
        for free_index in range(1, PACK_SIZE):
            largest_indices = priorities[children].argmax(axis=1)
            largest = children[np.arange(len(parents)), largest_indices]
            rows = np.flatnonzero(is_inner[largest])
            left, right = tree.children[largest[rows]].T
            children[rows, largest_indices[rows]], children[rows, free_index] = left, right
        level_children.append(children)
        levels.append(children[is_inner[children]])
    return np.concatenate(levels), np.concatenate(level_children)


def _fill_nodes(
    words: NDArray[np.uint32], tree: BinaryTree, children: Indices, references: Indices
) -> None:
    packs = words.reshape(len(children), -1, PACK_SIZE)
    for side, (bounds, sign) in enumerate(((tree.lower, -1), (tree.upper, 1))):
        padded = np.vstack([bounds + sign * BOX_PADDING, np.full(3, -sign * np.inf)])
        packs.view(np.float32)[:, side:6:2] = padded.take(children, axis=0).swapaxes(1, 2)
    packs[:, 6] = references[children]


def _fill_leaves(
    words: NDArray[np.uint32],
    dtype: np.dtype[Any],
    surface: Surface,
    proxies: Proxies,
    faces: Indices,
) -> None:
    """`faces` has shape (leaves, 4), with -1 for an unused face."""
    corners = surface.faces.take(faces, axis=0)
    is_flipped = proxies.is_flipped[faces]
    corners[is_flipped] = corners[is_flipped][:, ::-1]
    coordinates = surface.vertices.take(corners, axis=0)
    coordinates[faces < 0] = np.nan
    coordinates = coordinates.transpose(0, 3, 2, 1)
    words[:, :PACK_SIZE] = 2 * proxies.faces[faces]
    words[:, PACK_SIZE:].view(dtype)[:, : 9 * PACK_SIZE] = coordinates.reshape(len(faces), -1)


def _pack_tree(
    surface: Surface, proxies: Proxies, dtype: np.dtype[Any]
) -> tuple[NDArray[np.uint32], int, int]:
    """Return the table, `first_leaf` and `reference_mask`."""
    tree = _build_binary_tree(surface, proxies)
    nodes, children = _collapse_tree(tree)
    leaves = np.flatnonzero(tree.children[:, 0] < 0)
    leaves = leaves[np.argsort(tree.face_start[leaves])]
    first_leaf, leaf_lines = _NODE_LINES * len(nodes), count_leaf_lines(dtype)
    references = np.zeros(len(tree.children), np.intp)
    references[nodes] = _NODE_LINES * np.arange(len(nodes))
    references[leaves] = first_leaf + leaf_lines * np.arange(len(leaves))

    words = _allocate_lines(first_leaf + leaf_lines * len(leaves))
    reference_mask = 2 ** (len(words) // _LINE_WORDS).bit_length() - 1
    _fill_nodes(words[: first_leaf * _LINE_WORDS], tree, children, references | ~reference_mask)
    offsets = np.arange(PACK_SIZE)
    faces = tree.face_order.take(tree.face_start[leaves, None] + offsets, mode="clip")
    faces[offsets >= tree.face_count[leaves, None]] = -1
    leaf_words = words[first_leaf * _LINE_WORDS :].reshape(len(leaves), -1)
    for start in range(0, len(leaves), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        _fill_leaves(leaf_words[chunk], dtype, surface, proxies, faces[chunk])
    return words, first_leaf, reference_mask


def pack_mesh(surface: Surface, dtype: np.dtype[Any]) -> PackedMesh:
    """Build the tables for rays of `dtype`."""
    face_count = len(surface.faces)
    if dtype == np.float64:
        surface = straighten_junctions(surface)
    proxies = find_proxies(surface, get_tolerances(dtype).min_height)
    tree, first_leaf, reference_mask = _pack_tree(surface, proxies, dtype)
    records = _allocate_lines((face_count + 1) * RECORD_LENGTH * dtype.itemsize // CACHE_LINE_BYTES)
    fill_records(records.view(dtype).reshape(-1, RECORD_LENGTH), surface, proxies.faces)
    return PackedMesh(
        dtype,
        surface.center,
        surface.scale,
        face_count,
        LookupTable(tree, WORD_DTYPE),
        LookupTable(records, WORD_DTYPE),
        first_leaf,
        reference_mask,
    )
