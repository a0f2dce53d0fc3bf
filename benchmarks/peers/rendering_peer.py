"""Rendering's distributions in Mitsuba, and written by hand in Dr.Jit.

Each `make_*` returns a job that draws uniforms and maps them, or None for a dtype that it lacks.
Constant parameters are Python floats, so Dr.Jit folds the arithmetic on them.
"""

import math

import numpy as np

from benchmarks.peers.drjit_peer import DrJit, load_mitsuba

_LUMINANCE = np.array([0.2126, 0.7152, 0.0722], np.float32)


def _convert_vector(xp, vector):
    """Return a Dr.Jit vector from one vector, or from an array with one for each sample."""
    vector_type = xp.types.Array3f if xp.dtype == "float32" else xp.types.Array3f64
    return vector_type(*(vector if np.ndim(vector) == 1 else xp.convert_columns(vector)))


def build_mitsuba_emitter(image):
    mi = load_mitsuba()
    return mi.load_dict({"type": "envmap", "bitmap": mi.Bitmap(image)})


def make_mitsuba_environment_sampler(n, dtype, image):
    """Mitsuba interpolates the image bilinearly, and has +y at the top row."""
    if dtype != "float32":
        return None
    mi, xp, emitter = load_mitsuba(), DrJit(dtype), build_mitsuba_emitter(image)
    interaction = xp.dr.zeros(mi.Interaction3f)

    def draw_samples():
        d = emitter.sample_direction(interaction, mi.Point2f(*xp.draw_pcg32(n, 2)))[0].d
        return xp.evaluate((-d.z, d.x, d.y))

    return draw_samples


def build_numpy_cdfs(image, dtype):
    """Return the CDF of the rows, and of each row's columns. Each starts with 0."""
    height, width = image.shape[:2]
    columns = np.zeros((height, width + 1))
    np.cumsum(image @ _LUMINANCE, axis=1, dtype=np.float64, out=columns[:, 1:])
    row_masses = columns[:, -1] * -np.diff(np.cos(np.linspace(0, np.pi, height + 1)))
    rows = np.append(0, np.cumsum(row_masses))
    columns /= columns[:, -1:].copy()
    return (rows / rows[-1]).astype(dtype), columns.astype(dtype, copy=False)


def make_drjit_environment_sampler(n, dtype, image):
    xp, (height, width) = DrJit(dtype), image.shape[:2]
    dr, float_type = xp.dr, xp.float_type
    row_cdf, column_cdf = (float_type(x.ravel()) for x in build_numpy_cdfs(image, dtype))
    cosines = float_type(np.cos(np.linspace(0, np.pi, height + 1)).astype(dtype))

    def invert_cdf(cdf, first, count, u):
        def read(index):
            return dr.gather(float_type, cdf, first + index)

        index = dr.binary_search(0, count - 1, lambda i: read(i + 1) <= u)
        start = read(index)
        return index, (u - start) / (read(index + 1) - start)

    def draw_samples():
        u1, u2 = xp.draw_pcg32(n, 2)
        row, row_fraction = invert_cdf(row_cdf, xp.types.UInt32(0), height, u2)
        column, fraction = invert_cdf(column_cdf, row * (width + 1), width, u1)
        z = dr.lerp(*(dr.gather(float_type, cosines, i) for i in (row, row + 1)), row_fraction)
        sin, cos = dr.sincos((float_type(column) + fraction) * (2 * math.pi / width))
        radius = dr.safe_sqrt(1 - z * z)
        return xp.evaluate((radius * cos, radius * sin, z))

    return draw_samples


def make_mitsuba_microfacet_sampler(n, dtype, alphas, view=None, is_reflected=False):
    """`view` has length 1. With None, it samples all normals, and not only the visible ones."""
    if dtype != "float32":
        return None
    mi, xp = load_mitsuba(), DrJit(dtype)
    distribution = mi.MicrofacetDistribution(mi.MicrofacetType.GGX, *alphas, view is not None)
    wi = mi.Vector3f(_convert_vector(xp, (0, 0, 1) if view is None else view))

    def draw_samples():
        normal = distribution.sample(wi, mi.Point2f(*xp.draw_pcg32(n, 2)))[0]
        return xp.evaluate(mi.reflect(wi, normal) if is_reflected else normal)

    return draw_samples


