"""Tracing a walk into a loop kernel, which scores, stores states, or reports a failure."""

import functools
import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto

import numpy as np

from gpusample.compiler.dtypes import DType
from gpusample.compiler.errors import MisuseError
from gpusample.compiler.ir import Graph, Stage
from gpusample.compiler.nan_tests import defer_nan_tests
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Tracer, as_tracer, get_node_id
from gpusample.geometry.vectors import Point
from gpusample.kernel.formula import Formula, Inputs, SampleContext
from gpusample.kernel.loop import Loop, LoopKernel, Step, Write, create_state_tracers, trace_loop
from gpusample.kernel.operands import Operand
from gpusample.kernel.signature import InputRole, InputSpec
from gpusample.sequences.base import Sequence as DrawSequence
from gpusample.sequences.walk_streams import select_walk_stream
from gpusample.walks.accumulator import (
    STEP_COUNT_OFFSET,
    AccumulatorLayout,
    count_parameters,
    encode_scores,
)
from gpusample.walks.frame import Domain, Field, Frame
from gpusample.walks.job import Segments
from gpusample.walks.model import Walk, find_failures


class Output(Enum):
    """What a kernel writes."""

    SCORES = auto()
    FINAL_STATE = auto()  # each field's components
    HISTORY = auto()  # the same before each of the first steps, and after them
    FAILED_STATE = auto()  # before the step that fails: its index, the stream's state, the fields


class _TracedDomain(Domain):
    def __init__(self, graph: Graph) -> None:
        self._graph, self.float_dtype = graph, graph.float_dtype

    def convert_value(self, name: str, value: Value, dtype: DType) -> Value:
        if isinstance(value, Tracer):
            return value.copy().cast(dtype)
        if isinstance(value, Point | tuple | list | str | None):
            raise MisuseError(f"{name} must be one number for each walk, not {value!r:.100}")
        node_id = get_node_id(self._graph, value, dtype)
        return Tracer(self._graph, self._graph.nodes[node_id], Stage.HOST)

    def expose_value(self, value: Value) -> Value:
        return value.copy()

    def enter_library(self) -> AbstractContextManager[None]:
        return self._graph.capture_constants(False)

    def convert_operand(self, operand: Operand) -> tuple[Value, ...]:
        # Scalars are captured here, so that a change of value does not recompile.
        tracers = [as_tracer(self._graph, x) for x in operand.get_traced_components()]
        return tuple(x if x.ir_dtype.is_float else x * 1.0 for x in tracers)


class _FieldWidened(Exception):
    """A step assigned a wider type than the field had, so the walk must be traced again."""


def _store_boolean(value: Tracer) -> Tracer:
    return value.cast(DType.UINT32) if value.ir_dtype is DType.BOOL else value


def _list_components(fields: dict[str, Field]) -> list[Tracer]:
    return [_store_boolean(x) for field in fields.values() for x in field.components]


