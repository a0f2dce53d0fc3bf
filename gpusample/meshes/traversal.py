"""The search of a packed tree for a ray's nearest hit, as a nested loop.

A child that the ray enters is represented by a 32-bit key: its entry distance, rounded down, in
the high bits, and its reference in the low bits. So sorting keys orders the children, and one
comparison culls a stack entry that lies behind the nearest hit.

Where a ray grazes a ridge, it hits the visible and the hidden face at distances that rounding
cannot order, and the hidden one would put a walk on the wrong side of the surface. So after a tie
the ray is cast again, at a point just behind the interior of the face that won.
"""

import functools
from collections.abc import Sequence
from enum import IntEnum
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gpusample.compiler.dtypes import IR_DTYPES, DType
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.loop_evaluation import run_loop
from gpusample.compiler.nested_loop import (
    EXIT,
    STACK_SENTINEL,
    Effects,
    NestedLoop,
    load_stack,
    trace_block,
)
from gpusample.compiler.ops import Value
from gpusample.compiler.packs import (
    PACK_SIZE,
    ROW_BYTES,
    count_pack_rows,
    load_pack,
    reduce_min,
    reduce_sum,
    sort_descending,
)
from gpusample.geometry.vectors import Vec3, select_vector
from gpusample.meshes.bvh import MAX_DEPTH
from gpusample.meshes.packing import PackedMesh, count_leaf_lines
from gpusample.meshes.snapping import load_record, snap_point
from gpusample.meshes.tolerances import get_tolerances
from gpusample.meshes.triangles import (
    ShearedRay,
    intersect_triangle,
    may_intersect_triangle,
    multiply_add,
    shear_ray,
    shear_vertex,
)
from gpusample.util.host_memory import CACHE_LINE_BYTES

#: No ray that is passed to `find_nearest_hit` meets the mesh beyond this distance.
MAX_DISTANCE = 3.9
#: The id of a hit is 2 · face + front. This one is a miss.
MISS = 2**32 - 1
#: Box tests map a distance t to 8 + 2t. In [8, 16), a float32's mantissa is a fixed-point number.
_BOX_OFFSET, _BOX_SCALE, _EXPONENT_BITS = 8.0, 2.0, 8
_BOX_OFFSET_BITS = int(np.float32(_BOX_OFFSET).view(np.int32))
_MIN_COMPONENT = 1e-20  # of a direction in box tests, so that its reciprocal is finite
_ROWS_PER_LINE = CACHE_LINE_BYTES // ROW_BYTES
#: A second cast aims at most this many margins from the first hit.
_MAX_RECAST_MARGINS = 16
_FLOAT32, _UINT32 = np.dtype(np.float32), np.dtype(np.uint32)
_AXES = "xyz"

type _Tables = Sequence[LookupTable]  # the tree and the records
type _Effects = Effects[str, Value]


class _Block(IntEnum):
    NODE = 0
    LEAF = 1
    HIT = 2
    POP = 3
    RECAST = 4


class NearestHit(NamedTuple):
    """The hit is at origin + distance · direction, where `direction` may differ from the ray's."""

    hit_id: Value
    distance: Value
    direction: Vec3


def _name_vector(name: str, vector: Vec3) -> dict[str, Value]:
    return {f"{name}_{axis}": component for axis, component in zip(_AXES, vector, strict=True)}


def _get_vector(state: SimpleNamespace, name: str) -> Vec3:
    return Vec3.of(*(getattr(state, f"{name}_{axis}") for axis in _AXES))


def _limit_distance(distance: Value, reference_mask: Value) -> dict[str, Value]:
    """Return the variables that end the ray at `distance`."""
    box_limit = (distance.astype(np.float32) * _BOX_SCALE + _BOX_OFFSET).view(np.uint32)
    max_key = box_limit << _EXPONENT_BITS | reference_mask
    return {"distance": distance, "box_limit": box_limit, "max_key": max_key}


def _start_ray(
    origin: Vec3, direction: Vec3, max_distance: Value, reference_mask: Value
) -> dict[str, Value]:
    """Return the variables that start a search from the root."""
    variables = shear_ray(origin, direction)._asdict() | _name_vector("heading", direction)
    for axis, start, component in zip(_AXES, origin, direction, strict=True):
        narrowed = component.astype(np.float32)
        slope = _BOX_SCALE / np.copysign(np.fmax(abs(narrowed), _MIN_COMPONENT), narrowed)
        variables[f"slope_{axis}"] = slope
        variables[f"intercept_{axis}"] = _BOX_OFFSET - start.astype(np.float32) * slope
        # The row, within a node, of the planes through which the ray enters the boxes.
        variables[f"entry_row_{axis}"] = (slope < 0).astype(np.uint32) + 2 * _AXES.index(axis)
    variables |= _limit_distance(max_distance, reference_mask)
    return variables | {"row": 0, "stack_size": 1, "hit_id": MISS, "second_distance": np.inf}


