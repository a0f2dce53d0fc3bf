"""Device selection, and the error messages for an unusable GPU."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusample as gs
from gpusample.backends import registry
from gpusample.backends.cpu import backend as cpu
from gpusample.backends.cpu import jit
from gpusample.backends.cpu.processor import Processor
from gpusample.backends.cuda import probe
from gpusample.util import arrays
from tests.support.emulator import cupy as emulated_cupy
from tests.support.helpers import draw, run_python


@pytest.fixture
def gpu_monkeypatch(monkeypatch):
    """A `monkeypatch` that simulates a working GPU. A test then injects a fault."""
    monkeypatch.setattr(probe, "_initialize_driver", lambda: 0)
    monkeypatch.setattr(probe, "_load_driver", lambda: None)
    monkeypatch.setattr(arrays, "load_cupy", lambda: emulated_cupy)
    caches = (registry._auto_uses_gpu, probe._create_backend)
    for cache in caches:
        cache.cache_clear()
    yield monkeypatch
    for cache in caches:
        cache.cache_clear()


def create_failing_function(error):
    def fail(*args, **options):
        raise error

    return fail


def test_auto_is_the_cpu_in_tests_and_in_their_child_processes():
    code = "import os; print(repr(os.environ['CUDA_VISIBLE_DEVICES']))"
    assert (gs.Sampler().device, run_python("-c", code).stdout) == ("cpu", "''\n")


def test_auto_selects_working_gpu(gpu_monkeypatch):
    assert gs.Sampler().device == "cuda:0"


@pytest.mark.parametrize("status", [None, 100, 34])
def test_auto_is_silent_without_a_gpu(gpu_monkeypatch, tmp_path, status):
    gpu_monkeypatch.setattr(probe, "_initialize_driver", lambda: status)
    gpu_monkeypatch.setattr(probe, "_PCI_DEVICES", tmp_path)
    gpu_monkeypatch.setattr(
        arrays, "load_cupy", create_failing_function(AssertionError("CuPy was imported"))
    )
    with warnings.catch_warnings(action="error"):
        assert gs.Sampler().device == "cpu"


def test_gpu_is_detected_without_driver(gpu_monkeypatch, tmp_path):
    gpu_monkeypatch.setattr(probe, "_initialize_driver", lambda: None)
    gpu_monkeypatch.setattr(probe, "_PCI_DEVICES", tmp_path)
    (tmp_path / "0").mkdir()
    (tmp_path / "0/vendor").write_text("0x10de\n")
    for pci_class, is_gpu in (("0x060400", False), ("0x030200", True)):
        (tmp_path / "0/class").write_text(pci_class)
        assert probe.is_gpu_present() == is_gpu


RUNTIME = emulated_cupy.cuda.runtime
MISSING_CUPY = ModuleNotFoundError("No cupy", name="cupy")


@pytest.mark.parametrize(
    ("owner", "name", "error", "driver", "advice"),
    [
        (arrays, "load_cupy", MISSING_CUPY, 0, r"install '\.\[cuda13\]'"),
        (arrays, "load_cupy", PermissionError("/cache"), 0, "CUPY_CACHE_DIR"),
        (RUNTIME, "getDeviceCount", RUNTIME.CUDARuntimeError(35), 0, "no NVIDIA driver"),
        (RUNTIME, "getDeviceCount", RUNTIME.CUDARuntimeError(35), 12080, r"CUDA 12\.8.*cuda12"),
        (RUNTIME, "getDeviceCount", RUNTIME.CUDARuntimeError(803), 13000, "Reboot"),
        (RUNTIME, "getDeviceCount", RUNTIME.CUDARuntimeError(3), 13000, "forked"),
        (
            emulated_cupy,
            "RawKernel",
            RuntimeError("libnvrtc.so not found"),
            13000,
            r"libnvrtc.*cuda13",
        ),
        (emulated_cupy, "asarray", MemoryError(), 13000, "no free memory"),
    ],
)
def test_unusable_gpu_raises_for_cuda_and_warns_once_for_auto(
    gpu_monkeypatch, owner, name, error, driver, advice
):
    gpu_monkeypatch.setattr(owner, name, create_failing_function(error))
    gpu_monkeypatch.setattr(RUNTIME, "driverGetVersion", lambda: driver)
    with pytest.raises(gs.DeviceError, match=advice) as raised:
        gs.Sampler(device="cuda")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [gs.Sampler().device for _ in range(3)] == ["cpu"] * 3
    assert [str(x.message) for x in caught] == [f"{raised.value} Running on the CPU instead."]


@pytest.mark.parametrize(
    ("major", "minor", "extra"), [(6, 1, "12"), (7, 0, "12"), (7, 5, "13"), (12, 0, "13")]
)
@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (arrays, "load_cupy", MISSING_CUPY),
        (emulated_cupy, "RawKernel", RuntimeError("invalid value for --gpu-architecture")),
    ],
)
def test_suggested_extra_matches_compute_capability(
    gpu_monkeypatch, owner, name, error, major, minor, extra
):
    def get_attribute(value, attribute, device):
        value[0] = {75: major, 76: minor}[attribute]
        return 0

    driver = SimpleNamespace(
        cuInit=lambda flags: 0, cuDeviceGet=lambda *_: 0, cuDeviceGetAttribute=get_attribute
    )
    gpu_monkeypatch.setattr(probe, "_load_driver", lambda: driver)
    gpu_monkeypatch.setattr(owner, name, create_failing_function(error))
    with pytest.raises(gs.DeviceError, match=rf"run `pip install '\.\[cuda{extra}\]'`") as raised:
        gs.Sampler(device="cuda")
    assert ("cuda13" in str(raised.value)) == (extra == "13")


def test_numpy_backend_imports_no_heavy_dependency():
    code = (
        "import sys, gpusample as gs; s = gs.Sampler(1, device='numpy');"
        "s.sample(gs.UniformSphere(), 10**5); s.mean(lambda d: d.z, gs.GGX(1), 10**5);"
        "print(sorted({'llvmlite', 'cupy', 'scipy', 'tqdm', 'dask'} & set(sys.modules)))"
    )
    result = run_python("-W", "error", "-c", code)
    assert (result.stdout, result.stderr) == ("[]\n", "")


def test_arm_and_x86_kernels_are_bit_identical(monkeypatch, dtype):
    """They differ in the substreams' registers, in lanes, in order, and in converting integers."""

    def compute_results(processor):
        monkeypatch.setattr(jit, "PROCESSOR", processor)
        cpu._compile_kernel.cache_clear()
        distributions = (gs.UniformSphere(), gs.UniformRotation(), gs.UnitCube(7))
        samples = [
            draw(distribution, 40_003, device="cpu", dtype=dtype).ravel()
            for distribution in distributions
        ]
        mean = gs.Sampler(1, device="cpu", dtype=dtype).mean(
            lambda d: (d.z, np.exp(np.sin(d.x))), distributions[0], 99_999
        )
        return np.concatenate([*samples, mean.value, mean.stderr])

    assert_array_equal(
        compute_results(Processor(True, True)), compute_results(Processor(False, False))
    )
    cpu._compile_kernel.cache_clear()


def test_evicted_kernel_stays_valid_while_bound():
    sampler = gs.Sampler(1, device="cpu")
    first = sampler.sample(gs.GGX(0.2), 9)
    cpu._compile_kernel.cache_clear()
    assert_array_equal(
        draw(gs.GGX(0.2), 18, device="cpu"), [*first, *sampler.sample(gs.GGX(0.2), 9)]
    )
