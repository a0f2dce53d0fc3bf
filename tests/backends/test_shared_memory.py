"""The fill kernel's shared-memory accesses, recorded on the emulator."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusample as gs
from gpusample.backends.cuda import source
from gpusample.backends.cuda.backend import CudaBackend
from gpusample.backends.cuda.tuning import WARP_SIZE, Tuning, plan_staging
from tests.support import offline
from tests.support.distributions import WideCube
from tests.support.helpers import patch_kernel_file

MAX_ACCESSES = 128  # per lane
VECTOR_STRUCT = "struct alignas(16) Vector128 {"
#: Makes each assignment of a vector record the addresses of its operands in shared memory.
INSTRUMENTED_VECTOR_STRUCT = f"""
unsigned long long addresses[WARP_SIZE][{MAX_ACCESSES}], access_counts[WARP_SIZE];

void record_access(const void* pointer) {{
    if (pointer >= __start_shared_memory && pointer < __stop_shared_memory) {{
        addresses[threadIdx.x][access_counts[threadIdx.x]++] = (unsigned long long)pointer;
    }}
}}

{VECTOR_STRUCT}
    void operator=(const Vector128& other) {{
        record_access(this);
        record_access(&other);
        __builtin_memcpy(this, &other, sizeof(other));
    }}
"""


def record_shared_addresses(emulator, monkeypatch, distribution, dtype):
    """Run one full warp of the kernel, and return its addresses as [access][lane]."""
    patch_kernel_file(monkeypatch, "fill.cu", VECTOR_STRUCT, INSTRUMENTED_VECTOR_STRUCT)
    kernel_type, kernel = offline.capture_kernel(lambda s: s.sample(distribution, 2), dtype=dtype)
    sampler = gs.Sampler(1, device="cuda", dtype=dtype)
    sampler._backend = CudaBackend(0)
    out = sampler.sample(distribution, WARP_SIZE * plan_staging(kernel, Tuning()).items_per_thread)

    code = source.build_kernel_source(kernel_type, kernel, Tuning())
    library = emulator.RawKernel(code, "fill").kernel.library
    counts = np.array((ctypes.c_uint64 * WARP_SIZE).in_dll(library, "access_counts"))
    addresses = np.array((ctypes.c_uint64 * MAX_ACCESSES * WARP_SIZE).in_dll(library, "addresses"))
    # Each vector is written once and read once, and the emulator runs each launch twice.
    assert_array_equal(counts, 4 * out.nbytes // 16 // WARP_SIZE)
    return addresses[:, : counts[0]].T


@pytest.mark.parametrize("width", [1, 2, 3, 4, 9])
def test_staging_has_no_bank_conflicts(emulator, monkeypatch, width, dtype):
    """A 16-byte access is served 8 lanes at a time, which must use 8 different groups of banks."""
    addresses = record_shared_addresses(emulator, monkeypatch, WideCube(width), dtype)
    bank_groups = np.sort(addresses.reshape(-1, 8) // 16 % 8)
    assert (bank_groups == np.arange(8)).all()
