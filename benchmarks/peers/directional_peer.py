"""The peers of `benchmarks.directional`: Mitsuba's phase functions, and Dr.Jit by hand.

They use rejection, or linear interpolation in a table of quantiles, whichever is usual. Such a
table has a CDF error of about 1e-4, and no density that matches its samples.
"""

import math

import numpy as np
from scipy import integrate, optimize

from benchmarks.peers.drjit_peer import DrJit, load_mitsuba
from gpusample.geometry.quaternions import build_trace_form

_QUANTILE_COUNT, _SIGMA_COUNT = 4096, 128


def _build_direction(xp, cos, u):
    sin_azimuth, cos_azimuth = xp.dr.sincos(math.tau * u)
    radius = xp.dr.safe_sqrt(1 - cos * cos)
    return radius * cos_azimuth, radius * sin_azimuth, cos


def _invert_numerically(x, density):
    """Return the quantiles at equally spaced probabilities."""
    cdf = integrate.cumulative_trapezoid(density, x, initial=0)
    return np.interp(np.linspace(0, 1, _QUANTILE_COUNT + 1), cdf / cdf[-1], x)


def _interpolate(xp, table, u, row_start=0):
    position = u * _QUANTILE_COUNT
    index = xp.types.UInt32(position)
    left, right = (xp.dr.gather(xp.float_type, table, row_start + index + i) for i in (0, 1))
    return xp.dr.lerp(left, right, position - xp.float_type(index))


def _make_mitsuba_phase(n, dtype, description):
    """Mitsuba is built for float32 only."""
    if dtype != "float32":
        return None
    xp, mi = DrJit(dtype), load_mitsuba()
    phase, context = mi.load_dict(description), mi.PhaseFunctionContext(None)
    interaction = xp.dr.zeros(mi.MediumInteraction3f)
    interaction.wi = mi.Vector3f(0, 0, -1)
    interaction.sh_frame = mi.Frame3f(interaction.wi)
    return lambda: xp.evaluate(
        phase.sample(context, interaction, 0.0, mi.Point2f(*xp.draw_pcg32(n, 2)))[0]
    )


def make_mitsuba_rayleigh(n, dtype):
    return _make_mitsuba_phase(n, dtype, {"type": "rayleigh"})


def make_mitsuba_tabulated(n, dtype, theta, values):
    """Mitsuba's table is equally spaced in cos θ."""
    resampled = np.interp(np.arccos(np.linspace(-1, 1, 1024)), theta, values)
    description = {"type": "tabphase", "values": ",".join(map(str, resampled))}
    return _make_mitsuba_phase(n, dtype, description)


def make_rayleigh(n, dtype):
    xp = DrJit(dtype)

    def draw_samples():
        u = xp.draw_pcg32(n, 2)
        q = 2 - 4 * u[1]
        root = xp.cbrt(q + xp.sqrt(q * q + 1))
        return xp.evaluate(_build_direction(xp, root - 1 / root, u[0]))

    return draw_samples


def make_tabulated(n, dtype, theta, values):
    xp, grid = DrJit(dtype), np.linspace(0, np.pi, 2**15)
    angles = _invert_numerically(grid, np.interp(grid, theta, values) * np.sin(grid))
    table = xp.float_type(np.cos(angles))

    def draw_samples():
        u = xp.draw_pcg32(n, 2)
        return xp.evaluate(_build_direction(xp, _interpolate(xp, table, u[1]), u[0]))

    return draw_samples


def _sample_by_rejection(xp, n, width, compute_acceptance):
    """Return `width` standard normals, given `compute_acceptance`, from one symbolic loop."""
    dr = xp.dr

    def propose(rng, is_active, _):
        draw = rng.next_float32 if xp.dtype == "float32" else rng.next_float64
        normals = []
        while len(normals) < width:
            radius = dr.sqrt(-2 * dr.log(1 - draw()))
            normals += [radius * x for x in dr.sincos(math.tau * draw())]
        return rng, draw() >= compute_acceptance(normals[:width]), normals[:width]

    zeros = [dr.zeros(xp.float_type, n) for _ in range(width)]
    state = (xp.types.PCG32(n), dr.full(xp.types.Bool, True, n), zeros)
    return dr.while_loop(state, lambda rng, is_active, _: is_active, propose)[2]


