"""The walks as Dr.Jit's symbolic loop. Tallies are float64, since float32 sums stall."""

import math

import drjit as dr

from benchmarks.walks import cases


def build_simulator(medium, dtype, device):
    """Return a function of n."""
    if not dr.has_backend(dr.JitBackend.CUDA if device == "cuda" else dr.JitBackend.LLVM):
        raise ImportError(f"Dr.Jit has no back end for {device=} (see DRJIT_LIBLLVM_PATH).")
    types = dr.cuda if device == "cuda" else dr.llvm
    is_float32, g, size = dtype == "float32", medium.g, cases.CUBE_SIZE
    Float, Vector = (types.Float, types.Array3f) if is_float32 else (types.Float64, types.Array3f64)
    # Auto uses per-thread tallies on the CPU. On a GPU it first sums within each warp, which
    # saves nothing if the lanes seldom share a bin.
    mode = dr.ReduceMode.Direct if device == "cuda" and medium.is_cube else dr.ReduceMode.Auto

    def draw_uniform(rng):
        return rng.next_float32() if is_float32 else rng.next_float64()

    def scatter_direction(d, rng):
        """Henyey-Greenstein, in the branchless basis of Duff et al. (2017)."""
        ratio = (1 - g * g) / (1 - g + 2 * g * draw_uniform(rng))
        cosine = (1 + g * g - ratio * ratio) * (0.5 / g)
        sine = dr.safe_sqrt(1 - cosine * cosine)
        b, a = dr.sincos(2 * math.pi * draw_uniform(rng))
        sign = dr.copysign(Float(1), d.z)
        h = -dr.rcp(sign + d.z)
        m = d.x * d.y * h
        tangent = Vector(1 + sign * d.x * d.x * h, sign * m, -sign * d.x)
        bitangent = Vector(m, sign + d.y * d.y * h, -d.y)
        return dr.fma(tangent, sine * a, dr.fma(bitangent, sine * b, d * cosine))

    def simulate(n):
        bins = dr.zeros(types.Float64, math.prod(medium.tally_shape))

        def add_score(weight, index, is_enabled):
            score = types.Float64(weight * (1 - medium.albedo))
            dr.scatter_add(bins, score, index, is_enabled, mode=mode)

        def step_slab(is_alive, rng, direction, weight, z):
            z = z - dr.log(1 - draw_uniform(rng)) * medium.mean_free_path * direction.z
            is_alive = (z >= 0) & (z <= medium.thickness)
            index = types.UInt32(z * (cases.DEPTH_BIN_COUNT / medium.tally_depth))
            add_score(weight, index, is_alive & (index < cases.DEPTH_BIN_COUNT))
            weight = dr.select(is_alive, weight * medium.albedo, weight)
            is_low = is_alive & (weight < cases.ROULETTE_THRESHOLD)
            is_alive &= ~is_low | (rng.next_float32() < cases.ROULETTE_SURVIVAL)
            weight = dr.select(is_low, weight * (1 / cases.ROULETTE_SURVIVAL), weight)
            return is_alive, rng, scatter_direction(direction, rng), weight, z

        def step_cube(is_alive, rng, direction, weight, position, path):
            distance = dr.log(1 - draw_uniform(rng)) * -medium.mean_free_path
            position, path = dr.fma(direction, distance, position), path + distance
            is_alive = dr.all((position >= 0) & (position < size)) & (path <= cases.CUBE_MAX_PATH)
            i, j, k = types.Array3u(position)
            add_score(weight, (i * size + j) * size + k, is_alive)
            direction = scatter_direction(direction, rng)
            return is_alive, rng, direction, weight * medium.albedo, position, path

        def run_loop(step, *fields):
            state = (dr.full(types.Bool, True, n), types.PCG32(n), Vector(0, 0, 1), Float(1))
            return dr.while_loop((*state, *fields), lambda x, *_: x, step, mode="symbolic")

        totals = []
        if medium.is_cube:
            run_loop(step_cube, Vector(cases.CUBE_SOURCE, cases.CUBE_SOURCE, 0), Float(0))
        else:
            *_, weight, z = run_loop(step_slab, Float(0))
            scores = [dr.select(x, weight, 0) for x in (z < 0, z > medium.thickness)]
            dr.eval(bins, scores)  # One launch computes all three.
            totals = [dr.sum(x)[0] / n for x in scores]
        return cases.Answer(bins.numpy().reshape(medium.tally_shape) / n, *totals)

    return simulate
