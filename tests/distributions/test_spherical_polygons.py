"""`SphericalTriangle` and `SphericalRectangle`, against Arvo's formulas in mpmath."""

import itertools

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import gpusample as gs
from tests.support.helpers import assert_within, draw, get_epsilon

TILT = Rotation.from_rotvec((0.4, -1.1, 0.7)).as_matrix()
TRIANGLES = {
    "octant": np.eye(3),
    "clockwise": [(1, 0, 2), (-1, -3, 2), (0, 2, 1)],
    "1e-8 sr": [(0, 0, 1), (2e-4, 0, 1), (1e-4, 2e-4, 2)],
    "needle from the apex": [(0, 0, 1), (1, 0, 1), (1, 1e-6, 1)],
    "needle to the apex": [(1, 0, 1), (1, 1e-6, 1), (0, 0, 1)],
    "obtuse sliver": [(0, 1e-5, 1), (-1, 0, 1), (2, 0, 1)],
    "nearly 2π": [(1, 0, 1e-6), (-1, 1, 1e-6), (-1, -2, 1e-6)],
    "first edge near π": [(1, 0, 1e-5), (-1, 0, 1e-5), (0, 1, 1e-5)],
    "opposite edge near π": [(0, 1, 1e-5), (1, 0, 1e-5), (-1, 0, 1e-5)],
    "grazing": [(1, 0, 1e-6), (2, 1, 1e-6), (2, -1, 1e-6)],
}
RECTANGLES = {
    "overhead": [(-1, -2, 1), (3, 0, 0), (0, 2.5, 0)],
    "1e-8 sr": [(0.3, 0.2, 1), (1e-4, 0, 0), (0, 1e-4, 0)],
    "strip": [(-5, 1, 1), (0, 1e-5, 0), (20, 0, 0)],
    "nearly 2π": [(-1, -1, 1e-6), (2, 0, 0), (0, 2, 0)],
    "above a corner": [(0, 0, 1e-5), (2, 0, 0), (0, 2, 0)],
    "above an edge": [(-1, 0, 1e-5), (2, 0, 0), (0, 2, 0)],
    "grazing": [(1, 1, 1e-6), (2, 0, 0), (0, 2, 0)],
    "parallelogram": [(1, 0, 1), (2, 1, 0), (1, 2, 0)],
}
CASES = {gs.SphericalTriangle: TRIANGLES, gs.SphericalRectangle: RECTANGLES}


def normalize(v):
    return v / mp.norm(v)


def compute_tangent(origin, target):
    return normalize(target - mp.fdot(origin, target) * origin)


def compute_angle(a, b, c):
    return mp.acos(mp.fdot(compute_tangent(a, b), compute_tangent(a, c)))


def compute_girard_area(a, b, c):
    return compute_angle(a, b, c) + compute_angle(b, c, a) + compute_angle(c, a, b) - mp.pi


def compute_arvo_sample(b, a, c, area, u):
    """Return the sample of Arvo (1995), whose apex is b."""
    alpha = compute_angle(a, b, c)
    s, t = mp.sin(area - alpha), mp.cos(area - alpha)
    p, q = t - mp.cos(alpha), s + mp.sin(alpha) * mp.fdot(a, b)
    cos = ((q * t - p * s) * mp.cos(alpha) - q) / ((q * s + p * t) * mp.sin(alpha))
    end = cos * a + mp.sqrt(abs(1 - cos * cos)) * compute_tangent(a, c)
    z = 1 - u * (1 - mp.fdot(end, b))
    return z * b + mp.sqrt(abs(1 - z * z)) * compute_tangent(b, end)


@mp.workdps(80)
def compute_reference(vectors, is_rectangle, uniforms):
    """Return the solid angle and the samples."""
    a, b, c = (mp.matrix(x) for x in vectors.tolist())
    apex, *others = map(normalize, (a, a + b, a + b + c, a + c) if is_rectangle else (a, b, c))
    fan = [(apex, *pair) for pair in itertools.pairwise(others)]
    areas, samples = [compute_girard_area(*x) for x in fan], []
    for u1, u2 in uniforms.tolist():
        area = u1 * sum(areas)
        index = int(is_rectangle and area > areas[0])
        samples.append(list(compute_arvo_sample(*fan[index], area - index * areas[0], u2)))
    return float(sum(areas)), np.array(samples, float)


