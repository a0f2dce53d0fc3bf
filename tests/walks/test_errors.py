"""Bad input names its cause, and leaves `position` unchanged."""

import math

import numpy as np
import pytest

import gpusample as gs
from tests.support.walks import SLAB

TALLIES = {"total": gs.Tally(), "grid": gs.Tally((2, 2)), "depth": gs.Tally(4, (0, 1))}


def start(p, rng):
    p.x, p.d, p.flag, p.count = rng.random(), gs.Vec3(0, 0, 1), False, 0


def assert_refused(device, step, message, n=100, **options):
    sampler = gs.Sampler(1, device=device)
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        sampler.simulate_walks(start, step, n, tallies=TALLIES, **options)
    assert sampler.position == 0


def use_while(p, rng, tallies):
    while p.x < 1:
        p.x += 1


def use_scalar_randomness(p, rng, tallies):
    p.stop(p.x < np.random.default_rng().random())


def use_array_randomness(p, rng, tallies):
    p.stop(np.random.default_rng().random(len(p.x)) < 0.5)


def use_rare_randomness(p, rng, tallies):
    tallies.total.add(np.asarray(p.x) * (np.random.default_rng().random() < 0.05))
    p.stop()


def mix_walks(p, rng, tallies):
    p.x = p.x - np.asarray(p.x).mean()
    p.stop()


@pytest.mark.parametrize("device", ["numpy", "cpu"])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda p, rng, tallies: tallies.totl.add(1), "no tally 'totl'.*total, grid"),
        (lambda p, rng, tallies: p.stop(p.y > 0), "no field 'y'.*x, d"),
        (lambda p, rng, tallies: setattr(p, "y", 1), "no field 'y'"),
        (lambda p, rng, tallies: setattr(p, "d", 1.0), "p.d holds a Vec3"),
        (lambda p, rng, tallies: setattr(p, "x", p.d), "p.x must be one number"),
        (lambda p, rng, tallies: tallies.grid.add(1, at=p.d), "3 coordinates.*2 axes"),
        (lambda p, rng, tallies: tallies.grid.add(1), "0 coordinates.*2 axes"),
        (lambda p, rng, tallies: p.stop() if p.x > 0.5 else None, r"np\.where.*p\.stop"),
        (use_while, r"np\.where.*p\.stop"),
        (lambda p, rng, tallies: p.stop(p.x), "must be a condition"),
        (lambda p, rng, tallies: p.x, "step returned"),
        (lambda p, rng, tallies: rng.apply_roulette(p.x, 1, 0), "survival must be in"),
        (lambda p, rng, tallies: setattr(tallies, "total", 1), r"write tallies.total.add\("),
        (lambda p, rng, tallies: rng.normal(), r"rng has no 'normal'.*Normal"),
        (lambda p, rng, tallies: p.count.__setitem__(p.x > 0, 0.5), "start it as 0.0"),
        (lambda p, rng, tallies: tallies.depth.add(1, p.x > 0), "pass it as where="),
        (lambda p, rng: None, r"step\(p, rng, tallies, \*args\)"),
        (lambda p, rng, tallies: setattr(p.d, "z", 1), "Assign the whole field"),
        (lambda p, rng, tallies: [1, 2][p.count], "wrap it in gpusample.Table"),
        (lambda p, rng, tallies: math.exp(p.x), "np.exp for math.exp"),
        (use_rare_randomness, "own random numbers"),
        (use_scalar_randomness, "own random numbers"),
        (use_array_randomness, "own random numbers"),
        (mix_walks, "mixes different walks"),
    ],
)
def test_invalid_step(device, step, message):
    assert_refused(device, step, message)


def scatter_with_invalid_g(p, rng, tallies):
    p.d = rng.sample(gs.HenyeyGreenstein(p.x + 0.9, axis=p.d))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda p, rng, t: t.total.add(np.sqrt(p.x - 0.5)) or p.stop(), "score of tallies.total"),
        (lambda p, rng, t: t.total.add(1 / (p.x - p.x)), "NaN or infinite"),
        (lambda p, rng, t: t.grid.add(1, at=(0, p.x)), "fractional"),
        (lambda p, rng, t: p.stop(~(np.log(p.x - 0.5) > 0)), "p.stop compared a NaN"),
        (lambda p, rng, t: t.total.add(1, where=np.log(p.x - 0.5) > 0), "where= or at= of"),
        (lambda p, rng, t: t.grid.add(1, at=(0, np.sqrt(-p.x).astype(int))), "at= of"),
        (lambda p, rng, t: p.stop(np.where(p.x < 0.5, np.sqrt(-p.x) > 1, True)), "p.stop compared"),
        (lambda p, rng, t: setattr(p, "flag", np.sqrt(-p.x) > 1), "p.flag was computed from"),
        (lambda p, rng, t: setattr(p, "count", np.sqrt(-p.x).astype(int)), "p.count was computed"),
        (scatter_with_invalid_g, r"walk \d+ failed in step 0: p.d is NaN. There, g must be"),
    ],
)
def test_nan_raises_where_it_matters(device, step, message):
    assert_refused(device, step, message)


def test_discarded_nan_and_infinite_state_are_legal(device):
    def step(p, rng, tallies):
        root = np.sqrt(p.x - 0.5)
        tallies.total.add(root, where=p.x > 0.5)
        p.stop((p.x > 0.5) & (root >= 0) | (p.step_index == 1))
        p.stop(np.where(p.x <= 0.5, False, root > 1))
        p.stop(np.isinf(root) | ~np.isfinite(root) & (p.x < 0.25))
        p.x = -np.inf

    result = gs.Sampler(1, device=device).simulate_walks(start, step, 1000, tallies=TALLIES)
    assert result["total"].value == pytest.approx(0.5**1.5 / 1.5, abs=0.04)


def test_max_steps_reports_the_walk_and_its_state(device):
    x = gs.Sampler(1, device="numpy").sample_walks(start, lambda p, *_: p.stop(), 1000)["x"]
    index = x.argmax()

    def step(p, rng, tallies):
        p.stop((p.x < x[index]) | (p.step_index == 7))

    gs.Sampler(1, device=device).sample_walks(start, step, 1000, max_steps=8)
    message = f"walk {index} failed in step 6: it reached max_steps.*x={x[index]}"
    assert_refused(device, step, message, 1000, max_steps=7)


def test_endless_loop_is_reported_whatever_n():
    assert_refused("cpu", lambda p, rng, tallies: None, "step 999999: it reached max_steps", 10**15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tallies": {}}, "tallies must be a dict"),
        ({"tallies": {"a": 3}}, "map each name to a Tally"),
        ({"rtol": 0.1}, "converge_on must name one or more of the tallies reflected, "),
        ({"rtol": 0.1, "converge_on": ["reflect"]}, r"not \['reflect'\]"),
        ({"converge_on": "reflected"}, "needs rtol or atol"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"max_step": 5}, "simulate_walks has no option 'max_step'"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gs.Sampler().simulate_walks(
            SLAB.start, SLAB.step, 10, **{"tallies": SLAB.tallies} | options
        )


def test_grid_too_large_for_the_device(emulator):
    def step(p, rng, tallies):
        tallies.grid.add(1e-30**p.x, at=0)
        p.stop()

    sampler = gs.Sampler(1, device="cuda")
    with pytest.raises(MemoryError, match="too large for device 'cuda:0': use fewer bins"):
        sampler.simulate_walks(start, step, 1000, tallies={"grid": gs.Tally(2**26)})
    assert sampler.position == 0
