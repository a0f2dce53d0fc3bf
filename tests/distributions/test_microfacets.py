"""Anisotropic `GGX`, `GGXVisibleNormals` and `Reflected`, against mpmath and Mitsuba."""

import itertools

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusample as gs
from tests.support.helpers import assert_within, draw, get_epsilon, import_or_skip

ALPHAS = [(1e-30, 1e-30), (1e-15, 1e6), (1e-3, 0.05), (0.6, 0.2), (1, 1), (1e6, 30)]
VIEWS = [(0, 0, 1), (-0.6, 0.3, 0.5), (1, 2, 1e-6), (0, -1, 0)]
#: `TILT` maps the local frame of `TILTED` to the world.
TILTED = {"axis": (2, -1, 2), "tangent": (4, 1, 1)}
TILT = np.array([(2, 2, -1), (-1, 2, 2), (2, -1, 2)]) / 3


def normalize(v):
    return mp.matrix(v) / mp.norm(mp.matrix(v))


@mp.workdps(100)
def compute_reference_sample(alphas, view, u):
    """A view along +z sees every normal, so it also gives the samples of `GGX`."""
    v = normalize([alphas[0] * mp.mpf(view[0]), alphas[1] * mp.mpf(view[1]), view[2]])
    z = (1 - mp.mpf(u[1])) * (1 + v[2]) - v[2]
    h = v + mp.matrix([*(mp.sqrt(abs(1 - z * z)) * f(2 * u[0]) for f in (mp.cospi, mp.sinpi)), z])
    return [float(x) for x in normalize([alphas[0] * h[0], alphas[1] * h[1], h[2]])]


@mp.workdps(100)
def compute_reference_log_density(alphas, view, m):
    (ax, ay), v, m = map(mp.mpf, alphas), normalize(view), normalize(m)
    distribution = 1 / (mp.pi * ax * ay * ((m[0] / ax) ** 2 + (m[1] / ay) ** 2 + m[2] ** 2) ** 2)
    masking_over_cos = 2 / (v[2] + mp.norm(mp.matrix([ax * v[0], ay * v[1], v[2]])))
    return float(mp.log(masking_over_cos * max(mp.fdot(v, m), 0) * distribution * (m[2] >= 0)))


def build_cases():
    for alphas in ALPHAS:
        yield alphas, VIEWS[0], gs.GGX(alphas[0], alpha_y=alphas[1])
        for view in VIEWS:
            yield alphas, view, gs.GGXVisibleNormals(alphas[0], view, alpha_y=alphas[1])


def test_samples_match_mpmath(dtype):
    epsilon = get_epsilon(dtype)
    u = np.array(list(itertools.product([0.1, 0.45, 0.8], [2.0**-32, 0.3, 0.99])), dtype)
    for alphas, view, dist in build_cases():
        expected = [compute_reference_sample(alphas, view, x) for x in u.tolist()]
        # Each component is compared relative to its scale, and sums in h may cancel.
        scales = np.minimum([*alphas, 1], 1)
        assert_allclose(dist.warp(u) / scales, expected / scales, 40 * epsilon, 40 * epsilon)


def test_ends_of_the_uniforms_give_unit_vectors_above_the_horizon(dtype):
    u = np.array(list(itertools.product([0, 0.25, 0.5, 1], [0, 1])), dtype)
    for _, _, dist in build_cases():
        m = dist.warp(u).astype(float)
        assert_allclose(np.linalg.norm(m, axis=1), 1, atol=3 * get_epsilon(dtype))
        assert (m[:, 2] >= 0).all()


def test_pdf_and_logpdf_match_mpmath():
    for alphas, view, dist in build_cases():
        m = np.vstack([dist.warp([(0.1, 0.2), (0.7, 0.6)]), (-1, -1, 3), (1, 1, -1)])
        expected = [compute_reference_log_density(alphas, view, x) for x in m.tolist()]
        assert_allclose(dist.logpdf(m), expected, rtol=1e-13, atol=1e-13)
        assert_allclose(dist.pdf(m), np.exp(expected), rtol=1e-12)


