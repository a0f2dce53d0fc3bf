"""Timing diffuse bounces inside a torus, and checking each program's answer."""

import functools
import importlib

import numpy as np

import gpusample as gs
from benchmarks.timing import build_peer_jobs
from benchmarks.workload import EMULATED
from tests.support import rays

FACE_COUNTS = (10**3, 10**5, 10**6)
BOUNCES_PER_WALK = 100
_SECTOR_COUNT = 8
_MAX_STANDARD_ERRORS = 6
_MAX_RELATIVE_BIAS = 1e-3  # Mitsuba offsets each origin by about 2e-4.
#: A program that loses more of its walks has done noticeably less work.
_MAX_LOST_FRACTION = 0.01


def check_answer(name, mesh, hits_per_walk, lost_count, walk_count):
    """Raise unless the hits are proportional to area, in sectors around the torus's tube.

    The variance is that of independent hits, doubled for those of one walk.
    """
    assert lost_count <= _MAX_LOST_FRACTION * walk_count, f"{name} lost {lost_count} walks"
    x, y, z = mesh.vertices[mesh.faces[:, 0]].T
    angles = np.arctan2(z, np.hypot(x, y) - 1)
    actual, expected = (
        np.histogram(angles, _SECTOR_COUNT, weights=weights)[0]
        for weights in (hits_per_walk, mesh.areas * (BOUNCES_PER_WALK / mesh.area))
    )
    tolerance = _MAX_STANDARD_ERRORS * np.sqrt(2 * expected / walk_count)
    tolerance += expected * (lost_count / walk_count + _MAX_RELATIVE_BIAS)
    assert (abs(actual - expected) < tolerance).all(), f"{name} gave {actual}, not {expected}"


def _build_mitsuba_simulator(mesh, device):
    module = importlib.import_module("benchmarks.meshes.mitsuba_peer")
    return module.build_simulator(mesh, BOUNCES_PER_WALK, device)


def compare_bounces(table, face_count, bounce_count, device):
    """Add a row to `table`. Building the trees is not timed."""
    mesh, walk_count = gs.Mesh(*rays.build_torus(face_count)), int(bounce_count) // BOUNCES_PER_WALK
    sampler, answers = gs.Sampler(1, device=device, dtype="float32"), {}

    def simulate(n):
        result = rays.simulate_bounces(sampler, mesh, n, BOUNCES_PER_WALK)
        return result["hits"].value, rays.count_lost_walks(result)

    def run_simulator(name):
        answers[name] = simulators[name](walk_count)

    peers = build_peer_jobs({} if EMULATED else {"Mitsuba": _build_mitsuba_simulator}, mesh, device)
    simulators = peers | {"gpusample": simulate}
    jobs = {name: functools.partial(run_simulator, name) for name in simulators}
    label = f"{mesh.face_count:,} faces, {walk_count * BOUNCES_PER_WALK:,} bounces"
    times = table.compare(label, "float32", jobs.pop("gpusample"), jobs)
    for name in times:
        check_answer(name, mesh, *answers[name], walk_count)
    assert answers["gpusample"][1] == 0, "gpusample lost a walk"
    table.rows[-1] |= {
        "bounces_per_second": {
            name: answers[name][0].sum() * walk_count / times[name] for name in times
        },
        "lost_walks": {name: answers[name][1] for name in times},
    }