def _visit_key(state: SimpleNamespace, key: Value, **assignments: Value) -> _Effects:
    """Jump to the block for `key`. The sentinel at the bottom of the stack is always culled."""
    is_culled = key > state.max_key
    reference = key & state.reference_mask
    is_node, row = reference < state.first_leaf, reference * _ROWS_PER_LINE
    jumps: dict[int, Value] = {_Block.POP: is_culled, _Block.NODE: is_node, _Block.LEAF: True}
    return Effects(assignments | {"row": row}, jumps, prefetch=row)


def _test_node(state: SimpleNamespace, tables: _Tables) -> _Effects:
    """Visit the nearest child that the ray enters, and push the others."""
    entry: Value = _BOX_OFFSET_BITS
    exit_limit = state.box_limit.view(np.int32)
    vectors = (_get_vector(state, name) for name in ("slope", "intercept", "entry_row"))
    for slope, intercept, entry_row in zip(*vectors, strict=True):
        near, far = (
            # As integers, positive floats keep their order, and negative ones stay below them.
            multiply_add(load_pack(tables[0], row, _FLOAT32), slope, intercept).view(np.int32)
            for row in (state.row + entry_row, (state.row + entry_row) ^ 1)
        )
        entry, exit_limit = np.maximum(entry, near), np.minimum(exit_limit, far)
    is_missed = entry > exit_limit
    distance_bits = entry.view(np.uint32) << _EXPONENT_BITS | state.reference_mask
    keys = distance_bits & load_pack(tables[0], state.row + 6, _UINT32)
    keys = np.where(is_missed, STACK_SENTINEL, keys)
    nearest, top = reduce_min(keys), state.stack_size - 1
    key = np.where(nearest == STACK_SENTINEL, load_stack(top), nearest)
    stack_size = top + PACK_SIZE - reduce_sum(is_missed.astype(np.uint32))
    # As a signed integer the sentinel is -1, so the missed children come last, after the nearest.
    pushed = sort_descending(keys.view(np.int32)).view(np.uint32)
    effects = _visit_key(state, key, stack_size=stack_size)
    return effects._replace(push=(state.stack_size, pushed))


def _load_leaf(state: SimpleNamespace, tree: LookupTable) -> tuple[ShearedRay, list[Vec3], Value]:
    """Return the ray, packs of the three sheared vertices, and the ids of the faces' backs."""
    dtype = state.distance.dtype
    ray = ShearedRay._make(getattr(state, name) for name in ShearedRay._fields)
    pack_rows = count_pack_rows(dtype)
    axis_rows = [state.row + 1 + axis * (3 * pack_rows) for axis in ray[:3]]
    vertices = (
        Vec3.of(*(load_pack(tree, row + corner * pack_rows, dtype) for row in axis_rows))
        for corner in range(3)
    )
    return ray, [shear_vertex(ray, x) for x in vertices], load_pack(tree, state.row, _UINT32)


def _test_leaf(state: SimpleNamespace, tables: _Tables) -> _Effects:
    """Visit the next key, unless the ray may hit a face of this leaf."""
    _, vertices, back_ids = _load_leaf(state, tables[0])
    is_candidate = may_intersect_triangle(*vertices) & (back_ids != state.excluded_id)
    has_candidate = reduce_min(np.where(is_candidate, back_ids, MISS)) != MISS
    top = state.stack_size - 1
    effects = _visit_key(state, load_stack(top))
    assignments = {
        "row": np.where(has_candidate, state.row, effects.assignments["row"]),
        "stack_size": top + has_candidate.astype(np.uint32),
    }
    return Effects(assignments, {_Block.HIT: has_candidate, **effects.jumps}, effects.prefetch)


def _update_hit(state: SimpleNamespace, tables: _Tables) -> _Effects:
    """Keep the nearest hit, or of equally near ones the lowest face, and the next distance."""
    ray, vertices, back_ids = _load_leaf(state, tables[0])
    distances, is_front = intersect_triangle(ray, *vertices)
    hit_ids = back_ids | is_front.astype(np.uint32)
    distances = np.where(back_ids == state.excluded_id, np.inf, distances)
    nearest = reduce_min(distances)
    hit_id = reduce_min(np.where(distances == nearest, hit_ids, MISS))
    next_nearest = reduce_min(np.where(hit_ids == hit_id, np.inf, distances))
    is_nearer = (nearest < state.distance) | ((nearest == state.distance) & (hit_id < state.hit_id))
    # A face that is in several leaves must not tie with itself.
    other_distance = np.where(hit_id == state.hit_id, np.inf, np.fmax(nearest, state.distance))
    second_distance = np.fmin(next_nearest, other_distance)
    assignments = _limit_distance(np.fmin(nearest, state.distance), state.reference_mask) | {
        "hit_id": np.where(is_nearer, hit_id, state.hit_id),
        "second_distance": np.fmin(second_distance, state.second_distance),
    }
    return Effects(assignments, {_Block.POP: True})