def test_logpdf_where_pdf_overflows_or_underflows():
    m, alphas = [(0, 0, 1), (1, 1, 1)], (1e-200, 1e-200)
    for view, dist in (
        (VIEWS[0], gs.GGX(1e-200)),
        (VIEWS[0], gs.GGX(1e-200, alpha_y=1e-200)),
        (VIEWS[1], gs.GGXVisibleNormals(1e-200, VIEWS[1])),
    ):
        expected = [compute_reference_log_density(alphas, view, x) for x in m]
        assert_allclose(dist.logpdf(m), expected, rtol=1e-14)
    reflected = gs.Reflected(gs.VonMisesFisher(1e4), (0, 0, 1))
    expected = np.log(1e4 / (2 * np.pi)) + 1e4 * (0.5**0.5 - 1) - np.log(4 * 0.5**0.5)
    assert_allclose(reflected.logpdf((1, 0, 0)), expected)


def test_matches_mitsuba():
    mi = import_or_skip("mitsuba")
    mi.set_variant("scalar_rgb")
    view, u = np.array(VIEWS[1]) / np.linalg.norm(VIEWS[1]), draw(gs.UnitCube(2), 50)
    wi = mi.Vector3f(*view)
    every, visible = (
        mi.MicrofacetDistribution(mi.MicrofacetType.GGX, 0.6, 0.2, x) for x in (False, True)
    )
    ggx = gs.GGX(0.6, alpha_y=0.2)
    expected = [list(every.sample(wi, [u2, u1])[0]) for u1, u2 in u.tolist()]
    assert_allclose(ggx.warp(u), expected, atol=1e-4)

    normals = gs.GGXVisibleNormals(0.6, view, alpha_y=0.2)
    for dist, reference in ((ggx, every), (normals, visible)):
        m = dist.warp(u)
        assert_allclose(dist.pdf(m), [reference.pdf(wi, x) for x in m.tolist()], rtol=1e-4)

    options = {"distribution": "ggx", "alpha_u": 0.6, "alpha_v": 0.2}
    bsdf, interaction = (
        mi.load_dict({"type": "roughconductor"} | options),
        mi.SurfaceInteraction3f(),
    )
    interaction.wi = wi
    reflected = gs.Reflected(normals, view)
    d = reflected.warp(u)
    d = d[d[:, 2] > 0]
    expected = [bsdf.pdf(mi.BSDFContext(), interaction, x) for x in d.tolist()]
    assert_allclose(reflected.pdf(d), expected, rtol=1e-4)


def test_axis_and_tangent_rotate_the_distribution():
    u, view = draw(gs.UnitCube(2), 20), np.array(VIEWS[1])
    for local, tilted in (
        (gs.GGX(0.6), gs.GGX(0.6, **TILTED)),
        (gs.GGX(0.6, alpha_y=0.2), gs.GGX(0.6, alpha_y=0.2, **TILTED)),
        (
            gs.GGXVisibleNormals(0.6, view, alpha_y=0.2),
            gs.GGXVisibleNormals(0.6, view @ TILT, alpha_y=0.2, **TILTED),
        ),
    ):
        m = local.warp(u)
        assert_allclose(tilted.warp(u), m @ TILT, atol=1e-14)
        assert_allclose(tilted.pdf(m @ TILT), local.pdf(m))


