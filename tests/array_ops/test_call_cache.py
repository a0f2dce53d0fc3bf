"""A repeated call gives the results and the errors of the general path."""

import numpy as np
import pytest

import gpusample as gs
from gpusample.array_ops import call_cache

RNG = np.random.default_rng(1)
FISHER = gs.VonMisesFisher(3, axis=(0.6, 0, 0.8))


def call_uncached(function, *arrays):
    """Nested lists take the general path."""
    return function(*(x.tolist() for x in arrays))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (FISHER.warp, [(-1, 2)]),
        (FISHER.warp, [(2,)]),
        (FISHER.pdf, [(-1, 2, 3)]),
        (FISHER.pdf, [(3,)]),
        (gs.Tabulated(np.linspace(0, 1, 100), np.arange(100)).pdf, [(-1,)]),
        (gs.rotate, [(-1, 4), (-1, 3)]),
        (gs.rotate, [(4,), (-1, 3)]),
        (gs.compose, [(-1, 4), (4,)]),
    ],
)
def test_cached_call_matches_general_path(function, shapes, monkeypatch):
    results, run = [], call_cache._CachedCall.run
    monkeypatch.setattr(
        call_cache._CachedCall, "run", lambda *args: results.append(run(*args)) or results[-1]
    )
    for length in (5, 5, 1, 0, 20_000, 2):
        arrays = [RNG.random([length if x < 0 else x for x in shape]) for shape in shapes]
        actual = function(*arrays)
        expected = call_uncached(function, *arrays) if length else actual
        assert type(actual) is type(expected)
        np.testing.assert_array_equal(actual, expected, strict=True)
    assert results[-1] is actual


def test_other_layouts_and_parameters_are_not_confused():
    u = RNG.random((6, 2))
    layouts = (u, u[::-1], u[::2], np.asfortranarray(u), u.astype(">f8"), (2 * u).astype(int))
    for x in layouts * 2:
        np.testing.assert_array_equal(FISHER.warp(x), call_uncached(FISHER.warp, x))
    for kappa in (1, 2, 1, [1, 2, 3, 4, 5, 6]):
        warp = gs.VonMisesFisher(kappa, axis=(0.6, 0, 0.8)).warp
        np.testing.assert_array_equal(warp(u), call_uncached(warp, u))
    q, v = RNG.random((6, 4)), RNG.random((6, 3))
    for pair in ((q, v), (q[:1], v), (q, v[:1]), (q[:1], v)):
        np.testing.assert_array_equal(gs.rotate(*pair), call_uncached(gs.rotate, *pair))
    assert not np.allclose(gs.rotate(q, v, scalar_first=False), gs.rotate(q, v))


def test_cached_call_still_raises():
    q, v = RNG.random((6, 4)), RNG.random((6, 3))
    gs.rotate(q, v), gs.rotate(q[0], v)
    with pytest.raises(ValueError, match="do not broadcast"):
        gs.rotate(q, v[:5])
    with pytest.raises(ValueError, match=r"not shape \(3,\)"):
        gs.rotate(v[0], v)
    with pytest.raises(TypeError, match="scalar_first"):
        gs.rotate(q, v, scalar_first="yes")


@pytest.mark.parametrize(("count", "index"), [(3, 2), (33, 32), (100_001, 0), (100_001, 100_000)])
def test_zero_quaternion_raises_in_any_row(count, index):
    q, v = np.ones((count, 4)), np.ones((count, 3))
    v[index] = np.nan
    assert np.isnan(gs.rotate(q, v)).sum() == 3
    gs.UniformRotation().pdf(q)
    q[index] = 0
    for call in (lambda: gs.rotate(q, q[:, 1:].copy()), lambda: gs.UniformRotation().pdf(q)):
        with pytest.raises(ValueError, match=f"in row {index}"):
            call()
