"""The result object: output axes, complex values, printing and pickles."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import gpusample as gs
from gpusample.diagnosis import Diagnosis
from gpusample.estimate import format_with_error
from tests.support.helpers import ROOT, assert_within

SPHERE = gs.UniformSphere()
REAL = gs.Estimate(1.0, 0.03, 1000, True, True, 999)
IMAG = gs.Estimate(-2.0, 0.04, 1000, True, True, 999)


def make_matrix_batch():
    value, n = np.arange(27.0).reshape(3, 3, 3), np.array([4, 100, 10_000])
    return gs.Estimate(value, np.ones_like(value), n, n > 4, False, n - 1, "f uses <scipy>")


def load_fixture(name):
    return pickle.loads((ROOT / "tests" / "data" / f"estimate-{name}.pickle").read_bytes())


def test_rows_broadcast_over_several_output_axes():
    batch = make_matrix_batch()
    half_width = batch.interval()[1] - batch.value
    assert_allclose(half_width[:, 1, 2], [3.182446, 1.984217, 1.960201], rtol=1e-6)
    element = batch[1, 2, 0]
    assert (element.value, element.n, element.dof, element.converged) == (15, 100, 99, True)
    assert batch[..., 0, 0].n.tolist() == [4, 100, 10_000]
    assert element.fallback_reason == "f uses <scipy>"
    assert "in chunks: f uses &lt;scipy&gt;" in batch._repr_html_()


def test_complex_estimate():
    estimate = gs.Estimate.from_parts(REAL, IMAG)
    assert (complex(estimate), estimate.stderr) == (1 - 2j, pytest.approx(0.05))
    assert str(estimate) == "(1.00 ± 0.03) + (-2.00 ± 0.04)j"
    assert (estimate.real.stderr, estimate.imag.stderr) == (0.03, 0.04)
    assert estimate.interval() == tuple(map(complex, REAL.interval(), IMAG.interval()))
    with pytest.raises(TypeError, match=r"\.real"):
        float(estimate)
    assert (REAL.real.value, REAL.imag.value, REAL.imag.stderr) == (1, 0, 0)


def test_unbounded_part_leaves_the_other_part_finite():
    unbounded = gs.Estimate(2.0, math.inf, 1000, True, True, 999, None, Diagnosis.HEAVY_TAIL)
    estimate = gs.Estimate.from_parts(REAL, unbounded)
    assert estimate.interval()[1] == complex(REAL.interval()[1], math.inf)
    assert str(estimate) == "(1.00 ± 0.03) + (2 ± inf)j (heavy tail)"
    assert "Mixture" in estimate.diagnosis
    assert estimate.real.diagnosis is None


def test_complex_batch_survives_pickling_and_indexing():
    batch = make_matrix_batch()
    estimate = pickle.loads(pickle.dumps(gs.Estimate.from_parts(batch, batch)))
    assert estimate.fallback_reason == batch.fallback_reason
    element = estimate[2, 0, 1]
    assert (element.value, element.imag.stderr, element.n) == (19 + 19j, 1, 10_000)


def test_tolerance_applies_to_complex_modulus():
    estimate = gs.Sampler(1, device="cpu").mean(
        lambda d, a: [[a * (1 + d.z) + 1j * (d.z > 2)], [a * (d.x + 1j * (2 + d.y))]],
        gs.UniformSphere(),
        2**22,
        args=([1e-9, 1, 5],),
        rtol=0.01,
    )
    assert estimate.n.tolist() == [2**20] * 3
    assert estimate.converged.all()
    assert_within(estimate, np.multiply.outer([1e-9, 1, 5], [[1], [2j]]))


def test_pickle_names_no_other_class_and_has_a_version():
    assert pickle.dumps(gs.Estimate.from_parts(REAL, IMAG)).count(b"gpusample") == 1
    with pytest.raises(ValueError, match="format 2: upgrade"):
        gs.Estimate.__new__(gs.Estimate).__setstate__(REAL.__getstate__() | {"version": 2})


def test_unversioned_pickles_load():
    sampler, sphere = gs.Sampler(1, device="cpu"), gs.UniformSphere()
    scalar = sampler.mean(lambda d: d.z**2, sphere, 1000)
    batch = sampler.mean(
        lambda d, a: (1 + a * d.z, a + d.x),
        sphere,
        4096,
        args=([0.1, 1, 3],),
        atol=0.02,
        min_n=1024,
    )
    for name, expected in (("scalar", scalar), ("batch", batch)):
        loaded = load_fixture(f"unversioned-{name}")
        assert_allclose(loaded.interval(), expected.interval(), rtol=1e-12)
        for field in ("n", "converged", "fused", "dof"):
            assert_array_equal(getattr(loaded, field), getattr(expected, field))
        assert (loaded.fallback_reason, loaded.diagnosis) == (None, None)
    assert str(loaded[2, 0]).endswith("(not converged)")


def test_intervals_use_students_t():
    estimate = gs.Sampler(1, device="cpu", sequence="sobol").mean(lambda d: d.z, SPHERE, 2**10)
    assert_allclose(
        estimate.interval(0.9), stats.t.interval(0.9, 15, estimate.value, estimate.stderr)
    )
    with pytest.raises(ValueError, match=r"confidence .* not 95"):
        estimate.interval(95)


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (1.5707963, 9.07e-6, "1.570796 ± 0.000009"),
        (1.5712699, 1.78e-3, "1.5713 ± 0.0018"),
        (0.5, 0.0996, "0.50 ± 0.10"),
        (-2.34567e-19, 4e-22, "(-2.346 ± 0.004)e-19"),
        (123456.0, 789.0, "(1.235 ± 0.008)e+05"),
        (0.0, 0.0, "0 ± 0"),
        (math.pi, math.inf, "3.14159 ± inf"),
    ],
)
def test_format_with_error(value, error, text):
    assert format_with_error(value, error) == text


def test_text_and_html_formatting():
    scalar = gs.Sampler(1, device="cpu").mean(lambda d: d.z, SPHERE, 1000)
    assert float(scalar) == scalar.value
    assert f"{scalar:.1f}" == f"{scalar.value:.1f} ± 0.0"
    assert f"{scalar}</pre><small>n = 1,000" in scalar._repr_html_()
    batch = gs.Sampler(1, device="cpu").mean(
        lambda d, a: a + d.z, SPHERE, 10, args=(np.arange(5000),)
    )
    assert str(batch).count("±") == 6
    assert (batch[7].value, batch[7].stderr, batch[7].n) == (batch.value[7], batch.stderr[7], 10)
    assert f"{batch[:2]:.2f}" == f"[{batch[0]:.2f}, {batch[1]:.2f}]"
    assert f"{scalar:>30}" == str(scalar).rjust(30)


def test_indexing_and_pickling_keep_the_edges_that_apply():
    outside = gs.Estimate(np.arange(2.0), np.ones(2), 10, True, True, 9)
    edges, ones = (np.arange(4.0), np.arange(5.0) / 4), np.ones((2, 3, 4))
    grid = gs.Estimate(ones, ones, 10, True, True, 9, edges=edges, outside=outside)
    grid = pickle.loads(pickle.dumps(grid))
    assert [x.tolist() for x in grid[1].edges] == [x.tolist() for x in edges]
    assert (grid[1].outside.value, grid[[1, 0]].outside.value.tolist()) == (1, [1, 0])
    assert grid[0, 1, 1:3].edges.tolist() == [0.25, 0.5, 0.75]
    assert grid[..., -1].edges.tolist() == [0, 1, 2, 3]
    assert grid[:, 1:].outside is None
    for index in (np.s_[0, 0, 0], np.s_[..., ::2], np.s_[..., None], np.s_[..., [0]], ones > 0):
        assert (grid[index].edges, grid[index].outside) == (None, None)