class TracedWalk:
    """Builds a walk's kernels.

    Attributes:
        field_dtypes: The type of each field's components, once a kernel has been traced.
        field_classes: Each field's `Point` class and number of components.
    """

    def __init__(self, walk: Walk, sequence: DrawSequence, float_dtype: DType, id_stride: int):
        self._walk, self._float_dtype, self._id_stride = walk, float_dtype, id_stride
        self._stream_class, self._key = select_walk_stream(sequence)
        self._layout_length = count_parameters(walk.tallies or {})
        self.score_names: list[str] = []
        self.field_dtypes: dict[str, DType] = {}
        self.field_classes: dict[str, tuple[type[Point] | None, int]] = {}

    def trace_kernel(self, output: Output) -> tuple[Formula, LoopKernel]:
        inputs = (
            InputSpec(InputRole.SCALAR, DType.UINT64, 1),
            InputSpec(InputRole.SCALAR, DType.UINT32, 2),
            InputSpec(InputRole.SCALAR, DType.UINT32, self._layout_length),
            InputSpec(InputRole.ROW, DType.UINT64, 2),
            *self._walk.arguments.input_specs,
        )
        build = functools.partial(self._build_loop, output)
        while True:
            try:
                return trace_loop(build, inputs, self._float_dtype, output is Output.SCORES)
            except _FieldWidened:
                continue

    def build_values(
        self, segments: Segments, layout: AccumulatorLayout | None = None, recorded_steps: int = 0
    ) -> list[Value]:
        """The kernel's inputs. Item j of segment s has the id `s · max(counts) + j`."""
        id_offsets = np.arange(len(segments.rows)) * segments.counts.max()
        unused_layout = (np.uint32(0),) * self._layout_length
        return [
            self._key,
            (np.uint32(self._walk.max_steps), np.uint32(recorded_steps)),
            layout.get_parameters() if layout else unused_layout,
            np.stack([segments.counts, id_offsets], axis=1).astype(np.uint64),
            *self._walk.arguments.get_row_values(segments.rows),
        ]

    def _run_frame(self, frame: Frame, graph: Graph, operands: Inputs) -> None:
        graph.get_live_condition = lambda: frame.is_live
        with graph.capture_constants():
            self._walk.run_frame(frame, self._walk.arguments.rebuild_args(operands))
            frame.widen_fields(self.field_dtypes)

    def _build_loop(self, output: Output, context: SampleContext, inputs: Inputs) -> Loop:
        key, (max_steps, recorded_steps), layout, (count, id_offset), *operands = inputs
        graph, tallies = context.index.graph, self._walk.tallies
        domain = _TracedDomain(graph)
        walk_id = context.origin + context.index * self._id_stride
        zero = domain.convert_value("", 0, DType.UINT32)
        stream = self._stream_class(key, walk_id, zero, ())
        start = Frame(domain, stream, zero, context.index < count, None, tallies)
        self._run_frame(start, graph, operands)
        self._record_fields(start)

        # A walk that failed in start is marked as 2, and fails in its first step.
        has_failed = functools.reduce(
            operator.or_, (x for _, x in find_failures(start, (), max_steps))
        )
        status: Value = np.where(has_failed, 2, start.is_live.cast(DType.UINT32))
        stream_state = stream.state or [walk_id]  # A counter-based stream needs only the id.
        initial_state = [zero, *stream_state, *_list_components(start.frozen_fields)]
        initial_state += [status, context.index + id_offset]
        *variables, status, item_id = state = create_state_tracers(initial_state)
        step_index, stream_state = variables[0], variables[1 : 1 + len(stream_state)]
        stream = self._stream_class(key, stream_state[0], step_index + 1, stream_state)
        fields = self.rebuild_fields(variables[1 + len(stream_state) :])
        frame = Frame(domain, stream, step_index, status == 1, fields, tallies)
        self._run_frame(frame, graph, operands)
        if self._record_fields(frame):
            raise _FieldWidened

        with graph.capture_constants():  # so that the edges of bins are parameters
            scores = self._walk.locate_scores(frame)
        failures = (has_failed for _, has_failed in find_failures(frame, scores, max_steps))
        failed = defer_nan_tests(functools.reduce(operator.or_, failures, status == 2))
        self.score_names = [score.tally_name for score in frame.scores]
        ended, next_fields = ~frame.is_live, frame.fields
        if output is Output.SCORES:
            step_count = (step_index + status).view(np.int32)
            writes = [Write(ended, zero + STEP_COUNT_OFFSET, step_count)]
            writes += encode_scores(scores, tallies or {}, layout)
        elif output is Output.FINAL_STATE:
            writes = [Write(ended, item_id, x) for x in _list_components(frame.frozen_fields)]
        elif output is Output.HISTORY:
            ended, next_fields = step_index == recorded_steps, frame.frozen_fields
            failed, status = failed & ~ended, frame.is_live.cast(DType.UINT32)
            offset = item_id * (recorded_steps + 1) + step_index
            always = domain.convert_value("", True, DType.BOOL)
            writes = [Write(always, offset, x) for x in _list_components(fields)]
        else:
            writes = [Write(failed, item_id, x) for x in variables]
            ended, failed = ended | failed, failed & False
        next_state = [step_index + 1, *(stream.state or stream_state)]
        next_state += [*_list_components(next_fields), status, item_id]
        assert [x.ir_dtype for x in next_state] == [x.ir_dtype for x in state]
        retained = [*_list_components(frame.fields), *_list_components(frame.frozen_fields)]
        retained += [
            x for score in frame.scores for x in (score.enabled, score.value, *score.coordinates)
        ]
        return Loop(initial_state, Step(next_state, ended, failed, item_id, writes), retained)

    def _record_fields(self, frame: Frame) -> bool:
        """Record the fields' types, and return whether any changed."""
        previous = self.field_dtypes.copy()
        for name, (point_class, components) in frame.fields.items():
            self.field_dtypes[name] = components[0].ir_dtype
            self.field_classes[name] = point_class, len(components)
        return previous != self.field_dtypes

    def rebuild_fields(self, variables: Sequence[Value]) -> dict[str, Field]:
        """The fields from their stored components: the inverse of `_list_components`."""
        remaining, fields = iter(variables), {}
        for name, (point_class, width) in self.field_classes.items():
            components = [next(remaining) for _ in range(width)]
            is_boolean = self.field_dtypes[name] is DType.BOOL
            fields[name] = Field(
                point_class, tuple(x != 0 if is_boolean else x for x in components)
            )
        return fields
