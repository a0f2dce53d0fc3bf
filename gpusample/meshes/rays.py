"""The formula of `Mesh.intersect`: from a ray in world coordinates to its hit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpusample.compiler.dtypes import IR_DTYPES
from gpusample.compiler.ir import Graph, Stage
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Tracer, as_tracer, make_constant
from gpusample.geometry.vectors import Vec3, select_vector
from gpusample.meshes.packing import PackedMesh
from gpusample.meshes.snapping import compute_tip_fraction, load_record, snap_point
from gpusample.meshes.tolerances import get_tolerances
from gpusample.meshes.traversal import MAX_DISTANCE, MISS, find_nearest_hit

#: A distant origin advances to this distance before the point nearest to the mesh's center.
_APPROACH_DISTANCE = 2.0
#: The mesh has a radius of at most √3, so a ray that then starts farther away misses.
_MAX_SQUARED_RADIUS = 7.5
#: An origin counts as on its face within this local distance, plus its own float32 rounding.
_SNAP_DISTANCE, _SNAP_ROUNDING = 2.0**-8, 2.0**-21
#: Undoing the shift of an origin changes a distance by at most this many times that shift.
_MAX_CORRECTION_RATIO = 64


class RawHit(NamedTuple):
    """A hit as floats, which are all NaN for an invalid ray. `side` is 1 for the front, else 0."""

    distance: Value
    face: Value
    side: Value
    point: Vec3
    normal: Vec3

    def flatten(self) -> list[Value]:
        return [self.distance, self.face, self.side, *self.point, *self.normal]


class _LocalFrame:
    """Converts to and from a mesh's coordinates and precision, in `graph` or else on arrays."""

    def __init__(self, mesh: PackedMesh, graph: Graph | None) -> None:
        self._mesh, self._graph = mesh, graph
        # In float32, the center is a sum of two numbers, so that subtracting it is accurate.
        high = mesh.center.astype(mesh.dtype)
        self._center_high = [self.convert_value(x) for x in high]
        self._center_low = [self.convert_value(x) for x in (mesh.center - high) / mesh.scale]
        self.scale = self.convert_value(mesh.scale)
        self.inverse_scale = self.convert_value(1 / mesh.scale)

    def capture_value(self, value: Value) -> Value:
        """Return a float. In a trace a constant becomes a parameter, so meshes share a kernel."""
        if self._graph is None:
            return np.asarray(value)
        with self._graph.capture_constants():
            tracer = as_tracer(self._graph, value if isinstance(value, Tracer) else float(value))
        return tracer if tracer.ir_dtype.is_float else tracer.astype(np.float64)

    def convert_value(self, value: Value, dtype: np.dtype[Any] | None = None) -> Value:
        """Return `value` as `dtype`, by default the mesh's. A kernel computes on the result."""
        value, dtype = self.capture_value(value), dtype or self._mesh.dtype
        if self._graph is None:
            return value.astype(dtype, copy=False)
        node_id = value.cast(IR_DTYPES[dtype]).node_id
        return Tracer(self._graph, self._graph.nodes[node_id], Stage.SAMPLE)

    def convert_to_local(self, point: Sequence[Value]) -> Vec3:
        components = []
        for axis, x in enumerate(map(self.capture_value, point)):
            if x.dtype == np.float32 == self._mesh.dtype:
                local = (x - self._center_high[axis]) * self.inverse_scale - self._center_low[axis]
            else:
                center, scale = map(self.capture_value, (self._mesh.center[axis], self._mesh.scale))
                local = (x.astype(np.float64) - center) / scale
            components.append(self.convert_value(local))
        return Vec3.of(*components)

    def convert_to_world(self, point: Vec3) -> Vec3:
        world: Vec3 = (point + Vec3.of(*self._center_low)) * self.scale
        return Vec3.of(*(x + high for x, high in zip(world, self._center_high, strict=True)))

    def normalize_direction(self, direction: Sequence[Value]) -> Vec3:
        """Return a unit vector, which is NaN if `direction` is zero or not finite."""
        unit = Vec3.of(*map(self.capture_value, direction)).normalized()
        return Vec3.of(*map(self.convert_value, unit))


def _leave_face(
    mesh: PackedMesh, frame: _LocalFrame, origin: Vec3, direction: Vec3, row: Value
) -> tuple[Vec3, Value]:
    """Return the origin just off the face in record `row`, and the id that excludes that face.

    It lies above the face's interior, on the side to which the ray leaves. An origin that is not
    on the face does not move.
    """
    record = load_record(mesh.records, row, mesh.dtype)
    snapped = snap_point(record, origin)
    rounding = _SNAP_ROUNDING * float(abs(mesh.center).max()) / mesh.scale
    max_offset = frame.convert_value(_SNAP_DISTANCE + rounding)
    max_offset = max_offset + compute_tip_fraction(record) * record.length
    offset = snapped - origin
    lift = np.copysign(get_tolerances(mesh.dtype).lift, direction.dot(record.normal))
    is_on_face = offset.dot(offset) <= max_offset * max_offset  # False for a record of NaN.
    excluded_id = np.where(record.face >= 0, 2 * np.fmax(record.face, 0).astype(np.uint32), MISS)
    return select_vector(is_on_face, snapped + record.normal * lift, origin), excluded_id


