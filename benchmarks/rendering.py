"""Rendering's distributions on the CPU against Mitsuba and Dr.Jit, with all cores allowed.

Times are medians, and include the allocation of the result. Each peer's output is checked first.
Mitsuba and Dr.Jit need LLVM (Debian's libllvm19).
"""

import sys
from functools import partial

import numpy as np

import gpusample as gs
from benchmarks.distribution_rows import SAMPLE_COUNT, compare_sampling
from benchmarks.peers import rendering_peer as peers
from benchmarks.suites import run_suites
from benchmarks.timing import Table
from benchmarks.workload import DTYPES

ALPHAS, VIEW = (0.1, 0.4), (0.48, 0.64, 0.6)
TRIANGLE = (1.0, 0.0, 2.0), (-1.0, -3.0, 2.0), (0.0, 2.0, 1.0)
RECTANGLE = (-1.0, -2.0, 1.0), (1.8, 2.4, 0.0), (-1.6, 1.2, 1.5)

ENVIRONMENT_PEERS = {
    "Mitsuba": peers.make_mitsuba_environment_sampler,
    "Dr.Jit": peers.make_drjit_environment_sampler,
}
MICROFACET_PEERS = {
    "Mitsuba": peers.make_mitsuba_microfacet_sampler,
    "Dr.Jit": peers.make_drjit_microfacet_sampler,
}


def build_sky(height):
    """Return an RGB sky with a sun that has about half of the power.

    The sun is 12 pixels wide, so that Mitsuba's bilinear interpolation passes the check.
    """
    image = np.empty((height, 2 * height, 3), np.float32)
    image[:] = np.linspace(1, 0.1, height)[:, None, None] * (0.4, 0.6, 1.0)
    image[height // 4 :][:12, height // 3 :][:, :12] = height**2 / 250
    return image


def _draw_directions():
    sampler = gs.Sampler(2, device="cpu", dtype="float32")
    return sampler.sample(gs.CosineHemisphere(), SAMPLE_COUNT)


def measure_environment():
    table = Table("`EnvironmentMap`: 10^7 samples, and the construction of the tables")
    for height, dtypes in ((512, DTYPES), (4096, DTYPES[:1])):
        image = build_sky(height)
        sky, label = gs.EnvironmentMap(image), f"{2 * height} × {height}"
        for dtype in dtypes:
            compare_sampling(table, label, sky, dtype, ENVIRONMENT_PEERS, image)
    sampler = gs.Sampler(1, device="cpu", dtype="float32")
    table.compare(
        f"{label}, to the first sample",
        "float32",
        lambda: sampler.sample(gs.EnvironmentMap(image)),
        {
            "Mitsuba": partial(peers.build_mitsuba_emitter, image),
            "NumPy": partial(peers.build_numpy_cdfs, image, "float32"),
        },
    )
    return table


def measure_microfacets():
    table, (alpha, alpha_y) = Table("Microfacets, 10^7 samples"), ALPHAS
    ggx, visible = (
        gs.GGX(alpha, alpha_y=alpha_y),
        gs.GGXVisibleNormals(alpha, VIEW, alpha_y=alpha_y),
    )
    for dtype in DTYPES:
        compare = partial(compare_sampling, table)
        compare("anisotropic `GGX`", ggx, dtype, MICROFACET_PEERS, ALPHAS)
        compare("`GGXVisibleNormals`", visible, dtype, MICROFACET_PEERS, ALPHAS, VIEW)
        reflected = gs.Reflected(visible, VIEW)
        compare("`Reflected` about them", reflected, dtype, MICROFACET_PEERS, ALPHAS, VIEW, True)
    views = _draw_directions()
    reflected = gs.Reflected(gs.GGXVisibleNormals(alpha, views, alpha_y=alpha_y), views)
    label = "`Reflected`, a view for each sample"
    compare(label, reflected, "float32", MICROFACET_PEERS, ALPHAS, views, True)
    return table


def measure_lights():
    table, offsets = Table("Area lights, 10^7 samples"), _draw_directions()
    for cls, vectors, factory in (
        (gs.SphericalTriangle, TRIANGLE, peers.make_drjit_triangle_sampler),
        (gs.SphericalRectangle, RECTANGLE, peers.make_drjit_rectangle_sampler),
    ):
        label, factories = f"`{cls.__name__}`", {"Dr.Jit": factory}
        for dtype in DTYPES:
            compare_sampling(table, label, cls(*vectors), dtype, factories, *vectors)
        position_count = 3 if cls is gs.SphericalTriangle else 1
        positions = [np.float32(x) + 0.1 * offsets for x in vectors[:position_count]]
        vectors = (*positions, *vectors[position_count:])
        label += ", a position for each sample"
        compare_sampling(table, label, cls(*vectors), "float32", factories, *vectors)
    return table


if __name__ == "__main__":
    sys.exit(run_suites(__doc__, [measure_environment, measure_microfacets, measure_lights]))
