"""Arithmetic on the estimates of integrals, against closed forms."""

import pickle
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from gpusample.estimation.runners import Runner
from gpusample.estimation.state import State
from gpusample.propagation.derivatives import DERIVATIVES
from tests.support.helpers import ROOT
from tests.support.replications import MULTIPLIERS, assert_coverage

UNIFORM = gs.Uniform(0, 1)
LARGE_N = 2**19 + 5 * 2**14 + 100  # The kernels report its groups, and the last is ragged.


def compute_mean(f, n=4096, seed=1, device="cpu", sequence="xorshift64*", **options):
    return gs.Sampler(seed, device=device, sequence=sequence).mean(f, UNIFORM, n, **options)


def evaluate_powers(u):
    return u, u * u, u + u * u


def make_estimate(value, stderr, dof=99):
    return gs.Estimate(value, stderr, dof + 1, True, True, dof)


def summarize(estimate):
    return np.array([estimate.value, estimate.stderr]).tolist()


@pytest.mark.parametrize("ufunc", DERIVATIVES, ids=lambda x: x.__name__)
def test_ufunc_errors_match_finite_differences(ufunc):
    values = np.array([1.3 if ufunc is np.arccosh else 0.3, 0.8][: ufunc.nin])
    errors = np.array([0.01, 0.03][: ufunc.nin])
    steps = 1e-6 * np.eye(ufunc.nin)
    slopes = np.array([(ufunc(*values + x) - ufunc(*values - x)) / 2e-6 for x in steps])
    operands = list(map(make_estimate, values, errors))
    result = ufunc(*operands)
    assert_allclose(summarize(result), [ufunc(*values), np.linalg.norm(slopes * errors)], 1e-7)
    assert (result - sum(slopes * operands)).stderr < 1e-9  # The signs are right too.


def test_operators_and_degrees_of_freedom():
    x, y = make_estimate(2.0, 0.3, dof=4), make_estimate(5.0, 0.4, dof=9)
    assert_allclose(summarize(x + y), [7, 0.5])
    assert (x + y).dof == round(0.5**4 / (0.3**4 / 4 + 0.4**4 / 9))
    assert_allclose(summarize(1 - 2 * x), [-3, 0.6])
    assert_allclose(summarize(1 / x), [0.5, 0.075])
    assert_allclose(summarize(3**x), [9, 2.7 * np.log(3)])
    assert_allclose(summarize((-x) ** 2), [4, 1.2])
    assert_allclose(summarize(np.array([1, -2]) * abs(-x)), [[2, -4], [0.3, 0.6]])
    assert (2 * x).dof == 4


def test_identical_errors_cancel_exactly():
    powers = compute_mean(evaluate_powers)
    unbounded = make_estimate(1.0, np.inf)
    for x in (powers, powers[0], powers[1] / powers[0], powers.cumsum(), unbounded):
        for same in (x, pickle.loads(pickle.dumps(x))):
            assert not np.any(summarize(x - same))
    assert summarize(powers.sum() - powers.sum()) == [0, 0]
    assert (unbounded + 1).stderr == np.inf


