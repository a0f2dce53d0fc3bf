"""Uniform points on a mesh, and the alias table that chooses their faces."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import gpusample as gs
from gpusample.distributions.alias_table import build_alias_table
from tests.support.helpers import assert_within, draw, get_epsilon

BOX = trimesh.creation.box(bounds=[(0, 0, 0), (1, 2, 3)])
MESH = gs.Mesh(BOX)
WEIGHTS = {
    "one": np.ones(1),
    "equal": np.full(64, 0.1),
    "equal and padded": np.full(1000, 1 / 3),
    "one dominant": np.append(np.full(999, 1e-15), 1),
    "small integers": np.random.default_rng(1).integers(1, 4, 256) * 1.0,
    "a million over 12 decades": 10 ** np.random.default_rng(2).uniform(-12, 0, 10**6),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_alias_table_has_exact_probabilities(name):
    weights = WEIGHTS[name]
    thresholds, aliases = (table.array for table in build_alias_table(weights))
    thresholds = thresholds.astype(np.float32).astype(float)
    actual = (thresholds + np.bincount(aliases, 1 - thresholds, len(aliases))) / len(aliases)
    assert_allclose(actual[: len(weights)], weights / weights.sum(), rtol=2e-7)
    assert not actual[len(weights) :].any()


def test_float32_chooses_among_millions_without_bias():
    weights = np.resize([1.0, 2.0, 3.0], 3 * 10**6)
    u = draw(gs.UnitCube(3), 2 * 10**6, device="cpu", dtype="float32")
    counts = np.bincount(build_alias_table(weights).choose_index(u.T), minlength=len(weights))
    expected = weights * len(u) / weights.sum()
    dispersion = np.mean((counts - expected) ** 2 / expected)
    assert abs(dispersion - 1) < 4.5 * np.sqrt(np.mean(2 + 1 / expected) / len(weights))


def test_clamped_uniform_does_not_favour_the_last_index():
    """The largest float32 uniform is more probable than its neighbours."""
    u = draw(gs.UnitCube(3), 10**4, device="numpy", dtype="float32")
    u[:, 0] = 1 - 2.0**-24
    indices = build_alias_table(np.ones(2**18)).choose_index(u.T)
    assert_array_equal(np.unique(indices), np.arange(2**18 - 64, 2**18))


@pytest.mark.parametrize(
    ("device", "dtype"), [("numpy", np.float32), ("cpu", np.float64), ("cuda", np.float32)]
)
def test_samples_are_uniform_on_their_faces(device, dtype):
    array = draw(gs.UniformSurface(MESH), 20_000, device=device, dtype=dtype)
    sample = gs.SurfacePoint(array)
    assert (array.shape, array.dtype, sample.face.dtype) == ((20_000, 7), dtype, np.int64)
    assert_array_equal(sample.normal.array, BOX.face_normals[sample.face])
    triangles, points = BOX.triangles[sample.face], sample.point.array
    assert not np.vecdot(points - triangles[:, 0], sample.normal.array).any()
    assert stats.chisquare(np.bincount(sample.face), 20_000 * BOX.area_faces / 22).pvalue > 1e-3
    for weights in trimesh.triangles.points_to_barycentric(triangles, points).T:
        assert weights.min() > -4 * get_epsilon(dtype)
        assert stats.kstest(weights, stats.beta(1, 2).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("sequence", "host"), [("xorshift64*", False), ("sobol", False), ("philox", True)]
)
def test_divergence_theorem(sequence, host):
    def compute_outputs(s):
        return s.point.dot(s.normal) / 3, s.point.z, s.face == 3

    sampler = gs.Sampler(1, device="cpu", sequence=sequence)
    estimate = sampler.integrate(compute_outputs, gs.UniformSurface(MESH), 2**16, host=host)
    assert estimate.fused != host
    assert_within(estimate, [6, 1.5 * 22, BOX.area_faces[3]])


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_face_indexes_tallies_and_tables(device):
    is_selected, areas = BOX.face_normals[:, 2] < 0.5, gs.Table(MESH.areas)

    def start(p, rng):
        p.face = rng.sample(gs.UniformSurface(MESH, faces=is_selected)).face

    def step(p, rng, tallies):
        tallies.density.add(1 / areas[p.face], at=p.face)
        p.stop()

    sampler = gs.Sampler(2, device=device)
    result = sampler.simulate_walks(start, step, 20_000, tallies={"density": gs.Tally(12)})
    assert result.fused == (device == "cpu")
    assert_within(result["density"], is_selected / 20)
    assert sampler.sample_walks(start, step, 5)["face"].dtype == np.int64


def test_duplicates_count_once_and_keep_the_selected_winding():
    faces = [[0, 0, 1], [0, 1, 2], [2, 1, 0], [0, 1, 3]]
    mesh = gs.Mesh([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 3]], faces)
    for selection, expected_faces, area, has_density in [
        (None, [1, 3], 2, [0, 1, 1, 1]),
        ([3, 3, 2, 0], [2, 3], 2, [0, 1, 1, 1]),
        (np.uint8(2), [2], 0.5, [0, 1, 1, 0]),
    ]:
        distribution = gs.UniformSurface(mesh, selection)
        sample = gs.SurfacePoint(draw(distribution, 100, device="numpy"))
        assert (np.unique(sample.face).tolist(), distribution.area) == (expected_faces, area)
        assert_array_equal(sample.normal.array, mesh.normals[sample.face])
        probes = np.outer([0, 1, 2, 3, 4, -1, np.nan], np.eye(7)[6])
        assert_array_equal(distribution.pdf(probes) * area, [*has_density, 0, 0, np.nan])


def test_extreme_uniforms_stay_on_the_surface(dtype):
    u = np.indices((2,) * 5, dtype).reshape(5, -1).T
    sample = gs.SurfacePoint(gs.UniformSurface(MESH, [1, 2, 7]).warp(u))
    assert set(sample.face) <= {1, 2, 7}
    assert (sample.point.array[:, None] == BOX.triangles[sample.face]).all(2).any(1).all()


def test_pickle_draws_the_same_samples():
    distribution = gs.UniformSurface(MESH, [4, 5, 6])
    copy = pickle.loads(pickle.dumps(distribution))
    assert repr(copy) == "UniformSurface(<Mesh of 8 vertices and 12 faces>, faces=<array (3,)>)"
    assert_array_equal(draw(copy, 50, device="numpy"), draw(distribution, 50, device="numpy"))


def test_caches_release_a_deleted_mesh():
    mesh, sampler = gs.Mesh(BOX), gs.Sampler(3, device="cpu", dtype="float64")
    sampler.sample(gs.UniformSurface(mesh), 10)
    sampler.integrate(lambda s: s.point.x, gs.UniformSurface(mesh), 100)
    reference = weakref.ref(mesh)
    del mesh
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("faces", "error", "message"),
    [
        ([0, 12], ValueError, "from 0 to 11, not 12"),
        (-1, ValueError, "from 0 to 11, not -1"),
        ([], ValueError, "selects 0 faces"),
        ([True, False], ValueError, r"mask of shape \(2,\).*\(12,\)"),
        ([0.5], TypeError, "integer indices or a Boolean mask"),
    ],
)
def test_invalid_faces_raise(faces, error, message):
    with pytest.raises(error, match=message):
        gs.UniformSurface(MESH, faces)


def test_misuse_names_the_fix():
    with pytest.raises(TypeError, match=r"not a Trimesh: construct one with Mesh\(mesh\)"):
        gs.UniformSurface(BOX)
    with pytest.raises(TypeError, match="faces must be constant"):
        gs.Sampler(4, device="cpu").sample_walks(
            lambda p, rng: gs.UniformSurface(MESH, rng.random()), lambda p, rng, _: p.stop(), 10
        )
    with pytest.raises(TypeError, match="directions or rotations"):
        gs.check(gs.UniformSurface(MESH))
