"""Known answers, and identical draws for any back end, call size and thread count."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import gpusample as gs
from gpusample.compiler.dtypes import DType
from gpusample.compiler.ops import Op
from gpusample.compiler.tracer import apply_op
from gpusample.sequences import philox, sobol
from tests.support.distributions import WideCube
from tests.support.formulas import build_formula, evaluate_formula
from tests.support.helpers import SEQUENCES, VECTORS, draw, get_epsilon

MASK = 2**64 - 1


def parse_hex_words(texts):
    return [int(text, 16) for text in texts]


def draw_bits(sampler, size):
    return gs.asnumpy(sampler.bits(size)).tolist()


@pytest.mark.parametrize("case", VECTORS["plain_sequence"])
def test_xorshift64_known_answers(device, case):
    sampler = gs.Sampler.from_state(int(case["state"], 16), device=device).skip(case["skip"])
    assert draw_bits(sampler, 3) == parse_hex_words(case["next"])
    assert sampler.position == case["skip"] + 3


@pytest.mark.parametrize("case", VECTORS["default_sequence"])
def test_default_sequence_known_answers(device, dtype, case):
    assert draw_bits(gs.Sampler(case["seed"], device=device), 4) == parse_hex_words(case["next"])
    uniforms = draw(gs.UnitCube(2), 2, case["seed"], device=device, dtype=dtype)
    assert uniforms.ravel().tolist() == case[dtype.__name__]


def test_draws_equal_sequential_implementation(device):
    x, expected = 0xDB2CD7E7B0F478BE, []  # the state of seed 0
    for _ in range(40_000):
        x ^= x << 13 & MASK
        x ^= x >> 7
        x ^= x << 17 & MASK
        expected.append(x * 0x2545F4914F6CDD1D & MASK)
    assert draw_bits(gs.Sampler(0, device=device), 40_000) == expected


def test_state_repeats_after_one_period(device):
    state = 0x1A2B3C4D0001
    assert draw_bits(gs.Sampler.from_state(state, device=device).skip(2**64 - 2), 1) == [state]


@pytest.mark.parametrize(
    ("name", "distribution"),
    [
        ("sphere", gs.UniformSphere()),
        ("hemisphere", gs.UniformHemisphere()),
        ("cosine", gs.CosineHemisphere()),
        ("quaternion", gs.UniformRotation()),
    ],
)
def test_first_samples(device, dtype, name, distribution):
    expected = VECTORS["first_samples"][name]
    sampler = gs.Sampler.from_state(0x1A2B3C4D0001, device=device, dtype=dtype)
    samples = gs.asnumpy(sampler.sample(distribution, len(expected)))
    assert samples.dtype == dtype
    assert_allclose(samples, expected, rtol=0, atol=5 * get_epsilon(dtype))


@pytest.mark.parametrize(
    ("name", "distribution"),
    [("hemisphere", gs.UniformHemisphere()), ("cosine", gs.CosineHemisphere())],
)
def test_known_integrals(device, name, distribution):
    case = VECTORS["cos3_integral"][name]
    sampler = gs.Sampler.from_state(int(case["state"], 16), device=device)
    estimate = sampler.integrate(lambda d: d.z**3, distribution, case["n"])
    assert estimate.value == pytest.approx(case["value"], rel=1e-14)
    assert estimate.stderr == pytest.approx(case["stderr"], rel=1e-12)
    assert sampler.position == 2 * case["n"]


BOUNDARY_SIZES = [
    1,
    7,
    8,
    9,
    31,
    33,
    127,
    129,
    383,
    385,
    1023,
    1025,
    1537,
    4609,
    16383,
    16385,
    70_001,
]


@pytest.mark.parametrize("sequence", SEQUENCES)
@pytest.mark.parametrize(
    "distribution", [gs.UniformSphere(), gs.UniformRotation()], ids=["even", "odd"]
)
def test_split_calls_equal_single_call(device, dtype, sequence, distribution):
    options = {"device": device, "dtype": dtype, "sequence": sequence}
    sampler = gs.Sampler(1, **options)
    parts = [gs.asnumpy(sampler.sample(distribution, size)) for size in BOUNDARY_SIZES]
    assert_array_equal(np.concatenate(parts), draw(distribution, sum(BOUNDARY_SIZES), **options))


@pytest.mark.parametrize("sequence", SEQUENCES)
@given(skip=st.integers(0, 2**63), size=st.integers(0, 3000), k=st.sampled_from([1, 2, 3, 7]))
def test_uniforms_are_identical_on_every_device(compiled, dtype, sequence, skip, size, k):
    actual, reference = (
        gs.Sampler(5, device=name, dtype=dtype, sequence=sequence).skip(skip)
        for name in (compiled, "numpy")
    )
    assert_array_equal(
        gs.asnumpy(actual.sample(WideCube(k), size)), reference.sample(gs.UnitCube(k), size)
    )
    assert actual.position == reference.position


@pytest.mark.parametrize("sequence", ["xorshift64*", "philox"])
@pytest.mark.parametrize("skip", [0, 1, 2**33 - 5])
@pytest.mark.parametrize("k", [2, 3, 100])
@pytest.mark.parametrize("cube", [gs.UnitCube, WideCube])
def test_samples_consume_consecutive_draws(device, sequence, skip, k, cube):
    if k == 100 and (skip or sequence == "philox"):
        k = 5
    first, second = (gs.Sampler(2, device=device, sequence=sequence).skip(skip) for _ in range(2))
    expected = (gs.asnumpy(first.bits((300, k))) >> 11) * 2.0**-53
    assert_array_equal(gs.asnumpy(second.sample(cube(k), 300)), expected)


def test_results_are_independent_of_thread_count(dtype):
    def compute_results(threads):
        sampler = gs.Sampler(3, device="cpu", dtype=dtype, threads=threads)
        estimate = sampler.integrate(lambda d: np.exp(d.x), gs.CosineHemisphere(), 9_000_001)
        return sampler.sample(gs.GGX(0.3), 700_001).tobytes(), estimate.value, estimate.stderr

    assert compute_results(1) == compute_results(2) == compute_results(7)


#: Random123's kat_vectors: counter, key, expected block.
PHILOX_VECTORS = [
    [parse_hex_words(text.split()) for text in vector]
    for vector in (
        ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344",
            "a4093822 299f31d0",
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    )
]


def compute_philox_blocks(device, counters, keys):
    formula = build_formula(
        lambda *words: philox.compute_philox_block(words[:4], words[4:]),
        [DType.UINT32] * 6,
        DType.UINT32,
    )
    return evaluate_formula(device, formula, np.hstack([counters, keys]).astype(np.uint32).T, 4)


def test_philox_known_answers(device):
    counters, keys, expected = zip(*PHILOX_VECTORS, strict=True)
    assert_array_equal(compute_philox_blocks(device, counters, keys), expected)


@pytest.mark.parametrize(("counter", "key"), [vector[:2] for vector in PHILOX_VECTORS])
def test_philox_sampler_maps_position_and_key_to_block(device, counter, key):
    # A position has 64 bits and a block two draws, so a sampler reaches only blocks below 2**63.
    counter = [counter[0], counter[1] % 2**30, *counter[2:]]
    sampler = gs.Sampler(0, device=device, sequence="philox")
    sampler._set_sequence(philox.Philox((key[1] << 32 | key[0], counter[3] << 32 | counter[2])))
    sampler.skip(2 * (counter[1] << 32 | counter[0]))
    (block,) = compute_philox_blocks("numpy", [counter], [key]).tolist()
    assert draw_bits(sampler, 2) == [block[0] << 32 | block[1], block[2] << 32 | block[3]]


def test_sobol_points_equal_scipy():
    reference = stats.qmc.Sobol(sobol.MAX_DIMENSIONS, scramble=False, bits=32)
    order = np.arange(2**17, dtype=np.uint32)
    with warnings.catch_warnings(action="ignore"):
        expected = reference.random(len(order))
    for dimension in range(sobol.MAX_DIMENSIONS):
        actual = apply_op(
            Op.REVERSE_BITS, sobol.compute_reversed_coordinate(order ^ order >> 1, dimension)
        )
        assert_array_equal(actual * 2.0**-32, expected[:, dimension])


@pytest.mark.parametrize("scramble_index", [0, 3])
def test_scrambled_sobol_points_form_a_net(device, scramble_index):
    sampler = gs.Sampler(4, device=device, sequence="sobol").skip(2 * scramble_index * 2**32)
    points = gs.asnumpy(sampler.sample(gs.UnitCube(2), 2**12))
    for bits_of_x in range(13):
        cells = np.floor(points * [2**bits_of_x, 2 ** (12 - bits_of_x)])
        assert len(np.unique(cells, axis=0)) == 2**12


def test_each_sobol_point_is_uniform_over_seeds():
    options = {"device": "cpu", "sequence": "sobol"}
    points = np.array([draw(gs.UnitCube(3), 3, seed, **options) for seed in range(600)])
    for values in (points, points * 2**12 % 1, points * 2**33 % 1):
        assert min(stats.kstest(x, "uniform").pvalue for x in values.reshape(600, -1).T) > 1e-4


def test_sobol_rejects_too_many_dimensions():
    with pytest.raises(ValueError, match=r"32 dimensions.*33 draws"):
        draw(gs.UnitCube(33), 0, sequence="sobol")


@pytest.mark.parametrize(
    ("sequence", "expected"),
    [
        ("philox", [0x15C89603EEE2D780, 0x7EBFBC2BE8245A70, 0x6866DD8E304FA446]),
        ("sobol", [0xAAEC5F9877486D5F, 0x7F0C3EC1272C23A3, 0xEF5F2145747104FF]),
    ],
)
def test_seeded_draws_match_stored_values(sequence, expected):
    sampler = gs.Sampler(42, sequence=sequence)
    assert draw_bits(sampler, 2) + draw_bits(sampler.spawn(2)[1], 1) == expected


@pytest.mark.parametrize("start", [2**16 - 37, 2**32 - 21, 2**33 + 2**16 - 1])
def test_sobol_vectors_that_cross_a_table_or_a_scramble_match_numpy(start):
    actual, expected = (
        gs.Sampler(5, device=device, sequence="sobol").skip(3 * start).sample(gs.UnitCube(3), 99)
        for device in ("cpu", "numpy")
    )
    np.testing.assert_array_equal(actual, expected)
