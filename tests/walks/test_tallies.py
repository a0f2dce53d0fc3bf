"""Bins, and sums that are exact at any scale."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpusample as gs
from gpusample.compiler.dtypes import DType
from gpusample.kernel.exact_sums import ExactSums
from gpusample.walks import evaluation
from tests.support.helpers import get_epsilon


def score_values(sampler, tally, values, *coordinates):
    """Each of 32 walks scores all of `values`, one in each step."""
    tables = [gs.Table(np.asarray(x, float)) for x in (values, *coordinates)]

    def step(p, rng, tallies):
        value, *at = (table[p.step_index] for table in tables)
        tallies.result.add(value, at=tuple(at))
        p.stop(p.step_index == len(values) - 1)

    return sampler.simulate_walks(lambda p, rng: None, step, 32, tallies={"result": tally})[
        "result"
    ]


@pytest.mark.parametrize(
    "options",
    [{"bins": 7, "range": (-0.3, 0.9)}, {"bins": [-np.inf, -0.1, 0.0, 1e-9, 0.7]}],
    ids=["uniform", "edges"],
)
def test_bins_follow_numpy(device, dtype, options):
    edges = np.histogram_bin_edges([], **options)
    near = edges[np.isfinite(edges)].astype(dtype)
    x = np.hstack(
        [near, near * (1 + get_epsilon(dtype)), near * (1 - get_epsilon(dtype)), -np.inf, np.inf, 5]
    )
    x = x.astype(dtype).astype(float)
    sampler = gs.Sampler(device=device, dtype=dtype)
    estimate = score_values(sampler, gs.Tally(**options), np.ones(len(x)), x)
    expected = np.histogram(x, edges)[0]
    assert estimate.value.tolist() == expected.tolist()
    assert estimate.outside.value == len(x) - expected.sum()
    assert np.array_equal(estimate.edges, edges)


@pytest.mark.parametrize("bins", [1, 62, 63, 1000, 10_000])
def test_values_near_each_edge_get_numpys_bin(dtype, bins):
    """A kernel reads the edges only near one, by a margin that depends on the range."""
    rng, sampler = np.random.default_rng(bins), gs.Sampler(device="cpu", dtype=dtype)
    for low, high in [(0, 60), (-0.3, 0.9), (-7e-9, -1e-9), (40.1, 41.3), (-3e20, 1e19)]:
        edges = np.linspace(low, high, bins + 1)
        offsets = rng.normal(size=4000) * 2.0 ** rng.uniform(-4, 9, 4000) * get_epsilon(dtype)
        x = rng.choice(edges, 4000) + offsets * (high - low)
        x = np.r_[x, low + (high - low) * np.array([-1e9, -1.5, 2.5, 1e9]), -np.inf, np.inf]
        x = x.astype(dtype).astype(float)
        table = gs.Table(x)

        def step(p, rng, tallies, table=table):
            tallies.result.add(1, at=table[p.step_index])
            p.stop(p.step_index == 4005)

        tallies = {"result": gs.Tally(bins, (low, high))}
        estimate = sampler.simulate_walks(lambda p, rng: None, step, 1, tallies=tallies)["result"]
        expected = np.histogram(x, edges)[0]
        np.testing.assert_array_equal(estimate.value, expected)
        assert estimate.outside.value == len(x) - expected.sum()


def test_axes_of_different_types(device):
    tally = gs.Tally(bins=(2, 3), range=(None, (0, 3)))
    estimate = score_values(
        gs.Sampler(device=device), tally, [1, 2, 4, 8], [0, 1, 2, -1], [2.5, 0.5, 1, 1]
    )
    assert estimate.value.tolist() == [[0, 0, 1], [2, 0, 0]]
    assert estimate.outside.value == 12


def test_each_bin_keeps_its_relative_accuracy(device, dtype):
    values = np.array([1e30, 1.1e-30, -1e30, 3.3e10, -7.7e-10, 1e-20], dtype).astype(float)
    sampler = gs.Sampler(device=device, dtype=dtype)
    estimate = score_values(sampler, gs.Tally(3), values, [0, 0, 0, 1, 2, 2])
    np.testing.assert_allclose(estimate.value, [values[1], values[3], values[4] + values[5]], 1e-15)


def test_two_adds_on_one_tally(device):
    def step(p, rng, tallies):
        tallies.x.add(1, at=0)
        tallies["x"].add(0.5, at=0)
        tallies.x.add(0.5, at=0)
        tallies.x.add(-2, at=p.step_index)
        p.stop(p.step_index == 1)

    sampler = gs.Sampler(device=device)
    result = sampler.simulate_walks(lambda p, rng: None, step, 100, tallies={"x": gs.Tally(2)})
    assert result["x"].value.tolist() == [2, -2]


def test_large_grid_keeps_the_moments_of_each_bin():
    def step(p, rng, tallies):
        at = (rng.random() * 2).astype(int)
        value = rng.random()
        tallies.large.add(value, at=at)
        tallies.small.add(value, at=at)
        p.stop()

    tallies = {"large": gs.Tally(2**20 + 1), "small": gs.Tally(2)}
    result = gs.Sampler(1, device="cpu", dtype="float32").simulate_walks(
        lambda p, rng: None, step, 10**4, tallies=tallies
    )
    np.testing.assert_allclose(result["large"].value[:2], result["small"].value, 1e-14)
    np.testing.assert_allclose(result["large"].stderr[:2], result["small"].stderr, 1e-8)
    assert not result["large"].value[2:].any()


def test_errors_of_cancelling_scores_do_not_depend_on_the_launches(monkeypatch):
    def step(p, rng, tallies):
        tallies.large.add(np.sign(rng.random() - 0.5), at=(500 * rng.random()).astype(int))
        p.stop()

    def compute_errors():
        sampler, tallies = gs.Sampler(1, device="cpu"), {"large": gs.Tally(2**20 + 1)}
        result = sampler.simulate_walks(lambda p, rng: None, step, 4000, tallies=tallies)
        return result["large"].stderr

    expected = compute_errors()
    monkeypatch.setattr(evaluation, "MAX_TERMS_PER_LIMB", 128)  # Each group takes several launches.
    np.testing.assert_array_equal(compute_errors(), expected)


def test_host_threads_change_no_bit():
    """The grid has several chunks of sums, and a scalar tally precedes it."""

    def step(p, rng, tallies):
        value = rng.random() - 0.5
        tallies.total.add(value)
        tallies.grid.add(value, at=rng.random())
        p.stop(p.step_index == 9)

    tallies = {"total": gs.Tally(), "grid": gs.Tally(20_000, range=(0, 1))}
    expected, actual = (
        gs.Sampler(1, device="cpu", threads=threads).simulate_walks(
            lambda p, rng: None, step, 20_000, tallies=tallies
        )
        for threads in (1, 3)
    )
    assert np.array_equal(actual["grid"].value, expected["grid"].value)
    assert np.array_equal(actual["grid"].stderr, expected["grid"].stderr)
    assert actual["grid"].value.sum() == pytest.approx(actual["total"].value, abs=1e-14)


def test_fewer_walks_than_groups_on_a_large_grid(device):
    def step(p, rng, tallies):
        tallies.grid.add(2, at=7)
        p.stop()

    tallies = {"grid": gs.Tally(2**18)}
    result = gs.Sampler(device=device).simulate_walks(lambda p, rng: None, step, 3, tallies=tallies)
    assert result["grid"].value[7] == result["grid"].value.sum() == 2


@given(
    st.lists(st.floats(-1e300, 1e300, allow_subnormal=False).filter(bool), min_size=2, max_size=30)
)
def test_exact_sums_do_not_depend_on_order(terms):
    def sum_terms(values):
        return ExactSums.from_terms(np.zeros(len(values), np.int64), np.array(values))

    parts = sum_terms(terms[:0:-1]).merge(sum_terms(terms[:1]))
    (total,) = sum_terms(terms).round_to_float64(DType.FLOAT64)
    assert parts.round_to_float64(DType.FLOAT64) == total
    assert math.isclose(total, sum(map(Fraction, terms)), rel_tol=1e-15)


def test_merging_full_digits_does_not_overflow():
    part = ExactSums(np.zeros(1, np.int64), 134, np.full((2, 1), 2**62))
    (total,) = part.merge(part).merge(part).round_to_float64(DType.FLOAT64)
    assert total == 3 * 257 * 2.0**59


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bins": [0, 2, 1]}, "must ascend, but edge 2 is 1.0 after 2.0"),
        ({"bins": [0, np.nan]}, "must ascend"),
        ({"bins": 0}, "bins must be"),
        ({"bins": 3, "range": (1, 0)}, r"range must be finite \(low, high\)"),
        ({"range": (0, 1)}, "needs bins"),
        ({"bins": (0.0, 0.5, 1.0)}, "pass edges as a list"),
        ({"bins": (2, 2), "range": [(0, 1)] * 3}, "one entry for each of 2 axes"),
        ({"bins": (4096,) * 3}, r"above the maximum of 2\*\*28"),
    ],
)
def test_invalid_bins(options, message):
    with pytest.raises(ValueError, match=message):
        gs.Tally(**options)