def _correct_distance(distance: Value, shift: Vec3, direction: Vec3, normal: Vec3) -> Value:
    """Return the distance to a hit's plane from the origin as it was before it moved by `shift`.

    Otherwise every layer would seem thinner by the lift. The correction is clamped for a grazing
    hit, and for one that is so near that the plane may lie behind the unmoved origin.
    """
    max_correction = _MAX_CORRECTION_RATIO * shift.norm()
    min_correction = np.fmax(-max_correction, -0.5 * distance)
    correction = shift.dot(normal) / direction.dot(normal)
    return distance + np.fmin(np.fmax(correction, min_correction), max_correction)


def _search_mesh(
    mesh: PackedMesh,
    frame: _LocalFrame,
    is_valid: Value,
    ray: tuple[Vec3, Vec3],
    max_distance: Value,
    excluded_id: Value,
) -> tuple[Value, Value, Vec3]:
    """Return the hit's id, distance and point, for a ray in local coordinates."""
    origin, direction = ray
    # The tolerances assume coordinates of order 1. An origin on a face never advances.
    advance = np.fmax(-origin.dot(direction) - _APPROACH_DISTANCE, 0)
    origin = origin + direction * advance
    # The rounding error of a long advance can exceed the mesh's size, so a second one removes it.
    residual = np.where(advance > 0, -origin.dot(direction) - _APPROACH_DISTANCE, 0)
    origin, advance = origin + direction * residual, advance + residual
    limit = np.fmin(max_distance - advance, MAX_DISTANCE)
    is_active = is_valid & (limit > 0) & (origin.dot(origin) <= _MAX_SQUARED_RADIUS)
    first_leaf, reference_mask = (
        frame.convert_value(x, np.dtype(np.uint32)) for x in (mesh.first_leaf, mesh.reference_mask)
    )
    hit_id, distance, direction = find_nearest_hit(
        mesh, (first_leaf, reference_mask), is_active, origin, direction, limit, excluded_id
    )
    return hit_id, distance + advance, origin + direction * distance


def cast_ray(
    mesh: PackedMesh,
    graph: Graph | None,
    world_origin: Sequence[Value],
    world_direction: Sequence[Value],
    exclude: Value | None,
    max_distance: Value,
) -> RawHit:
    """Return the nearest hit. The values belong to `graph`, or if it is None, are NumPy's."""
    frame = _LocalFrame(mesh, graph)
    origin = frame.convert_to_local(world_origin)
    direction = frame.normalize_direction(world_direction)
    max_distance = frame.convert_value(max_distance) * frame.inverse_scale
    is_valid = np.isfinite(origin.dot(direction)) & (max_distance == max_distance)
    start, search_distance, excluded_id = origin, max_distance, MISS
    if exclude is not None:
        exclude, last_face = frame.convert_value(exclude), frame.convert_value(mesh.face_count - 1)
        face = np.fmin(np.fmax(np.floor(exclude), -1), last_face)
        is_valid = is_valid & (face == exclude)
        row = (face + 1).astype(np.uint32)
        start, excluded_id = _leave_face(mesh, frame, origin, direction, row)
        search_distance = max_distance + _MAX_CORRECTION_RATIO * (start - origin).norm()
    hit_id, distance, point = _search_mesh(
        mesh, frame, is_valid, (start, direction), search_distance, excluded_id
    )

    record = load_record(mesh.records, np.where(hit_id == MISS, 0, (hit_id >> 1) + 1), mesh.dtype)
    if exclude is not None:
        distance = _correct_distance(distance, start - origin, direction, record.normal)
    is_found, side = (hit_id != MISS) & (distance <= max_distance), (hit_id & 1).astype(mesh.dtype)
    nan_if_missed, nan_if_invalid = (
        np.where(x, make_constant(0, side), np.nan) for x in (is_found, is_valid)
    )
    return RawHit(
        np.where(is_found, distance * frame.scale, np.inf + nan_if_invalid),
        np.where(is_found, record.face, nan_if_invalid - 1),
        np.where(is_found, side, nan_if_invalid),
        frame.convert_to_world(point + nan_if_missed),
        record.normal * (2 * side - 1 + nan_if_missed),
    )
