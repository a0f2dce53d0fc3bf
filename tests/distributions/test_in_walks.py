"""Distributions inside a walk's step, with parameters that depend on the state."""

import numpy as np
import pytest

import gpusample as gs
from tests.support.distributions import build_walk_distributions
from tests.support.helpers import assert_within


def test_walks_draw_from_each_distribution(device, dtype):
    cases = build_walk_distributions()
    attenuation = gs.Table([1.0, 10.0])

    def start(p, rng):
        p.absorption = rng.sample(gs.Uniform(0.1, 0.3))

    def step(p, rng, tallies):
        index = rng.sample(gs.Discrete([p.absorption, 1 - p.absorption]))
        tallies.outcomes.add(attenuation[index], at=index)
        tallies.indices.add(1, at=rng.sample(cases["discrete table"]))
        scores = [
            rng.sample(gs.Exponential(p.absorption)),
            rng.sample(gs.Normal(p.absorption, p.absorption)),
            rng.sample(gs.Tabulated([0, p.absorption], [0, 1])),
            rng.sample(cases["tabulated table"]),
            rng.sample(gs.UniformDisk(p.absorption)).norm(),
            rng.sample(gs.UniformBall(p.absorption)).norm(),
        ]
        for i, score in enumerate(scores):
            tallies.means.add(score, at=i)
        p.stop()

    tallies = {"outcomes": gs.Tally(2), "indices": gs.Tally(40), "means": gs.Tally(6)}
    sampler = gs.Sampler(1, device=device, dtype=dtype)
    result = sampler.simulate_walks(start, step, 20_000, tallies=tallies)
    assert result.fused == (device != "numpy")
    assert_within(result["outcomes"], [0.2, 8])
    assert_within(result["indices"], np.arange(40) % 3 / 39)
    assert_within(result["means"], [0.2, 0.2, 0.4 / 3, 2.5 / np.log(6), 0.4 / 3, 0.15])


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_invalid_weights_raise_at_a_tally(device):
    def start(p, rng):
        p.weight = -rng.random()

    def step(p, rng, tallies):
        tallies.counts.add(1, at=rng.sample(gs.Discrete([p.weight, 1])))
        p.stop()

    with pytest.raises(ValueError, match=r"(?i)nan"):
        gs.Sampler(1, device=device).simulate_walks(
            start, step, 100, tallies={"counts": gs.Tally(2)}
        )
