"""Format 2, which this release writes."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from gpusample.compiler.dtypes import DType
from gpusample.distributions.base import Distribution
from gpusample.estimation.checkpoint import probe
from gpusample.estimation.checkpoint.code_identity import PYTHON_VERSION, is_same_code
from gpusample.estimation.checkpoint.digest import Call, identify_values
from gpusample.estimation.checkpoint.distributions import describe_distribution, do_bounds_overlap
from gpusample.estimation.checkpoint.encoding import (
    Document,
    MismatchError,
    check_fields,
    decode_array,
    encode_array,
)
from gpusample.estimation.checkpoint.references import UNDEFINED
from gpusample.estimation.evaluation import IntegralRunner
from gpusample.estimation.integrand import Integrand
from gpusample.estimation.job import Job
from gpusample.estimation.node_means import NodeMeans
from gpusample.estimation.plan import Plan
from gpusample.estimation.state import Results, State
from gpusample.kernel.reducers import REDUCTION_BLOCK_SIZE
from gpusample.sequences import Sequence

VERSION = 2
_MAX_PROBE_ROWS = 8
_TRIAL_SAMPLE_COUNT = 64
_PROBE_SAMPLE_COUNT = 2**14


class DescribedJob(Protocol):
    sequence: Sequence
    position: int
    float_dtype: DType
    shared: bool

    @property
    def method(self) -> str: ...

    @property
    def distributions(self) -> list[Distribution]: ...

    @property
    def batch_shape(self) -> tuple[int, ...]: ...


def describe_job(job: DescribedJob, plan: Plan, min_n: int | None) -> Document:
    """Return the fields that must match exactly. `min_n` is as the caller passed it."""
    return {
        "sequence": job.sequence.name,
        "seed": [f"{word:#x}" for word in job.sequence.key],
        "position": job.position,
        "dtype": np.dtype(job.float_dtype.numpy).name,
        "method": job.method,
        "distribution": ", ".join(map(describe_distribution, job.distributions)),
        "batch_shape": list(job.batch_shape),
        "n": plan.max_samples_per_stream * plan.replicate_count,
        "min_n": min_n,
        "rtol": plan.rtol,
        "atol": plan.atol,
        "shared": job.shared,
    }


def describe_plan(plan: Plan) -> Document:
    return {
        "reduction_block_size": REDUCTION_BLOCK_SIZE,
        "replicate_count": plan.replicate_count,
        "check_schedule": list(plan.check_schedule),
        "warmup_check_count": plan.warmup_check_count,
    }


def compute_probe(job: Job, n: int, probe_runner: IntegralRunner) -> Document:
    rows = probe.select_evenly(np.arange(job.integrand.row_count), _MAX_PROBE_ROWS)
    # A small `n` suggests a slow integrand, so the rows then divide the samples among them.
    count = min(_PROBE_SAMPLE_COUNT, max(n, _PROBE_SAMPLE_COUNT // len(rows)))
    return encode_array(probe.compute_moments(probe_runner, rows, 0, count))


def compute_identities(job: Job, start_runner: probe.RunnerFactory) -> Document:
    def run_integrand() -> None:
        runner = probe.start_probe(job, start_runner)  # A new runner traces f again.
        # These samples follow the probe's, so that a scratch array gets other values.
        substreams = np.zeros(1, np.int64)
        probe.compute_moments(runner, substreams, _PROBE_SAMPLE_COUNT, _TRIAL_SAMPLE_COUNT)

    return encode_identities(list_identifying_values(job.integrand), run_integrand)


def list_identifying_values(integrand: Integrand) -> dict[str, object]:
    samples = [UNDEFINED] * len(integrand.distributions)
    values = [np.asarray(value) for value in integrand.operand_values]
    return {
        "distribution parameters": values[: integrand.parameter_count],
        "distribution": integrand.distributions,
        "args": (integrand.args, values[integrand.parameter_count :]),
        "integrand": Call(integrand.f, [*samples, *integrand.args]),
    }


def encode_identities(
    values: Mapping[str, object], run_functions: Callable[[], object]
) -> Document:
    identities = identify_values(values, run_functions)
    return {
        name.replace(" ", "_"): {
            "data_digest": identity.digest,
            "functions": identity.functions,
            "axial_quantiles": [encode_array(bounds) for bounds in identity.axial_quantiles],
        }
        for name, identity in identities.items()
    }


def _find_difference(stored: Document, current: Document) -> str | None:
    functions = list(zip(stored["functions"], current["functions"], strict=False))
    for pair in functions:
        if not is_same_code(*pair):
            if pair[0]["python"] == PYTHON_VERSION or all(x["syntax_tree"] for x in pair):
                return "its code or data differ"
            return (
                f"its code or data differ, as far as {PYTHON_VERSION} can tell without the source "
                f"(if they do not, resume under {pair[0]['python']})"
            )
    if stored["data_digest"] != current["data_digest"]:
        return "its code or data differ"
    quantiles = zip(stored["axial_quantiles"], current["axial_quantiles"], strict=True)
    if not all(do_bounds_overlap(*map(decode_array, pair)) for pair in quantiles):
        return "the density of an Axial differs"
    return None


def check_job(stored: Document, job_fields: Document) -> None:
    check_fields(stored["job"], dict.fromkeys(stored["job"]) | job_fields, digests=("seed", "bins"))


def check_identities(stored: Document, current: Document) -> None:
    for name, identity in current["identities"].items():
        if difference := _find_difference(stored["identities"][name], identity):
            raise MismatchError(f"is from a job with another {name}: {difference}")


def check_integrand(stored: Document, current: Document, float_dtype: DType) -> None:
    check_identities(stored, current)
    expected, actual = (decode_array(x["reference_moments"]) for x in (stored, current))
    probe.check_moments(expected, actual, float_dtype)


def restore_plan(stored: Document, plan: Plan, has_pending_merges: bool) -> Plan:
    """Return `plan` with the file's check schedule, so that rows stop where they would have."""
    stored_plan, current = stored["plan"], describe_plan(plan)
    # The block size fixes the order of merges, and the replicates fix each sample's draws.
    required = ["replicate_count"] + ["reduction_block_size"] * has_pending_merges
    for name in required:
        if stored_plan[name] != current[name]:
            raise MismatchError(
                f"has {name}={stored_plan[name]}, and this release uses {current[name]}: finish "
                "the job with the release that started it"
            )
    return plan._replace(
        check_schedule=tuple(stored_plan["check_schedule"]),
        warmup_check_count=stored_plan["warmup_check_count"],
    )


