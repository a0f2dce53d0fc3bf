"""Each walk's stream depends only on the key and the walk's index."""

import numpy as np
import pytest
from scipy import stats

import gpusample as gs
from tests.support.helpers import summarize_estimate
from tests.support.walks import SLAB

MASK = 2**64 - 1
GOLDEN_RATIO = 0x9E3779B97F4A7C15


def start(p, rng):
    p.u = rng.random()


def step(p, rng, tallies):
    p.u = rng.random()


def draw_uniforms(sampler, n, count=3):
    return gs.asnumpy(sampler.sample_walks(start, step, n, recorded_steps=count - 1)["u"])


def mix_bits(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def compute_uniforms(key, walk_id, count):
    """The documented stream, in Python's integers."""
    x = mix_bits(key + (walk_id + 1) * GOLDEN_RATIO & MASK) or GOLDEN_RATIO
    for _ in range(count):
        x ^= x << 13 & MASK
        x ^= x >> 7
        x ^= x << 17 & MASK
        yield ((x * 0x2545F4914F6CDD1D & MASK) >> 11) / 2**53


@pytest.mark.parametrize("key", [1234, -2 * GOLDEN_RATIO & MASK], ids=["any", "zero hash"])
def test_known_answers(device, key):
    sampler = gs.Sampler.from_state(key, device=device)
    assert draw_uniforms(sampler, 3).tolist() == [[*compute_uniforms(key, i, 3)] for i in range(3)]
    assert draw_uniforms(sampler.skip(2**40), 1).tolist() == [
        [*compute_uniforms(key, 2**40 + 3, 3)]
    ]


def test_float32_uses_the_high_half_of_each_draw(device):
    single, double = (
        draw_uniforms(gs.Sampler(1, device=device, dtype=x), 50) for x in ("float32", "float64")
    )
    np.testing.assert_allclose(single, double, 2e-7, 2.0**-31)


def compute_philox_uniform(key, counter):
    (k1, k0), (a, b, c, d) = divmod(key, 2**32), counter
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = (
            divmod(x, 2**32) for x in (a * 0xD2511F53, c * 0xCD9E8D57)
        )
        a, b, c, d = high_c ^ b ^ k0, low_c, high_a ^ d ^ k1, low_a
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return ((a << 32 | b) >> 11) / 2**53


def test_philox_known_answers(device):
    first, second = np.random.SeedSequence(1).generate_state(2, np.uint64).tolist()
    key = mix_bits(mix_bits(first + GOLDEN_RATIO & MASK) ^ second)
    sampler = gs.Sampler(1, device=device, sequence="philox").skip(5 * 2**32 + 7)
    expected = [compute_philox_uniform(key, (0, call_index, 7, 5)) for call_index in range(3)]
    assert draw_uniforms(sampler, 1).tolist() == [expected]


@pytest.mark.parametrize("sequence", ["xorshift64*", "philox"])
def test_draws_are_uniform_and_independent(sequence):
    parent = gs.Sampler(1, device="cpu", sequence=sequence)
    u, child = (draw_uniforms(x, 2**15, 4) for x in (parent, *parent.spawn(1)))
    columns = np.hstack([u[1:], u[:-1], child[1:]])
    assert stats.kstest(u.ravel(), "uniform").pvalue > 1e-3
    assert abs(np.corrcoef(columns.T) - np.eye(12)).max() < 4.5 / np.sqrt(len(columns))


def test_two_calls_continue_one_sequence(device):
    sampler = gs.Sampler(1, device=device)
    parts = [draw_uniforms(sampler, n) for n in (3, 70)]
    assert sampler.position == 73
    assert np.array_equal(np.vstack(parts), draw_uniforms(gs.Sampler(1, device=device), 73))


def test_threads_and_max_steps_change_no_bit(dtype):
    first, second = (
        SLAB.simulate(
            gs.Sampler(1, device="cpu", dtype=dtype, threads=threads), 300_001, max_steps=limit
        )
        for threads, limit in ((1, 10**6), (5, 1000))
    )
    np.testing.assert_equal(
        *([summarize_estimate(x) for x in result.values()] for result in (first, second))
    )


def test_sobol_is_refused():
    with pytest.raises(ValueError, match="walks cannot use sequence='sobol'"):
        SLAB.simulate(gs.Sampler(sequence="sobol"), 10)
