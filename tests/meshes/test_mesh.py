"""Meshes as CAD tools export them, and the errors for those that cannot be used."""

import copy
import pickle

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from gpusample.meshes import surface
from gpusample.meshes.mesh import get_digest, get_surface

BOX = trimesh.creation.box((1, 2, 3))
VERTICES, FACES = np.array(BOX.vertices), np.array(BOX.faces)


def build_t_junction():
    """A box whose face 0 is split at an edge's midpoint, with the collinear face that closes it."""
    a, b, c = FACES[0]
    vertices = np.vstack([VERTICES, (VERTICES[a] + VERTICES[b]) / 2])
    return vertices, np.vstack([FACES[1:], [a, 8, c], [8, b, c], [a, b, 8]])


@pytest.mark.parametrize("file_type", ["stl", "stl_ascii", "obj", "ply"])
@pytest.mark.parametrize("process", [False, True])
def test_file_with_defects(tmp_path, file_type, process):
    torus = trimesh.creation.torus(1, 0.4, 12, 8)
    faces = np.array(torus.faces)
    faces[::3] = faces[::3, ::-1]
    faces = np.vstack([[4, 4, 9], faces, faces[5, [1, 2, 0]], faces[7, ::-1], [2, 2, 2]])
    path = tmp_path / f"part.{file_type[:3]}"
    trimesh.Trimesh(torus.vertices, faces, process=False).export(path, file_type)
    loaded = trimesh.load_mesh(path, process=process)
    mesh = gs.Mesh(loaded)
    assert (mesh.face_count, mesh.is_closed) == (196, True)
    assert_allclose(mesh.vertices[mesh.faces], torus.vertices[faces], atol=1e-6)
    assert_allclose(mesh.areas, loaded.area_faces, rtol=1e-12)
    assert_allclose(mesh.normals[1:-1], trimesh.triangles.normals(loaded.triangles)[0], atol=1e-12)
    assert not mesh.normals[[0, -1]].any()
    assert mesh.area == pytest.approx(torus.area, 1e-6)
    welded = get_surface(mesh)
    assert len(welded.vertices) == 96
    assert welded.first_duplicate[-3:].tolist() == [6, 8, 195]
    assert_array_equal(welded.active_faces, np.arange(1, 193))


@pytest.mark.parametrize(
    ("unit", "offset"), [(1e-9, 0), (1e6, 0), (1, 3e9), (1e-9, 2e-3), (1e-100, 0), (1e100, 0)]
)
def test_units_and_offsets_lose_no_precision(unit, offset):
    vertices = VERTICES * unit + offset
    unused = [1e140, 0, 0]
    mesh = gs.Mesh(np.vstack([vertices, unused]), FACES)
    welded = get_surface(mesh)
    assert 0.5 < abs(welded.vertices).max() <= 1
    assert np.frexp(welded.scale)[0] == 0.5
    assert_array_equal(welded.vertices * welded.scale + welded.center, vertices)
    assert_allclose(mesh.areas, BOX.area_faces * unit**2, rtol=1e-9)
    assert_array_equal(mesh.normals, BOX.face_normals)


@pytest.mark.parametrize("index_dtype", ["i1", "u1", ">i2", "u4", "u8", "f4"])
def test_any_index_type_and_layout(index_dtype):
    mesh = gs.Mesh(np.asfortranarray(VERTICES, np.float32), np.asfortranarray(FACES, index_dtype))
    assert (mesh.vertices.dtype, mesh.faces.dtype) == (np.float64, np.int64)
    assert get_digest(mesh) == get_digest(gs.Mesh(VERTICES.tolist(), FACES.tolist()))


def test_gpu_arrays():
    xp = gs.Sampler(1, device="cuda").xp
    assert gs.Mesh(xp.asarray(VERTICES), xp.asarray(FACES)).area == 22


def test_slivers_are_kept_and_collinear_faces_are_not():
    vertices = [[0, 0, 0], [1, 0, 0], [0.5, 1e-12, 0], [0.1, 0.2, 0.3], [0.3, 0.6, 0.9]]
    mesh = gs.Mesh(vertices, [[0, 1, 2], [0, 3, 4]])
    assert_allclose(mesh.areas, [5e-13, 0], rtol=1e-3)
    assert mesh.normals.tolist() == [[0, 0, 1], [0, 0, 0]]


