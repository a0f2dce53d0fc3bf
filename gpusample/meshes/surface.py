"""The surface that a mesh's arrays describe: centred, welded, and without redundant faces."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.util.arrays import Floats, Indices

#: A face is degenerate if its height in local coordinates is within their float64 rounding.
_MIN_HEIGHT = 2.0**-51
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Surface(NamedTuple):
    """A mesh in local coordinates, (world - center) / scale, which lie in [-1, 1].

    Arrays with a row for each face are indexed by the user's face indices.

    Attributes:
        center: Shape (3,). It has few significant bits, so that most subtractions are exact.
        scale: A power of two.
        vertices: The distinct vertices that the faces use, in local coordinates.
        faces: Shape (faces, 3): indices into `vertices`, with the user's winding.
        areas: Each face's area in local coordinates, and 0 for a degenerate face.
        normals: The unit normal of each face's winding, and 0 for a degenerate face.
        first_duplicate: For each face, the lowest index of a face with the same three vertices.
        active_faces: The ascending indices of the faces that have an area and no lower duplicate.
    """

    center: Floats
    scale: float
    vertices: Floats
    faces: Indices
    areas: Floats
    normals: Floats
    first_duplicate: Indices
    active_faces: Indices

    @property
    def is_distinct(self) -> NDArray[np.bool_]:
        """For each face, whether it has no duplicate of lower index."""
        return np.equal(self.first_duplicate, np.arange(len(self.faces)))

    def encode_edges(self, faces: Indices) -> tuple[Indices, NDArray[np.bool_]]:
        """Return a key for each undirected edge of `faces`, and whether its vertices ascend."""
        start = self.faces[faces]
        end = np.roll(start, -1, axis=1)
        return np.minimum(start, end) * len(self.vertices) + np.maximum(start, end), start < end

    def is_closed(self) -> bool:
        """Return whether each edge belongs to at least two distinct faces."""
        has_three_vertices = (self.faces != np.roll(self.faces, 1, axis=1)).all(axis=1)
        faces = np.flatnonzero(self.is_distinct & has_three_vertices)
        edges = np.unique(self.encode_edges(faces)[0], return_inverse=True)[1].reshape(-1, 3)
        # Three collinear vertices can close a T-junction, so such a face counts unless it dangles.
        while (has_open_edge := (np.bincount(edges.ravel())[edges] == 1).any(axis=1)).any():
            if self.areas[faces[has_open_edge]].any():
                return False
            faces, edges = faces[~has_open_edge], edges[~has_open_edge]
        return True


def build_surface(vertices: Floats, faces: NDArray[np.int64]) -> Surface:
    """Return the surface of validated arrays. Raise ValueError if no face has an area."""
    is_used = np.zeros(len(vertices), bool)
    is_used[faces] = True
    local = vertices[is_used]
    center, scale = _choose_frame(local)
    local = (local - center) / scale + 0.0  # -0.0 + 0.0 is 0.0, so equal values have equal bits.
    first_vertex = _find_first_equal_rows(local)
    is_first = first_vertex == np.arange(len(local))
    local = local[is_first]
    welded_faces = (np.cumsum(is_first) - 1)[first_vertex][(np.cumsum(is_used) - 1)[faces]]
    areas, normals = compute_areas_and_normals(local, welded_faces)
    first_duplicate = _find_first_equal_rows(np.sort(welded_faces, axis=1))
    # Duplicates list their vertices in any order, and rounding must not tell them apart.
    areas = areas[first_duplicate]
    normals[areas == 0] = 0
    active_faces = np.flatnonzero((first_duplicate == np.arange(len(faces))) & (areas > 0))
    if not active_faces.size:
        raise ValueError(
            f"the mesh is empty: all of its {len(faces)} faces have zero area. It needs a triangle "
            "whose vertices are not collinear"
        )
    return Surface(
        center, scale, local, welded_faces, areas, normals, first_duplicate, active_faces
    )


def _ceil_power_of_two(value: float) -> float:
    mantissa, exponent = math.frexp(value)
    return value if mantissa == 0.5 else math.ldexp(1.0, exponent)


def _choose_frame(vertices: Floats) -> tuple[Floats, float]:
    lower, upper = np.array([(column.min(), column.max()) for column in vertices.T]).T
    step = _ceil_power_of_two((upper - lower).max()) / 16
    center = np.round((lower + upper) / (2 * step)) * step + 0.0
    return center, _ceil_power_of_two(float(np.maximum(upper - center, center - lower).max()))


def _find_first_equal_rows(rows: NDArray[Any]) -> Indices:
    """Return, for each row of three 64-bit values, the lowest index of a row with the same bits."""
    words = rows.view(np.uint64)
    hashes = np.zeros(len(words), np.uint64)
    for column in words.T:
        hashes ^= column
        for _ in range(2):
            hashes ^= hashes >> 32
            hashes *= _HASH_MULTIPLIER
    order = np.argsort(hashes)  # Several times as fast as sorting the rows.
    hashes = hashes[order]
    first = _find_group_minima(order, hashes[1:] != hashes[:-1])
    if (words.take(first, axis=0) == words).all():
        return first
    order = np.lexsort(words.T)  # Two distinct rows have the same hash.
    return _find_group_minima(order, np.diff(words[order], axis=0).any(axis=1))


def _find_group_minima(order: Indices, ends_group: NDArray[Any]) -> Indices:
    """Return the lowest index in each index's group. A group is a run of entries of `order`."""
    starts = np.flatnonzero(np.append(True, ends_group))
    first = np.empty_like(order)
    first[order] = np.repeat(np.minimum.reduceat(order, starts), np.diff(starts, append=len(order)))
    return first


def compute_areas_and_normals(vertices: Floats, faces: Indices) -> tuple[Floats, Floats]:
    a, b, c = (vertices.take(corner, axis=0) for corner in faces.T)
    magnitude = np.sqrt(np.maximum.reduce([np.vecdot(x, x) for x in (a, b, c)]))
    b -= a
    c -= a
    cross = np.cross(b, c)
    norm = np.sqrt(np.vecdot(cross, cross))
    length = np.sqrt(np.maximum(np.vecdot(b, b), np.vecdot(c, c)))
    areas = np.where(norm > _MIN_HEIGHT * magnitude * length, norm / 2, 0.0)
    return areas, cross / np.where(norm > 0, norm, 1.0)[:, None] + 0.0
