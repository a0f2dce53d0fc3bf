"""Checks of the nested loop, through `Mesh.intersect` in fill, reduce and loop kernels."""

import numpy as np

import gpusample as gs
from benchmarks.gpu_check.walk_cases import create_sampler
from benchmarks.workload import EMULATED, scale_count
from gpusample.backends.registry import open_backend
from tests.support import rays

#: Rounding moves a few rays across an edge, so this fraction of them must agree.
MIN_AGREEING_FRACTION = 0.999


def build_mesh():
    return gs.Mesh(*rays.build_torus(scale_count(20_000)))


def check_rays(dtype, count=100_003):
    mesh, shape = build_mesh(), (2, scale_count(count), 3)
    origins, directions = np.random.default_rng(1).normal(size=shape).astype(dtype)
    actual = mesh.intersect(*map(open_backend("cuda").asarray, (origins, directions)))
    with open_backend("numpy").use_device():
        expected = mesh.intersect(origins, directions)
    agrees = gs.asnumpy(actual.face) == expected.face
    assert agrees.mean() >= MIN_AGREEING_FRACTION, f"only {agrees.mean():.2%} of the faces agree"
    np.testing.assert_array_equal(gs.asnumpy(actual.front)[agrees], expected.front[agrees])
    tolerance = np.finfo(dtype).eps ** 0.5
    for name in ("distance", "point", "normal"):
        values = gs.asnumpy(getattr(actual, name)), getattr(expected, name)
        is_close = np.isclose(*values, 0, tolerance, equal_nan=True)
        assert is_close.mean() >= MIN_AGREEING_FRACTION, f"{name} differs from NumPy's"


def check_integrand(dtype, count=100_003):
    mesh = build_mesh()
    actual, expected = (
        create_sampler(dtype, device).mean(
            lambda d: mesh.intersect((0, 0, 0.1), d).found, gs.UniformSphere(), scale_count(count)
        )
        for device in ("cuda", "numpy")
    )
    assert actual.fused, "the integrand ran on arrays"
    np.testing.assert_allclose(actual.value, expected.value, 0, 1 - MIN_AGREEING_FRACTION)


def check_bounces(dtype, count=20_003):
    mesh = build_mesh()
    actual, expected = (
        rays.simulate_bounces(create_sampler(dtype, device), mesh, scale_count(count), 2)
        for device in ("cuda", "numpy")
    )
    assert actual.fused, "the walk ran on arrays"
    error = abs(actual["hits"].value - expected["hits"].value).sum() / 2
    assert error < 0.01, f"{error:.1%} of the hits differ from NumPy's"


def check_leaks(dtype, count=2_500_000):
    """The mesh has ridges, which need the second cast, and slivers."""
    vertices, faces = rays.build_star()
    vertices, faces = rays.split_edges(rays.rotate_obliquely(vertices), faces)
    for offset in (0, 3000 if dtype == "float32" else 1):
        mesh, walk_count = gs.Mesh(vertices + offset, faces), scale_count(count, 33)
        result = rays.simulate_bounces(create_sampler(dtype), mesh, walk_count, 100)
        assert not (lost_count := rays.count_lost_walks(result)), f"{lost_count} walks were lost"


#: Each compiles a kernel, which takes seconds on the emulator. tests/meshes has the same kernels.
CHECKS = {"rays": check_rays, "bounces": check_bounces}
if not EMULATED:
    CHECKS |= {"integrand": check_integrand, "leaks": check_leaks}


def exercise_meshes(dtype):
    """Run each check at a size that suits compute-sanitizer."""
    for check in CHECKS.values():
        check(dtype, 301)
