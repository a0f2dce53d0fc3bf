"""One call of `integrate` or `mean`: builds the job, reserves its draws and runs the driver."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gpusample.estimate import Estimate
from gpusample.estimation.checkpoint import Checkpoint
from gpusample.estimation.checkpoint.integrals import resume_integral
from gpusample.estimation.driver import run_job
from gpusample.estimation.evaluation import Evaluator, IntegralRunner
from gpusample.estimation.integrand import Integrand
from gpusample.estimation.job import Job
from gpusample.estimation.options import IntegralOptions
from gpusample.estimation.plan import Plan, make_plan
from gpusample.estimation.runners import (
    DaskRunner,
    EvaluatorFactory,
    LocalRunner,
    Runner,
    SizedTask,
)
from gpusample.estimation.sampler_state import SamplerState
from gpusample.estimation.tracker import IntegralTracker


def open_checkpoint(options: IntegralOptions, sampler: SamplerState) -> Checkpoint | None:
    """An unseeded `sampler` takes the seed that the file stores."""
    if options.checkpoint is None:
        return None
    checkpoint = Checkpoint(options.checkpoint)
    stored = checkpoint.get_seed() if sampler.is_unseeded else None
    if stored is not None and stored.sequence_name == sampler.sequence.name:
        sampler.sequence, sampler.seed = replace(sampler.sequence, key=stored.key), stored.seed
    return checkpoint


def create_runner[T: SizedTask, R](
    create_evaluator: EvaluatorFactory[T, R],
    min_remote_task_size: int,
    options: IntegralOptions,
    sampler: SamplerState,
) -> Runner[T, R]:
    if options.client is None:
        return LocalRunner(create_evaluator(sampler.get_backend()))
    return DaskRunner(create_evaluator, sampler.device, options.client, min_remote_task_size)


def build_job(
    integrand: Integrand, plan: Plan, options: IntegralOptions, sampler: SamplerState
) -> Job:
    return Job(
        integrand,
        sampler.sequence,
        sampler.float_dtype,
        sampler.position,
        stride=plan.max_samples_per_stream * integrand.draws_per_sample,
        replicate_count=plan.replicate_count,
        shared=options.shared,
        min_samples_per_stream=plan.min_samples_per_stream,
        determinism_required_by=options.determinism_required_by,
    )


def count_consumed_draws(job: Job, estimate: Estimate) -> int:
    n = estimate.n
    return job.count_consumed_draws(n if isinstance(n, int) else int(n.max(initial=0)))


def run_integral(
    f: Callable[..., object], dist: object, options: IntegralOptions, sampler: SamplerState
) -> Estimate:
    integrand = Integrand(f, dist, options.args, options.weighted, options.host)
    plan = make_plan(options, integrand.row_count, sampler.float_dtype, sampler.sequence.replicated)
    checkpoint = open_checkpoint(options, sampler)
    job = build_job(integrand, plan, options, sampler)
    sampler.sequence.check_capacity(sampler.position, job.reserved_draw_count)

    def start_runner(job: Job) -> IntegralRunner:
        return create_runner(partial(Evaluator, job), job.min_remote_task_size, options, sampler)

    runner, state = start_runner(job), None
    if not integrand.row_count:  # An empty batch has nothing to save.
        checkpoint = None
    if checkpoint:
        plan, state = resume_integral(
            checkpoint, job, plan, runner, start_runner, seed=sampler.seed, min_n=options.min_n
        )
    tracker = IntegralTracker(job, plan, runner, state)
    run_job(tracker, runner, checkpoint, options.progress)
    estimate = tracker.build_estimate()
    sampler.position += count_consumed_draws(job, estimate)
    return estimate
