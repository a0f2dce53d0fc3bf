"""`Sampler`: arguments, `out=`, pickles, threads and interruption."""

import pickle
import signal
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusample as gs
from tests.support.helpers import ROOT, SEQUENCES, draw, run_python, start_python

SPHERE = gs.UniformSphere()


@pytest.mark.parametrize(
    ("size", "shape"),
    [(None, ()), (0, (0,)), (1e3, (1000,)), ((2, 0), (2, 0)), ([2, 3], (2, 3)), (np.int8(4), (4,))],
)
def test_size_gives_samples_in_c_order(device, size, shape):
    sampler = gs.Sampler(1, device=device)
    samples = sampler.sample(SPHERE, size)
    assert isinstance(samples, sampler.xp.ndarray)
    assert samples.shape == (*shape, 3)
    assert samples.flags.c_contiguous
    count = int(np.prod(shape))
    assert_array_equal(gs.asnumpy(samples).reshape(-1, 3), draw(SPHERE, count, device=device))
    assert sampler.position == 2 * count


@pytest.mark.parametrize("size", [-1, 2.5, "3", True, (2, -1), np.nan, np.inf, 1j])
def test_invalid_size_raises(size):
    sampler = gs.Sampler(1)
    with pytest.raises((ValueError, TypeError), match="size must be an integer"):
        sampler.sample(SPHERE, size)
    assert sampler.position == 0


@pytest.mark.parametrize("size", [10**13, 2**61, 10**30, (10**10, 10**10)])
def test_oversized_request_raises_memory_error(device, size):
    sampler = gs.Sampler(1, device=device)
    with pytest.raises(MemoryError, match=r"size is too large.*GiB"):
        sampler.sample(SPHERE, size)
    assert sampler.position == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("device", x) for x in ("gpu", "cuda:", "cuda:-1", "CPU", 0, None)),
        *(("dtype", x) for x in ("float16", "int32", "nonsense", complex, ">f4")),
        *(("seed", x) for x in (-1, 1.5, "7", [1, 2])),
        ("sequence", "mt19937"),
        ("threads", 0),
    ],
)
def test_invalid_option_error_names_option_and_value(name, value):
    with pytest.raises((ValueError, TypeError), match=name) as error:
        gs.Sampler(**{name: value})
    assert repr(value) in str(error.value)


@pytest.mark.parametrize("spelling", ["f", "f4", "single", np.float32, np.dtype("float32")])
def test_dtype_spellings(spelling):
    assert draw(SPHERE, 1, dtype=spelling).dtype == np.float32


def test_distribution_class_instead_of_instance_raises():
    with pytest.raises(TypeError, match=r"call it, as UniformSphere\("):
        gs.Sampler().sample(gs.UniformSphere, 3)


def test_seed_attribute_reproduces_run():
    first, other = gs.Sampler(device="cpu"), gs.Sampler(device="cpu")
    assert first.seed != other.seed
    assert_array_equal(
        gs.asnumpy(first.sample(SPHERE, 5)), draw(SPHERE, 5, first.seed, device="cpu")
    )
    assert_array_equal(*(draw(SPHERE, 5, x, device="cpu") for x in (np.random.SeedSequence(9), 9)))


@pytest.mark.parametrize("start", [0, 1, 2, 3])
def test_out_is_filled_at_any_alignment_without_overrun(device, dtype, start):
    sampler = gs.Sampler(1, device=device, dtype=dtype)
    buffer = sampler.xp.zeros((5000, 3), dtype)
    out = buffer[start : start + 4001]
    assert sampler.sample(SPHERE, out=out) is out
    expected = np.zeros((5000, 3), dtype)
    expected[start : start + 4001] = draw(SPHERE, 4001, device=device, dtype=dtype)
    assert_array_equal(gs.asnumpy(buffer), expected)


@pytest.mark.parametrize(
    ("make_out", "size", "message"),
    [
        (lambda xp: xp.zeros((4, 3), np.float32), None, "dtype float64, not float32"),
        (lambda xp: xp.zeros((4, 4)), None, r"ends in \(3,\), not \(4, 4\)"),
        (lambda xp: xp.zeros(()), None, r"ends in \(3,\), not \(\)"),
        (lambda xp: xp.zeros((4, 3)), 5, r"\(5, 3\), not \(4, 3\)"),
        (lambda xp: xp.zeros((8, 3))[::2], None, "C-contiguous"),
        (lambda xp: xp.zeros((3, 4)).T, None, "C-contiguous"),
        (lambda xp: [[0.0, 0.0, 0.0]], None, "not a list"),
    ],
)
def test_invalid_out_is_not_modified(device, make_out, size, message):
    sampler = gs.Sampler(1, device=device)
    out = make_out(sampler.xp)
    with pytest.raises((ValueError, TypeError), match=f"out.*{message}"):
        sampler.sample(SPHERE, size, out=out)
    assert sampler.position == 0
    assert not gs.asnumpy(out).any()


