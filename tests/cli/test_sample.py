"""`gpusample sample`: distribution options, file formats and failures."""

import io
import math
import os
import resource
import select
import signal
import time
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusample as gs
from gpusample.distributions import DISTRIBUTIONS
from tests.support.helpers import draw, start_python

TIMEOUT_SECONDS = 60
CASES = {
    "uniform-sphere": ([], gs.UniformSphere()),
    "uniform-hemisphere": (["--axis", "-1,0,2"], gs.UniformHemisphere(axis=(-1, 0, 2))),
    "cosine-hemisphere": (
        ["--axis", "0", "-1e-3", "1", "--method", "sum"],
        gs.CosineHemisphere(axis=(0, -1e-3, 1), method="sum"),
    ),
    "power-cosine": (
        ["--exponent=6", "--max-angle", "radians(30)"],
        gs.PowerCosine(6, max_angle=math.radians(30)),
    ),
    "coned-cosine": (["--angle", "pi/6"], gs.ConedCosine(math.pi / 6)),
    "uniform-cone": (["--angle", "1e-4"], gs.UniformCone(1e-4)),
    "von-mises-fisher": (["--kappa", "3"], gs.VonMisesFisher(3)),
    "henyey-greenstein": (["--g", "-0.5"], gs.HenyeyGreenstein(-0.5)),
    "ggx": (["--alpha", "0.2"], gs.GGX(0.2)),
    "ggx-visible-normals": (
        ["--alpha", "0.2", "--alpha-y", "0.5", "--view", "1", "0", "2", "--tangent", "-1,1,0"],
        gs.GGXVisibleNormals(0.2, (1, 0, 2), alpha_y=0.5, tangent=(-1, 1, 0)),
    ),
    "reflected": (
        ["--normals", "ggx --alpha 0.2", "--view", "1,0,2"],
        gs.Reflected(gs.GGX(0.2), (1, 0, 2)),
    ),
    "spherical-triangle": (
        ["--a", "1,0,0", "--b", "0", "-1", "0", "--c", "0,0,1"],
        gs.SphericalTriangle((1, 0, 0), (0, -1, 0), (0, 0, 1)),
    ),
    "spherical-rectangle": (
        ["--corner", "-1,0,1", "--edge-x", "2", "0", "0", "--edge-y", "0,1,0"],
        gs.SphericalRectangle((-1, 0, 1), (2, 0, 0), (0, 1, 0)),
    ),
    "axial": (["--f", "exp(-theta)", "--points", "1"], gs.Axial(lambda t: np.exp(-t), points=[1])),
    "mixture": (
        ["--laws", "ggx --alpha 0.2", "--laws", "uniform-sphere", "--weights", "1,3"],
        gs.Mixture([gs.GGX(0.2), gs.UniformSphere()], [1, 3]),
    ),
    "uniform-rotation": (["--form", "matrix"], gs.UniformRotation(form="matrix")),
    "rayleigh": ([], gs.Rayleigh()),
    "kent": (["--kappa=9", "--beta=2", "--tangent", "0,1,0"], gs.Kent(9, 2, tangent=(0, 1, 0))),
    "bingham": (["--matrix", "-1,0,0,0,2,0,0,0,0"], gs.Bingham(np.diag([-1, 2, 0]))),
    "axial-table": (
        ["--theta", "0,pi", "--values", "2,1"],
        gs.Axial.from_table([0, np.pi], [2, 1]),
    ),
    "isotropic-gaussian-rotation": (
        ["--sigma", "0.5", "--mean-rotation", "0,1,0,0", "--no-scalar-first"],
        gs.IsotropicGaussianRotation(0.5, mean=(0, 1, 0, 0), scalar_first=False),
    ),
    "matrix-fisher": (["--matrix", "0,1,0,0,0,1,0,0,0"], gs.MatrixFisher(np.eye(3, k=1))),
    "unit-cube": (["--k", "4"], gs.UnitCube(4)),
    "uniform": (["--low", "-1", "--high", "pi"], gs.Uniform(-1, math.pi)),
    "exponential": (["--scale", "2"], gs.Exponential(2)),
    "normal": (["--loc", "3"], gs.Normal(3)),
    "discrete": (["--weights", "1,0,3"], gs.Discrete([1, 0, 3])),
    "tabulated": (["--x", "-1,0,2", "--density", "0,1,3"], gs.Tabulated([-1, 0, 2], [0, 1, 3])),
    "uniform-disk": (["--radius", "2"], gs.UniformDisk(2)),
    "uniform-ball": ([], gs.UniformBall()),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_csv_on_stdout_matches_sampler(run_command, name, dtype):
    arguments, distribution = CASES[name]
    status, out, err = run_command(
        "sample", name, *arguments, "-n", "2e1", "--seed", 1, "--dtype", dtype.__name__
    )
    assert (status, err) == (0, "")
    table = np.loadtxt(io.StringIO(out), dtype, delimiter=",", skiprows=1, ndmin=2)
    assert_array_equal(table, draw(distribution, 20, dtype=dtype).reshape(20, -1))
    assert len(out.partition("\n")[0].split(",")) == table.shape[1]


def test_canonical_makes_scalar_part_nonnegative(run_command):
    def sample(*flags):
        _, out, _ = run_command("sample", "uniform-rotation", "-n", 100, "--seed", 1, *flags)
        return np.loadtxt(io.StringIO(out), delimiter=",", skiprows=1)

    default, canonical = sample(), sample("--canonical")
    assert default[:, 0].min() < 0 <= canonical[:, 0].min()
    assert_array_equal(canonical, default * np.sign(default[:, :1]))
    assert_array_equal(sample("--no-canonical"), default)


def test_csv_header_follows_component_order(run_command):
    assert run_command("sample", "uniform-rotation", "--no-scalar-first", "-n", 0)[1] == "x,y,z,w\n"


@pytest.mark.parametrize(
    ("device", "n"), [("cpu", 0), ("cpu", 2_500_001), ("numpy", 5), ("cuda", 1_500_001)]
)
def test_npy_files(run_command, device, n):
    options = ("--seed", 1, "--device", device, "--sequence", "philox")
    assert run_command("sample", "uniform-sphere", "-n", n, "-o", "d.npy", *options) == (0, "", "")
    assert_array_equal(
        np.load("d.npy"), draw(gs.UniformSphere(), n, device=device, sequence="philox")
    )


def test_csv_replaces_symlink_target_and_keeps_mode(run_command, tmp_path):
    (tmp_path / "real.csv").write_text("old")
    (tmp_path / "real.csv").chmod(0o600)
    (tmp_path / "d.csv").symlink_to("real.csv")
    assert run_command("sample", "uniform-sphere", "-n", 50_000, "-o", "d.csv", "--seed", 1)[0] == 0
    assert_array_equal(
        np.loadtxt("real.csv", delimiter=",", skiprows=1), draw(gs.UniformSphere(), 50_000)
    )
    assert (tmp_path / "real.csv").stat().st_mode & 0o777 == 0o600


@contextmanager
def start_sample_command(*arguments, **options):
    """Start `gpusample sample`, and kill it on exit, since `Popen.__exit__` has no timeout."""
    with start_python("-m", "gpusample", "sample", *arguments, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process):
    """Poll `condition()`. Fail if `process` exits or the timeout expires before it is true."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, f"the child exited early: {process.stderr.read()}"
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_SECONDS} s"
        time.sleep(0.01)


@pytest.mark.parametrize("failure", [signal.SIGINT, signal.SIGTERM, "disk full"])
def test_failed_run_preserves_existing_file(tmp_path, failure):
    (tmp_path / "d.csv").write_text("earlier")
    with start_sample_command(
        "uniform-sphere", "-n", "2e7", "-o", "d.csv", cwd=tmp_path
    ) as process:
        if failure == "disk full":
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (10**6, 10**6))
        else:
            wait_until(lambda: sum(x.stat().st_size for x in tmp_path.iterdir()) >= 1000, process)
            process.send_signal(failure)
        _, err = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == (1 if failure == "disk full" else 128 + failure), err
    assert err.count("\n") == 1
    assert (os.listdir(tmp_path), (tmp_path / "d.csv").read_text()) == (["d.csv"], "earlier")


def test_closed_pipe_exits_silently():
    with start_sample_command("uniform-sphere", "-n", "1e12") as process:
        wait_until(lambda: select.select([process.stdout], [], [], 0)[0], process)
        assert process.stdout.readline() == "x,y,z\n"
        process.stdout.close()
        assert (process.wait(TIMEOUT_SECONDS), process.stderr.read()) == (141, "")
