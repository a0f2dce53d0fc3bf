"""One call of `simulate_walks`, `sample_walks` or `histogram`: validation, and the job."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gpusample.estimate import Estimate
from gpusample.estimation.batch import Batch
from gpusample.estimation.call import (
    build_job,
    count_consumed_draws,
    create_runner,
    open_checkpoint,
)
from gpusample.estimation.checkpoint import Checkpoint
from gpusample.estimation.driver import run_job
from gpusample.estimation.integrand import Integrand
from gpusample.estimation.options import IntegralOptions
from gpusample.estimation.plan import make_plan
from gpusample.estimation.sampler_state import SamplerState
from gpusample.group_statistics import GROUP_COUNT
from gpusample.sequences.walk_streams import select_walk_stream
from gpusample.util.validation import validate_bool, validate_integer
from gpusample.walks.checkpoints import resume_tally_job
from gpusample.walks.executor import WalkExecutor
from gpusample.walks.final_states import collect_states
from gpusample.walks.histogram_job import TALLY_NAME, HistogramJob, list_coordinates_and_weight
from gpusample.walks.job import TallyJob, TallyRunner
from gpusample.walks.model import Walk
from gpusample.walks.results import WalkResult, build_result
from gpusample.walks.tally import Tally
from gpusample.walks.tracker import TallyTracker
from gpusample.walks.walk_job import WalkJob

_MAX_STEP_LIMIT = 10**9


def validate_tallies(tallies: object) -> dict[str, Tally]:
    example = "such as {'absorbed': gpusample.Tally()}"
    if not isinstance(tallies, Mapping) or not tallies:
        raise TypeError(f"tallies must be a dict of one or more, {example}, not {tallies!r:.100}")
    for name, tally in tallies.items():
        if not isinstance(name, str) or not isinstance(tally, Tally):
            raise TypeError(
                f"tallies must map each name to a Tally, {example}, not {name!r} to {tally!r:.100}"
            )
    return dict(tallies)


def define_walk(
    start: object,
    step: object,
    args: object,
    tallies: Mapping[str, Tally] | None,
    max_steps: object,
    host: object,
) -> Walk:
    if not callable(start):
        raise TypeError(f"start must be a function start(p, rng, *args), not {start!r}")
    if not callable(step):
        raise TypeError(f"step must be a function step(p, rng, tallies, *args), not {step!r}")
    if (step_limit := validate_integer("max_steps", max_steps, 1)) > _MAX_STEP_LIMIT:
        raise ValueError(f"max_steps must be at most 10**9, not {step_limit}")
    return Walk(start, step, Batch(args), tallies, step_limit, validate_bool("host", host))


def _validate_converge_on(
    converge_on: object, tallies: Mapping[str, Tally], options: IntegralOptions
) -> list[str]:
    if not (options.rtol or options.atol):
        if converge_on is not None:
            raise ValueError(f"converge_on={converge_on!r} needs rtol or atol")
        return []
    if converge_on is None and len(tallies) == 1:
        return list(tallies)
    names = [converge_on] if isinstance(converge_on, str) else converge_on
    if (
        not isinstance(names, list | tuple | set)
        or not names
        or any(x not in list(tallies) for x in names)
    ):
        raise ValueError(
            f"with a tolerance, converge_on must name one or more of the tallies "
            f"{', '.join(tallies)}, not {converge_on!r}"
        )
    return [name for name in tallies if name in names]


def _count_host_threads(options: IntegralOptions, sampler: SamplerState) -> int:
    return sampler.get_backend().thread_count if options.client is None else 1


def _run_tally_job(
    tracker: TallyTracker,
    checkpoint: Checkpoint | None,
    options: IntegralOptions,
    sampler: SamplerState,
) -> str | None:
    """Return why the job ran on arrays, if it did."""

    def start_runner(job: TallyJob) -> TallyRunner:
        return create_runner(job.create_evaluator, job.min_remote_task_size, options, sampler)

    runner = start_runner(tracker.job)
    if not tracker.job.row_count:  # An empty batch has nothing to save.
        checkpoint = None
    if checkpoint:
        resume_tally_job(
            checkpoint, tracker, runner, start_runner, seed=sampler.seed, min_n=options.min_n
        )
    run_job(tracker, runner, checkpoint, options.progress, tracker.job.item_name)
    return runner.fallback_reason


def simulate_walks(
    walk: Walk, converge_on: object, options: IntegralOptions, sampler: SamplerState
) -> WalkResult:
    assert walk.tallies is not None
    select_walk_stream(sampler.sequence)
    names, batch = _validate_converge_on(converge_on, walk.tallies, options), walk.arguments
    plan = make_plan(options, batch.row_count, sampler.float_dtype, False)
    stride = plan.max_samples_per_stream
    distinct_row_count = min(batch.row_count, 1) if options.shared else batch.row_count
    sampler.sequence.check_capacity(sampler.position, distinct_row_count * stride)
    checkpoint = open_checkpoint(options, sampler)
    job = WalkJob(
        walk.tallies,
        batch.batch_shape,
        sampler.sequence,
        sampler.float_dtype,
        sampler.position,
        options.shared,
        GROUP_COUNT,
        plan.min_samples_per_stream,
        walk,
        row_stride=0 if options.shared else stride,
    )
    tracker = TallyTracker(job, plan, names, _count_host_threads(options, sampler))
    result = build_result(tracker, _run_tally_job(tracker, checkpoint, options, sampler))
    # Rows start `stride` walks apart, so only a single one can release the unused walks.
    walk_count = int(np.max(result.n)) if distinct_row_count == 1 else distinct_row_count * stride
    sampler.position += walk_count
    return result


def sample_walks(
    walk: Walk, n: object, recorded_steps: object, shared: object, sampler: SamplerState
) -> dict[str, NDArray[np.generic]]:
    count, batch = validate_integer("n", n, 1), walk.arguments
    if (step_count := validate_integer("recorded_steps", recorded_steps)) > _MAX_STEP_LIMIT:
        raise ValueError(f"recorded_steps must be at most 10**9, not {step_count}")
    stride = 0 if validate_bool("shared", shared) else count
    walk_count = count + (batch.row_count - 1) * stride if batch.row_count else 0
    sampler.sequence.check_capacity(sampler.position, walk_count)
    backend = sampler.get_backend()
    executor = WalkExecutor(
        walk, backend, sampler.sequence, sampler.float_dtype, sampler.position, stride
    )
    with backend.use_device():
        states = collect_states(executor, backend, (*batch.batch_shape, count), step_count)
    sampler.position += walk_count
    return states


def compute_histogram(
    f: object,
    dist: object,
    tally: Tally,
    weights: object,
    density: object,
    options: IntegralOptions,
    sampler: SamplerState,
) -> Estimate:
    if not callable(f):
        raise TypeError(f"f must be a function of a sample, such as lambda d: d.z, not {f!r}")
    if not (weights is None or callable(weights)):
        raise TypeError(f"weights must be a function of a sample, or None, not {weights!r:.100}")
    if not tally.axes:
        raise ValueError("bins must be a count, an array of edges, or a tuple of those")
    is_density = validate_bool("density", density)
    function = partial(list_coordinates_and_weight, f, weights, len(tally.axes))
    integrand = Integrand(function, dist, options.args, False, options.host)
    is_replicated = sampler.sequence.replicated
    plan = make_plan(options, integrand.row_count, sampler.float_dtype, is_replicated)
    checkpoint = open_checkpoint(options, sampler)
    sampling = build_job(integrand, plan, options, sampler)
    sampler.sequence.check_capacity(sampler.position, sampling.reserved_draw_count)
    job = HistogramJob(
        {TALLY_NAME: tally},
        integrand.batch_shape,
        sampler.sequence,
        sampler.float_dtype,
        sampler.position,
        options.shared,
        plan.replicate_count if is_replicated else GROUP_COUNT,
        plan.min_samples_per_stream,
        sampling,
        (f, weights),
    )
    volumes = tally.compute_volumes().ravel() if is_density else None
    names = [TALLY_NAME] if plan.is_adaptive else []
    tracker = TallyTracker(job, plan, names, _count_host_threads(options, sampler), volumes)
    result = build_result(tracker, _run_tally_job(tracker, checkpoint, options, sampler))
    estimate = result[TALLY_NAME]
    sampler.position += count_consumed_draws(sampling, estimate)
    return estimate
