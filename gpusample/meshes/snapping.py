"""Moving a point that lies on a face, up to rounding, into that face's interior."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.ops import Value
from gpusample.compiler.packs import (
    PACK_SIZE,
    count_pack_rows,
    load_pack,
    unpack_elements,
)
from gpusample.geometry.vectors import Vec3
from gpusample.meshes.surface import Surface
from gpusample.meshes.tolerances import get_tolerances
from gpusample.util.arrays import Indices

RECORD_LENGTH = 16
_CHUNK_SIZE = 2**14  # faces whose temporary arrays fit in the processor's cache
_MAX_SLOPE = 1e12


class FaceRecord(NamedTuple):
    """A face in its own frame, where its vertices are (0, 0), (length, 0) and (apex, height).

    The base is the longest edge, and `apex` is at most half of it. All fields are floats.

    Attributes:
        face: The index that hits on this face report.
        corner, tangent: The frame's origin and first axis.
        bitangent_sign: ±1, so that the second axis is this times normal × tangent.
        left_slope, right_slope: The absolute slopes of the other two edges.
    """

    normal: Vec3
    face: Value
    corner: Vec3
    length: Value
    tangent: Vec3
    bitangent_sign: Value
    apex: Value
    height: Value
    left_slope: Value
    right_slope: Value


def _compute_records(surface: Surface, faces: Indices) -> list[NDArray[Any]]:
    """Return the `RECORD_LENGTH` components of the records of `faces`."""
    corners = surface.vertices.take(surface.faces[faces].T, axis=0)
    opposite_edges = np.roll(corners, 1, axis=0) - np.roll(corners, -1, axis=0)
    shortest, middle, longest = np.argsort(np.vecdot(opposite_edges, opposite_edges), axis=0)
    indices = np.arange(len(faces))
    corner = corners[middle, indices]
    base, side = corners[shortest, indices] - corner, corners[longest, indices] - corner
    length = np.sqrt(np.vecdot(base, base))
    tangent = base / length[:, None]
    apex = np.maximum(np.vecdot(side, tangent), 0)
    height = 2 * surface.areas[faces] / length
    sign = np.where((middle + 1) % 3 == shortest, 1.0, -1.0)
    slopes = np.minimum(height / apex, _MAX_SLOPE), height / (length - apex)
    normal = surface.normals[faces]
    return [*normal.T, faces, *corner.T, length, *tangent.T, sign, apex, height, *slopes]


@np.errstate(all="ignore")
def fill_records(records: NDArray[Any], surface: Surface, proxies: Indices) -> None:
    """Write face i's record to row i + 1. Row 0, and a face without an area, get NaN."""
    for start in range(0, len(proxies), _CHUNK_SIZE):
        faces = proxies[start : start + _CHUNK_SIZE]
        records[1 + start :][: len(faces)] = np.array(_compute_records(surface, faces)).T
    records[np.append(True, surface.areas[proxies] == 0)] = np.nan


def load_record(table: LookupTable, row: Value, dtype: np.dtype[Any]) -> FaceRecord:
    """Return the record in the uint32 `row`, which is a face's index plus 1."""
    pack_rows = count_pack_rows(dtype)
    first = row * (RECORD_LENGTH // PACK_SIZE * pack_rows)
    a, b, c, d = (unpack_elements(load_pack(table, first + i * pack_rows, dtype)) for i in range(4))
    return FaceRecord(Vec3.of(*a[:3]), a[3], Vec3.of(*b[:3]), b[3], Vec3.of(*c[:3]), c[3], *d)


def compute_tip_fraction(record: FaceRecord) -> Value:
    """Return the fraction of the base that `snap_point` avoids, at the face's two sharp tips.

    It is as small as rounding allows, since a point at the tip of a long face moves far.
    """
    lift, margin = get_tolerances(record.height.dtype)
    min_width = np.fmin(np.fmax(record.height * (1 / 64), 4 * lift), 2 * margin)
    return np.fmin(min_width / record.height, 0.5)


def snap_point(record: FaceRecord, point: Vec3) -> Vec3:
    """Return a point on the face near `point`, which is the margin from its edges if that fits."""
    length, apex, tangent = record.length, record.apex, record.tangent
    bitangent = record.normal.cross(tangent) * record.bitangent_sign
    margin = np.fmin(length * (1 / 16), get_tolerances(length.dtype).margin)
    tip_fraction, offset = compute_tip_fraction(record), point - record.corner
    v = np.fmin(np.fmax(offset.dot(bitangent), 0), record.height)
    # Next to a steep left edge, the point moves along the base, and otherwise across it.
    min_u = np.fmax(tip_fraction * apex, 2.5 * margin) + v / np.fmax(record.left_slope, 1)
    max_u = length - np.fmax(tip_fraction * (length - apex), 2.5 * margin)
    u = np.fmin(np.fmax(offset.dot(tangent), min_u), max_u)
    width = np.fmin(u * record.left_slope, (length - u) * record.right_slope)
    margin = np.fmin(margin, 0.5 * width)
    v = np.fmin(np.fmax(v, margin), width - margin)
    snapped: Vec3 = record.corner + (tangent * u + bitangent * v)
    return snapped
