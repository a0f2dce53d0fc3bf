"""The distributions of directional statistics on the CPU, against Mitsuba and Dr.Jit.

Times include the allocation of the result, and exclude the construction of tables.
"""

import sys

import numpy as np

import gpusample as gs
from benchmarks.distribution_rows import SAMPLE_COUNT, compare_sampling
from benchmarks.peers import directional_peer as peer
from benchmarks.suites import run_suites
from benchmarks.timing import Table
from benchmarks.workload import DTYPES

_THETA = np.linspace(0, np.pi, 181)
_PHASE = (1.49 - 1.4 * np.cos(_THETA)) ** -1.5 * (1.2 + np.cos(12 * _THETA))
_MATRIX = np.array([[9.0, -4, 2], [3, 6, -5], [-1, 7, 4]])


def measure_phase_functions():
    table, measured = Table("Phase functions, 10^7 samples"), gs.Axial.from_table(_THETA, _PHASE)
    for dtype in DTYPES:
        peers = {"Mitsuba": peer.make_mitsuba_rayleigh, "Dr.Jit": peer.make_rayleigh}
        compare_sampling(table, "Rayleigh", gs.Rayleigh(), dtype, peers)
        peers = {"Mitsuba": peer.make_mitsuba_tabulated, "Dr.Jit": peer.make_tabulated}
        compare_sampling(table, "a table of 181 angles", measured, dtype, peers, _THETA, _PHASE)
    return table


def measure_directions():
    table, symmetric = Table("Kent and Bingham, 10^7 samples"), (_MATRIX + _MATRIX.T) / 2
    for dtype in DTYPES:
        compare_sampling(table, "Kent", gs.Kent(20, 6), dtype, {"Dr.Jit": peer.make_kent}, 20, 6)
        peers = {"Dr.Jit": peer.make_bingham}
        compare_sampling(table, "Bingham", gs.Bingham(symmetric), dtype, peers, symmetric)
    return table


def measure_rotations():
    table, fisher = Table("Rotations, 10^7 samples"), gs.MatrixFisher(_MATRIX, canonical=True)
    for dtype in DTYPES:
        peers = {"Dr.Jit": peer.make_matrix_fisher}
        compare_sampling(table, "matrix Fisher", fisher, dtype, peers, _MATRIX)
        sigmas = np.random.default_rng(1).uniform(0, 2, SAMPLE_COUNT).astype(dtype)
        peers = {"Dr.Jit": peer.make_isotropic_gaussian}
        for label, sigma in (("one σ", 0.8), ("a σ for each sample", sigmas)):
            noise = gs.IsotropicGaussianRotation(sigma)
            compare_sampling(table, f"isotropic Gaussian, {label}", noise, dtype, peers, sigma)
    return table


if __name__ == "__main__":
    sys.exit(run_suites(__doc__, (measure_phase_functions, measure_directions, measure_rotations)))
