"""The `report`, `info` and `integrate` commands, and error reporting."""

import json
import os
import shutil

import pytest

import gpusample as gs
from tests.support.helpers import ROOT, VECTORS, run_python


def test_report(run_command, device):
    status, out, err = run_command("report", "--device", device)
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert (status, err) == (0, "")
    assert lines[1:11] == [
        " ".join(f"{x:.6f}" for x in p) for p in VECTORS["first_samples"]["sphere"]
    ]
    for text in (
        "1.571269934161",
        "1.570435100840",
        "1.570796326795",
        "1.7814e-03",
        f"Device: {device}",
    ):
        assert text in out


def test_info_in_new_process():
    result = run_python("-m", "gpusample", "info", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, result.stderr) == (0, "")
    for text in ("cuda    unavailable. CUDA cannot be used:", "cpu     works", "auto    uses cpu"):
        assert text in result.stdout


def test_integrate(run_command):
    arguments = ("integrate", "z**3", "--law", "cosine-hemisphere", "--rtol", "3e-4")
    arguments += ("--checkpoint", "job")
    first = json.loads(run_command(*arguments, "--json")[1])
    expected = gs.Sampler(int(first["seed"])).integrate(
        lambda d: d.z**3, gs.CosineHemisphere(), rtol=3e-4
    )
    assert [first[x] for x in ("value", "stderr", "n", "converged")] == [
        expected.value,
        expected.stderr,
        expected.n,
        True,
    ]
    assert run_command(*arguments) == (
        0,
        f"{expected}  (n = {expected.n:,}, seed {first['seed']})\n",
        "",
    )


def test_checkpoint_from_earlier_release_resumes(run_command):
    shutil.copy(ROOT / "tests/data/cli-checkpoint.json", "job")
    options = ("-n", 1000, "--device", "numpy", "--checkpoint", "job")
    expected = "[10.84 ± 0.23, 0.25 ± 0.23]  (n = 1,000, seed 1)\n"
    assert run_command("integrate", "z*z + (x > 0), y", *options) == (0, expected, "")


def test_json_seed_survives_parsing_as_double(run_command):
    arguments = ("integrate", "z", "-n", 1000, "--json")
    first = json.loads(run_command(*arguments)[1], parse_int=float)
    assert isinstance(first["seed"], str)
    assert json.loads(run_command(*arguments, "--seed", first["seed"])[1]) == first


@pytest.mark.parametrize("output_format", [[], ["--json"]])
@pytest.mark.parametrize("tolerance", ["--rtol", "--atol"])
def test_unconverged_run_prints_estimate_and_exits_with_3(run_command, tolerance, output_format):
    status, out, err = run_command(
        "integrate", "z*z, 1", tolerance, 1e-9, "-n", 10**5, *output_format
    )
    assert (status, err.count("\n")) == (3, 1)
    assert err.startswith(f"gpusample: not converged to {tolerance} 1e-09 at n = 100,000.")
    assert json.loads(out)["converged"] is False if output_format else "±" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["sample", "sphere"], "must be one of 'uniform-sphere'"),
        (["sample", "ggx"], "ggx needs --alpha"),
        (["sample", "ggx", "--alpha", "0,5"], "--alpha takes one number"),
        (["sample", "ggx", "--alpha", "rough"], "--alpha must be a number"),
        (
            ["sample", "ggx", "--alpha", "1", "--kappa", "2"],
            "ggx has no --kappa: it takes --alpha, --alpha-y, --axis",
        ),
        (["sample", "uniform-cone", "--angle", "30"], "angle must be in [0, π], not 30"),
        (
            ["sample", "uniform-sphere", "-n", "-5"],
            "an integer of at least 0, such as 1000 or 1e9, not '-5'",
        ),
        (["sample", "uniform-sphere", "-n", "nan"], "an integer"),
        (["sample", "uniform-sphere", "-o", "d.txt"], ".npy or .csv"),
        (["sample", "uniform-sphere", "-o", "nowhere/d.npy"], "nowhere/d.npy"),
        (["sample", "uniform-sphere", "-n", "1e16", "-o", "d.npy"], "GB are free"),
        (["sample", "uniform-sphere", "--device", "tpu"], "device must be"),
        (["integrate", "z>0 & x>0"], "bind before comparisons"),
        (["integrate", "z +"], "is not arithmetic"),
        (["integrate", "9**9**9**9"], "f is inf"),
        (["integrate", "log(z)"], "f is nan at sample"),
        (["integrate", "sin(x, y)"], "sin takes 1"),
        (["integrate", "+".join("z" * 4000)], "nested too deeply"),
        (["report", "-n", "0"], "n must be"),
    ],
)
def test_errors_are_one_line(run_command, arguments, message):
    status, _, err = run_command(*arguments)
    assert status != 0
    assert err.startswith("gpusample: error: ")
    assert err.count("\n") == 1
    assert message in err
    assert os.listdir() == []
