"""Walks and integrals on meshes, against deterministic solutions and conservation laws."""

import numpy as np
import pytest
import trimesh

import gpusample as gs
from tests.support.helpers import assert_within
from tests.support.walks import REFERENCE_CASES

TORUS = trimesh.creation.torus(1, 0.6, 25, 20)
#: Each case's layers, as (μa, μs, g, thickness), and their refractive index.
LAYERS = {
    "refractive slab": ([(10, 90, 0.75, 0.02)], 1.5),
    "refractive half-space": ([(1, 9, 0, 10)], 1.5),
    "three layers": ([(1, 100, 0.9, 0.1), (1, 10, 0, 0.1), (2, 10, 0.7, 0.2)], 1.37),
}


def build_squares(heights, widths):
    """Return centred squares that face +z. Square k has the faces 2k and 2k + 1."""
    corners = [(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)]
    vertices = [(x * w, y * w, z) for z, w in np.broadcast(heights, widths) for x, y in corners]
    faces = 4 * np.arange(len(heights))[:, None, None] + [(0, 1, 2), (0, 2, 3)]
    return gs.Mesh(vertices, faces.reshape(-1, 3))


def simulate_layers(sampler, layers, index, n):
    """Medium k lies below square k, and the first and the last medium are air."""
    absorption, scattering, g, thickness = np.array(layers, float).T
    mesh, extinction = build_squares(np.cumsum([0, *thickness]), 20), absorption + scattering
    properties = np.c_[1 / extinction, scattering / extinction, g, np.full(len(layers), index)]
    media = gs.Table(np.vstack([(1e9, 0, 0, 1), properties, (1e9, 0, 0, 1)]))

    def start(p, rng):
        p.position, p.direction = gs.Vec3(0, 0, -1), gs.Vec3(0, 0, 1)
        p.weight, p.medium, p.face = 1.0, 0, -1

    def step(p, rng, tallies):
        free_path, albedo, anisotropy, _ = media[p.medium]
        d, flight = p.direction, rng.sample(gs.Exponential(free_path))
        hit = mesh.intersect(p.position, d, exclude=p.face, max_distance=flight)
        near, far = (hit.face // 2 + np.where(hit.front, x, 1 - x) for x in (1, 0))
        eta = media[far, 3] / media[near, 3]
        reflects = rng.random() < gs.fresnel_reflectance(d.dot(hit.normal), eta)
        p.medium = np.where(hit.found, np.where(hit.found & reflects, near, far), p.medium)
        tallies.reflected.add(p.weight, where=p.medium == 0)
        tallies.transmitted.add(p.weight, where=p.medium > len(layers))
        p.weight = rng.apply_roulette(np.where(hit.found, 1, albedo) * p.weight, 1e-2)
        p.stop((p.medium == 0) | (p.medium > len(layers)) | (p.weight == 0))
        p.position, p.face = np.where(hit.found, hit.point, p.position + flight * d), hit.face
        deflected = np.where(reflects, d.reflect(hit.normal), d.refract(hit.normal, eta))
        scattered = rng.sample(gs.HenyeyGreenstein(anisotropy, axis=d))
        p.direction = np.where(hit.found, deflected, scattered)

    tallies = {"reflected": gs.Tally(), "transmitted": gs.Tally()}
    return sampler.simulate_walks(start, step, n, tallies=tallies)


def build_inward_source(mesh, faces=None):
    """Return a `start` that emits by the cosine law, against the faces' outward normals."""

    def start(p, rng, *_):
        source = rng.sample(gs.UniformSurface(mesh, faces))
        p.position, p.face = source.point, source.face
        p.direction = rng.sample(gs.CosineHemisphere(axis=-source.normal))

    return start


@pytest.mark.parametrize(
    ("name", "device", "n"),
    [*((name, "cpu", 100_000) for name in LAYERS), ("refractive slab", "numpy", 10_000)],
)
def test_fresnel_layers(name, device, n):
    result = simulate_layers(gs.Sampler(1, device=device, dtype="float32"), *LAYERS[name], n)
    assert result.fused == (device == "cpu")
    for tally_name, expected in REFERENCE_CASES[name].expected.items():
        assert_within(result[tally_name], expected)
        assert result[tally_name].stderr < 0.7 / np.sqrt(n)


@pytest.mark.parametrize(("device", "n"), [("cpu", 2**19), ("cuda", 2**13)])
def test_blocked_view_factor(device, n):
    mesh = build_squares([0, 0.75, 1], [1, 0.5, 1])

    def hits_receiver(source, d):
        return mesh.intersect(source.point, d, exclude=source.face).face >= 4

    distributions = gs.UniformSurface(mesh, faces=[0, 1]), gs.CosineHemisphere()
    estimate = gs.Sampler(2, device=device, dtype="float32").mean(hits_receiver, distributions, n)
    assert estimate.fused
    assert_within(estimate, 0.11562060)
    assert estimate.stderr < 0.35 / np.sqrt(n)


@pytest.mark.parametrize(("aspect_ratio", "unit"), [(0.5, 1), (1, 1e-9), (5, 1e6)])
def test_clausing_factor(aspect_ratio, unit):
    """The 256-gon changes the factor by under 1e-4."""
    mesh = gs.Mesh(trimesh.creation.cylinder(1, 2 * aspect_ratio, 256).apply_scale(unit))

    def step(p, rng, tallies):
        hit = mesh.intersect(p.position, p.direction, exclude=p.face)
        tallies.transmitted.add(1, where=hit.normal.z < -0.5)
        p.stop(abs(hit.normal.z) > 0.5)  # A miss would raise, since its normal is NaN.
        p.position, p.face = hit.point, hit.face
        p.direction = rng.sample(gs.CosineHemisphere(axis=hit.normal))

    result = gs.Sampler(3, device="cpu", dtype="float32").simulate_walks(
        build_inward_source(mesh, mesh.normals[:, 2] < -0.5),
        step,
        100_000,
        tallies={"transmitted": gs.Tally()},
    )
    expected = REFERENCE_CASES[f"tube {aspect_ratio}"].expected["transmitted"]
    assert_within(result["transmitted"], expected)


def test_mean_path_is_4v_over_s(dtype):
    mesh = gs.Mesh(TORUS)

    def step(p, rng, tallies, free_path, g):
        flight = rng.sample(gs.Exponential(free_path))
        hit = mesh.intersect(p.position, p.direction, exclude=p.face)
        tallies.path.add(np.where(hit.found & ~hit.front, np.minimum(flight, hit.distance), 0))
        p.stop(~hit.found | hit.front | (hit.distance < flight))
        p.position, p.face = p.position + flight * p.direction, -1
        p.direction = rng.sample(gs.HenyeyGreenstein(g, axis=p.direction))

    result = gs.Sampler(4, device="cpu", dtype=dtype).simulate_walks(
        build_inward_source(mesh),
        step,
        50_000,
        tallies={"path": gs.Tally()},
        args=([np.inf, 0.3, 0.3], [0, -0.5, 0.9]),
    )
    assert_within(result["path"], 4 * TORUS.volume / TORUS.area)
    assert (result["path"].stderr < 0.01).all()


def test_view_factor_matrix_is_reciprocal():
    mesh, n = gs.Mesh(TORUS), 4 * 10**6

    def step(p, rng, tallies):
        hit = mesh.intersect(p.position, p.direction, exclude=p.face)
        tallies.exchange.add(mesh.area, at=(p.face, hit.face))
        p.stop()

    exchange = gs.Sampler(5, device="cpu", dtype="float32").simulate_walks(
        build_inward_source(mesh), step, n, tallies={"exchange": gs.Tally((1000, 1000))}
    )["exchange"]
    assert exchange.outside.value == 0
    assert_within(exchange.sum(axis=1) / mesh.areas, 1, errors=5.5)
    assert not exchange.value.diagonal().any()
    # A_i F_ij = A_j F_ji, on the pairs with enough hits for a normal approximation.
    i, j = np.nonzero(np.triu(exchange.value + exchange.value.T) > 60 * mesh.area / n)
    difference = exchange[i, j] - exchange[j, i]
    z_scores = difference.value / difference.stderr
    assert len(z_scores) > 2000
    assert abs(z_scores).max() < 6.5
    assert 0.9 < z_scores.std() < 1.1
