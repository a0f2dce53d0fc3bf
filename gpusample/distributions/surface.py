"""Uniform points on a triangle mesh."""

import hashlib
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.numerics import clamp_index
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Tracer
from gpusample.distributions.alias_table import AliasTable, build_alias_table
from gpusample.distributions.base import Distribution
from gpusample.distributions.parameters import declare_options
from gpusample.geometry.vectors import Point, Vec3
from gpusample.meshes.inputs import validate_face_selection
from gpusample.meshes.mesh import Mesh, get_digest, get_surface, validate_mesh
from gpusample.util.arrays import use_device_of
from gpusample.util.cache import LRUCache, evict_on_deletion

#: A face's record: a vertex, the two edges from it, the normal and the face's index.
_RECORD_LENGTH = 13
_CACHED_SELECTION_COUNT = 16


class SurfacePoint(Point):
    """A sample of `UniformSurface`, with `.point`, `.normal` and `.face`.

    `SurfacePoint(a)` names the 7 columns of an array from `Sampler.sample`, in that order.
    """

    width = 7

    @property
    def point(self) -> Vec3:
        """The position."""
        return Vec3.of(*self.components[:3])

    @property
    def normal(self) -> Vec3:
        """The unit normal of the face's winding."""
        return Vec3.of(*self.components[3:6])

    @property
    def face(self) -> Value:
        """The face's index, as an integer."""
        face = self.components[6]
        if isinstance(face, Tracer):
            return face.cast(DType.INT32).cast(DType.INT64)
        with use_device_of(face):
            return face.astype(np.int64) if hasattr(face, "astype") else int(face)


class _Tables(NamedTuple):
    area: float
    alias_table: AliasTable
    records: LookupTable
    densities: LookupTable  # by the mesh's face index


# `start` may construct its distribution in every call, so the tables live as long as the mesh.
_cached_tables: weakref.WeakKeyDictionary[Mesh, LRUCache[_Tables]] = weakref.WeakKeyDictionary()


def _build_tables(mesh: Mesh, selection: NDArray[np.int64] | None) -> _Tables:
    surface = get_surface(mesh)
    faces = surface.active_faces
    if selection is not None:
        faces = selection[np.unique(surface.first_duplicate[selection], return_index=True)[1]]
        faces = faces[surface.areas[faces] > 0]
        if not faces.size:
            raise ValueError(
                f"faces selects {len(selection)} faces, with a total area of 0: select at least "
                "one face that has an area"
            )
    records = np.empty((len(faces), _RECORD_LENGTH))
    first, *others = mesh.faces[faces].T
    records[:, :3] = mesh.vertices[first]
    records[:, 3:6], records[:, 6:9] = (mesh.vertices[x] - records[:, :3] for x in others)
    records[:, 9:12], records[:, 12] = surface.normals[faces], faces
    area, densities = float(mesh.areas[faces].sum()), np.zeros(mesh.face_count)
    densities[surface.first_duplicate[faces]] = 1 / area
    return _Tables(
        area,
        build_alias_table(surface.areas[faces]),
        LookupTable(records.ravel()),
        LookupTable(densities[surface.first_duplicate]),
    )


class UniformSurface(Distribution):
    """Points on a mesh, uniform by area: density 1 / `area`. Shape (7,).

    A function receives a `SurfacePoint`, with `.point`, `.normal` and `.face`, and an array holds
    them in that order. Duplicate faces count once. `pdf` reads only a sample's face.

    u1 to u3 choose the face, and u4 and u5 the point on it.

    Args:
        mesh: A `Mesh`.
        faces: The faces to sample: an index, an array of indices, or a Boolean mask of shape
            (face_count,). By default, all of them.

    Attributes:
        area: The total area of the sampled faces.
    """

    draws = 5
    event_shape = (7,)
    _sample_class = SurfacePoint
    _has_constant_pdf = True
    _mesh: Mesh
    _selection: NDArray[np.int64] | None
    _tables: _Tables

    def __init__(self, mesh: Mesh, faces: object = None) -> None:
        self._mesh = validate_mesh("mesh", mesh)
        self._selection = None if faces is None else validate_face_selection(faces, mesh.face_count)
        self._declare_tables()
        self._register_cache_eviction()

    def _declare_tables(self) -> None:
        mesh, selection = self._mesh, self._selection
        # Checkpoints store this text, so it cannot change.
        description = f"mesh {get_digest(mesh)[:16]}"
        if selection is not None:
            digest = hashlib.sha256(selection.astype("<i8").tobytes()).hexdigest()
            description += f", faces {digest[:16]}"
        cache = _cached_tables.setdefault(mesh, LRUCache(_CACHED_SELECTION_COUNT))
        tables = cache.get_or_build(description, lambda: _build_tables(mesh, selection))
        declare_options(self, table=description, _tables=tables)

    def _register_cache_eviction(self) -> None:
        evict_on_deletion(self, self._tables)

    @property
    def area(self) -> float:
        return self._tables.area

    def transform(self, u: Point) -> Iterable[Value]:
        offset = self._tables.alias_table.choose_index(u.components[:3]) * _RECORD_LENGTH
        record = [self._tables.records.take(offset + i, u[3].dtype) for i in range(_RECORD_LENGTH)]
        root = np.sqrt(u[3])
        weight_b, weight_c = root * (1 - u[4]), root * u[4]
        corners = zip(record[:3], record[3:6], record[6:9], strict=True)
        return *(a + (weight_b * ab + weight_c * ac) for a, ab, ac in corners), *record[9:]

    def density(self, x: Point) -> Value:
        face = x[6]
        index = np.floor(clamp_index(face, self._mesh.face_count))
        density = self._tables.densities.take(index.astype(np.uint32), face.dtype)
        return np.where(face == index, density, np.where(face == face, 0.0, face))

    def __repr__(self) -> str:
        faces = "" if self._selection is None else f", faces=<array {self._selection.shape}>"
        return f"{type(self).__name__}({self._mesh!r}{faces})"

    def __getstate__(self) -> dict[str, object]:
        """Omit the tables, which are larger than the mesh that they are built from."""
        state = super().__getstate__()
        del state["_tables"], state["_options"]
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._declare_tables()
        super().__setstate__(state)
