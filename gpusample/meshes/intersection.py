"""`Mesh.intersect`: traced rays extend the caller's trace, and arrays run a kernel."""

import itertools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from gpusample.array_ops.constraints import NONZERO, format_row_label
from gpusample.array_ops.elementwise import apply_elementwise, lists_array_components
from gpusample.backends.reference import is_reference_active
from gpusample.compiler.dtypes import IR_DTYPES
from gpusample.compiler.errors import MisuseError
from gpusample.compiler.ir import Graph
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Tracer
from gpusample.geometry.vectors import Point, Vec3
from gpusample.kernel.failures import Failure, report_failure
from gpusample.kernel.operands import Operand, broadcast_operand_shapes, choose_float_dtype
from gpusample.meshes.packing import PackedMesh, pack_mesh
from gpusample.meshes.rays import RawHit, cast_ray
from gpusample.meshes.surface import Surface
from gpusample.util.arrays import asnumpy, use_device_of, view_array
from gpusample.util.cache import evict_on_deletion

_MAX_FLOAT32_SCALE = 2.0**100
_OUTPUT_COUNT = 9  # of `RawHit.flatten`


@dataclass(frozen=True, eq=False)
class Hit:
    """The result of `Mesh.intersect`, with one value for each ray.

    Attributes:
        found: Whether the ray meets the mesh.
        distance: From the origin to `point`, whatever the direction's length. inf for a miss.
        point: Where the ray meets the mesh. NaN for a miss.
        face: The index of that face, or -1 for a miss.
        front: Whether the ray meets the side that the face's winding points to. False for a miss.
        normal: The face's unit normal, on the side that faces the ray. NaN for a miss.
    """

    found: Any
    distance: Any
    point: Any
    face: Any
    front: Any
    normal: Any


class Intersector:
    """Intersects rays with one surface. It builds the tables of a precision on first use."""

    def __init__(self, surface: Surface) -> None:
        self._surface = surface
        self._packed_meshes: dict[np.dtype[Any], PackedMesh] = {}
        self._lock = threading.Lock()

    def get_packed_mesh(self, dtype: np.dtype[Any]) -> PackedMesh:
        with self._lock:
            if dtype not in self._packed_meshes:
                self._validate_range(dtype)
                self._packed_meshes[dtype] = pack_mesh(self._surface, dtype)
                evict_on_deletion(self, self._packed_meshes[dtype])
            return self._packed_meshes[dtype]

    def _validate_range(self, dtype: np.dtype[Any]) -> None:
        scale, offset = self._surface.scale, float(abs(self._surface.center).max())
        if dtype == np.float32 and max(scale, 1 / scale, offset) > _MAX_FLOAT32_SCALE:
            raise MisuseError(
                f"the mesh has a size of about {scale:.0e} and is {offset:.0e} from the origin, "
                "but float32 rays need 1e-30 to 1e30: change its units, or use float64"
            )

    def intersect_rays(
        self, origin: object, direction: object, exclude: object, max_distance: object
    ) -> Hit:
        """Implement `Mesh.intersect`."""
        operands = [
            Operand("origin", origin, (3,)),
            Operand("direction", direction, (3,)),
            Operand("max_distance", max_distance),
            *([] if exclude is None else [Operand("exclude", exclude)]),
        ]
        if graph := _find_graph([operand.components for operand in operands]):
            mesh = self.get_packed_mesh(graph.float_dtype.numpy)
            raw = _cast_inputs(mesh, [x.get_traced_components() for x in operands])
            report_failure(Failure(raw.distance != raw.distance))
            return _trace_hit(raw)
        vectors = [x for x in operands[:2] if x.shape] or operands[:2]
        dtype = choose_float_dtype(vectors)
        outputs = _cast_arrays(self.get_packed_mesh(dtype.numpy), operands)
        is_deferred = not all(operand.needs_validation for operand in operands)
        with use_device_of(outputs):
            if (is_invalid := np.isnan(outputs[..., 0])).any():
                raise_error = partial(_reject_ray, operands, is_invalid, len(self._surface.faces))
                if not is_deferred:
                    raise_error()
                report_failure(Failure(is_invalid, raise_error))
            if is_deferred:
                outputs = _view_like(outputs, (origin, direction, exclude, max_distance))
            return _split_outputs(outputs, _should_return_points((origin, direction), operands))


