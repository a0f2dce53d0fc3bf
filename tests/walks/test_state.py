"""Fields, stops and recorded states: the same on every back end."""

import numpy as np
import pytest
from scipy import special

import gpusample as gs
from tests.support.walks import SLAB


def sample_walks(device, start, step, n=5, **options):
    states = gs.Sampler(1, device=device).sample_walks(start, step, n, **options)
    return {name: gs.asnumpy(array) for name, array in states.items()}


def test_assignments_are_sequential(device):
    def start(p, rng):
        p.previous, p.current = 0, 1

    def step(p, rng, tallies):
        total = p.previous + p.current
        p.previous = p.current
        p.current = total
        p.stop(p.step_index == 49)

    states = sample_walks(device, start, step)
    assert states["previous"].tolist() == [12586269025] * 5  # the 50th Fibonacci number
    assert states["current"].dtype == np.int64


def test_fields_swap(device):
    def start(p, rng):
        p.a, p.b = 1.0, 2.0

    def step(p, rng, tallies):
        p.a, p.b = p.b, p.a
        p.stop(p.step_index == 2)

    states = sample_walks(device, start, step)
    assert (states["a"][0], states["b"][0]) == (2, 1)


def test_fields_that_hold_one_object_are_independent(device):
    def start(p, rng):
        p.a = p.b = rng.random()
        p.u = p.v = gs.Vec3(1, 2, 3)

    def step(p, rng, tallies):
        p.a += 1
        p.u *= 2
        p.stop(p.step_index == 2)

    states = sample_walks(device, start, step)
    np.testing.assert_allclose(states["a"] - states["b"], 3)
    assert (states["u"][0].tolist(), states["v"][0].tolist()) == ([8, 16, 24], [1, 2, 3])


def test_field_types(device, dtype):
    def start(p, rng):
        p.x, p.y, p.count, p.flag, p.q = 0, 0, 0, False, gs.Quat(1, 0, 0, 0)

    def step(p, rng, tallies):
        p.y = p.x
        p.x += 0.25
        p.count += 1
        p.flag = ~p.flag
        p.q = rng.sample(gs.UniformRotation()) * p.q
        p.stop(p.count == 3)

    states = gs.Sampler(1, device=device, dtype=dtype).sample_walks(start, step, 7)
    assert [x.dtype for x in states.values()] == [dtype, dtype, np.int64, bool, dtype]
    x, y, count, flag, q = map(gs.asnumpy, states.values())
    assert (x[0], y[0], count[0], flag[0], q.shape) == (0.75, 0.5, 3, True, (7, 4))


@pytest.mark.parametrize(
    "update",
    [
        lambda p: p.k % 2 + p.k // 2 * 2,
        lambda p: p.k + np.where(p.x > 0, 1, -1) * 2 - 2 * (p.x > 0),
        lambda p: np.sign(p.k) * p.k + (4 * p.x).astype(int) - 2,
    ],
)
def test_integer_fields_are_exact_in_float32(device, update):
    def start(p, rng):
        p.k, p.x = 2**30 + 1, 0.5

    def step(p, rng, tallies):
        p.k = update(p)
        p.stop()

    k = gs.Sampler(device=device, dtype="float32").sample_walks(start, step, 1)["k"]
    assert (k.dtype, gs.asnumpy(k).tolist()) == (np.int64, [2**30 + 1])


def test_integer_field_indexes_a_table(dtype):
    table = gs.Table(np.arange(6.0).reshape(3, 2))

    def start(p, rng, index):
        p.index, p.value = index, 0.0

    def step(p, rng, tallies, index):
        p.value = table[p.index, p.step_index + 1]
        p.stop()

    indices = np.array([-(2**32) + 1, -1, 0, 1, 2, 3, 2**32])
    states = gs.Sampler(device="cpu", dtype=dtype).sample_walks(start, step, 1, args=(indices,))
    assert states["value"][:, 0].tolist() == [1, 1, 1, 3, 5, 5, 5]


