"""Behaviour specific to the CUDA back end, and the emulator's fault detection."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from gpusample.backends.cuda.backend import CudaBackend
from gpusample.backends.cuda.tuning import Tuning
from tests.support.devices import EMULATED, get_gpu_capacity
from tests.support.helpers import draw, import_or_skip, patch_kernel_file

SPHERE = gs.UniformSphere()


def compute_results(backend=None, dtype=np.float32):
    sampler = gs.Sampler(1, device="cuda", dtype=dtype)
    sampler._backend = backend or sampler._backend
    arrays = [
        gs.asnumpy(sampler.sample(distribution, 20_011)).tobytes()
        for distribution in (SPHERE, gs.UniformRotation())
    ]
    estimate = sampler.mean(lambda d: d.x, SPHERE, 600_001)
    return arrays, estimate.value, estimate.stderr


@pytest.mark.parametrize("tuning", [(32, 3, 3, 1, 1), (64, 16, 4, 3, 300), (256, 9, 4, 99, 9000)])
def test_results_are_independent_of_tuning(tuning, dtype):
    assert compute_results(CudaBackend(0, Tuning(*tuning)), dtype) == compute_results(None, dtype)


def test_sample_does_not_synchronize_or_copy(emulator):
    sampler = gs.Sampler(1, device="cuda")
    normals = sampler.sample(SPHERE, 5000)
    emulator.log.clear()
    distribution = gs.CosineHemisphere(axis=normals)
    assert emulator.log.count(("download",)) == 1  # one scalar: whether all axes are valid
    sampler.sample(distribution)
    emulator.log.clear()
    sampler.sample(distribution)
    sampler.sample(SPHERE, 9, out=normals[:9])
    assert [entry[:2] for entry in emulator.log] == [("launch", "fill")] * 2


def test_custom_distribution_with_tables_does_not_synchronize(emulator):
    class Tabulated(gs.UniformSphere):
        def inverse(self, u):
            return gs.Polar(theta=np.interp(u, [0, 1], [0, 1]))

    gs.Sampler(1, device="cuda").sample(Tabulated(), 5)
    emulator.log.clear()
    gs.Sampler(1, device="cuda").sample(Tabulated(), 5)
    assert ("synchronize", 0) not in emulator.log


def test_results_stay_on_the_gpu_of_their_inputs(emulator):
    second_gpu_sampler = gs.Sampler(1, device="cuda:1")
    normals = second_gpu_sampler.sample(SPHERE, 40)
    with emulator.cuda.Device(1):
        kappas = abs(normals[:, 0])
    distribution = gs.VonMisesFisher(kappas, axis=normals)
    d = second_gpu_sampler.sample(distribution)
    outputs = [
        d,
        distribution.pdf(d),
        gs.Table([1, 2])[kappas],
        gs.Vec3(kappas, 0, 1).array,
        second_gpu_sampler.bits(2),
    ]
    assert [array.device.id for array in outputs] == [1] * 5
    assert gs.Sampler(device="cuda").sample(distribution).device.id == emulator.current.device == 0
    assert second_gpu_sampler.mean(lambda d: d.array[:, 0] * 0 + 1, SPHERE, 9).value == 1
    with pytest.raises(gs.DeviceError, match="'cuda:2' does not exist: the last is 'cuda:1'"):
        gs.Sampler(device="cuda:2")


def test_out_on_another_device_raises():
    gpu, cpu = gs.Sampler(device="cuda"), gs.Sampler(device="cpu")
    with pytest.raises(ValueError, match="out is on 'cpu' and the sampler on 'cuda:0'"):
        gpu.sample(SPHERE, out=np.zeros((2, 3)))
    with pytest.raises(ValueError, match="out is on 'cuda:0' and the sampler on 'cpu'"):
        cpu.sample(SPHERE, out=gpu.xp.zeros((2, 3)))


def test_functions_of_device_arrays_stay_on_the_device():
    xp, distribution = gs.Sampler(device="cuda").xp, gs.GGX(0.3, axis=np.ones((50, 3)))
    u, q = draw(gs.UnitCube(2), 50), draw(gs.UniformRotation(), 50)
    for f, x in (
        (distribution.warp, u),
        (distribution.pdf, distribution.warp(u)),
        (lambda q: gs.rotate(q, (1, 0, 0)), q),
    ):
        result = f(xp.asarray(x))
        assert isinstance(result, xp.ndarray)
        assert_allclose(gs.asnumpy(result), f(x), rtol=1e-13, atol=1e-15)
    parts = xp.asarray(np.array([3.0, 4.0]))
    assert_array_equal(gs.GGX(1, axis=(parts[0], parts[1], 1.0)).axis, [3, 4, 1])


def test_graph_capture_raises():
    sampler = gs.Sampler(1, device="cuda")
    out = sampler.sample(SPHERE, 4)
    with sampler.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            with pytest.raises(RuntimeError, match="every replay would repeat"):
                sampler.sample(SPHERE, out=out)
        finally:
            stream.end_capture()
    assert sampler.position == 8


@pytest.mark.parametrize("gpu_index", [0, 1])
def test_torch_and_cupy_streams_synchronize_in_both_directions(emulator, monkeypatch, gpu_index):
    class Tensor:
        __module__ = "torch"

        def __init__(self, array):
            self.array, self.__dlpack_device__ = array, array.__dlpack_device__

        def __dlpack__(self, stream):
            emulator.log.append(("dlpack export", stream))
            return self.array

    handles = {gpu_index: 7}
    cuda = SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=lambda: False)
    cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=handles[device])
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    sampler = gs.Sampler(1, device=f"cuda:{gpu_index}")
    out = Tensor(sampler.sample(SPHERE, 4))
    emulator.log.clear()
    sampler.sample(SPHERE, out=out)
    assert emulator.log == [
        ("dlpack export", 0),
        ("launch", "fill", (1, 1)),
        ("wait", 7, ("event", 0)),
    ]
    handles[gpu_index] = 0  # One stream needs no event.
    sampler.sample(SPHERE, out=out)
    assert emulator.log[-1] == ("launch", "fill", (1, 1))
    cuda.is_current_stream_capturing = lambda: True
    with pytest.raises(RuntimeError, match="graph"):
        sampler.sample(SPHERE, 4)


def test_kernel_that_reads_jax_array_synchronizes(emulator):
    class Array:
        __module__ = "jaxlib._jax"

        def __init__(self, array):
            self.__dlpack_device__ = array.__dlpack_device__
            self.__dlpack__ = lambda stream: array

    sampler = gs.Sampler(1, device="cuda")
    distribution = gs.CosineHemisphere(axis=Array(sampler.sample(SPHERE, 9)))
    sampler.sample(distribution)
    assert [entry[0] for entry in emulator.log[-2:]] == ["launch", "synchronize"]


@pytest.mark.skipif(EMULATED, reason="it needs a real GPU")
@pytest.mark.xdist_group("interop")
def test_jax_arrays_on_the_gpu_are_inputs_of_a_cuda_sampler():
    jax, normals = import_or_skip("jax"), draw(SPHERE, 300, dtype="float32")
    options = {"device": "cuda", "dtype": "float32"}
    actual = draw(gs.CosineHemisphere(axis=jax.numpy.asarray(normals)), **options)
    assert_array_equal(actual, draw(gs.CosineHemisphere(axis=normals), **options))


def test_copy_between_gpus_synchronizes_both(emulator):
    q = gs.Sampler(1, device="cuda:0").sample(gs.UniformRotation(), 9)
    v = gs.Sampler(1, device="cuda:1").sample(SPHERE, 9)
    gs.rotate(q, v)
    assert emulator.log[-4:-1] == [("synchronize", 1), ("copy", 1, 0), ("synchronize", 0)]


def test_wide_untraced_integrands_take_bounded_memory():
    lengths = []

    def f(u):
        lengths.append(len(u[0]))
        if len(lengths) == 4:
            raise InterruptedError
        return np.broadcast_to(u.array[:, :1], (len(u[0]), 400))

    with pytest.raises(InterruptedError):
        gs.Sampler(1, device="cuda").mean(f, gs.UnitCube(2), 10**7, host=True)
    assert max(lengths) <= 2**25 // 402


def test_indices_past_32_bits():
    sampler = gs.Sampler(1, device="cuda", dtype="float32")
    if get_gpu_capacity() < 60e9:
        pytest.skip("it needs 17 GB of GPU memory in addition to that of the other test processes")
    sampler.xp.get_default_memory_pool().set_limit(size=0)  # no limit
    out = sampler.sample(SPHERE, 2**32 // 3 + 1000)
    tail = gs.Sampler(1, device="cuda", dtype="float32").skip(2 * (2**32 // 3)).sample(SPHERE, 1000)
    assert_array_equal(gs.asnumpy(out[-1000:]), gs.asnumpy(tail))


@pytest.mark.parametrize(
    ("original_text", "faulty_text", "message"),
    [
        ("__syncwarp();  // All lanes have written", "// ", "order of the threads"),
        ("__syncwarp();  // All lanes have read", "// ", "order of the threads"),
        ("__syncthreads();", "", "order of the threads"),
        (" && (u64)out % sizeof(Vector128) == 0", "", "misaligned"),
        (
            "word < sample_count * OUTPUT_COUNT",
            "word <= sample_count * OUTPUT_COUNT",
            "past the end",
        ),
        ("Output* out, const u64*", "Output* out, int extra, const u64*", "shorter"),
    ],
)
def test_emulator_detects_kernel_fault(emulator, monkeypatch, original_text, faulty_text, message):
    patch_kernel_file(monkeypatch, "fill.cu", original_text, faulty_text)
    sampler = gs.Sampler(1, device="cuda", dtype="float32")
    sampler._backend = CudaBackend(0)
    with pytest.raises((AssertionError, ValueError), match=message):
        sampler.sample(SPHERE, out=emulator.zeros((20_001, 3), np.float32)[1:])
