"""The jobs whose files are stored in tests/data/checkpoints.

`python checkpoint_jobs.py DIRECTORY` writes the files with whichever gpusample is importable.
"""

import itertools
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy import special

import gpusample as gs

SPHERE = gs.UniformSphere()
ROWS = {"args": ([0.0, 1.0, 2.0],)}  # Every integrand below is 0 in row 0.


def make_smooth(k):
    return lambda d, x: x * np.exp(k * d.z)


def make_pair(k):
    return lambda d, x: (x * (k + x * d.z), x * (d.z > 0))


def make_chunked(k):
    return lambda d, x: x * special.j0(k * x * d.z)


def make_sun(k):
    """A sun that is hit once in 200,000 samples, so the probe's 16,384 miss it."""
    return lambda d: 1 + d.z + 1000 * k * (d.z > 1 - 1e-5)


def make_indicator(k):
    """It has no hits for k = 1."""
    return lambda d: (k - 1) * (d.z > 1 - 1e-5)


class StoredJob(NamedTuple):
    make_integrand: object
    options: dict
    task_count: int | None  # The job was interrupted after this many tasks, or finished if None.
    sampler_options: dict | None = None
    distribution: gs.Distribution = SPHERE

    def run(self, path, k=1, seed=7, device="cpu", **options):
        sampler = gs.Sampler(seed, device=device, **(self.sampler_options or {}))
        f = self.make_integrand(k)
        return sampler.integrate(f, self.distribution, checkpoint=path, **self.options | options)


TOLERANCE = ROWS | {"rtol": 3e-3, "atol": 1e-2, "min_n": 2**14}
SOBOL_TOLERANCE = ROWS | {"rtol": 1e-6, "atol": 1e-3, "min_n": 2**14, "n": 2**22}
SOBOL, FLOAT32 = {"sequence": "sobol"}, {"dtype": "float32"}
MIXTURE = gs.Mixture([gs.Axial(lambda t: 2 + np.cos(t), axis=(0, 1, 1)), gs.GGX(0.5)], (1, 2))
JOBS = {
    "started": StoredJob(make_smooth, ROWS | {"n": 100_000}, 0),
    "pending-row-0": StoredJob(make_smooth, ROWS | {"n": 100_000}, 4),
    "chunked": StoredJob(make_chunked, ROWS | {"n": 100_000}, 8),
    "float32": StoredJob(make_pair, ROWS | {"n": 100_000}, 8, FLOAT32),
    "mixture": StoredJob(make_smooth, ROWS | {"n": 100_000}, 8, None, MIXTURE),
    "shared": StoredJob(make_pair, ROWS | {"n": 100_000, "shared": True}, 8),
    "sun": StoredJob(make_sun, {"n": 10**6}, 49),
    "no-hits": StoredJob(make_indicator, {"n": 10**6}, 49),
    "tolerance": StoredJob(make_pair, TOLERANCE, 12, {"sequence": "philox"}),
    "sobol": StoredJob(make_smooth, ROWS | {"n": 2**19}, 70, SOBOL),
    "sobol-tolerance": StoredJob(make_pair, SOBOL_TOLERANCE, 17, SOBOL),
    "finished": StoredJob(make_smooth, ROWS | {"n": 100_001}, None),
    "finished-sun": StoredJob(make_sun, {"n": 10**6}, None),
    "finished-tolerance": StoredJob(make_pair, TOLERANCE, None, FLOAT32),
    "finished-sobol": StoredJob(make_smooth, ROWS | {"n": 2**17}, None, SOBOL),
}


def write_file(job, path):
    from gpusample.estimation.runners import Runner
    from gpusample.estimation.state import State

    add_moments, indices = State.add_moments, itertools.count()

    def add_or_interrupt(*arguments):
        if next(indices) == job.task_count:
            raise KeyboardInterrupt
        return add_moments(*arguments)

    with (
        mock.patch.object(Runner, "get_task_size", return_value=2**14),
        mock.patch.object(State, "add_moments", add_or_interrupt),
        suppress(KeyboardInterrupt),
    ):
        job.run(path)


if __name__ == "__main__":
    for name, job in JOBS.items():
        write_file(job, Path(sys.argv[1], f"{name}.json"))