def make_drjit_microfacet_sampler(n, dtype, alphas, view=None, is_reflected=False):
    """It samples visible normals by spherical caps."""
    xp = DrJit(dtype)
    dr, scale = xp.dr, _convert_vector(xp, (*alphas, 1))
    wi = None if view is None else _convert_vector(xp, view)

    def draw_samples():
        u1, u2 = xp.draw_pcg32(n, 2)
        sin, cos = dr.sincos(2 * math.pi * u1)
        if wi is None:
            radius = dr.sqrt(u2)
            h = type(scale)(radius * cos, radius * sin, dr.sqrt(1 - u2))
        else:
            v = dr.normalize(wi * scale)
            z = dr.fma(1 - u2, 1 + v.z, -v.z)
            radius = dr.safe_sqrt(1 - z * z)
            h = type(scale)(radius * cos, radius * sin, z) + v
        normal = dr.normalize(h * scale)
        return xp.evaluate(2 * dr.dot(wi, normal) * normal - wi if is_reflected else normal)

    return draw_samples


def make_drjit_triangle_sampler(n, dtype, *vertices):
    """It uses the form of Arvo's map by Peters (2021), which has one arctangent and one sincos."""
    xp = DrJit(dtype)
    dr, vertices = xp.dr, [_convert_vector(xp, x) for x in vertices]

    def draw_samples():
        u1, u2 = xp.draw_pcg32(n, 2)
        b, a, c = map(dr.normalize, vertices)
        determinant = abs(dr.dot(a, dr.cross(b, c)))
        cos_sum, vercosine = dr.dot(a + b, c), 1 + dr.dot(a, b)
        sin, cos = dr.sincos(u1 * dr.atan2(determinant, vercosine + cos_sum))
        bisector = (determinant * cos - cos_sum * sin) * a + (vercosine * sin) * c
        end = 2 * dr.dot(a, bisector) / dr.squared_norm(bisector) * bisector - a
        end_cos = dr.dot(end, b)
        z = dr.lerp(1, end_cos, u2)
        weight = dr.safe_sqrt((1 - z * z) / (1 - end_cos * end_cos))
        return xp.evaluate((z - weight * end_cos) * b + weight * end)

    return draw_samples


def make_drjit_rectangle_sampler(n, dtype, corner, edge_x, edge_y):
    """It uses the map of Ureña, Fajardo and King (2013), with the angles as arctangents."""
    xp = DrJit(dtype)
    dr, lengths = xp.dr, [float(np.linalg.norm(x)) for x in (edge_x, edge_y)]
    x_axis, y_axis = (np.divide(*pair) for pair in zip((edge_x, edge_y), lengths, strict=True))
    frame = [_convert_vector(xp, x.tolist()) for x in (x_axis, y_axis, np.cross(x_axis, y_axis))]
    corner = _convert_vector(xp, corner)

    def draw_samples():
        u1, u2 = xp.draw_pcg32(n, 2)
        x0, y0, z = (dr.dot(corner, axis) for axis in frame)
        x1, y1, height = x0 + lengths[0], y0 + lengths[1], abs(z)

        def compute_corner_area(x, y):
            return dr.atan(x * y * dr.rsqrt(x * x + y * y + z * z) / height)

        start, stop = (compute_corner_area(x, y1) - compute_corner_area(x, y0) for x in (x0, x1))
        b0, b1 = (y * dr.rsqrt(y * y + z * z) for y in (y0, y1))
        sin, cos = dr.sincos(dr.lerp(start, stop, u1))
        f = (b1 - b0 * cos) / sin
        x = dr.copysign(height * dr.rsqrt(f * f + b0 * b0 - 1), sin)
        squared = x * x + z * z
        sin_y = dr.lerp(*(y * dr.rsqrt(y * y + squared) for y in (y0, y1)), u2)
        scale = dr.safe_sqrt((1 - sin_y * sin_y) / squared)
        return xp.evaluate(scale * x * frame[0] + sin_y * frame[1] + scale * z * frame[2])

    return draw_samples
