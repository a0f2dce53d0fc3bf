"""The choices that affect a CUDA kernel's speed, and never its results."""

from typing import NamedTuple

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Program
from gpusample.kernel.signature import Kernel
from gpusample.util.integers import floor_power_of_two

WARP_SIZE = 32
_VECTOR_BYTES = 16
#: A thread block has 48 KiB of static shared memory, of which the jump matrix takes 2.
_MAX_STAGING_BYTES = 46 * 1024
#: More outputs saturate the pipelines without unrolling, and compile slowly.
_MAX_UNROLLED_OUTPUTS = 9
#: A loop's grid has this many times the resident blocks. The surplus helps slow rows, or exits.
_LOOP_WAVE_COUNT = 4
#: Warps finish within about one claim of each other, so a claim is a small part of a warp's work.
_MIN_CLAIMS_PER_WARP = 32


class Tuning(NamedTuple):
    """The constants that benchmarks/tune.py sweeps."""

    block_size: int = 128
    #: The maximum number of 16-byte vectors that a thread stages between two jumps.
    vectors_per_thread: int = 12
    #: The same for kernels where fewer are faster: without XorShift64, or with per-sample arrays.
    short_vectors_per_thread: int = 4
    #: The minimum number of grid strides in a large fill. A thread's first needs a costly jump,
    #: but many short-lived blocks balance the load better than a few long-lived ones.
    min_grid_strides: int = 12
    #: The approximate limit for an unrolled loop. More overflow the instruction cache.
    max_unrolled_instructions: int = 2400
    #: The remaining fields apply to kernels/loop.cu, which describes them.
    loop_block_size: int = 256
    #: 24 KiB, so that a multiprocessor of 100 KiB holds 1024 threads.
    shared_cell_count: int = 3072
    #: Each takes 3 registers.
    max_buffered_writes: int = 8
    max_claim_size: int = 1024


class StagingPlan(NamedTuple):
    """How a fill divides samples among threads. kernels/fill.cu describes the fields."""

    items_per_group: int
    items_per_thread: int
    is_staged: bool


def plan_staging(kernel: Kernel, tuning: Tuning) -> StagingPlan:
    """Maximize the vectors per thread. An odd count or a multiple of 8 has no bank conflicts."""
    item_bytes = len(kernel.program.outputs) * kernel.program.output_dtype.itemsize
    items_per_group = next(n for n in (1, 2, 4) if n * item_bytes % _VECTOR_BYTES == 0)
    group_vectors = items_per_group * item_bytes // _VECTOR_BYTES
    if kernel.generator_spec and not kernel.sample_arrays:
        max_vectors = tuning.vectors_per_thread
    else:
        max_vectors = tuning.short_vectors_per_thread
    candidates = range(group_vectors, max(group_vectors, max_vectors) + 1, group_vectors)
    vector_count = max((n for n in candidates if n % 2 or n % 8 == 0), default=candidates[-1])
    if (vector_count | 1) * _VECTOR_BYTES * tuning.block_size > _MAX_STAGING_BYTES:
        return StagingPlan(1, 1, False)
    return StagingPlan(items_per_group, items_per_group * vector_count // group_vectors, True)


class LoopPlan(NamedTuple):
    blocks_per_row: int
    claim_size: int


def plan_loop(row_count: int, count: int, blocks_per_wave: int, tuning: Tuning) -> LoopPlan:
    """Divide `count` items in each row among thread blocks, and among their warps' claims."""
    blocks_per_row = min(
        -(-count // tuning.loop_block_size),
        -(-_LOOP_WAVE_COUNT * blocks_per_wave // row_count),
        blocks_per_wave,
    )
    warps_per_row = blocks_per_row * tuning.loop_block_size // WARP_SIZE
    claim_size = floor_power_of_two(count // (warps_per_row * _MIN_CLAIMS_PER_WARP))
    return LoopPlan(blocks_per_row, min(max(claim_size, WARP_SIZE), tuning.max_claim_size))


def choose_unroll_factor(program: Program, tuning: Tuning) -> int:
    """Return how many copies of `program` a loop may contain: a power of two."""
    if len(program.outputs) > _MAX_UNROLLED_OUTPUTS:
        return 1
    # A library function takes about twice the instructions in float64.
    costs = (x.op.cost * (1 + (x.op.cost > 1 and x.dtype is DType.FLOAT64)) for x in program.nodes)
    return floor_power_of_two(tuning.max_unrolled_instructions // sum(costs))