def assert_matches_reference(cls, vectors, dtype, is_per_sample):
    """The error is at most a few ε, and the effect of changing the uniforms by as much."""
    epsilon = get_epsilon(dtype)
    u = np.array(list(itertools.product([0, 0.3, 0.8, 1], [0, 2.0**-32, 0.6, 1])), dtype)
    shifted = [np.clip(u.astype(float) + x * epsilon, 0, 1) for x in (0, -4, 4)]
    area, samples = compute_reference(vectors, cls is gs.SphericalRectangle, np.vstack(shifted))
    expected, *neighbors = samples.reshape(3, -1, 3)
    dist = cls(*(np.tile(x, (len(u), 1)) if is_per_sample else x for x in vectors))
    actual = gs.asnumpy(dist.warp(u))
    # The vertices are rounded to float64 unit vectors, which some cases amplify by 1e6.
    tolerance = 6 * epsilon + 1e-9 + sum(abs(x - expected).max(axis=1) for x in neighbors)
    assert (abs(actual - expected).max(axis=1) <= tolerance).all()
    assert_allclose(np.linalg.norm(actual.astype(float), axis=1), 1, atol=5 * epsilon)
    assert_allclose(gs.asnumpy(dist.solid_angle), area, rtol=epsilon + 1e-9)
    assert_allclose(gs.asnumpy(dist.pdf(actual)), 1 / area, rtol=epsilon + 1e-9)


@pytest.mark.parametrize("cls", CASES)
@pytest.mark.parametrize(("device", "is_per_sample"), [("cpu", False), ("numpy", True)])
def test_samples_and_solid_angle_match_mpmath(cls, device, on_device, is_per_sample, dtype):
    for vectors in CASES[cls].values():
        vectors = np.array(vectors) @ (TILT if is_per_sample else np.eye(3))
        assert_matches_reference(cls, vectors.astype(dtype), dtype, is_per_sample)


@pytest.mark.parametrize("cls", CASES)
@pytest.mark.parametrize("device", ["cpu"])
def test_float32_kernel_with_per_sample_vertices_matches_mpmath(cls, device, on_device):
    """Some cases are compact, and the others take the kernel's float64 branch."""
    for vectors, scale in zip(CASES[cls].values(), itertools.cycle([1, 1e-7, 1e9]), strict=False):
        vectors = scale * np.array(vectors) @ TILT
        assert_matches_reference(cls, vectors.astype(np.float32), np.float32, True)


@pytest.mark.parametrize(
    ("cls", "vectors"),
    [
        (
            gs.SphericalTriangle,
            [
                (-1.1409793, 0.320431, -0.10882294),
                (-1.05204, -2.7681165, -0.98336),
                (4.128213, 3.5598197, 1.7539561),
            ],
        ),
        (
            gs.SphericalRectangle,
            [
                (2.2494733, -0.4497589, 0.8974182),
                (-14.160638, 6.9861226, 7.0580673),
                (24.824083, -14.847068, -20.325478),
            ],
        ),
    ],
)
@pytest.mark.parametrize("device", ["cpu"])
def test_area_that_rounds_up_does_not_pass_the_last_edge(cls, vectors, device, on_device):
    """These are within 1e-6 of 2π, where the last ulp of the area sweeps most of the horizon."""
    assert_matches_reference(cls, np.float32(vectors), np.float32, True)


@pytest.mark.parametrize("device", ["cuda"])
def test_cuda_matches_mpmath(device, on_device):
    vectors = (np.array(RECTANGLES["1e-8 sr"]) @ TILT).astype(np.float32)
    assert_matches_reference(gs.SphericalRectangle, vectors, np.float32, True)


@pytest.mark.parametrize(
    ("cls", "name"), [(gs.SphericalTriangle, "nearly 2π"), (gs.SphericalRectangle, "overhead")]
)
def test_passes_check(cls, name):
    assert gs.check(cls(*np.array(CASES[cls][name]) @ TILT), 40_000, dtype="float32")


def test_pdf_is_zero_outside_a_triangle_thinner_than_float32_resolves():
    needle = gs.SphericalTriangle(*np.array([(0, 0, 1), (0.1, 0, 1), (0.1, 1e-10, 1)]) @ TILT)
    outside = (np.array([(0, 0, -1), (1, 0, 0), (0.05, 1e-5, 1)]) @ TILT).astype(np.float32)
    assert needle.pdf(outside).tolist() == [0, 0, 0]
    assert needle.logpdf(outside).tolist() == [-np.inf] * 3
    assert np.isnan(needle.pdf((0, 0, 0)))


@pytest.mark.parametrize("cls", CASES)
def test_samples_on_edges_near_pi_have_a_density(cls):
    rng, count = np.random.default_rng(1), 2000
    offsets = 10 ** rng.uniform(-9, -3, (2, count, 1)) * rng.normal(size=(2, count, 3))
    apex = rng.normal(size=(count, 3))
    first = offsets[0] - 2 * apex
    last = offsets[1] + np.where(rng.random((count, 1)) < 0.5, apex, rng.normal(size=(count, 3)))
    is_valid = abs(np.linalg.det(np.stack([apex, first, last], 1))) > 1e-12
    vectors = (apex, first, last) if cls is gs.SphericalRectangle else (apex, apex + first, last)
    dist = cls(*(x[is_valid] for x in vectors))
    for u1 in (0, 1):
        assert (dist.pdf(dist.warp(np.full((*dist.shape, 2), (u1, 0.6)))) > 0).all()


