"""Faces that are thinner than rounding, such as the collinear ones that close T-junctions.

Without them a closed mesh has cracks, but their normals are noise, and no origin fits inside them.
So they stay in the tree, and a hit on one is reported on an adjacent face: its proxy.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.meshes.surface import Surface, compute_areas_and_normals
from gpusample.util.arrays import Floats, Indices

_MAX_PROXY_HOPS, _MAX_JUNCTION_DEPTH = 32, 8
#: A proxy across a shorter edge, relative to the longest, would be far from most of the sliver.
_MIN_EDGE_RATIO = 0.4
#: A vertex that is nearer to an end of the opposite edge belongs to a needle, not to a T-junction.
_MIN_JUNCTION_FRACTION = 1e-4
_FLOAT32_EPSILON = 2.0**-23


class Proxies(NamedTuple):
    """Arrays with an entry for each face.

    Attributes:
        faces: The face that is reported in its place, which is usually itself.
        is_flipped: Whether its winding is inconsistent with that face's.
    """

    faces: Indices
    is_flipped: NDArray[np.bool_]


def _compute_edge_lengths(surface: Surface, faces: Indices) -> Floats:
    """Return shape (faces, 3). Edge i leads from vertex i to vertex i + 1."""
    corners = surface.vertices[surface.faces[faces]]
    lengths: Floats = np.linalg.norm(np.roll(corners, -1, axis=1) - corners, axis=2)
    return lengths


def _find_slivers(surface: Surface, min_height: float) -> Indices:
    is_small = surface.areas < 2 * min_height  # Edges are shorter than 4.
    faces = np.flatnonzero(surface.is_distinct & is_small)
    lengths = _compute_edge_lengths(surface, faces)
    is_thin = 2 * surface.areas[faces] < min_height * lengths.max(axis=1)
    slivers: Indices = faces[is_thin & (lengths.min(axis=1) > 0)]
    return slivers


def _project_apexes(vertices: Floats, corners: Indices) -> tuple[Floats, Floats]:
    """Return where each third corner projects on the edge of the first two, and its shift to it."""
    start, end, apex = vertices[corners.T]
    fractions = np.vecdot(apex - start, end - start) / np.vecdot(end - start, end - start)
    return fractions, fractions[:, None] * (end - start) - (apex - start)


def straighten_junctions(surface: Surface) -> Surface:
    """Move each vertex of a T-junction back onto the edge from which float32 rounded it away.

    An STL file holds float32. To float64 rays its slivers would be real faces, which may fold
    through their neighbours.
    """
    world = surface.vertices * surface.scale + surface.center
    with np.errstate(over="ignore"):
        if (world.astype(np.float32) != world).any():
            return surface
    rounding = abs(world) * (_FLOAT32_EPSILON / surface.scale)
    slivers = _find_slivers(surface, 2 * rounding.max())
    longest = _compute_edge_lengths(surface, slivers).argmax(axis=1, keepdims=True)
    corners = np.take_along_axis(surface.faces[slivers], (longest + np.arange(3)) % 3, axis=1)
    fractions, shifts = _project_apexes(surface.vertices, corners)
    is_rounded = np.vecdot(shifts, shifts) <= np.vecdot(abs(shifts), rounding[corners].max(axis=1))
    corners = corners[is_rounded & (np.minimum(fractions, 1 - fractions) > _MIN_JUNCTION_FRACTION)]
    if not len(corners):
        return surface
    vertices = surface.vertices.copy()
    for _ in range(_MAX_JUNCTION_DEPTH):  # An edge may end at another junction.
        vertices[corners[:, 2]] += _project_apexes(vertices, corners)[1]
    areas, normals = compute_areas_and_normals(vertices, surface.faces)
    areas = areas[surface.first_duplicate]
    return (
        surface._replace(vertices=vertices, areas=areas, normals=normals)
        if areas.any()
        else surface
    )


def find_proxies(surface: Surface, min_height: float) -> Proxies:
    """A sliver takes the proxy of the neighbour across its longest edge that has one."""
    proxies = Proxies(surface.first_duplicate.copy(), np.zeros(len(surface.faces), bool))
    slivers = _find_slivers(surface, min_height)
    if not slivers.size:
        return proxies
    is_touched = np.zeros(len(surface.vertices), bool)
    is_touched[surface.faces[slivers]] = True
    resolved = np.setdiff1d(surface.active_faces, slivers, assume_unique=True)
    resolved = resolved[is_touched[surface.faces[resolved]].any(axis=1)]
    for _ in range(_MAX_PROXY_HOPS):
        if not (resolved.size and slivers.size):
            break
        resolved_keys, resolved_ascends = surface.encode_edges(resolved)
        unique_keys, first_edges = np.unique(resolved_keys, return_index=True)
        keys, ascends = surface.encode_edges(slivers)
        matches = np.minimum(np.searchsorted(unique_keys, keys), len(unique_keys) - 1)
        lengths = _compute_edge_lengths(surface, slivers)
        shared_lengths = np.where(unique_keys[matches] == keys, lengths, 0)
        # Only a neighbour across the longest edge spans the whole sliver, so those come first.
        ratios = shared_lengths.max(axis=1) / lengths.max(axis=1)
        if not (has_proxy := ratios >= (1 if ratios.max() == 1 else _MIN_EDGE_RATIO)).any():
            break
        shared = np.flatnonzero(has_proxy), shared_lengths[has_proxy].argmax(axis=1)
        edges = first_edges[matches[shared]]
        neighbours, matched = resolved[edges // 3], slivers[has_proxy]
        is_inconsistent = ascends[shared] == resolved_ascends.ravel()[edges]
        proxies.faces[matched] = proxies.faces[neighbours]
        proxies.is_flipped[matched] = proxies.is_flipped[neighbours] ^ is_inconsistent
        resolved, slivers = np.append(resolved, matched), slivers[~has_proxy]
    return proxies._replace(faces=proxies.faces[surface.first_duplicate])