def make_kent(n, dtype, kappa, beta):
    """Reject from a Gaussian in equal-area coordinates, which needs 2β < κ."""
    xp, scales = DrJit(dtype), (1 / math.sqrt(kappa - 2 * beta), 1 / math.sqrt(kappa))

    def compute_acceptance(normals):
        xx, yy = (xp.dr.square(scale * z) for scale, z in zip(scales, normals, strict=True))
        return xp.where(xx + yy < 4, xp.exp(beta / 4 * (yy * (yy - 4) - xx * xx)), 0)

    def draw_samples():
        normals = _sample_by_rejection(xp, n, 2, compute_acceptance)
        x, y = (scale * z for scale, z in zip(scales, normals, strict=True))
        squared = x * x + y * y
        factor = xp.sqrt(1 - 0.25 * squared)
        return xp.evaluate((factor * x, factor * y, 1 - 0.5 * squared))

    return draw_samples


def _make_bingham_draw(xp, n, matrix):
    """Reject from the best angular central Gaussian (Kent, Ganeiber and Mardia, 2018)."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    concentrations, width = eigenvalues.max() - eigenvalues, len(matrix)
    b = optimize.brentq(lambda b: (1 / (b + 2 * concentrations)).sum() - 1, 1e-9, width)
    variances = 1 / (1 + 2 * concentrations / b)
    basis = (eigenvectors * np.sqrt(variances)).tolist()

    def compute_squared_norm(normals):
        return sum(v * (z * z) for v, z in zip(variances.tolist(), normals, strict=True))

    def compute_acceptance(normals):
        ratio = sum(z * z for z in normals) / compute_squared_norm(normals) * (b / width)
        power = ratio * (ratio if width == 4 else xp.sqrt(ratio))
        return xp.exp(width / 2 * (1 - ratio)) * power

    def draw_components():
        normals = _sample_by_rejection(xp, n, width, compute_acceptance)
        scale = xp.dr.rsqrt(compute_squared_norm(normals))
        return [scale * sum(a * z for a, z in zip(row, normals, strict=True)) for row in basis]

    return draw_components


def make_bingham(n, dtype, matrix):
    xp = DrJit(dtype)
    draw_components = _make_bingham_draw(xp, n, matrix)
    return lambda: xp.evaluate(draw_components())


def make_matrix_fisher(n, dtype, matrix):
    """Return quaternions with w ≥ 0."""
    xp = DrJit(dtype)
    draw_components = _make_bingham_draw(xp, n, np.array(build_trace_form(tuple(matrix.flat))))

    def draw_samples():
        q = draw_components()
        return xp.evaluate(xp.dr.mulsign(x, q[0]) for x in q)

    return draw_samples


def _tabulate_half_angle(sigma):
    """Return the quantiles of ω / 2σ, from the sum over images."""
    angle = np.linspace(0, min(np.pi, 7 * sigma), 4096)
    images = ((n, angle + math.tau * n) for n in range(-3, 4))
    total = sum((-1) ** n * x * np.exp(-0.5 * (x / sigma) ** 2) for n, x in images)
    return _invert_numerically(angle, total * np.sin(angle / 2)) / (2 * sigma)


def make_isotropic_gaussian(n, dtype, sigma):
    """Interpolate in u, and in σ too if `sigma` is an array."""
    xp, is_array, max_sigma = DrJit(dtype), np.ndim(sigma) > 0, 1.001 * float(np.max(sigma))
    rows = np.linspace(1e-6, max_sigma, _SIGMA_COUNT + 1) if is_array else [sigma]
    table = xp.float_type(np.concatenate([_tabulate_half_angle(x) for x in rows]))
    sigma = xp.float_type(sigma) if is_array else sigma

    def read_quantile(u):
        if not is_array:
            return _interpolate(xp, table, u)
        position = sigma * (_SIGMA_COUNT / max_sigma)
        row = xp.types.UInt32(position)
        pair = (_interpolate(xp, table, u, (row + i) * (_QUANTILE_COUNT + 1)) for i in (0, 1))
        return xp.dr.lerp(*pair, position - xp.float_type(row))

    def draw_samples():
        u = xp.draw_pcg32(n, 3)
        sin, cos = xp.dr.sincos(sigma * read_quantile(u[0]))
        return xp.evaluate((cos, *(sin * x for x in _build_direction(xp, 1 - 2 * u[2], u[1]))))

    return draw_samples