@pytest.mark.parametrize("n", [5000, LARGE_N])
def test_correlated_outputs_match_the_groups_of_the_samples(device, n):
    powers = compute_mean(evaluate_powers, n, device=device)
    u = gs.Sampler(1, device="cpu").sample(UNIFORM, n)
    length = 2 ** int(np.log2(n / 32))
    groups = np.split(u - u * u, np.arange(1, 32) * (n // length) // 32 * length)
    variance = sum(len(x) * (x.mean() - (u - u * u).mean()) ** 2 for x in groups) / 31
    difference = powers[0] - powers[1]
    assert (difference.stderr, difference.dof) == (pytest.approx((variance / n) ** 0.5), 31)
    assert difference.stderr == pytest.approx((1 / 180 / n) ** 0.5, rel=0.4)
    assert (powers[0] + powers[1] - powers[2]).stderr < 1e-14
    assert (3 * powers[1]).stderr == 3 * powers.stderr[1]


@pytest.mark.parametrize("sequence", ["philox", "sobol"])
@pytest.mark.parametrize("host", [False, True])
def test_integrals_scale_their_groups_by_the_density(sequence, host):
    sampler = gs.Sampler(1, device="cpu", sequence=sequence)
    for distribution in (gs.UniformHemisphere(), gs.CosineHemisphere()):
        pair = sampler.integrate(lambda d: (d.z**2, d.z**2), distribution, 2**14, host=host)
        assert pair.sum().stderr == pytest.approx(2 * pair.stderr[0], rel=0.4)
        assert (pair[0] - pair[1]).stderr < 1e-13


@pytest.mark.parametrize("options", [{}, {"atol": 3.1e-4, "min_n": 1024}], ids=["n", "atol"])
@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize("n", [3 * 2**14 + 77, 3 * LARGE_N])
def test_groups_have_the_same_bits_for_any_tasks_and_checkpoints(n, host, options, tmp_path):
    def compute_ratio(**extra):
        arguments = {"args": ([0.5, 1.0],), "host": host, **options, **extra}
        pair = compute_mean(lambda u, a: (a * u, a * u * u), n, **arguments)
        return summarize(pair[:, 0] / pair[:, 1])

    expected, add_moments, path = compute_ratio(), State.add_moments, tmp_path / "job.json"
    remaining = iter(range(5))

    def add_or_interrupt(*arguments):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return add_moments(*arguments)

    with (
        mock.patch.object(Runner, "get_task_size", return_value=2**14),
        mock.patch.object(State, "add_moments", add_or_interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        compute_ratio(checkpoint=path)
    with mock.patch.object(Runner, "get_task_size", return_value=2**15):
        assert compute_ratio(checkpoint=path) == expected
    assert compute_ratio(checkpoint=path) == expected  # The job is finished.


def test_independent_rows_and_calls_add_in_quadrature():
    sampler = gs.Sampler(1, device="cpu")
    rows = sampler.mean(lambda u, a: a * u, UNIFORM, 100, args=(np.arange(6.0).reshape(2, 3),))
    other, variances = sampler.mean(lambda u: u, UNIFORM, 100), rows.stderr**2
    assert_allclose(np.sum(rows, axis=1).stderr ** 2, variances.sum(axis=1))
    assert_allclose(np.mean(rows).stderr ** 2, variances.sum() / 36)
    assert_allclose(np.cumsum(rows).stderr ** 2, variances.cumsum())
    assert_allclose(rows.cumsum(-2).stderr ** 2, variances.cumsum(0))
    assert_allclose((rows - other).stderr ** 2, variances + other.stderr**2)
    assert_allclose((rows.sum() - rows[1, 2]).stderr ** 2, variances.sum() - variances[1, 2])
    assert rows[:0].sum(0).value.tolist() == [0, 0, 0]


def test_shared_rows_sum_coherently():
    rows = compute_mean(lambda u, a: a * u, args=([1.0, 2.0, -3.0],), shared=True)
    sums = rows.cumsum()
    assert sums.stderr[1] == pytest.approx(3 * sums.stderr[0])
    assert max(sums.stderr[2], rows.sum().stderr) < 1e-14


def test_complex_parts_stay_correlated():
    z = pickle.loads(pickle.dumps(compute_mean(lambda u: [(3 + 4j) * u, u])))
    assert (4 * z[0].real - 3 * z.imag[0]).stderr < 1e-13
    assert (z[0] / z[1]).stderr < 1e-13
    assert (z + np.conj(z)).imag.stderr.tolist() == [0, 0]
    assert (abs(z[0]) - 5 * z[1].real).stderr < 1e-13
    assert np.log(z[0]).imag.stderr < 1e-13
    assert (1j * z[1].real).imag.stderr == z[1].real.stderr
    assert z.sum().value == z.value.sum()


def test_widened_errors_and_diagnoses_propagate():
    pair = compute_mean(lambda u: (u > 1 - 1e-9, u))
    ratio = pair[0] / pair[1]
    assert ratio.stderr == pytest.approx(pair.stderr[0] / pair.value[1])
    assert "no hits" in str(ratio)


def test_unknown_correlation_raises():
    def check_refusal(first, second, message):
        assert (first * 2).stderr == 2 * first.stderr
        with pytest.raises(ValueError, match=f"correlation .* unknown, because .*{message}"):
            first - second

    check_refusal(*compute_mean(evaluate_powers, 1023)[:2], "from n = 1024 up")
    check_refusal(compute_mean(np.sin), compute_mean(np.cos), "share draws")
    check_refusal(compute_mean(np.sin), compute_mean(np.sin, 99, sequence="xorshift64"), "spawn")
    options = {"args": ([1.0, 1.0, 4.0],), "shared": True, "atol": 0.01, "min_n": 1024}
    rows = compute_mean(lambda u, a: a * u, 2**16, **options)
    check_refusal(rows[0], rows[2], "stopped at different n")
    assert (rows[0] - rows[1]).stderr < 1e-14
    released = pickle.loads((ROOT / "tests/data/estimate-unversioned-batch.pickle").read_bytes())
    check_refusal(*released[0], "pickled by a release")


def test_calls_that_share_draws_are_correlated_or_raise():
    sampler = gs.Sampler(1, device="cpu")
    first = sampler.mean(evaluate_powers, UNIFORM, 2048)
    assert (first - compute_mean(evaluate_powers, 2048)).stderr.max() < 1e-14
    assert (first - sampler.mean(evaluate_powers, UNIFORM, 2048)).stderr.min() > 1e-3
    sampler = gs.Sampler(1, device="cpu")
    sampler.sample(UNIFORM, 2047)
    with pytest.raises(ValueError, match="share draws"):
        first - sampler.mean(evaluate_powers, UNIFORM, 2048)


def test_data_that_change_before_the_groups_are_evaluated_raise():
    pair = compute_mean(evaluate_powers)
    with (
        mock.patch("gpusample.estimation.groups._replay_groups", return_value=1.0),
        pytest.raises(ValueError, match="have changed since the call"),
    ):
        pair.sum()


def test_an_estimate_is_still_a_plain_object_to_numpy():
    powers = compute_mean(evaluate_powers)
    assert np.asarray(powers).shape == ()
    assert_array_equal(np.asarray(list(powers), float), powers.value)
    assert (np.ones(2) == powers).tolist() == [False, False]
    assert powers in {powers}
    assert np.mean(list(powers)).value == pytest.approx(powers.value.mean())
    assert (replace(powers[0], stderr=2.0) * 2).stderr == 4
    for operation in (np.floor, lambda x: x + "1", lambda x: x < 1, lambda x: x.sum(dtype=int)):
        with pytest.raises(TypeError):
            operation(powers)


def test_intervals_of_shared_rows_cover():
    arguments = (MULTIPLIERS[:, None], np.array([1, 1.1]))
    rows = compute_mean(lambda u, m, a: np.exp(a * (u * m % 1)), 1500, args=arguments, shared=True)
    first, second = np.expm1([1, 1.1]) / [1, 1.1]
    assert_coverage(rows[:, 1] / rows[:, 0], second / first)
    assert_coverage(rows[:, 1] - rows[:, 0], second - first)


def test_a_closure_that_changes_before_its_groups_are_read_keeps_them():
    for device in ("numpy", "cpu"):
        pairs = [compute_mean(lambda u: (a * u, u), device=device) for a in (2, 3)]  # noqa: B023
        assert (pairs[0][0] - 2 * pairs[0][1]).stderr < 1e-14