def _pop_stack(state: SimpleNamespace, tables: _Tables) -> _Effects:
    """Visit the next key. With an empty stack, end the search or start the second one."""
    top = np.maximum(state.stack_size, 1) - 1
    effects = _visit_key(state, load_stack(top), stack_size=top)
    tie_distance = get_tolerances(state.distance.dtype).tie_distance
    is_tied = state.second_distance - state.distance <= tie_distance
    is_first_hit = (state.hit_id != MISS) & (state.first_hit_id == MISS)
    jumps = {_Block.RECAST: (top == 0) & is_tied & is_first_hit, EXIT: top == 0}
    return effects._replace(jumps={**jumps, **effects.jumps})


def _get_max_recast_offset(dtype: np.dtype[Any]) -> float:
    return _MAX_RECAST_MARGINS * get_tolerances(dtype).margin


def _recast_ray(state: SimpleNamespace, tables: _Tables) -> _Effects:
    """Save the hit, and search again towards the interior of its face."""
    dtype, origin = state.distance.dtype, _get_vector(state, "origin")
    path = _get_vector(state, "heading") * state.distance
    record = load_record(tables[1], (state.hit_id >> 1) + 1, dtype)
    offset = snap_point(record, origin + path) - (origin + path)
    max_offset = _get_max_recast_offset(dtype)
    # The target lies just behind the face, so that a ray within its plane leaves that plane.
    depth = np.copysign(get_tolerances(dtype).tie_distance, path.dot(record.normal))
    offset = offset * np.fmin(max_offset / offset.norm(), 1) + record.normal * depth
    direction = (path + offset).normalized()
    max_distance = np.fmax(state.max_distance, np.fmin(state.distance + max_offset, MAX_DISTANCE))
    variables = _start_ray(origin, direction, max_distance, state.reference_mask)
    variables |= {"first_hit_id": state.hit_id, "first_distance": state.distance}
    return Effects(variables, {_Block.NODE: True})


@functools.cache
def _trace_search(float_dtype: DType) -> NestedLoop:
    def name_vectors(*names: str) -> list[str]:
        return [f"{name}_{axis}" for name in names for axis in _AXES]

    integers = ["row", "max_key", "box_limit", "stack_size", "reference_mask", "first_leaf"]
    integers += ["hit_id", "first_hit_id", "excluded_id", *name_vectors("axis", "entry_row")]
    floats = ["distance", "second_distance", "first_distance", "max_distance"]
    floats += [*ShearedRay._fields[3:], *name_vectors("origin", "heading")]
    variables = {
        **dict.fromkeys(integers, DType.UINT32),
        **dict.fromkeys(name_vectors("slope", "intercept"), DType.FLOAT32),
        **dict.fromkeys(floats, float_dtype),
    }
    tables = [LookupTable(np.empty(0, np.uint32)) for _ in range(2)]
    functions = _test_node, _test_leaf, _update_hit, _pop_stack, _recast_ray
    return NestedLoop(
        tuple(variables),
        tuple(variables.values()),
        tuple(trace_block(function, variables, float_dtype, tables) for function in functions),
        stack_size=(PACK_SIZE - 1) * MAX_DEPTH + 2 * PACK_SIZE,
        prefetch_bytes=count_leaf_lines(float_dtype.numpy) * CACHE_LINE_BYTES,
        uniform_variables=tuple(map(integers.index, ("reference_mask", "first_leaf"))),
    )


def find_nearest_hit(
    mesh: PackedMesh,
    layout: tuple[Value, Value],
    is_active: Value,
    origin: Vec3,
    direction: Vec3,
    max_distance: Value,
    excluded_id: Value,
) -> NearestHit:
    """Search for the rays where `is_active` holds. The others miss, and read no table.

    Args:
        mesh: The tables.
        layout: `mesh.first_leaf` and `mesh.reference_mask`, as uint32 values or parameters.
        is_active: False unless the ray is finite, its direction has length 1, and `max_distance`
            is in [0, `MAX_DISTANCE`].
        origin, direction, max_distance: The ray, in local coordinates.
        excluded_id: Twice the index of a face to skip, or `MISS`.
    """
    first_leaf, reference_mask = layout
    variables = _start_ray(origin, direction, max_distance, reference_mask)
    variables |= _name_vector("origin", origin)
    variables |= {"first_leaf": first_leaf, "reference_mask": reference_mask}
    variables |= {"max_distance": max_distance, "excluded_id": excluded_id}
    variables |= {"first_hit_id": MISS, "first_distance": np.inf}
    loop = _trace_search(IR_DTYPES[mesh.dtype])
    state = run_loop(loop, (mesh.tree, mesh.records), is_active, variables)

    # If the second cast ends beside the first, it decides only the face and the side.
    hit_id = np.where(state.hit_id == MISS, state.first_hit_id, state.hit_id)
    is_beside = abs(state.distance - state.first_distance) <= 2 * _get_max_recast_offset(mesh.dtype)
    keeps_first = is_beside | (hit_id == state.first_hit_id)
    distance = np.where(keeps_first, state.first_distance, state.distance)
    return NearestHit(
        np.where(distance <= max_distance, hit_id, MISS),
        distance,
        select_vector(keeps_first, direction, _get_vector(state, "heading")),
    )
