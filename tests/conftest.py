"""One suite for every back end. Without a GPU, "cuda" runs the same kernels on an emulator."""

import os
import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from gpusample.array_ops import call_cache, elementwise
from gpusample.backends.cuda import probe
from gpusample.backends.registry import open_backend
from gpusample.util import arrays
from gpusample.util.cache import LRUCache
from tests.support.devices import EMULATED, get_gpu_capacity
from tests.support.emulator import cupy as emulated_cupy
from tests.support.emulator.memory import MEMORY_LIMIT
from tests.support.helpers import ROOT

# The emulator enforces MEMORY_LIMIT. On a card, add a margin for the pool's fragmentation.
POOL_LIMIT = MEMORY_LIMIT * 5 // 4
#: CuPy's pool, the CUDA context, and part of what the tests of PyTorch and JAX allocate.
GPU_BYTES_PER_WORKER = POOL_LIMIT + 700 * 2**20

# Otherwise each test process that imports JAX takes three quarters of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would then hang.
signal.signal(signal.SIGINT, signal.default_int_handler)

if EMULATED:
    arrays.load_cupy = lambda: emulated_cupy
# So device="auto" is "cpu" on every machine, and only a test that names "cuda" uses the GPU.
probe._initialize_driver = lambda: probe._NO_DEVICE

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_report_header():
    return f"cuda: {'emulated on the CPU' if EMULATED else 'a real GPU'}"


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Limit `-n auto` to the workers that fit in the GPU's memory."""
    count = yield
    return count if EMULATED else max(1, min(count, get_gpu_capacity() // GPU_BYTES_PER_WORKER))


@pytest.fixture(scope="session", autouse=True)
def _hide_gpu_from_child_processes():
    """A fixture runs after xdist has started its workers, which must see the GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests/support/child_startup"), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=not EMULATED)
def _limit_gpu_memory():
    pool = arrays.load_cupy().get_default_memory_pool()
    pool.set_limit(size=POOL_LIMIT)
    yield
    pool.free_all_blocks()


@pytest.fixture(params=["numpy", "cpu", "cuda"])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", "cuda"])
def compiled(request):
    return request.param


@pytest.fixture
def on_device(device, monkeypatch):
    """Make `warp`, `pdf` and the quaternion helpers run on `device`, whatever the array."""
    monkeypatch.setattr(elementwise, "_select_backend", lambda *_: open_backend(device))
    monkeypatch.setattr(call_cache, "_calls", LRUCache(64))  # Earlier calls ran on the CPU.


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def emulator():
    """The emulated CuPy, for tests that inspect its log."""
    if not EMULATED:
        pytest.skip("this machine has a real GPU")
    emulated_cupy.log.clear()
    return emulated_cupy
