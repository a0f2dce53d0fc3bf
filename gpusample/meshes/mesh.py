"""The public triangle mesh."""

import functools
import hashlib
import math
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from gpusample.meshes.inputs import get_mesh_arrays, validate_faces, validate_vertices
from gpusample.meshes.intersection import Hit, Intersector
from gpusample.meshes.surface import Surface, build_surface
from gpusample.util.arrays import Floats, Indices


def _make_read_only[T: np.generic](array: NDArray[T]) -> NDArray[T]:
    array.flags.writeable = False
    return array.view()  # A view of a read-only array cannot be made writeable.


class Mesh:
    """An immutable triangle mesh: `Mesh(vertices, faces)`, or `Mesh(trimesh.load_mesh(path))`.

    Faces keep their indices. Vertices with equal coordinates are welded. No ray hits a face of
    zero area, and faces with the same three vertices act as the one of lowest index.

    Pickles of a Mesh are for transport between processes of one release, not for storage.

    Args:
        vertices: Shape (n, 3), on any device, or an object with `.vertices` and `.faces`.
        faces: Shape (m, 3), with m up to 2^24: each triangle's indices into `vertices`, from 0.

    Attributes:
        vertices, faces: Read-only copies of the arguments, as float64 and int64.
    """

    vertices: Floats
    faces: Indices
    _surface: Surface
    _intersector: Intersector

    def __init__(self, vertices: object, faces: object = None) -> None:
        if faces is None:
            vertices, faces = get_mesh_arrays(vertices)
        vertex_array = validate_vertices(vertices)
        face_array = validate_faces(faces, len(vertex_array))
        surface = build_surface(vertex_array, face_array)
        vars(self).update(
            vertices=_make_read_only(vertex_array),
            faces=_make_read_only(face_array),
            _surface=surface,
            _intersector=Intersector(surface),
        )

    @property
    def face_count(self) -> int:
        """The number of faces, including duplicates and those of zero area."""
        return len(self.faces)

    @functools.cached_property
    def areas(self) -> Floats:
        """The area of each face. Shape (face_count,)."""
        return _make_read_only(self._surface.areas * self._surface.scale**2)

    @functools.cached_property
    def area(self) -> float:
        """The total area, with duplicate faces counted once."""
        return float(self.areas[self._surface.active_faces].sum())

    @property
    def normals(self) -> Floats:
        """Each face's unit normal by the right-hand rule, or 0 if it has no area. Shape (m, 3)."""
        return _make_read_only(self._surface.normals)

    @functools.cached_property
    def is_closed(self) -> bool:
        """Whether every edge belongs to at least two distinct faces, whatever their winding."""
        return self._surface.is_closed()

    def intersect(
        self,
        origin: object,
        direction: object,
        *,
        exclude: object = None,
        max_distance: object = math.inf,
    ) -> Hit:
        """Return each ray's nearest hit, in a step, in an integrand, or on arrays of any device.

        The hit has `found`, `distance`, `point`, `face`, `front` and `normal`. Its vectors are
        `Vec3`, or arrays (..., 3) if the rays were. Of equally near faces, the lowest index wins.
        Arrays of float32 are intersected in float32. The first call builds the search tree.

        Args:
            origin: A vector, or shape (..., 3). All arguments broadcast together.
            direction: The same, of any nonzero length.
            exclude: The face that `origin` lies on, or -1. The ray skips it and its duplicates,
                and starts just inside its edges, so that no rounding lets it cross a neighbour.
            max_distance: Farther hits are misses.

        Raises:
            ValueError: A ray is zero or not finite, or `exclude` is not a face. In a step such a
                ray gives NaN instead, which raises where it is used.
        """
        return self._intersector.intersect_rays(origin, direction, exclude, max_distance)

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256(len(self.vertices).to_bytes(8, "little"))
        digest.update(self.vertices.astype("<f8", copy=False).data)
        digest.update(self.faces.astype("<i8", copy=False).data)
        return digest.hexdigest()

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"cannot set {name}: a Mesh is immutable. Construct a new Mesh")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"cannot delete {name}: a Mesh is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh, (self.vertices, self.faces.astype(np.min_scalar_type(len(self.vertices))))

    def __repr__(self) -> str:
        return f"<Mesh of {len(self.vertices)} vertices and {self.face_count} faces>"


def get_surface(mesh: Mesh) -> Surface:
    """Return the welded surface of `mesh`, for the other modules of gpusample."""
    return mesh._surface


def get_digest(mesh: Mesh) -> str:
    """Return the SHA-256 of the vertices and faces. Checkpoints store it, so it cannot change."""
    return mesh._digest


def validate_mesh(name: str, value: object) -> Mesh:
    """Return `value`, or raise TypeError if the argument `name` is not a `Mesh`."""
    if not isinstance(value, Mesh):
        raise TypeError(
            f"{name} must be a gpusample.Mesh, not a {type(value).__name__}: construct one with "
            f"Mesh({name}) or Mesh(vertices, faces)"
        )
    return value