def encode_state(state: State) -> Document:
    results = state.results and {k: encode_array(x) for k, x in state.results._asdict().items()}
    coefficient = state.qmc_error_coefficient
    return {
        "active_rows": encode_array(state.active_rows),
        "check_count": state.check_count,
        "samples_per_stream": state.samples_per_stream,
        "subtree_moments": [encode_array(moments) for moments in state.subtree_moments],
        "pending_moments": [encode_array(moments) for moments in state.pending_moments],
        "qmc_error_coefficient": None if coefficient is None else encode_array(coefficient),
        "results": results,
        "nodes": state.nodes and [*map(encode_array, state.nodes)],
        "stopped_nodes": [[*map(encode_array, (rows, *x))] for rows, x in state.stopped_nodes],
    }


def decode_state(entry: Document) -> State:
    results, coefficient = entry["results"], entry["qmc_error_coefficient"]
    return State(
        decode_array(entry["active_rows"]),
        entry["check_count"],
        entry["samples_per_stream"],
        tuple(map(decode_array, entry["subtree_moments"])),
        tuple(map(decode_array, entry["pending_moments"])),
        coefficient and decode_array(coefficient),
        results and Results(**{name: decode_array(column) for name, column in results.items()}),
        entry.get("nodes") and NodeMeans(*map(decode_array, entry["nodes"])),
        tuple(
            (decode_array(rows), NodeMeans(*map(decode_array, nodes)))
            for rows, *nodes in entry.get("stopped_nodes", ())
        ),
    )
