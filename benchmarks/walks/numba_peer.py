"""The walks in Numba. Tallies are float64, since float32 sums stall."""

import functools
import math

import numba
import numpy as np

from benchmarks.walks import cases


def build_walk_loop(medium, dtype, jit, add_score):
    """Return `run_walks`, with the medium as compile-time constants of the type `dtype`."""
    real, u64 = np.dtype(dtype).type, np.uint64
    zero, one, two_pi = real(0), real(1), real(2 * math.pi)
    albedo, absorption, g = real(medium.albedo), real(1 - medium.albedo), real(medium.g)
    mean_free_path, thickness = real(medium.mean_free_path), real(medium.thickness)
    has_far_side, is_cube = math.isfinite(medium.thickness), medium.is_cube
    bin_count, size = cases.DEPTH_BIN_COUNT, cases.CUBE_SIZE
    bin_scale, width = real(bin_count / medium.tally_depth), real(size)
    source, max_path = real(cases.CUBE_SOURCE), real(cases.CUBE_MAX_PATH)
    threshold, survival = real(cases.ROULETTE_THRESHOLD), real(cases.ROULETTE_SURVIVAL)
    bit_count = np.finfo(dtype).nmant + 1
    shift, unit = u64(64 - bit_count), real(2.0**-bit_count)

    @jit
    def draw_uniform(state):
        """XorShift64*. Return the next state and a value in [0, 1)."""
        state ^= state >> u64(12)
        state ^= state << u64(25)
        state ^= state >> u64(27)
        return state, real((state * u64(0x2545F4914F6CDD1D)) >> shift) * unit

    @jit
    def scatter_direction(dx, dy, dz, u, v):
        """Henyey-Greenstein, in the branchless basis of Duff et al. (2017)."""
        ratio = (one - g * g) / (one - g + (g + g) * u)
        cosine = (one + g * g - ratio * ratio) / (g + g)
        sine = math.sqrt(abs(one - cosine * cosine))  # Rounding can make it negative.
        a, b = sine * math.cos(two_pi * v), sine * math.sin(two_pi * v)
        sign = one if dz >= zero else -one
        h = -one / (sign + dz)
        m = dx * dy * h
        return (
            a * (one + sign * dx * dx * h) + b * m + cosine * dx,
            a * sign * m + b * (sign + dy * dy * h) + cosine * dy,
            cosine * dz - a * sign * dx - b * dy,
        )

    @jit
    def run_walks(state, walk_count, bins):
        """Use one flat loop, so that a GPU thread does not wait for its warp's longest walk."""
        reflected = transmitted = 0.0
        x, y, z, path, weight = source, source, zero, zero, one
        dx, dy, dz = zero, zero, one
        while walk_count > 0:
            state, u = draw_uniform(state)
            distance = -math.log(one - u) * mean_free_path
            z += distance * dz
            is_alive = False
            if is_cube:
                x, y, path = x + distance * dx, y + distance * dy, path + distance
                if (
                    zero <= x < width
                    and zero <= y < width
                    and zero <= z < width
                    and path <= max_path
                ):
                    add_score(bins, (int(x) * size + int(y)) * size + int(z), weight * absorption)
                    weight *= albedo
                    is_alive = True
            elif z < zero:
                reflected += weight
            elif has_far_side and z > thickness:
                transmitted += weight
            else:
                index = int(z * bin_scale)
                if index < bin_count:
                    add_score(bins, index, weight * absorption)
                weight *= albedo
                is_alive = True
                if weight < threshold:
                    state, u = draw_uniform(state)
                    weight /= survival
                    is_alive = u < survival
            if is_alive:
                state, u = draw_uniform(state)
                state, v = draw_uniform(state)
                dx, dy, dz = scatter_direction(dx, dy, dz, u, v)
            else:
                walk_count -= 1
                x, y, z, path, weight = source, source, zero, zero, one
                dx, dy, dz = zero, zero, one
        return reflected, transmitted

    return run_walks


def create_states(thread_count):
    return np.random.default_rng(1).integers(1, 2**64, thread_count, np.uint64)


def create_answer(medium, bins, totals, n):
    return cases.Answer(bins.reshape(medium.tally_shape) / n, *(totals / n))


@functools.cache
def build_simulator(medium, dtype, device):
    """Return a function of n. Each thread has its own generator and tallies."""
    options = {"fastmath": True, "error_model": "numpy"}
    jit = numba.njit(forceinline=True, **options)

    @jit
    def add_score(bins, index, score):
        bins[np.uint64(index)] += score  # An unsigned index omits the wraparound test.

    run_walks = build_walk_loop(medium, dtype, jit, add_score)

    @numba.njit(parallel=True, **options)
    def run_threads(states, n, bins, totals):
        for thread in numba.prange(len(states)):
            walk_count = (n + np.int64(thread)) // len(states)
            totals[thread, 0], totals[thread, 1] = run_walks(
                states[thread], walk_count, bins[thread]
            )

    states, size = create_states(numba.get_num_threads()), math.prod(medium.tally_shape)

    def simulate(n):
        # The padding keeps the tallies of two threads in separate cache lines.
        bins, totals = np.zeros((len(states), size + 16)), np.zeros((len(states), 2))
        run_threads(states, n, bins, totals)
        return create_answer(medium, bins.sum(0)[:size], totals.sum(0), n)

    return simulate
