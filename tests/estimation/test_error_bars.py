"""Standard errors, stopping rules, and what is done with values that are not finite."""

import math
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusample as gs
from tests.support.coverage_cases import ORDINARY_CASES, compute_coverage, estimate_repeatedly
from tests.support.helpers import assert_within, draw, get_epsilon, run_python

SPHERE, COSINE = gs.UniformSphere(), gs.CosineHemisphere()


def compute_error_ratio(estimate, expected):
    """The root mean square of the actual errors over that of `stderr`: ideally 1."""
    return np.linalg.norm(estimate.value - expected) / np.linalg.norm(estimate.stderr)


def test_stderr_is_accurate_under_offset_and_scale(device, dtype):
    def compute_estimate(f):
        return gs.Sampler(1, device=device, dtype=dtype).mean(f, SPHERE, 50_001)

    plain, is_float32 = compute_estimate(lambda d: d.z), dtype is np.float32
    offset = 1e3 if is_float32 else 1e9
    assert compute_estimate(lambda d: offset + d.z).stderr == pytest.approx(plain.stderr, rel=1e-4)
    for scale in (
        (1e-19, 1e19, 1e-30, 1e38) if is_float32 else (1e-19, 1e-170, 1e-300, 1e170, 5e307)
    ):
        scaled = compute_estimate(lambda d, scale=scale: (d.z, scale * d.z))
        assert_allclose(scaled.stderr, [plain.stderr, scale * plain.stderr], rtol=1e-5)
        assert_allclose(scaled.value, [plain.value, scale * plain.value], rtol=1e-3)


def test_stderr_is_at_least_rounding_error(compiled):
    sampler = gs.Sampler(1, device=compiled, dtype="float32", sequence="sobol")
    assert_within(sampler.mean(lambda d: 1e9 + 20 + d.z, SPHERE, 2**16), 1e9 + 20, 1)
    assert_within(sampler.mean(lambda d: 0.1, SPHERE, 2**16), 0.1, 1)
    smooth = sampler.mean(lambda d: np.exp(d.z), SPHERE, 2**22)
    assert smooth.stderr > get_epsilon(np.float32)
    assert_within(smooth, math.sinh(1), 2)


def test_constant_is_exact(device, dtype):
    sampler = gs.Sampler(1, device=device, dtype=dtype)
    assert sampler.integrate(lambda d: 1, SPHERE, 300_001).value == 4 * math.pi
    assert sampler.mean(lambda d: 0.1, COSINE, 300_001).value == float(dtype(0.1))
    assert sampler.mean(lambda d: True, COSINE, 3).value == 1


def test_ten_billion_samples_are_exact_in_bounded_memory():
    code = textwrap.dedent("""
        import gpusample as gs
        sampler = gs.Sampler(1, device="cpu", dtype="float32")
        e = sampler.integrate(lambda d: 3, gs.UniformSphere(), 1e10)
        status = dict(line.split(":", 1) for line in open("/proc/self/status"))
        print(e.value, e.n, status["VmHWM"].split()[0])
    """)
    value, n, kilobytes = run_python("-c", code).stdout.split()
    assert (float(value), int(n)) == (12 * math.pi, 10**10)
    assert int(kilobytes) < 300_000


def test_single_sample_has_infinite_stderr():
    assert gs.Sampler(1, device="cpu").mean(lambda d: d.z, SPHERE, 1).stderr == math.inf


@pytest.mark.parametrize("non_finite", [np.nan, np.inf, -np.inf])
def test_first_non_finite_sample_is_reported(device, dtype, non_finite):
    options = {"device": device, "dtype": dtype}
    z = draw(SPHERE, (2, 60_000), **options)[1, :, 2]
    first = int(np.argmax(z > 0.9999))
    sampler = gs.Sampler(1, **options)
    with pytest.raises(
        ValueError, match=rf"f is {non_finite} at sample {first} in row 1, which is \("
    ):
        sampler.mean(
            lambda d, c: (d.x, np.where(d.z > c, non_finite, 1)),
            SPHERE,
            60_000,
            args=([2, 0.9999],),
        )
    assert sampler.position == 0


def test_each_row_stops_at_its_own_tolerance(device):
    slopes = np.array([0.01, 1.0, 2.0])
    sampler = gs.Sampler(1, device=device)
    e = sampler.mean(lambda d, a: 1 + a * d.z, SPHERE, args=(slopes,), rtol=2e-3, min_n=2**14)
    required_n = slopes**2 / 3 / 2e-3**2
    assert e.converged.tolist() == [True] * 3
    assert (e.stderr <= 2e-3 * e.value).all()
    assert e.n[0] == 2**14
    assert (required_n[1:] * 0.95 < e.n[1:]).all()
    assert (e.n[1:] < required_n[1:] * 1.3).all()
    assert_within(e, 1)


def test_adaptive_run_is_bit_identical_to_fixed_n():
    adaptive, fixed = gs.Sampler(1, device="cpu"), gs.Sampler(1, device="cpu")
    first = adaptive.mean(lambda d: d.z, SPHERE, atol=3e-4)
    second = fixed.mean(lambda d: d.z, SPHERE, first.n)
    assert (first.value, first.stderr, adaptive.position) == (
        second.value,
        second.stderr,
        fixed.position,
    )