def test_traced_float32_solid_angle_is_accurate_when_grazing():
    a, b, c = np.float32(np.array([(1, 0, 1e-4), (2, 1, 1e-4), (2, -1, 1e-4)]) @ TILT)
    expected = compute_reference(np.array([a, b, c]), False, np.empty((0, 2)))[0]

    def compute_solid_angle(u):
        return gs.SphericalTriangle(gs.Vec3(*(x + 0 * u[0] for x in a)), b, c).solid_angle

    sampler = gs.Sampler(1, device="cpu", dtype="float32")
    result = sampler.integrate(compute_solid_angle, gs.UnitCube(2), 100)
    assert result.fused
    assert_allclose(result.value, expected, rtol=4 * get_epsilon(np.float32))


def compute_form_factor(height):
    """Return the form factor to the unit square, from a parallel element below one corner."""
    ratio = 1 / np.hypot(1, height)
    return ratio * np.arctan(ratio) / np.pi


def test_batch_of_lights_matches_the_form_factor():
    heights = np.array([1e-3, 1, 1e4])
    light = gs.SphericalRectangle(heights[:, None] * (0, 0, 1), (1, 0, 0), (0, 1, 0))
    result = gs.Sampler(1).integrate(lambda d: d.z / np.pi, light, 20_000)
    assert_within(result, compute_form_factor(heights))


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_walk_samples_a_light_that_depends_on_its_state(device):
    def start(p, rng):
        p.height = 1 + rng.random()

    def step(p, rng, tallies):
        corner = gs.Vec3(0, 0, p.height)
        light = gs.SphericalTriangle(corner, corner + (1, 0, 0), corner + (1, 1, 0))  # noqa: RUF005
        estimate = 2 * rng.sample(light).z / np.pi * light.solid_angle
        tallies.ratio.add(estimate / compute_form_factor(p.height))
        p.stop()

    sampler = gs.Sampler(1, device=device, dtype="float32")
    result = sampler.simulate_walks(start, step, 20_000, tallies={"ratio": gs.Tally()})
    assert result.fused == (device == "cpu")
    assert_within(result["ratio"], 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gs.SphericalTriangle((1, 0, 0), (0, 1, 0), (1, 1, 0)), "a, b and c must span"),
        (lambda: gs.SphericalTriangle(*np.array([(0, 0, 1), (1, 0, 1), (2, 0, 1)]) @ TILT), "span"),
        (lambda: gs.SphericalTriangle((1, 2, 3), (1, 2, 3), (2, 4, 6)), r"c=\(2.0, 4.0, 6.0\)$"),
        (lambda: gs.SphericalTriangle((1, 0, 0), (0, 1, 0), [(0, 0, 1), (-1, 0, 0)]), "in row 1"),
        (lambda: gs.SphericalTriangle((1, 0, 0), (0, np.nan, 0), (0, 0, 1)), "b must be finite"),
        (lambda: gs.SphericalRectangle((0, 0, 1), (1, 0, 0), (2, 0, 0)), "edge_y must span"),
        (lambda: gs.SphericalRectangle((-1, -1, 0), (3, 0, 0), (0, 2, 0)), "contain the origin"),
        (lambda: gs.SphericalRectangle((0, 0, 1), (0, 0, 0), (0, 1, 0)), "edge_x must be finite"),
    ],
)
def test_degenerate_polygon_raises(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_row_that_becomes_degenerate_gives_nan():
    c = np.array([(0, 0, 1.0), (0, 0, 1)])
    triangle = gs.SphericalTriangle((1, 0, 0), (0, 1, 0), c)
    c[1] = (1, 1, 0)
    assert np.isnan(draw(triangle, device="numpy")).tolist() == [[False] * 3, [True] * 3]
    assert_allclose(triangle.solid_angle, [np.pi / 2, np.nan])


def test_float32_kernel_gives_nan_for_rows_that_become_invalid():
    vertices = np.tile(np.float32([(1, 0, 2), (0, 1, 2), (0, 0, 2)]), (5, 1, 1))
    a, b, c = (np.ascontiguousarray(vertices[:, i]) for i in range(3))
    triangle = gs.SphericalTriangle(a, b, c)
    c[1:] = (0.25, 0.75, 2), (0, 0, 0), (0, np.inf, 1), (np.nan, 0, 1)
    samples = gs.Sampler(1, device="cpu", dtype="float32").sample(triangle)
    assert np.isnan(samples).tolist() == [[False] * 3] + [[True] * 3] * 4