def _should_return_points(vectors: Sequence[object], operands: Sequence[Operand]) -> bool:
    """A trace gives `Vec3`, so any `vectors` that could be traced give it on arrays too."""
    pairs = zip(vectors, operands, strict=False)
    return any(isinstance(x, Point) for x in vectors) or all(
        not operand.shape or lists_array_components(x, operand) for x, operand in pairs
    )


def _find_graph(inputs: Sequence[tuple[Value, ...]]) -> Graph | None:
    return next((x.graph for values in inputs for x in values if isinstance(x, Tracer)), None)


def _cast_inputs(mesh: PackedMesh, inputs: Sequence[tuple[Value, ...]]) -> RawHit:
    origin, direction, (max_distance,), *excluded = inputs
    graph, exclude = _find_graph(inputs), excluded[0][0] if excluded else None
    if graph is None:
        return cast_ray(mesh, None, origin, direction, exclude, max_distance)
    with graph.capture_constants(False):
        return cast_ray(mesh, graph, origin, direction, exclude, max_distance)


def _trace_hit(raw: RawHit) -> Hit:
    """The conditions compare floats, so that a walk reports the NaN of an invalid ray."""
    face = raw.face.astype(np.int64)
    return Hit(raw.distance < np.inf, raw.distance, raw.point, face, raw.side > 0, raw.normal)


def _cast_arrays(mesh: PackedMesh, operands: Sequence[Operand]) -> Value:
    """Return `RawHit.flatten()` along the last axis, on the operands' device."""
    dtype = IR_DTYPES[mesh.dtype]
    return apply_elementwise(
        lambda inputs: _cast_inputs(mesh, inputs).flatten(),
        ("intersect", mesh),
        operands,
        (_OUTPUT_COUNT,),
        dtype,
        dtype,
        "numpy" if is_reference_active() else "cpu",
    )


def _reject_ray(operands: Sequence[Operand], is_invalid: Value, face_count: int) -> NoReturn:
    """Raise ValueError for the first ray that `is_invalid`."""
    index, shape = int(is_invalid.argmax()), broadcast_operand_shapes(operands)
    row = np.unravel_index(index, shape)
    origin, direction, max_distance, *excluded = (
        np.broadcast_to(asnumpy(x.array), (*shape, *x.event_shape))[row] for x in operands
    )
    label = format_row_label(index, shape)
    if not NONZERO.contains(tuple(direction)):
        cause = f"direction must be {NONZERO.description}, not {tuple(direction.tolist())}"
    elif math.isnan(max_distance):
        cause = "max_distance must be a number or inf, not nan"
    elif excluded and not (-1 <= excluded[0] < face_count and excluded[0] % 1 == 0):
        cause = f"exclude must be -1 or a face index below {face_count}, not {excluded[0]}"
    else:
        cause = f"origin must be finite in units of the mesh's size, not {tuple(origin.tolist())}"
    raise ValueError(cause + label)


def _view_like(outputs: Value, arguments: Sequence[object]) -> Value:
    """Give `outputs` the array class of an untraced step, which tracks comparisons with NaN."""
    groups = (x if isinstance(x, Point | tuple | list) else (x,) for x in arguments)
    arrays = itertools.chain.from_iterable(groups)
    classes = {type(x) for x in arrays if isinstance(x, np.ndarray)} - {np.ndarray}
    return outputs.view(classes.pop()) if classes and type(outputs) is np.ndarray else outputs


@np.errstate(invalid="ignore")
def _split_outputs(outputs: Value, returns_points: bool) -> Hit:
    distance, face, side = (outputs[..., index].copy() for index in range(3))
    point, normal = outputs[..., 3:6].copy(), outputs[..., 6:].copy()
    if returns_points:
        point, normal = (Vec3.of(*(x[..., i][()] for i in range(3))) for x in (point, normal))
    indices = face.astype(np.int64)
    view_array(indices)[view_array(face != face)] = -1
    if not distance.ndim:
        distance, indices = distance[()], indices[()]
    return Hit(distance < np.inf, distance, point, indices, side > 0, normal)
