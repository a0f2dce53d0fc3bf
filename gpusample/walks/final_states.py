"""`sample_walks`: each walk's final state, or its first states, as arrays."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from gpusample.backends.base import Backend
from gpusample.walks.evaluation import iterate_chunks
from gpusample.walks.executor import WalkExecutor
from gpusample.walks.frame import Field
from gpusample.walks.job import Segments
from gpusample.walks.traced_loop import Output

type Array = NDArray[np.generic]


def _run_kernel(
    executor: WalkExecutor, backend: Backend, segments: Segments, recorded_steps: int
) -> Mapping[str, Field]:
    shape = (int(segments.counts.sum()), recorded_steps + 1)
    outputs = [backend.empty(shape, dtype.numpy) for dtype in executor.loop_kernel.write_dtypes]
    if shape[0]:
        executor.launch_kernel(segments, outputs, recorded_steps=recorded_steps)
    return executor.traced.rebuild_fields(outputs)


def _prepare_output(output: Field | None, field: Field, shape: tuple[int, int]) -> Field:
    """Allocate the arrays that store `field`, or widen them if a step has widened it."""
    dtype = field.components[0].dtype
    if output is None:
        return field._replace(components=tuple(np.zeros(shape, dtype) for _ in field.components))
    dtype = max(output.components[0].dtype, dtype, key=lambda x: "bif".index(x.kind))
    return output._replace(components=tuple(x.astype(dtype, copy=False) for x in output.components))


def _run_arrays(
    executor: WalkExecutor, segments: Segments, recorded_steps: int
) -> dict[str, Field]:
    shape, first = (int(segments.counts.sum()), recorded_steps + 1), 0
    fields: dict[str, Field] = {}
    for owners, indices in iterate_chunks(segments):
        population = executor.create_population(segments.rows[owners], indices)
        for call_index, record in enumerate(executor.array_loop.iterate_steps(population)):
            # A walk's last state also fills the records after its end.
            has_ended = ~record.frame.is_live[: record.count]
            items = first + record.population.items[: record.count]
            column = min(call_index, recorded_steps)
            for name, field in record.frame.frozen_fields.items():
                fields[name] = _prepare_output(fields.get(name), field, shape)
                for target, values in zip(fields[name].components, field.components, strict=True):
                    target[items, column] = values[: record.count]
                    target[items[has_ended], column:] = values[: record.count][has_ended, None]
            if recorded_steps and call_index == recorded_steps:
                break
        first += len(owners)
    return fields


def collect_states(
    executor: WalkExecutor, backend: Backend, shape: tuple[int, ...], recorded_steps: int
) -> dict[str, Array]:
    """Each field as a device array (*shape, ...), where `shape` is the batch's and then n."""
    rows = np.arange(math.prod(shape[:-1]))
    segments = Segments(rows, rows, np.zeros_like(rows), np.full_like(rows, shape[-1]), 1)
    output = Output.HISTORY if recorded_steps else Output.FINAL_STATE
    if executor.prepare(output, 1, shape[-1]):
        fields: Mapping[str, Field] = _run_arrays(executor, segments, recorded_steps)
    else:
        fields = _run_kernel(executor, backend, segments, recorded_steps)
    shape += (recorded_steps + 1,) * bool(recorded_steps)
    arrays = {}
    for name, (point_class, components) in fields.items():
        parts = [backend.asarray(x).reshape(shape) for x in components]
        arrays[name] = backend.xp.stack(parts, axis=-1) if point_class else parts[0]
    return arrays
