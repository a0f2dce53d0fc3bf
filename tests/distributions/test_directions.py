"""Every direction distribution against its textbook formulas in mpmath, over its whole range."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import gpusample as gs
from tests.support.distributions import build_distributions
from tests.support.helpers import assert_within, draw, get_epsilon

PI = np.pi
ANGLES = [1e-30, 1e-12, 1e-4, 0.02, PI / 6, 1.0, 1.5, PI / 2 - 1e-7, PI / 2]


def build_cone_reference(c):
    return c, lambda t: 1, lambda t: 1 - mp.cos(t)


def build_power_reference(nu, c=PI / 2):
    return c, lambda t: mp.cos(t) ** nu, lambda t: (1 - mp.cos(t) ** (nu + 1)) / (nu + 1)


def build_coned_reference(c):
    k = mp.pi / (2 * c)

    def mass(t):
        return sum(s * (1 - mp.cos((k + s) * t)) / (k + s) for s in (1, -1)) / 2

    return c, lambda t: mp.cos(k * t), mass


def build_fisher_reference(kappa):
    def density(t):
        return mp.exp(kappa * (mp.cos(t) - 1))

    return (
        (mp.pi, density, lambda t: (1 - density(t)) / kappa)
        if kappa
        else build_cone_reference(mp.pi)
    )


def build_phase_reference(g):
    def inverse(t):
        return (1 + g * g - 2 * g * mp.cos(t)) ** -0.5

    return (
        (mp.pi, lambda t: inverse(t) ** 3, lambda t: (inverse(0) - inverse(t)) / g)
        if g
        else build_cone_reference(mp.pi)
    )


def build_ggx_reference(a):
    def denominator(t):
        return a * a * mp.cos(t) ** 2 + mp.sin(t) ** 2

    return (
        mp.pi / 2,
        lambda t: mp.cos(t) / denominator(t) ** 2,
        lambda t: mp.sin(t) ** 2 / (2 * a * a * denominator(t)),
    )


#: The constructor, the reference function, and the parameter tuples. The reference returns the
#: maximum θ, the density, and the mass below θ; the last two are unnormalised.
SWEEPS = {
    "sphere": (gs.UniformSphere, lambda: build_cone_reference(mp.pi), [()]),
    "hemisphere": (gs.UniformHemisphere, lambda: build_cone_reference(mp.pi / 2), [()]),
    "cosine": (gs.CosineHemisphere, lambda: build_power_reference(mp.mpf(1), mp.pi / 2), [()]),
    "cone": (gs.UniformCone, build_cone_reference, [(c,) for c in [*ANGLES, 2.5, PI - 1e-5, PI]]),
    "power": (
        lambda nu, c: gs.PowerCosine(nu, max_angle=c),
        build_power_reference,
        [(nu, c) for nu in (0, 1e-9, 0.5, 6, 1e4, 1e15, 1e60) for c in (1e-25, 1e-4, 0.5, PI / 2)],
    ),
    "coned": (gs.ConedCosine, build_coned_reference, [(c,) for c in ANGLES]),
    "fisher": (
        gs.VonMisesFisher,
        build_fisher_reference,
        [(k,) for k in (0, 1e-300, 1e-17, 1e-6, 0.3, 1, 7, 17, 38, 45, 1e4, 1e15, 1e60)],
    ),
    "phase": (
        gs.HenyeyGreenstein,
        build_phase_reference,
        [
            (s * g,)
            for g in (0, 1e-30, 1e-9, 1e-3, 0.5, 0.999, 1 - 1e-9, 1 - 2**-53)
            for s in (1, -1)
        ],
    ),
    "ggx": (gs.GGX, build_ggx_reference, [(a,) for a in (1e-30, 1e-8, 1e-3, 0.3, 1, 4, 1e6)]),
}


def build_uniforms(dtype):
    max_uniform = 1 - get_epsilon(dtype) / 2
    u2 = np.array([2.0**-32, 1e-6, 0.003, 0.11, 0.37, 0.5, 0.62, 0.93, 0.9999, max_uniform], dtype)
    return np.stack([np.linspace(0.03, 0.97, len(u2), dtype=dtype), u2], axis=-1)


def compute_polar_angle(d):
    x, y, z = map(mp.mpf, d.tolist())
    return mp.atan2(mp.hypot(x, y), z)


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("name", SWEEPS)
@mp.workdps(400)
def test_warp_and_pdf_are_accurate_to_a_few_ulp(name, dtype):
    """Each result is within a few ulp of the exact result for an input perturbed by a few ulp."""
    construct, build_reference, sweep = SWEEPS[name]
    u, tolerance = build_uniforms(dtype), mp.mpf(4 * get_epsilon(dtype))
    for parameters in sweep:
        distribution = construct(*parameters)
        max_angle, density, mass = build_reference(*map(mp.mpf, parameters))
        max_angle = mp.mpf(max_angle)
        total_mass = mass(max_angle)
        samples = gs.asnumpy(distribution.warp(u))
        assert samples.dtype == dtype
        assert_allclose(
            np.linalg.norm(samples.astype(float), axis=1), 1, rtol=3 * get_epsilon(dtype)
        )
        azimuth = np.arctan2(samples[:, 1], samples[:, 0], dtype=float) / (2 * PI) % 1
        assert_allclose(azimuth, u[:, 0], atol=get_epsilon(dtype), rtol=get_epsilon(dtype))
        densities = gs.asnumpy(distribution.pdf(samples.astype(float))).tolist()
        for quantile, sample, actual in zip(u[:, 1].tolist(), samples, densities, strict=True):
            bounds = [
                min(compute_polar_angle(sample) * (1 + s * tolerance), max_angle) for s in (-1, 1)
            ]
            low, high = (mass(t) / total_mass for t in bounds)
            assert low <= quantile * (1 + tolerance), (parameters, quantile)
            assert high >= quantile * (1 - tolerance), (parameters, quantile)
            if bounds[1] < max_angle:
                angles = mp.linspace(*bounds, 5)
                low, *_, high = sorted(density(t) / (2 * mp.pi * total_mass) for t in angles)
                assert low * (1 - 2 * tolerance) <= actual <= high * (1 + 2 * tolerance), (
                    parameters,
                    quantile,
                )


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("name", SWEEPS)
def test_extreme_uniforms_give_unit_vectors(name, dtype):
    construct, _, sweep = SWEEPS[name]
    extremes = [0, np.finfo(dtype).tiny, 0.25, 0.5, 1 - get_epsilon(dtype) / 2, 1]
    u = np.array([(a, b) for a in extremes for b in extremes], dtype)
    extreme_parameters = {"fisher": [(1.7e308,)], "power": [(1.7e308, 1.0), (2, 5e-324)]}
    extreme_parameters |= {other: [(5e-324,)] for other in ("cone", "coned", "ggx")}
    for parameters in sweep + extreme_parameters.get(name, []):
        lengths = np.linalg.norm(gs.asnumpy(construct(*parameters).warp(u)).astype(float), axis=1)
        assert_allclose(lengths, 1, rtol=3 * get_epsilon(dtype), err_msg=str(parameters))


@pytest.mark.parametrize("name", [name for name, (*_, sweep) in SWEEPS.items() if sweep[0]])
@pytest.mark.parametrize("parameter_dtype", [np.float32, np.float64])
def test_array_parameter_matches_scalar_parameters(device, dtype, name, parameter_dtype):
    construct, _, sweep = SWEEPS[name]
    with np.errstate(over="ignore"):
        table = np.array(sweep).astype(parameter_dtype)
    if parameter_dtype is np.float32:
        is_valid = np.isfinite(table).all(axis=1) & ~((name == "phase") & (abs(table[:, 0]) == 1))
        table = table[is_valid]
    batched = draw(construct(*table.T[:, :, None]), (len(table), 20), device=device, dtype=dtype)
    sampler = gs.Sampler(1, device="numpy", dtype=dtype)
    for row, samples in zip(table, batched, strict=True):
        expected = sampler.sample(construct(*row), 20)
        size = abs(expected[:, :2]).max()
        assert_allclose(
            samples[:, :2], expected[:, :2], rtol=0, atol=40 * get_epsilon(dtype) * size
        )
        assert_allclose(samples[:, 2], expected[:, 2], rtol=0, atol=40 * get_epsilon(dtype))


@pytest.mark.parametrize("name", build_distributions())
def test_compiled_devices_match_numpy(compiled, dtype, name):
    distribution = build_distributions()[name]
    actual, expected = (
        draw(distribution, 20_000, device=x, dtype=dtype) for x in (compiled, "numpy")
    )
    max_ulp = 64 if name == "cosine by sum" else 8
    assert_allclose(actual, expected, rtol=0, atol=max_ulp * get_epsilon(dtype))


@pytest.mark.parametrize(
    ("distribution", "f", "expected"),
    [
        (gs.PowerCosine(3.5), lambda d: d.z, 4.5 / 5.5),
        (gs.PowerCosine(6, max_angle=PI / 6), lambda d: d.z, 0.9424860026),
        (gs.ConedCosine(PI / 6), lambda d: d.z, 0.9569219382),
        (gs.UniformCone(1e-4), lambda d: d.x**2 + d.y**2, 5e-9),
        (gs.VonMisesFisher(1), lambda d: d.z, 0.3130352855),
        (gs.VonMisesFisher(1e-17), lambda d: d.z**2, 1 / 3),
        (gs.VonMisesFisher(1e15), lambda d: d.x**2 + d.y**2, 2e-15),
        (gs.HenyeyGreenstein(-0.4), lambda d: d.z, -0.4),
        (gs.HenyeyGreenstein(0.999), lambda d: d.z, 0.999),
    ],
    ids=lambda x: repr(x) if isinstance(x, gs.Distribution) else "",
)
def test_reference_moments(device, dtype, distribution, f, expected):
    assert_within(
        gs.Sampler(1, device=device, dtype=dtype).mean(f, distribution, 300_000), expected
    )


def test_reference_densities(dtype):
    axis = np.array([0, 0, 1], dtype)
    assert gs.ConedCosine(PI / 6).pdf(axis) == pytest.approx(8 / PI, rel=4 * get_epsilon(dtype))
    assert gs.ConedCosine(PI / 2).pdf(axis) == pytest.approx(1 / PI, rel=4 * get_epsilon(dtype))
    assert gs.UniformCone(1e-4).pdf(axis) == pytest.approx(3.1830989e7, rel=2e-7)
    assert gs.UniformSphere().pdf(axis).dtype == dtype


def test_narrow_von_mises_fisher_is_not_quantised(device, dtype):
    samples = draw(gs.VonMisesFisher(1e15), 5000, device=device, dtype=dtype).astype(float)
    assert stats.kstest((samples[:, :2] ** 2).sum(axis=1) * 1e15 / 2, "expon").pvalue > 1e-3


@pytest.mark.parametrize("kappa", [0.01, 2, 300])
def test_von_mises_fisher_pdf_matches_scipy(kappa):
    mean, points = np.array([2, -1, 2]) / 3, draw(gs.UniformSphere(), 500)
    expected = stats.vonmises_fisher(mean, kappa).pdf(points)
    assert_allclose(gs.VonMisesFisher(kappa, axis=mean).pdf(points), expected, rtol=1e-12)


@pytest.mark.parametrize("name", build_distributions((0, 0, 1)))
def test_pdf_is_positive_at_samples_and_zero_outside_support(name, dtype):
    distribution = build_distributions((1, -2, 0.5))[name]
    assert (distribution.pdf(draw(distribution, 100_000, dtype=dtype)) > 0).all()
    opposite_densities = distribution.pdf(np.array([[-1, 2, -0.5], [-1, 2.1, 0]], dtype))
    has_full_support = name in ("von Mises-Fisher", "Henyey-Greenstein", "axial")
    assert ((opposite_densities > 0) if has_full_support else (opposite_densities == 0)).all()


@pytest.mark.parametrize("angle", [1e-4, 1e-6])
def test_samples_of_narrow_tilted_cone_are_in_support(angle, dtype):
    distribution = gs.UniformCone(angle, axis=(0.3, -0.8, 0.5))
    assert (distribution.pdf(draw(distribution, 200_000, dtype=dtype)) > 0).all()


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: gs.UniformCone(-1), r"angle must be in \[0, π\], not -1"),
        (lambda: gs.UniformCone(30), r"angle must be in \[0, π\], not 30"),
        (lambda: gs.ConedCosine(2), r"angle must be in \[0, π/2\]"),
        (lambda: gs.PowerCosine(-1), r"exponent must be in \[0, inf\), not -1"),
        (lambda: gs.PowerCosine(1, max_angle=2), "max_angle"),
        (lambda: gs.VonMisesFisher([1, 2, np.inf, -1]), "kappa .* not inf in row 2"),
        (lambda: gs.VonMisesFisher([[1, 2], [np.nan, 3]]), r"kappa .* not nan in row \(1, 0\)"),
        (lambda: gs.HenyeyGreenstein(1), r"g must be in \(-1, 1\), not 1"),
        (lambda: gs.GGX(0), "alpha"),
        (lambda: gs.GGX("rough"), "alpha must be real numbers, not 'rough'"),
        (lambda: gs.GGX(None), "alpha must be real numbers, not None"),
        (lambda: gs.GGX(1j), "alpha must be real numbers"),
        (lambda: gs.GGX(np.ma.masked_equal([1.0, 2.0], 2)), "alpha has masked entries"),
        (lambda: gs.GGX([1, 2], axis=np.ones((3, 3))), r"alpha of shape \(2,\) and axis of shape"),
        (lambda: draw(gs.GGX([1, 2]), 3), r"alpha of shape \(2,\) does not broadcast to size"),
        (lambda: gs.CosineHemisphere(method="fast"), "method must be one of"),
        (lambda: gs.UnitCube(0), "k must be"),
        (lambda: gs.UnitCube(10**6), "k must be at most 256"),
        (lambda: gs.Mixture([], []), "laws must hold"),
        (
            lambda: gs.Mixture([gs.UniformBall()]),
            "laws must be a list of direction distributions",
        ),
        (lambda: gs.Mixture([gs.UniformSphere()] * 2, [1]), r"weights .* \(\.\.\., 2\)"),
        (lambda: gs.Mixture([gs.UniformSphere()] * 2, [[1, 1], [0, 0]]), "weights .* in row 1"),
        (lambda: gs.Mixture([gs.UniformSphere()] * 2, [2, -1]), "weights must be finite"),
        (
            lambda: gs.UniformSphere().warp(np.zeros((5, 3))),
            r"u .* \(\.\.\., 2\), not shape \(5, 3\)",
        ),
    ],
)
def test_invalid_parameters_raise(construct, message):
    with pytest.raises((ValueError, TypeError), match=message):
        construct()


def test_parameter_cannot_be_reassigned():
    distribution = gs.VonMisesFisher(3)
    with pytest.raises(AttributeError, match="make a new VonMisesFisher"):
        distribution.kappa = 5