def test_unconverged_run_stops_at_cap():
    estimate = gs.Sampler(1, device="cpu").mean(lambda d: d.z, SPHERE, 3_000_001, rtol=1e-3)
    assert (estimate.n, estimate.converged) == (3_000_001, False)
    assert "not converged" in str(estimate)


def test_tolerance_below_rounding_stops_early():
    estimate = gs.Sampler(1, device="cpu", dtype="float32").mean(
        lambda d: 1e4 + d.z, SPHERE, atol=1e-6
    )
    assert not estimate.converged
    assert estimate.n < 10**7


@pytest.mark.parametrize("rtol", [0.2, 0.05])
def test_rare_bright_source_prevents_early_stop(rtol):
    def compute_radiance(d):
        return np.where(d.z > 1 - 2 * 5.4e-6, 1e5, 1.0)

    results = [
        gs.Sampler(seed, device="cpu").mean(compute_radiance, SPHERE, rtol=rtol)
        for seed in range(30)
    ]
    assert min(e.n for e in results) > 2 * 2**20
    assert np.mean([e.value for e in results]) == pytest.approx(1.54, rel=0.04)


def test_mixture_importance_samples_small_source(device, dtype):
    angle, sun = 0.00465, (0.6, 0, 0.8)
    distribution = gs.Mixture([gs.UniformCone(1.1 * angle, axis=sun), COSINE])

    def compute_irradiance(d):
        return d.z * np.where(d.cross(sun).norm() < math.sin(angle), 1e5, 1.0)

    estimate = gs.Sampler(1, device=device, dtype=dtype).integrate(
        compute_irradiance, distribution, 10**5
    )
    assert_within(estimate, math.pi * (1 + 99_999 * 0.8 * math.sin(angle) ** 2))
    assert estimate.stderr < 0.03


@pytest.mark.parametrize("sequence", ["xorshift64*", "sobol"])
def test_no_hits_never_meet_rtol_and_meet_atol_by_the_rule_of_three(sequence):
    sampler = gs.Sampler(1, device="cpu", sequence=sequence)
    relative = sampler.mean(lambda d: d.z > 2, SPHERE, 2**23, rtol=0.5)
    assert (relative.value, relative.n, relative.converged) == (0, 2**23, False)
    absolute = sampler.mean(lambda d: d.z > 2, SPHERE, atol=1e-6)
    assert absolute.converged
    assert absolute.stderr == 3 / absolute.n <= 1e-6


def test_large_batch_reserves_small_fraction_of_period():
    sampler = gs.Sampler(1, device="cpu")
    sampler.mean(lambda d, a: a, SPHERE, args=(np.ones(10**5),), rtol=0.1, min_n=64)
    assert sampler.position < 2**64 / 10**6


@pytest.mark.parametrize("n", [1, 5, 16, 31, 1000, 12_345, 2**16])
def test_sobol_accepts_any_n(device, n):
    estimate = gs.Sampler(1, device=device, sequence="sobol").mean(lambda d: d.z**2, SPHERE, n)
    assert 0.94 * n <= estimate.n <= n
    assert_within(estimate, 1 / 3, 8)


def test_sobol_has_the_variance_of_owens_scrambling():
    plain, sobol = (
        gs.Sampler(1, device="cpu", sequence=name).mean(
            lambda d: np.exp(d.x + 2 * d.y), COSINE, 2**24
        )
        for name in ("philox", "sobol")
    )
    assert (plain.stderr / sobol.stderr) ** 2 > 3e9
    assert_within(sobol, ORDINARY_CASES["smooth"].expected)


@pytest.mark.parametrize("sequence", ["xorshift64*", "philox", "sobol"])
@pytest.mark.parametrize("name", ORDINARY_CASES)
def test_intervals_are_neither_too_narrow_nor_too_wide(sequence, name):
    case = ORDINARY_CASES[name]
    estimate = estimate_repeatedly(case, 4000, sequence, n=2**14)
    assert compute_coverage(estimate, case.expected) >= 0.93
    assert 0.8 < compute_error_ratio(estimate, case.expected) < 1.1


@pytest.mark.parametrize("tilt", [0, 1])
def test_sobol_coverage_for_any_step_position(tilt):
    levels = 1 - 2 * (300 + np.array([0.003, 0.03, 0.1, 0.2, 0.35, 0.5, 0.9]))[:, None] / 4096
    estimate = gs.Sampler(1, device="cpu", sequence="sobol").mean(
        lambda d, c, _: (d.z > c) + tilt * d.z, SPHERE, 2**16, args=(levels, np.zeros(500))
    )
    assert compute_coverage(estimate, (1 - levels) / 2).min() >= 0.93
    # The floor for a hidden step takes the range of f as its height, which the tilt triples.
    assert 0.6 / (1 + tilt) < compute_error_ratio(estimate, (1 - levels) / 2) < 1.1
