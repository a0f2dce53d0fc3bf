"""The implementation of each subcommand, as a function of its parsed options."""

import argparse
import json
import math
import platform
import time
from importlib import metadata

import numpy as np
from numpy.typing import ArrayLike

import gpusample as gs
from gpusample.backends.cpu.backend import count_usable_cores
from gpusample.backends.registry import open_backend
from gpusample.cli import expression
from gpusample.cli.distribution_options import build_distribution, get_component_names
from gpusample.cli.export import export_samples
from gpusample.util import arrays

_REPORT_STATE = 0x1A2B3C4D0001


class NotConvergedError(Exception):
    """The estimate was printed, but its standard error exceeds the tolerance."""


def _create_sampler(options: argparse.Namespace) -> gs.Sampler:
    names = ("device", "dtype", "sequence", "threads")
    return gs.Sampler(options.seed, **{name: getattr(options, name) for name in names})


def _get_gpu_name(device_index: int) -> str:
    return str(arrays.load_cupy().cuda.runtime.getDeviceProperties(device_index)["name"].decode())


def _describe_device(device: str) -> str:
    if device == "numpy":
        return f"NumPy {np.__version__}, the reference"
    if device == "cpu":
        version = metadata.version("llvmlite")
        return f"compiled by llvmlite {version}, {count_usable_cores()} threads"
    return _get_gpu_name(int(device.partition(":")[2]))


def run_report(options: argparse.Namespace) -> None:
    def create_sampler(state_offset: int) -> gs.Sampler:
        state = _REPORT_STATE + state_offset
        return gs.Sampler.from_state(state, device=options.device, dtype=options.dtype)

    points = gs.asnumpy(create_sampler(0).sample(gs.UniformSphere(), 10))
    print(f"The first ten UniformSphere points of state {_REPORT_STATE:#x}:")
    for point in points:
        print("  " + " ".join(f"{x:9.6f}" for x in point))
    print(f"\nThe integral of cos^3(theta) over the hemisphere, n = {options.n:,}:")
    distributions = {"uniform": gs.UniformHemisphere(), "cosine": gs.CosineHemisphere()}
    for state_offset, (name, distribution) in enumerate(distributions.items(), 1):
        # Warm up, so that compilation is not timed.
        create_sampler(state_offset).integrate(lambda d: d.z**3, distribution, 10**5)
        sampler, start = create_sampler(state_offset), time.perf_counter()
        estimate = sampler.integrate(lambda d: d.z**3, distribution, options.n)
        speed = options.n / (time.perf_counter() - start)
        print(
            f"  {name + ' sampling':17}{estimate.value:.12f}  standard error {estimate.stderr:.4e}"
            f"  {speed / 1e6:,.0f} million samples/s"
        )
    print(f"  {'exact, pi/2':17}{math.pi / 2:.12f}")
    print(f"\nDevice: {sampler.device} ({_describe_device(sampler.device)}), {sampler.dtype}")


def run_info(options: argparse.Namespace) -> None:
    print(f"gpusample {gs.__version__}, Python {platform.python_version()}, {platform.machine()}")
    devices = ["cpu", "numpy"]
    try:
        open_backend("cuda")
        devices[:0] = (f"cuda:{i}" for i in range(arrays.load_cupy().cuda.runtime.getDeviceCount()))
    except gs.DeviceError as error:
        print(f"{'cuda':8}unavailable. {error}")
    for device in devices:
        try:
            gs.asnumpy(gs.Sampler(0, device=device).sample(gs.UniformSphere(), 1))
            print(f"{device:8}works ({_describe_device(device)})")
        except gs.DeviceError as error:
            print(f"{device:8}unavailable. {error}")
    print(f"{'auto':8}uses {gs.Sampler().device}")


def run_sample(options: argparse.Namespace) -> None:
    distribution = build_distribution(options)
    export_samples(
        _create_sampler(options), distribution, options.n, options.output, options.progress
    )


def _replace_nonfinite(values: ArrayLike) -> object:
    """Use None for non-finite values: JSON has no infinity, which is one sample's `stderr`."""
    array = np.asarray(values, float)
    if array.ndim:
        return [_replace_nonfinite(value) for value in array]
    return float(array) if np.isfinite(array) else None


def _format_json(estimate: gs.Estimate, sampler: gs.Sampler) -> str:
    fields = {name: _replace_nonfinite(getattr(estimate, name)) for name in ("value", "stderr")}
    fields |= {name: getattr(estimate, name) for name in ("n", "converged", "diagnosis")}
    fields["seed"] = str(sampler.seed)  # jq and JavaScript round integers above 2**53.
    fields |= {"sequence": sampler.sequence, "device": sampler.device, "dtype": sampler.dtype.name}
    return json.dumps(fields)


def run_integrate(options: argparse.Namespace) -> None:
    distribution, sampler = build_distribution(options), _create_sampler(options)
    integrand = expression.build_integrand(
        options.expression, tuple(get_component_names(distribution))
    )
    n = 10**6 if options.n is options.rtol is options.atol is None else options.n
    names = ("rtol", "atol", "min_n", "checkpoint", "progress")
    keywords = {name: getattr(options, name) for name in names}
    method = sampler.mean if options.mean else sampler.integrate
    f = integrand if distribution.event_shape else lambda x: integrand((x,))
    estimate = method(f, distribution, n, **keywords)
    text = f"{estimate}  (n = {estimate.n:,}, seed {sampler.seed})"
    print(_format_json(estimate, sampler) if options.json else text, flush=True)
    if not estimate.converged:
        tolerances = " or ".join(
            f"--{name} {keywords[name]:g}"
            for name in ("rtol", "atol")
            if keywords[name] is not None
        )
        reason = " ".join((estimate.diagnosis or "Raise -n, or the tolerance.").split())
        raise NotConvergedError(f"not converged to {tolerances} at n = {estimate.n:,}. {reason}")