def test_read_only_out_raises():
    out = np.frombuffer(bytes(24))
    with pytest.raises(ValueError, match="out is read-only"):
        gs.Sampler(device="cpu").sample(SPHERE, out=out)


@pytest.mark.parametrize("shift", [0, 1])
def test_out_may_overlap_axis_array(device, shift):
    normals = draw(SPHERE, 40_001, seed=2, device="cpu")
    expected = draw(gs.CosineHemisphere(axis=normals[:40_000]), device=device)
    sampler = gs.Sampler(1, device=device)
    buffer = sampler.xp.asarray(normals)
    out = sampler.sample(gs.CosineHemisphere(axis=buffer[:40_000]), out=buffer[shift:][:40_000])
    assert_array_equal(gs.asnumpy(out), expected)


def test_concurrent_calls_consume_disjoint_draws():
    sampler = gs.Sampler(1, device="cpu")
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda _: sampler.bits(60_000), range(24)))
    expected = gs.Sampler(1, device="cpu").bits(24 * 60_000)
    assert_array_equal(np.sort(np.concatenate(parts)), np.sort(expected))


@pytest.mark.parametrize("sequence", SEQUENCES)
def test_pickle_resumes(device, sequence):
    sampler = gs.Sampler(3, device=device, sequence=sequence).spawn(2)[1]
    sampler.bits(5)
    sampler.spawn(1)
    restored = pickle.loads(pickle.dumps(sampler))
    assert (restored.position, restored.device) == (5, sampler.device)
    for a, b in ((restored, sampler), (restored.spawn(1)[0], sampler.spawn(1)[0])):
        assert_array_equal(gs.asnumpy(a.bits(9)), gs.asnumpy(b.bits(9)))


def test_cuda_pickle_resumes_on_cpu(tmp_path):
    sampler = gs.Sampler(3, device="cuda").skip(11)
    (tmp_path / "sampler").write_bytes(pickle.dumps(sampler))
    code = "import pickle; s = pickle.load(open('sampler', 'rb')); print(s.device, s.bits(1)[0])"
    result = run_python("-c", code, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.stdout.split() == ["cpu", str(gs.asnumpy(sampler.bits(1))[0])], result.stderr


def test_format_1_pickle_loads():
    stored = (ROOT / "tests/data/sampler-format-1.pickle").read_bytes()  # seed 42, after one draw
    assert gs.asnumpy(pickle.loads(stored).bits(1))[0] == 0x6952ECCEA941B4CC


def test_sigint_stops_job_without_advancing_position():
    code = textwrap.dedent("""
        import gpusample as gs
        s = gs.Sampler(1, device="cpu")
        try:
            print(flush=True)
            s.integrate(lambda d: d.z, gs.UniformSphere(), 10**15)
        except KeyboardInterrupt:
            print(s.position, s.bits(1).size)
    """)
    with start_python("-c", code) as process:
        process.stdout.readline()
        time.sleep(0.7)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60) == ("0 1\n", "")


def test_cache_distinguishes_signed_zeros_in_axis(device):
    used, fresh = gs.Sampler(1, device=device), gs.Sampler(1, device=device).skip(10)
    used.sample(gs.CosineHemisphere(axis=(-1.0, 0.0, 0.0)), 5)
    distribution = gs.CosineHemisphere(axis=-np.array([1.0, 0, 0]))
    assert_array_equal(
        gs.asnumpy(used.sample(distribution, 5)), gs.asnumpy(fresh.sample(distribution, 5))
    )


@pytest.mark.parametrize("sequence", SEQUENCES)
def test_new_parameters_reuse_no_earlier_values(sequence):
    sampler, reference = (gs.Sampler(1, device=x, sequence=sequence) for x in ("cpu", "numpy"))
    for kappa in (1.0, 2.0, 3.0, 1.0):
        distribution = gs.VonMisesFisher(kappa, axis=(kappa, 1, 2))
        u = reference.sample(gs.UnitCube(2), 3)
        assert sampler.sample(distribution, 3) == pytest.approx(distribution.warp(u))
