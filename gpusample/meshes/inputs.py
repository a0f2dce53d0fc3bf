"""Validation of a mesh's vertices and faces, and of a selection of its faces."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.errors import MisuseError
from gpusample.compiler.tracer import contains_tracer
from gpusample.util.arrays import Floats, Indices, asnumpy
from gpusample.util.quantities import reject_mask_or_units

#: A kernel holds a face's index as a whole float32.
MAX_FACE_COUNT = 2**24
_MAX_COORDINATE = 1e150  # Areas overflow float64 above this.
_TRIANGULATION_HINT = (
    "Split each polygon into triangles: a quad (a, b, c, d) into (a, b, c) and (a, c, d)"
)


def get_mesh_arrays(source: Any) -> tuple[object, object]:
    """Return the `vertices` and `faces` of another library's mesh."""
    if hasattr(source, "vertices") and hasattr(source, "faces"):
        return source.vertices, source.faces
    name = type(source).__name__
    if hasattr(getattr(source, "geometry", None), "values"):
        raise TypeError(
            f"Mesh takes one mesh, not a {name} with a geometry count of {len(source.geometry)}. "
            "Merge them with scene.to_mesh(), or read the file with trimesh.load_mesh(path)"
        )
    if isinstance(source, str | bytes) or hasattr(source, "__fspath__"):
        raise TypeError(
            f"Mesh does not read files. Write Mesh(trimesh.load_mesh({str(source)!r}))",
        )
    if isinstance(source, list | tuple) and source and hasattr(source[0], "faces"):
        raise TypeError(
            f"Mesh takes one mesh, not a {name} of {len(source)}. Merge them with "
            "trimesh.util.concatenate(meshes)"
        )
    raise TypeError(
        f"Mesh takes vertices and faces, or one object with both attributes, not one {name}"
    )


def _convert_to_array(name: str, value: object, ragged_hint: str) -> NDArray[Any]:
    reject_mask_or_units(name, value)
    try:
        array = asnumpy(value)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length. {ragged_hint}") from None
    if array.size == 0:
        raise ValueError(
            f"the mesh is empty: {name} has shape {array.shape}. It needs at least one triangle; "
            "check that its file was read, and holds a surface"
        )
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold integers or floats, not dtype {array.dtype}")
    return array


def validate_vertices(vertices: object) -> Floats:
    """Return a float64 copy of shape (n, 3)."""
    array = _convert_to_array("vertices", vertices, "Each must be (x, y, z)")
    if array.ndim != 2 or array.shape[1] != 3:
        raise ValueError(f"vertices must have shape (n, 3), not {array.shape}")
    array = array.astype(np.float64, order="C")
    if not (is_valid := abs(array) <= _MAX_COORDINATE).all():
        index = int(is_valid.all(axis=1).argmin())
        raise ValueError(
            f"vertices[{index}] is {tuple(array[index].tolist())}, but coordinates must be finite "
            f"and at most {_MAX_COORDINATE} in magnitude. Correct it, or remove it and its faces"
        )
    return array


def validate_faces(faces: object, vertex_count: int) -> Indices:
    """Return an int64 copy of shape (n, 3)."""
    array = _convert_to_array("faces", faces, _TRIANGULATION_HINT)
    if array.ndim != 2 or array.shape[1] != 3:
        has_polygons = array.ndim == 2 and array.shape[1] > 3
        hint = _TRIANGULATION_HINT if has_polygons else "Each row is a triangle's vertex indices"
        raise ValueError(f"faces must have shape (n, 3), not {array.shape}. {hint}")
    if len(array) > MAX_FACE_COUNT:
        raise ValueError(
            f"faces has {len(array)} rows, and the maximum is 2**24: decimate the mesh"
        )
    is_valid = (array >= 0) & (array < np.int64(vertex_count))
    if array.dtype.kind == "f":
        is_valid &= array == np.floor(array)
    if not is_valid.all():
        index = int(is_valid.all(axis=1).argmin())
        is_one_based = array.min() == 1 and array.max() == np.int64(vertex_count)
        raise ValueError(
            f"faces[{index}] is {tuple(array[index].tolist())}, but indices into {vertex_count} "
            f"vertices must be integers from 0 to {vertex_count - 1}"
            + (". These start at 1: pass faces - 1" if is_one_based else "")
        )
    return array.astype(np.int64, order="C")


def validate_face_selection(faces: object, face_count: int) -> Indices:
    """Return the distinct, ascending face indices that an index, indices or a mask select."""
    if contains_tracer(faces if isinstance(faces, list | tuple) else (faces,)):
        raise MisuseError(
            "faces must be constant, not a sample, a field or a row of args. For a result for "
            "each face, sample them all, and pass the sample's .face to a tally as at="
        )
    reject_mask_or_units("faces", faces)
    array = asnumpy(faces)
    if array.dtype.kind == "b":
        if array.shape != (face_count,):
            raise ValueError(
                f"faces is a mask of shape {array.shape}, but needs an entry for each face: shape "
                f"({face_count},)"
            )
        return np.flatnonzero(array).astype(np.int64)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"faces must be integer indices or a Boolean mask, not dtype {array.dtype}")
    if (is_invalid := (array < 0) | (array >= np.int64(face_count))).any():
        raise ValueError(
            f"faces must be indices from 0 to {face_count - 1}, not {array[is_invalid][0]}"
        )
    return np.unique(array).astype(np.int64)
