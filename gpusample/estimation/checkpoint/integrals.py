"""Resuming an integral, after checking that the file is that integral's."""

from gpusample.estimation.checkpoint import format1, format2, probe
from gpusample.estimation.checkpoint.file import Checkpoint
from gpusample.estimation.evaluation import IntegralRunner
from gpusample.estimation.job import Job
from gpusample.estimation.plan import Plan
from gpusample.estimation.state import State


def resume_integral(
    checkpoint: Checkpoint,
    job: Job,
    plan: Plan,
    runner: IntegralRunner,
    start_runner: probe.RunnerFactory,
    *,
    seed: object,
    min_n: int | None,
) -> tuple[Plan, State | None]:
    """Return the plan to follow, and the saved state if there is one."""
    saved, state = checkpoint.saved, None
    with checkpoint.build_header(format2.describe_job(job, plan, min_n), seed) as header:
        if saved and saved["version"] == format1.VERSION:
            format1.check_job(saved, header["job"], job, plan)
        elif saved:
            format2.check_job(saved, header["job"])
        # The probe comes first, so that what f initializes lazily is always initialized.
        probe_runner = probe.start_probe(job, start_runner)
        header["reference_moments"] = format2.compute_probe(job, header["job"]["n"], probe_runner)
        header["identities"] = format2.compute_identities(job, start_runner)
        # A finished job runs no task from which `runner` could learn this.
        runner.layout = runner.layout or probe_runner.layout
        if saved and saved["version"] == format1.VERSION:
            format1.check_probe(saved, probe_runner, job.float_dtype)
            output_shape = tuple(header["reference_moments"]["shape"][1:-1])
            state = format1.decode_state(saved["state"], plan, output_shape)
            state, caveat = format1.verify_state(state, job, plan, runner)
            if caveat:
                checkpoint.emit_warning(caveat)
        elif saved:
            format2.check_integrand(saved, header, job.float_dtype)
            state = format2.decode_state(saved["state"])
            plan = format2.restore_plan(saved, plan, has_pending_merges=len(state.active_rows) > 0)
        header["plan"] = format2.describe_plan(plan)
    checkpoint.is_finished = state is not None and not len(state.active_rows)
    return plan, state