def test_assignment_to_elements_changes_the_field():
    def start(p, rng):
        p.x = p.y = p.z = p.kept = rng.random() - 0.5
        p.count, p.d = 0, gs.Vec3(1, 1, 1)

    def step(p, rng, tallies):
        is_negative, earlier = p.x < 0, p.kept
        p.x[is_negative] = 0
        np.abs(p.y, out=p.y)
        np.putmask(p.z, is_negative, 0)
        p.count[is_negative] += 1
        p.d.y[is_negative] = 7
        p.kept = p.kept
        earlier[:] = 9
        p.stop()

    x, y, z, kept, count, d = sample_walks("cpu", start, step, 50).values()
    np.testing.assert_equal([x, y, z], [np.maximum(kept, 0), abs(kept), np.maximum(kept, 0)])
    np.testing.assert_equal([count, d[:, 1]], [kept < 0, 1 + 6 * (kept < 0)])
    assert abs(kept).max() <= 0.5


def test_stop_skips_later_assignments_scores_and_nan(device):
    def start(p, rng):
        p.x = 2.0

    def step(p, rng, tallies):
        p.x -= 1
        p.stop(p.x < 0)
        tallies.total.add(1 + np.sqrt(p.x))
        p.x = np.sqrt(p.x) ** 2

    assert sample_walks(device, start, step)["x"].tolist() == [-1] * 5
    result = gs.Sampler(device=device).simulate_walks(
        start, step, 70, tallies={"total": gs.Tally()}
    )
    assert (result["total"].value, result.step_count) == (3, 210)


def test_stop_in_start(device):
    def start(p, rng):
        p.x = rng.random()
        p.stop(p.x < 0.5)

    def step(p, rng, tallies):
        p.x += 1
        tallies.count.add(1)
        p.stop()

    x = sample_walks(device, start, step, 100)["x"]
    assert ((x < 0.5) | (x >= 1.5)).all()
    result = gs.Sampler(1, device=device).simulate_walks(
        start, step, 100, tallies={"count": gs.Tally()}
    )
    assert result.step_count == round(100 * result["count"].value) == (x > 1).sum()


def test_sample_walks_gives_the_walks_of_simulate_walks(device):
    states = sample_walks(device, SLAB.start, SLAB.step, 500)
    result = SLAB.simulate(gs.Sampler(1, device=device), 500)
    reflected = states["weight"][states["z"] < 0].sum() / 500
    assert result["reflected"].value == pytest.approx(reflected, rel=1e-14)


def test_recorded_steps_repeat_the_final_state(device):
    def start(p, rng, limit):
        p.x = 0.0

    def step(p, rng, tallies, limit):
        p.x += 1
        p.stop(p.x >= limit)
        p.x += 0.5

    x = sample_walks(device, start, step, 2, args=([2.0, np.inf],), recorded_steps=4)["x"]
    assert x.tolist() == [[[0, 1.5, 2.5, 2.5, 2.5]] * 2, [[0, 1.5, 3, 4.5, 6]] * 2]


def test_untraceable_step_uses_the_same_streams(compiled):
    def start(p, rng):
        p.x = 0.0

    def build_step(exp):
        def step(p, rng, tallies):
            p.x += exp(rng.random())
            tallies.x.add(p.x)
            p.stop(p.x > 5)

        return step

    traced, untraced = (
        gs.Sampler(1, device=compiled).simulate_walks(
            start, build_step(f), 200, tallies={"x": gs.Tally()}
        )
        for f in (np.exp, lambda x: special.expm1(np.asarray(x)) + 1)
    )
    assert (traced.fused, untraced.fused) == (True, False)
    assert "conversion to an array" in untraced.fallback_reason
    assert untraced["x"].value == pytest.approx(traced["x"].value, rel=1e-13)
