"""Traced integers, complex infinities and table functions, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from gpusample.compiler.complex_numbers import ComplexTracer
from tests.support.helpers import import_or_skip
from tests.support.paths import assert_paths_match, compute_mean, run_elementwise


@pytest.mark.parametrize(
    "expression",
    [
        *("k // 0", "k % 0", "np.fmod(k, 0)", "7 // k", "7 % k", "k // (x > 0)", "7.0 // k"),
        *("(2 * k + 1) // abs(k)", "(x > 0) // (y > 0)", "np.where(x > 0, 3, 0) % (k * k)"),
        *("np.sum(d > 0) // np.clip(k, 0, None)", "np.searchsorted([0.0], x) // k", "1 / k"),
        *("k.astype(float) // 0", "np.trunc(2 * y) // 0", "(k + 0.0) % 0", "k // (0.0 * k)"),
        *("np.arctan2(k, -1)", "np.full_like(k, 2.5)", "np.sum(d.astype(int) // k)"),
    ],
)
def test_integer_arithmetic_matches_numpy(expression):
    function = eval(f"lambda d, x, y, k: {expression}", {"np": np})

    def f(d):
        result = function(d, d[0], d[1], (2 * d[2]).astype(int)) * 1.0
        return np.where(np.isnan(result), 5.0, np.arctan(result))

    assert_paths_match(f, f)


@pytest.mark.parametrize("function", [np.exp, lambda z: (2 - 3j) / z], ids=["exp", "divide"])
def test_complex_special_values_match_numpy(compiled, function):
    values = [-np.inf, -2.0, 0.0, 1.0, np.inf, np.nan]
    real, imag = (x.ravel() for x in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        expected = function(np.vectorize(complex)(real, imag))
    for part in (np.real, np.imag):
        actual = run_elementwise(
            compiled, lambda *z, part=part: part(function(ComplexTracer(*z))), real, imag
        )
        is_finite = np.isfinite(part(expected))
        assert_array_equal(np.isfinite(actual), is_finite)
        assert_allclose(actual[is_finite], part(expected)[is_finite], rtol=1e-14)


def test_complex_exponential_of_infinite_path_length():
    def f(d):
        return np.exp(np.complex128(1.5j - 0.1) / np.maximum(d[2], 0))

    assert_paths_match(f, f)


@pytest.mark.parametrize("device", ["cpu", "numpy"])
@pytest.mark.parametrize("message", ["masked entries", "unit"])
@pytest.mark.parametrize(
    "f",
    [
        lambda d, table: np.interp(d.z, [-1, 0, 1], table),
        lambda d, table: np.interp(d.z, table, [1j, 2, 3]),
        lambda d, table: np.interp(d.z, [-1, 0, 1], fp=table, period=2),
        lambda d, table: np.interp(d, [-1, 0, 1], table),
        lambda d, table: np.polyval(table, d.z),
        lambda d, table: np.polyval(table, 1j * d.z),
        lambda d, table: np.searchsorted(table, d.z),
    ],
)
def test_table_with_mask_or_unit_is_rejected(f, message, device):
    table = np.array([1.0, 2, 3])
    table = (
        table * import_or_skip("astropy.units").m
        if message == "unit"
        else np.ma.masked_equal(table, 2)
    )
    with pytest.raises(TypeError, match=f"a table of np.* has.* {message}"):
        compute_mean(lambda d: f(d, table), device=device)


SEARCH_TABLES = {
    "ties": [-0.7, -0.0, 0.0, 0.1, 0.1, 0.1, 0.1 + 1e-12, 1 / 3, 0.5, 0.5],
    "extremes": [-np.inf, -np.inf, -1e300, -1e-50, 1e-50, 1e300, np.inf, np.inf, np.nan, np.nan],
    "float32": np.array([0.1, 0.2, 0.7], np.float32),
    "integers": np.array([-3, 0, 0, 2**24 + 1]),
    "empty": [],
}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", SEARCH_TABLES)
def test_searchsorted_matches_numpy(compiled, dtype, name, side):
    table = SEARCH_TABLES[name]
    with np.errstate(all="ignore"):
        x = np.array([*table, 0, 1, -np.inf, np.inf, np.nan]).astype(dtype)
        x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])
    x = x[~((x != 0) & (abs(x) < np.finfo(dtype).tiny))]  # CUDA flushes float32 subnormals.
    actual = run_elementwise(compiled, lambda v: np.searchsorted(table, v, side=side), x)
    assert_array_equal(actual, np.searchsorted(table, x, side=side))


def test_searchsorted_indexes_table():
    edges, entries = np.linspace(-1, 1, 1000) ** 3, np.arange(1001.0) ** 2
    table = gs.Table(entries)
    assert_paths_match(
        lambda d: table[np.searchsorted(edges, d.z)], lambda d: entries[edges.searchsorted(d[2])]
    )


def test_searchsorted_of_batched_argument(dtype):
    values = [0.1, np.nextafter(0.1, 1), np.nan]
    estimate = compute_mean(lambda d, v: np.searchsorted([0, 0.1], v), dtype=dtype, args=(values,))
    assert (estimate.fused, estimate.value.tolist()) == (True, [1, 2, 2])


@pytest.mark.parametrize("table", [[1, 0], [0, np.nan, 1]])
def test_searchsorted_rejects_unsorted_table(table):
    with pytest.raises(TypeError, match="to ascend"):
        compute_mean(lambda d: np.searchsorted(table, d.z))


def test_searchsorted_with_sorter_runs_in_chunks():
    def f(d):
        return np.searchsorted([0.5, 0], d[2], sorter=[1, 0])

    assert_paths_match(f, f, is_fused=False)