def test_negative_zero_is_welded():
    vertices = (VERTICES + VERTICES.max(axis=0))[FACES].reshape(-1, 3) * [1, 1, 0]
    vertices[::2, 2] = -0.0
    assert len(get_surface(gs.Mesh(vertices, np.arange(36).reshape(-1, 3))).vertices) == 4


def test_hash_collisions_do_not_weld_distinct_vertices(monkeypatch):
    monkeypatch.setattr(surface, "_HASH_MULTIPLIER", np.uint64(0))
    mesh = gs.Mesh(VERTICES[FACES].reshape(-1, 3), np.arange(36).reshape(-1, 3))
    assert (len(get_surface(mesh).vertices), mesh.area, mesh.is_closed) == (8, 22, True)


def test_is_closed():
    vertices, faces = build_t_junction()
    two_cells = trimesh.util.concatenate(
        BOX, BOX.copy().apply_scale([-1, 1, 1]).apply_translation([1, 0, 0])
    )
    assert gs.Mesh(two_cells).is_closed
    assert gs.Mesh(vertices, faces).is_closed
    assert gs.Mesh(vertices, np.vstack([FACES, faces[-1]])).is_closed
    assert not gs.Mesh(vertices, faces[:-1]).is_closed
    assert not gs.Mesh(VERTICES, FACES[1:]).is_closed
    assert not gs.Mesh(VERTICES, [FACES[0], FACES[0, ::-1]]).is_closed


def test_mesh_is_immutable():
    vertices = VERTICES.copy()
    mesh = gs.Mesh(vertices, FACES)
    vertices *= 2
    assert_array_equal(mesh.vertices, VERTICES)
    for array in (mesh.vertices, mesh.faces, mesh.areas, mesh.normals):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    with pytest.raises(AttributeError, match="immutable"):
        mesh.vertices = vertices


def test_copies_have_the_pinned_digest():
    mesh = gs.Mesh(np.eye(3), [[0, 1, 2]])
    for other in (mesh, gs.Mesh(mesh), copy.deepcopy(mesh), pickle.loads(pickle.dumps(mesh))):
        assert get_digest(other)[:16] == "a65b410ce9f83560"


def replace_entry(array, value):
    array = array.astype(type(value))
    array[5, 1] = value
    return array


@pytest.mark.parametrize(
    ("vertices", "faces", "message"),
    [
        (VERTICES, replace_entry(FACES, 8), r"faces\[5\] is \(\d, 8, \d\).* from 0 to 7$"),
        (VERTICES, replace_entry(FACES, -1), r"faces\[5\] is \(\d, -1, \d\)"),
        (VERTICES, replace_entry(FACES, 0.5), "must be integers"),
        (VERTICES, FACES + 1, "pass faces - 1"),
        (replace_entry(VERTICES, np.nan), FACES, r"vertices\[5\] is .*nan.* must be finite"),
        (replace_entry(VERTICES, np.inf), FACES, r"vertices\[5\] is .*inf.* must be finite"),
        (VERTICES, [[0, 1, 2, 3]], r"not \(1, 4\). Split each polygon into triangles"),
        (VERTICES, [[0, 1, 2, 3], [0, 1, 2]], "differ in length. Split each polygon"),
        (VERTICES, FACES.ravel(), r"faces must have shape \(n, 3\), not \(36,\)"),
        (VERTICES.T, FACES, r"vertices must have shape \(n, 3\), not \(3, 8\)"),
        (VERTICES, [], "the mesh is empty: faces has shape"),
        (trimesh.Trimesh(), None, "the mesh is empty: vertices has shape"),
        (np.zeros((8, 3)), FACES, "all of its 12 faces have zero area"),
    ],
)
def test_invalid_arrays_raise(vertices, faces, message):
    with pytest.raises(ValueError, match=message):
        gs.Mesh(vertices, faces)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (trimesh.Scene([BOX, BOX.copy()]), r"Scene with a geometry count of 2.*scene.to_mesh\(\)"),
        ([BOX, BOX], "list of 2.*trimesh.util.concatenate"),
        ("part.stl", r"Mesh\(trimesh.load_mesh\('part.stl'\)\)"),
        (VERTICES, "takes vertices and faces"),
    ],
    ids=["scene", "list", "path", "array"],
)
def test_other_objects_raise(source, message):
    with pytest.raises(TypeError, match=message):
        gs.Mesh(source)


def test_suggested_fix_for_a_scene_works():
    scene = trimesh.Scene([BOX, BOX.copy().apply_translation([5, 0, 0])])
    assert gs.Mesh(scene.to_mesh()).area == 44
