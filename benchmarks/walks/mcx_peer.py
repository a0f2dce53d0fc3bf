"""cube60 in MCX, through its `pmcx` package. It needs a GPU, and computes in float32."""

import contextlib
import io

import numpy as np
import pmcx

from benchmarks.walks import cases

ESTIMATOR_NOTE = (
    "MCX's estimator differs: it stops at every voxel boundary and deposits energy along the "
    "track, where the others deposit it at collisions. The means are equal. MCX does more work "
    "per photon and has less variance per voxel. Its time includes its setup."
)


def build_simulator(medium, dtype, device):
    """Return a function of n."""
    configuration = {
        "vol": np.ones(medium.tally_shape, np.uint8),
        "prop": [[0, 0, 1, 1], [0.005, 1, medium.g, 1.37]],
        "srcpos": [cases.CUBE_SOURCE, cases.CUBE_SOURCE, 0],
        "srcdir": [0, 0, 1],
        "issrcfrom0": 1,
        "tstart": 0,
        "tend": 5e-9,
        "tstep": 5e-9,
        "isreflect": 0,
        "issavedet": 0,
        "autopilot": 1,
        "outputtype": "energy",
    }

    def simulate(n):
        with contextlib.redirect_stdout(io.StringIO()):
            energy = pmcx.run(configuration | {"nphoton": n})["flux"]
        # MCX sums in float32, and its published total is 0.3% below the reference value.
        return cases.Answer(np.asarray(energy, float).reshape(medium.tally_shape), rtol=0.01)

    return simulate