DISTRIBUTIONS = {
    "anisotropic": gs.GGX(0.05, alpha_y=0.7, **TILTED),
    "visible": gs.GGXVisibleNormals(0.6, np.array(VIEWS[2]) @ TILT, alpha_y=0.2, **TILTED),
    "reflected, with back faces": gs.Reflected(gs.GGX(0.5), (1, 0, 0.3)),
    "reflected, two-sided": gs.Reflected(gs.HenyeyGreenstein(0.3), (1, 0, 1)),
    "reflected mixture": gs.Reflected(gs.Mixture([gs.GGX(0.1), gs.UniformCone(1)]), (1, 0, 2)),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_passes_check_and_integrates_its_pdf(name):
    dist = DISTRIBUTIONS[name]
    assert gs.check(dist, 20_000, dtype="float32", device="numpy")
    result = gs.Sampler(1, device="numpy").integrate(lambda d: dist.pdf(d), dist, 1000)
    assert_allclose(result.value, 1, rtol=1e-9)  # The density of a sample is its `pdf`.


def test_reflected_pdf_at_grazing_angles_in_float32():
    view = np.array([1, 0, 1e-3]) @ TILT
    dist = gs.Reflected(gs.GGXVisibleNormals(1e-3, view, axis=TILTED["axis"]), view)
    result = gs.Sampler(1, dtype="float32").integrate(lambda d: dist.pdf(d), dist, 10_000)
    assert_allclose(result.value, 1, rtol=1e-3)
    assert dist.pdf(-view) == 0


def test_per_sample_parameters_match_single_values(device):
    alphas, views = np.array([0.1, 0.4, 2.0]), np.array(VIEWS[:3]) @ TILT

    def build(alpha, view):
        return gs.Reflected(gs.GGXVisibleNormals(alpha, view, alpha_y=alpha / 2, **TILTED), view)

    actual = draw(build(alphas, views), device=device, dtype="float32")
    sampler = gs.Sampler(1, device="numpy", dtype="float32")
    expected = [sampler.sample(build(*x)) for x in zip(alphas, views, strict=True)]
    assert_allclose(actual, expected, atol=2e-6)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_walk_with_traced_parameters_integrates_a_density(device):
    def start(p, rng):
        p.view, p.alpha = rng.sample(gs.UniformCone(0.5)), 0.01 + 0.01 * rng.random()

    def step(p, rng, tallies):
        normals = gs.GGXVisibleNormals(p.alpha, p.view)
        m = rng.sample(normals)
        tallies.mass.add(gs.GGX(p.alpha).pdf(m) / normals.pdf(m))
        p.stop()

    result = gs.Sampler(1, device=device).simulate_walks(
        start, step, 2000, tallies={"mass": gs.Tally()}
    )
    assert result.fused == (device == "cpu")
    assert_within(result["mass"], 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gs.GGX(1, alpha_y=[1, 0]), r"alpha_y must be in \(0, 1e\+06\], not 0 in row 1"),
        (lambda: gs.GGX(1, alpha_y=2, tangent=(0, 0, 1)), "tangent must be at least"),
        (lambda: gs.GGX(1, alpha_y=2).inverse(0.5), "not a function of θ alone"),
        (lambda: gs.GGXVisibleNormals(1, (1, 0, -1e-9)), "view must be on or above the horizon"),
        (lambda: gs.GGXVisibleNormals(1, np.eye(3), axis=(1, -1, -1)), "view must .* in row 1"),
        (lambda: gs.GGXVisibleNormals(1, (0, 0, 0)), "view must be finite and not zero"),
        (lambda: gs.Reflected(gs.GGX([1, 2]), np.ones((3, 3))), "do not broadcast"),
    ],
)
def test_invalid_parameter_raises(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_reflected_needs_a_direction_distribution():
    with pytest.raises(TypeError, match="normals must be a direction distribution"):
        gs.Reflected(gs.UniformDisk(), (0, 0, 1))


def test_view_that_moves_below_the_horizon_gives_nan():
    views = np.ones((2, 3))
    dist = gs.Reflected(gs.GGXVisibleNormals(0.3, views), views)
    views[1, 2] = -1
    assert np.isnan(draw(dist, device="numpy")).tolist() == [[False] * 3, [True] * 3]


def test_checkpoint_identifies_the_normals_of_reflected(tmp_path):
    def integrate(alpha):
        dist, path = gs.Reflected(gs.GGX(alpha), (0, 1, 1)), tmp_path / "job.json"
        return gs.Sampler(1, device="numpy").mean(lambda d: d.z, dist, 1000, checkpoint=path).value

    assert integrate(0.3) == integrate(0.3)
    with pytest.raises(ValueError, match="checkpoint"):
        integrate(0.4)


def test_shared_view_array_gives_the_results_of_a_copy_and_nan_for_invalid_rows():
    views = np.tile(np.float32([0.3, -0.4, 2]), (5, 1))
    copied_views = views.copy()
    normals = gs.GGXVisibleNormals(0.2, views)
    shared, separate = gs.Reflected(normals, views), gs.Reflected(normals, copied_views)
    views[1:] = copied_views[1:] = (0, 0, 0), (np.inf, 0, 1), (0, np.nan, 1), (0, 0, -1)
    actual, expected, normal = (
        gs.Sampler(1, device="cpu", dtype="float32").sample(x) for x in (shared, separate, normals)
    )
    np.testing.assert_array_equal(actual, expected)
    for samples in (actual, normal):
        assert np.isnan(samples).tolist() == [[False] * 3] + [[True] * 3] * 4
    copied_views[0] = (1, 0, 1)
    assert (gs.Sampler(1, device="cpu", dtype="float32").sample(separate)[0] != actual[0]).all()
