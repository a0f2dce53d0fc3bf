"""The loop of numba_peer as a Numba-CUDA kernel."""

import math

import numba
import numpy as np
from numba import cuda

from benchmarks.walks import cases
from benchmarks.walks.numba_peer import build_walk_loop, create_answer, create_states

THREADS_PER_BLOCK, BLOCKS_PER_MULTIPROCESSOR = 128, 16


def build_simulator(medium, dtype, device):
    """Return a function of n. A depth tally is in shared memory, and cube60's in global memory."""
    jit = cuda.jit(device=True, fastmath=True)
    is_cube, bin_count = medium.is_cube, cases.DEPTH_BIN_COUNT

    @jit
    def add_score(bins, index, score):
        cuda.atomic.add(bins, index, score)

    run_walks = build_walk_loop(medium, dtype, jit, add_score)

    @cuda.jit(fastmath=True)
    def run_threads(states, n, bins, totals):
        thread = cuda.grid(1)
        walk_count = (n + thread) // len(states)
        if is_cube:
            run_walks(states[thread], walk_count, bins)
            return
        block_bins = cuda.shared.array(bin_count, np.float64)
        for index in range(cuda.threadIdx.x, bin_count, cuda.blockDim.x):
            block_bins[index] = 0
        cuda.syncthreads()
        reflected, transmitted = run_walks(states[thread], walk_count, block_bins)
        cuda.atomic.add(totals, 0, reflected)
        cuda.atomic.add(totals, 1, transmitted)
        cuda.syncthreads()
        for index in range(cuda.threadIdx.x, bin_count, cuda.blockDim.x):
            cuda.atomic.add(bins, index, block_bins[index])

    max_block_count = 2
    if not numba.config.ENABLE_CUDASIM:
        max_block_count = BLOCKS_PER_MULTIPROCESSOR * cuda.get_current_device().MULTIPROCESSOR_COUNT
    states = cuda.to_device(create_states(max_block_count * THREADS_PER_BLOCK))

    def simulate(n):
        block_count = min(max_block_count, math.ceil(n / THREADS_PER_BLOCK))
        bins, totals = (cuda.to_device(np.zeros(x)) for x in (math.prod(medium.tally_shape), 2))
        run_threads[block_count, THREADS_PER_BLOCK](
            states[: block_count * THREADS_PER_BLOCK], n, bins, totals
        )
        return create_answer(medium, bins.copy_to_host(), totals.copy_to_host(), n)

    return simulate
