"""Walks against deterministic solutions and conservation laws."""

import numpy as np
import pytest

import gpusample as gs
from tests.support.helpers import assert_within, get_epsilon
from tests.support.walks import REFERENCE_CASES, SLAB, build_slab


def assert_expected(case, result):
    for name, expected in case.expected.items():
        estimate = result[name].sum()
        assert_within(estimate, expected)
        assert estimate.stderr < 1.5 / np.sqrt(result.n)


@pytest.mark.parametrize("name", REFERENCE_CASES)
def test_reference_value(name, dtype):
    case = REFERENCE_CASES[name]
    result = case.simulate(
        gs.Sampler(1, device="cpu", dtype=dtype), 50_000 if name == "cube60" else 400_000
    )
    assert result.fused
    assert_expected(case, result)


@pytest.mark.parametrize("name", ["slab", "refractive slab", "tube 1"])
def test_reference_value_on_arrays(name, dtype):
    case = REFERENCE_CASES[name]
    assert_expected(case, case.simulate(gs.Sampler(2, device="numpy", dtype=dtype), 20_000))


@pytest.mark.parametrize("sequence", ["xorshift64*", "philox"])
def test_devices_agree_on_short_walks(compiled, dtype, sequence):
    actual, expected = (
        SLAB.simulate(gs.Sampler(3, device=x, dtype=dtype, sequence=sequence), 3001)
        for x in (compiled, "numpy")
    )
    assert (actual.fused, expected.fused) == (True, False)
    assert actual.step_count == expected.step_count
    assert_expected(SLAB, actual)
    for name in SLAB.tallies:
        np.testing.assert_allclose(
            actual[name].value,
            expected[name].value,
            100 * get_epsilon(dtype),
            1e-4 * (dtype == np.float32),
        )


def test_energy_is_conserved_without_roulette(device, dtype):
    result = build_slab(threshold=0.0).simulate(gs.Sampler(4, device=device, dtype=dtype), 2000)
    total = sum(np.sum(estimate.value) for estimate in result.values())
    assert abs(total - 1) < 4 * get_epsilon(dtype)
    assert result["absorbed"].outside.value == 0


def test_mean_path_in_a_slab_is_twice_its_thickness():
    """4V/S under cosine entry, whatever the scattering."""

    def start(p, rng, g):
        p.z, p.direction = 0.0, rng.sample(gs.CosineHemisphere())

    def step(p, rng, tallies, g):
        z = p.z + rng.sample(gs.Exponential(0.3)) * p.direction.z
        tallies.path.add((np.clip(z, 0, 1.5) - p.z) / p.direction.z)
        p.z = z
        p.stop((z < 0) | (z > 1.5))
        p.direction = rng.sample(gs.HenyeyGreenstein(g, axis=p.direction))

    tallies, args = {"path": gs.Tally()}, ([-0.5, 0, 0.9],)
    result = gs.Sampler(5, device="cpu").simulate_walks(
        start, step, 10**5, tallies=tallies, args=args
    )
    assert_within(result["path"], [3.0] * 3)


def test_directions_stay_unit_vectors_in_float32():
    def start(p, rng):
        p.direction = gs.Vec3(0, 0, 1)

    def step(p, rng, tallies):
        p.direction = rng.sample(gs.HenyeyGreenstein(0.99, axis=p.direction))
        p.stop(p.step_index == 10**6 - 1)

    directions = gs.Sampler(6, device="cpu", dtype="float32").sample_walks(start, step, 4)[
        "direction"
    ]
    np.testing.assert_allclose(np.linalg.norm(directions, axis=-1), 1, atol=1e-6)
