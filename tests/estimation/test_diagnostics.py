"""Error bars for heavy tails, rare events and constants, and the causes that estimates name."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import gpusample as gs
from gpusample.diagnosis import Diagnosis
from tests.support.coverage_cases import (
    EVENT_CASES,
    LINE,
    MILD_CASES,
    ORDINARY_CASES,
    SAMPLE_COUNT,
    SPHERE,
    TAIL_CASES,
    compute_coverage,
    estimate_repeatedly,
)

COSINE = gs.CosineHemisphere()
CONFIGURATIONS = [("xorshift64*", "float32"), ("sobol", "float64")]


def make_sampler(**options):
    return gs.Sampler(1, device="cpu", **options)


@pytest.mark.parametrize(("sequence", "dtype"), CONFIGURATIONS)
@pytest.mark.parametrize("n", [2**10, 2**14])
@pytest.mark.parametrize("name", TAIL_CASES)
def test_heavy_tails_are_covered(name, n, sequence, dtype):
    estimate = estimate_repeatedly(TAIL_CASES[name], 400, sequence, dtype, n=n)
    assert compute_coverage(estimate, TAIL_CASES[name].expected) >= 0.9


@pytest.mark.parametrize(("sequence", "dtype"), CONFIGURATIONS)
@pytest.mark.parametrize("name", EVENT_CASES)
def test_rare_events_are_covered(name, sequence, dtype):
    estimate = estimate_repeatedly(EVENT_CASES[name], 400, sequence, dtype, n=SAMPLE_COUNT)
    assert compute_coverage(estimate, EVENT_CASES[name].expected) >= 0.9
    height = 1000 if "height 1000" in name else 1
    assert np.median(estimate.stderr) < 7 * height / SAMPLE_COUNT


@pytest.mark.parametrize("sequence", ["xorshift64*", "sobol"])
@pytest.mark.parametrize("name", MILD_CASES)
def test_mild_cases_are_not_widened(name, sequence):
    estimate = estimate_repeatedly(MILD_CASES[name], 200, sequence, n=2**17)
    assert np.mean(estimate.diagnosis_code > 0) <= 0.05
    assert np.isfinite(estimate.stderr).all()


def test_tail_with_finite_mean_has_finite_stderr():
    estimate = estimate_repeatedly(TAIL_CASES["u^-0.5"], 200, n=2**17)
    assert np.quantile(estimate.stderr, 0.75) < 0.1


@pytest.mark.parametrize("n", [10, 30, 100, 1000])
def test_smooth_integrand_is_not_widened_at_small_n(n):
    estimate = estimate_repeatedly(ORDINARY_CASES["smooth"], 1000, n=n)
    assert np.mean(estimate.diagnosis_code > 0) < 0.1
    assert np.mean(np.isinf(estimate.stderr)) < 0.02


@pytest.mark.parametrize("sequence", ["xorshift64*", "sobol"])
@pytest.mark.parametrize("tolerance", [{"rtol": 0.3}, {"atol": 1.0}])
@pytest.mark.parametrize("name", ["u^-0.6", "u^-0.9", "1 under VonMisesFisher(50)"])
def test_heavy_tail_is_covered_with_tolerance(name, tolerance, sequence):
    case = TAIL_CASES[name]
    estimate = estimate_repeatedly(case, 200, sequence, n=2**17, min_n=2**10, **tolerance)
    assert compute_coverage(estimate, case.expected) >= 0.98


def test_few_hits_have_poisson_stderr(device, dtype):
    n = 20_000
    sampler = gs.Sampler(1, device=device, dtype=dtype)
    estimate = sampler.mean(lambda u: (u[0] < 2e-4, 7 - 5 * (u[0] < 2e-4), u[0]), LINE, n)
    hits = round(estimate.value[0] * n)
    assert_allclose(estimate.stderr[:2] * n, np.array([1, 5]) * math.sqrt(hits + 3), rtol=1e-3)
    assert estimate.diagnosis_code.tolist() == [Diagnosis.FEW_HITS] * 2 + [Diagnosis.NONE]
    assert str(estimate[0]).endswith("(too few hits)")
    assert estimate[2].diagnosis is None


@pytest.mark.parametrize("host", [False, True])
def test_constants_are_exact_and_unsampled_events_are_not(device, dtype, host):
    def f(d, k):
        constants = 1, 0, 0 * d.x, k * (k > 1), np.exp(0 * d.z)
        events = d.z > 2, d.z < 2, 5 + (d.z > 2), np.maximum(d.z - 2, 0), np.exp(-1e4 * (d.z + 2))
        return constants + events

    sampler = gs.Sampler(1, device=device, dtype=dtype)
    estimate = sampler.mean(f, SPHERE, 1000, args=([2.0],), host=host)[0]
    assert (estimate.stderr[:5] <= np.finfo(dtype).eps * estimate.value[:5]).all()
    assert estimate[:5].diagnosis is None
    assert_allclose(estimate.stderr[5:], [0.003, 0.003, 0.015, 0.003, 0.003])
    assert (estimate.diagnosis_code[5:] == Diagnosis.NO_HITS).all()


def test_unsampled_event_height_is_derived_from_f():
    def f(d, height):
        return np.where(d.z > 2, height, 1.0), (d.z > 2) / 1e-4

    estimate = make_sampler().integrate(f, SPHERE, 1000, args=([10, -1e5],))
    assert_allclose(estimate.stderr, 4 * math.pi * 0.003 * np.array([[10, 1e4], [1e5, 1e4]]))


def test_untraceable_constant_output_has_no_hits():
    estimate = make_sampler().mean(lambda d: special.j0(d.z) > 2, SPHERE, 1000)
    assert str(estimate) == "0.000 ± 0.003 (no hits)"


def test_perfect_importance_sampling_is_exact(dtype):
    estimate = make_sampler(dtype=dtype).integrate(lambda d: np.maximum(d.z, 0), COSINE, 10**5)
    assert estimate.stderr < 10 * np.finfo(dtype).eps
    assert estimate.diagnosis is None


def test_constant_outputs_do_not_delay_convergence():
    estimate = make_sampler().mean(
        lambda d: (1 + d.z, 0, 1e-19 * (d.z < 2)), SPHERE, 2**22, rtol=0.01
    )
    assert (estimate.converged, estimate.n) == (True, 2**20)


@pytest.mark.parametrize(
    ("f", "options", "cause", "remedy"),
    [
        (lambda u: u[0], {"rtol": 1e-5}, "cap reached", "Raise n"),
        (lambda u: 1e4 + 1e-3 * u[0], {"atol": 1e-6}, "tolerance below rounding", "float64"),
        (lambda u: u[0] > 2, {"rtol": 0.1}, "no hits", "atol"),
        (lambda u: u[0] < 1e-4, {"rtol": 0.9}, "too few hits", "Mixture"),
        (lambda u: u[0] ** -0.9, {"rtol": 0.1}, "heavy tail", "Mixture"),
    ],
)
def test_unconverged_estimate_reports_cause(f, options, cause, remedy):
    estimate = make_sampler(dtype="float32").mean(f, LINE, 10**5, **options)
    assert str(estimate).endswith(f"(not converged: {cause})")
    assert estimate.diagnosis.startswith(cause)
    assert remedy in estimate.diagnosis


def test_finished_checkpoint_preserves_diagnosis(tmp_path):
    first, second = (
        make_sampler().integrate(
            lambda d: 1, gs.VonMisesFisher(50), 10**4, checkpoint=tmp_path / "job.json"
        )
        for _ in range(2)
    )
    assert first.interval() == second.interval() == (-math.inf, math.inf)
    assert second.diagnosis_code == Diagnosis.HEAVY_TAIL


def test_stored_codes_are_fixed():
    assert [(code.name, code.value) for code in Diagnosis] == [
        ("NONE", 0),
        ("CAP_REACHED", 1),
        ("BELOW_ROUNDING", 2),
        ("NO_HITS", 3),
        ("FEW_HITS", 4),
        ("HEAVY_TAIL", 5),
    ]
