"""Walks with known results, for tests and benchmarks."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import gpusample as gs


class WalkCase(NamedTuple):
    """`expected` has the exact totals of some tallies."""

    start: Callable
    step: Callable
    tallies: dict
    expected: dict

    def simulate(self, sampler, n=None, **options):
        return sampler.simulate_walks(self.start, self.step, n, tallies=self.tallies, **options)


def compute_reflectance(cos_incident, eta):
    """Fresnel's, for unpolarized light. `eta` is the far side's index over the near side's."""
    cos_refracted = np.sqrt(np.maximum(1 - (1 - cos_incident**2) / eta**2, 0))
    s = (cos_incident - eta * cos_refracted) / (cos_incident + eta * cos_refracted)
    p = (eta * cos_incident - cos_refracted) / (eta * cos_incident + cos_refracted)
    return (s * s + p * p) / 2


def build_slab(albedo=0.9, g=0.75, thickness=2.0, depth=None, threshold=1e-4, expected=None):
    """A beam enters a matched slab along +z. Lengths are in mean free paths."""

    def start(p, rng):
        p.z, p.weight, p.direction = 0.0, 1.0, gs.Vec3(0, 0, 1)

    def step(p, rng, tallies):
        p.z += rng.sample(gs.Exponential()) * p.direction.z
        tallies.reflected.add(p.weight, where=p.z < 0)
        tallies.transmitted.add(p.weight, where=p.z > thickness)
        p.stop((p.z < 0) | (p.z > thickness))
        tallies.absorbed.add((1 - albedo) * p.weight, at=p.z)
        p.weight = rng.apply_roulette(albedo * p.weight, threshold)
        p.stop(p.weight == 0)
        p.direction = rng.sample(gs.HenyeyGreenstein(g, axis=p.direction))

    absorbed = gs.Tally(bins=100, range=(0, depth or thickness))
    tallies = {"reflected": gs.Tally(), "transmitted": gs.Tally(), "absorbed": absorbed}
    return WalkCase(start, step, tallies, expected or {})


def build_refractive_layers(layers, index, expected):
    """Layers (μa, μs, g, thickness) of one index, in air. R includes specular reflection."""
    absorption, scattering, g, thickness = np.array(layers, float).T
    bounds, extinction = np.cumsum([0, *thickness]), absorption + scattering
    tables = [
        gs.Table(x) for x in (extinction, scattering / extinction, g, bounds[:-1], bounds[1:])
    ]
    specular = ((index - 1) / (index + 1)) ** 2

    def start(p, rng):
        p.z, p.layer, p.weight, p.direction = 0.0, 0, 1 - specular, gs.Vec3(0, 0, 1)

    def step(p, rng, tallies):
        mu_t, albedo, anisotropy, top, bottom = (table[p.layer] for table in tables)
        tallies.reflected.add(specular, where=p.step_index == 0)
        d = p.direction
        z = p.z + rng.sample(gs.Exponential(1 / mu_t)) * d.z
        p.z = np.clip(z, top, bottom)
        is_boundary, next_layer = z != p.z, p.layer + np.where(d.z > 0, 1, -1)
        is_surface = is_boundary & ((next_layer < 0) | (next_layer == len(layers)))
        escapes = is_surface & (rng.random() >= compute_reflectance(abs(d.z), 1 / index))
        tallies.reflected.add(p.weight, where=escapes & (d.z < 0))
        tallies.transmitted.add(p.weight, where=escapes & (d.z > 0))
        p.stop(escapes)
        p.layer = np.where(is_boundary & ~is_surface, next_layer, p.layer)
        p.weight = rng.apply_roulette(np.where(is_boundary, 1, albedo) * p.weight, 1e-2)
        p.stop(p.weight == 0)
        straight = gs.Vec3(d.x, d.y, np.where(is_surface, -d.z, d.z))
        scattered = rng.sample(gs.HenyeyGreenstein(anisotropy, axis=d))
        p.direction = np.where(is_boundary, straight, scattered)

    return WalkCase(start, step, {"reflected": gs.Tally(), "transmitted": gs.Tally()}, expected)


def build_cube60(bins=60):
    """MCX's cube60 in mm: μa 0.005, μs 1, g 0.01, index 1.37, no reflection, and a 5 ns gate."""
    max_path = 5e-9 * 299_792_458e3 / 1.37

    def start(p, rng):
        p.position, p.direction = gs.Vec3(29, 29, 0), gs.Vec3(0, 0, 1)
        p.weight, p.path = 1.0, 0.0

    def step(p, rng, tallies):
        distance = rng.sample(gs.Exponential(1 / 1.005))
        p.position += distance * p.direction
        p.path += distance
        x, y, z = abs(p.position - gs.Vec3(30, 30, 30))
        p.stop((np.maximum(np.maximum(x, y), z) > 30) | (p.path > max_path))
        tallies.absorbed.add(p.weight * (0.005 / 1.005), at=p.position)
        p.weight *= 1 / 1.005
        p.direction = rng.sample(gs.HenyeyGreenstein(0.01, axis=p.direction))

    tally = gs.Tally(bins=(bins,) * 3, range=[(0, 60)] * 3)
    return WalkCase(start, step, {"absorbed": tally}, {"absorbed": 0.17692})


def build_tube(aspect_ratio, transmission):
    """Clausing's problem: molecules in a tube of radius 1, re-emitted by the cosine law."""
    length = 2.0 * aspect_ratio

    def start(p, rng):
        p.position = rng.sample(gs.UniformDisk(1.0))
        p.direction = rng.sample(gs.CosineHemisphere())

    def step(p, rng, tallies):
        r, d = p.position, p.direction
        a, b, c = d.x**2 + d.y**2, r.x * d.x + r.y * d.y, r.x**2 + r.y**2 - 1
        p.position = r = r + d * ((np.sqrt(np.maximum(b * b - a * c, 0)) - b) / a)
        tallies.transmitted.add(1, where=r.z > length)
        p.stop((r.z < 0) | (r.z > length))
        p.direction = rng.sample(gs.CosineHemisphere(axis=gs.Vec3(-r.x, -r.y, 0)))

    return WalkCase(start, step, {"transmitted": gs.Tally()}, {"transmitted": transmission})


#: van de Hulst's slab: about 3 steps.
SLAB = build_slab(expected={"reflected": 0.09739464, "transmitted": 0.66095770})
#: About 230 steps.
LONG_HALF_SPACE = build_slab(albedo=0.99, g=0.9, thickness=math.inf, depth=100.0)

REFERENCE_CASES = {
    "slab": SLAB,
    "refractive slab": build_refractive_layers(
        [(10, 90, 0.75, 0.02)], 1.5, {"reflected": 0.12682216, "transmitted": 0.49314635}
    ),
    "half-space": build_slab(0.9, 0.0, math.inf, 10.0, 1e-2, {"reflected": 0.41494748}),
    "refractive half-space": build_refractive_layers(
        [(1, 9, 0, math.inf)], 1.5, {"reflected": 0.25991857}
    ),
    "three layers": build_refractive_layers(
        [(1, 100, 0.9, 0.1), (1, 10, 0, 0.1), (2, 10, 0.7, 0.2)],
        1.37,
        {"reflected": 0.2378563 + (0.37 / 2.37) ** 2, "transmitted": 0.0960477},
    ),
    "cube60": build_cube60(bins=6),
    "tube 0.5": build_tube(0.5, 0.6719839),
    "tube 1": build_tube(1, 0.5142305),
    "tube 5": build_tube(5, 0.1909424),
}
