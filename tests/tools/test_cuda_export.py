"""`cuda_source` inside users' kernels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from tests.support.exported_kernels import CLAUSING, build_caller_source, build_export_cases
from tests.support.helpers import draw, get_epsilon


def launch_kernel(sampler, source, name, thread_count, *args):
    sampler.xp.RawKernel(source, name)((thread_count // 32,), (32,), args)


def test_clausing_factor():
    sampler, thread_count, molecule_count = gs.Sampler(1, device="cuda"), 256, 2000
    states, passed = (
        sampler.thread_states(thread_count),
        sampler.xp.empty((thread_count,), np.uint64),
    )
    launch_kernel(
        sampler,
        CLAUSING,
        "clausing",
        thread_count,
        states,
        np.int32(molecule_count),
        np.float64(2),
        passed,
    )
    n = thread_count * molecule_count
    assert abs(gs.asnumpy(passed).sum() / n - 0.5142305) < 4 * 0.5 / np.sqrt(n)


@pytest.mark.parametrize("name", build_export_cases())
def test_exported_functions_match_sample_and_pdf(name, dtype):
    assert_export_matches(build_export_cases()[name], dtype)


def test_exported_rotation_mixture_embeds_tables_and_keeps_layout():
    laws = [gs.MatrixFisher(np.diag([3, 2, -1])), gs.UniformRotation(mean=(0, 1, 0, 0))]
    assert_export_matches(gs.Mixture(laws, scalar_first=False), np.float32)


def assert_export_matches(distribution, dtype):
    sampler = gs.Sampler(1, device="cuda", dtype=dtype)
    states = sampler.thread_states(32, 5 * distribution.draws)
    out, pdf = (
        sampler.xp.empty((160, *distribution.event_shape), dtype),
        sampler.xp.empty((160,), dtype),
    )
    launch_kernel(
        sampler, build_caller_source(distribution, dtype), "distribution_run", 32, states, out, pdf
    )
    expected = draw(distribution, 160, dtype=dtype)
    assert_allclose(gs.asnumpy(out), expected, rtol=0, atol=32 * get_epsilon(dtype))
    assert_allclose(
        gs.asnumpy(pdf),
        distribution.pdf(gs.asnumpy(out)),
        rtol=300 * get_epsilon(dtype),
        atol=20 * get_epsilon(dtype),
    )
    assert sampler.position == 160 * distribution.draws


@pytest.mark.parametrize(
    ("dist", "invalid"),
    [
        (gs.ConedCosine(0.125, axis=(0, 1, 0)), "10"),
        (gs.UniformRotation(max_angle=0.125), "-1"),
        (gs.UniformHemisphere(axis=(0, 0.125, 0)), "0"),
        (gs.Mixture([gs.UniformSphere()] * 2, [0.125, 1]), "-0.5"),
        (gs.Mixture([gs.UniformSphere(), gs.GGX(0.125, axis=(0, 1, 0))]), "0"),
    ],
    ids=repr,
)
def test_parameter_out_of_range_gives_nan(dist, invalid):
    sampler = gs.Sampler(1, device="cuda")
    out, pdf = sampler.xp.empty((160, *dist.event_shape)), sampler.xp.empty((160,))
    library, _, kernel = build_caller_source(dist, np.float64).rpartition("extern")
    source = f"{library}extern{kernel.replace('0.125', invalid)}"
    launch_kernel(sampler, source, "distribution_run", 32, sampler.thread_states(32), out, pdf)
    assert np.isnan(gs.asnumpy(out)).all()
    assert np.isnan(gs.asnumpy(pdf)).all()


def test_two_exports_share_translation_unit_with_plain_xorshift():
    source = "".join(
        build_caller_source(gs.UniformSphere(), dtype, name, sequence="xorshift64")
        for dtype, name in ((np.float32, "first"), (np.float64, "second"))
    )
    sampler, reference = (gs.Sampler.from_state(77, device="cuda") for _ in "ab")
    out, pdf = sampler.xp.empty((160, 3)), sampler.xp.empty((160,))
    launch_kernel(sampler, source, "second_run", 32, sampler.thread_states(32, 10), out, pdf)
    assert_allclose(
        gs.asnumpy(out), gs.asnumpy(reference.sample(gs.UniformSphere(), 160)), atol=1e-15
    )


def test_exported_jump_matches_thread_states():
    source = (
        gs.cuda_source(gs.UniformSphere())
        + """
        extern "C" __global__ void jump_states(
                unsigned long long state, unsigned long long stride, unsigned long long* out) {
            out[threadIdx.x] = gpusample::jump(state, threadIdx.x * stride);
        }"""
    )
    sampler, stride = gs.Sampler.from_state(0x1A2B3C4D0001, device="cuda"), 2**58 + 12345
    out = sampler.xp.empty((32,), np.uint64)
    launch_kernel(
        sampler, source, "jump_states", 32, np.uint64(0x1A2B3C4D0001), np.uint64(stride), out
    )
    assert_array_equal(gs.asnumpy(out), gs.asnumpy(sampler.thread_states(32, stride)))


@pytest.mark.parametrize("name", ["", "2d", "a b", "x(){} void y", "naïve", "ok\n", None])
def test_name_must_be_identifier(name):
    with pytest.raises(ValueError, match="name must be a C"):
        gs.cuda_source(gs.UniformSphere(), name=name)


def test_parameter_name_is_sanitized():
    distribution = gs.UniformHemisphere()
    distribution.parameter("x){evil();}//", 1.0)
    assert "evil()" not in gs.cuda_source(distribution)


def test_thread_states_require_xorshift():
    with pytest.raises(ValueError, match="needs an XorShift64 sequence, not 'philox'"):
        gs.Sampler(sequence="philox").thread_states(4)
