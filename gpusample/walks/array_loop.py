"""Running walks on NumPy arrays: the reference, and the path for steps that cannot be traced."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.array_ops.constraints import format_row_label
from gpusample.compiler.dtypes import DType
from gpusample.compiler.errors import MisuseError
from gpusample.compiler.ops import Value
from gpusample.geometry.vectors import Point
from gpusample.kernel.operands import Operand, defer_validation
from gpusample.sequences.base import Sequence as DrawSequence
from gpusample.sequences.walk_streams import select_walk_stream
from gpusample.util import arrays
from gpusample.util.arrays import Indices
from gpusample.util.quantities import reject_mask_or_units
from gpusample.walks.frame import Domain, Field, Frame, Score
from gpusample.walks.model import Walk, find_failures
from gpusample.walks.tally import Location
from gpusample.walks.walk_array import WalkArray


class _ArrayDomain(Domain):
    def __init__(self, float_dtype: DType, length: int) -> None:
        self.float_dtype, self._length = float_dtype, length

    def convert_value(self, name: str, value: Value, dtype: DType) -> Value:
        reject_mask_or_units(name, value)
        if isinstance(value, WalkArray) and dtype.is_float and value.dtype.kind in "iu":
            value = value.astype(dtype.numpy)  # An unknown integer becomes NaN.
        array = None if isinstance(value, Point | tuple | list) else arrays.asnumpy(value)
        if (
            array is None
            or array.dtype.kind not in "biuf"
            or array.shape not in ((), (self._length,))
        ):
            raise MisuseError(f"{name} must be one number for each walk, not {value!r:.100}")
        return np.broadcast_to(array.astype(dtype.numpy), self._length)

    def expose_value(self, value: Value) -> Value:
        return np.array(value).view(WalkArray)

    def enter_library(self) -> AbstractContextManager[None]:
        return nullcontext()

    def convert_operand(self, operand: Operand) -> tuple[Value, ...]:
        if not operand.shape:
            return operand.components
        columns = [operand.array]
        if operand.event_shape:
            columns = list(arrays.asnumpy(operand.array).reshape(*operand.shape, operand.width).T)
        return tuple(self.convert_value(operand.name, x, self.float_dtype) for x in columns)


class Population(NamedTuple):
    """Some walks between two steps. Each array has an element for each walk.

    `items` number them for the caller. `indices` and `rows` name them in errors.
    """

    items: Indices
    ids: NDArray[np.uint64]
    indices: Indices
    rows: Indices
    stream_state: Sequence[Value] = ()
    fields: Mapping[str, Field] | None = None

    def select(self, chosen: Indices) -> "Population":
        fields = self.fields and {
            name: field._replace(components=tuple(x[chosen] for x in field.components))
            for name, field in self.fields.items()
        }
        stream_state = [x[chosen] for x in self.stream_state]
        items, ids, indices, rows = self.items, self.ids, self.indices, self.rows
        return Population(
            items[chosen], ids[chosen], indices[chosen], rows[chosen], stream_state, fields
        )


class StepRecord(NamedTuple):
    """One call of `start` or `step` for `count` walks. Any further elements are padding."""

    count: int  # type: ignore[assignment]
    population: Population
    frame: Frame
    scores: list[tuple[Score, Location]]


class ArrayLoop:
    """Calls `start` and `step` on host arrays of the live walks.

    Attributes:
        field_dtypes: The types that a trace found. Without them, a field widens when it has to.
        keeps_arg_dtypes: Whether integer `args` are passed as integers.
    """

    def __init__(self, walk: Walk, sequence: DrawSequence, float_dtype: DType) -> None:
        self.walk, self._float_dtype = walk, float_dtype
        self._stream_class, self._key = select_walk_stream(sequence)
        self.field_dtypes: Mapping[str, DType] = {}
        self.keeps_arg_dtypes = False

    @np.errstate(all="ignore")  # As in a kernel, np.where may discard a NaN.
    def call_once(self, population: Population, step_index: int) -> StepRecord:
        """Run `start` if the walks have no fields yet, and otherwise step number `step_index`."""
        arguments, count = self.walk.arguments, len(population.items)
        length = arguments.choose_chunk_length(count)
        padded = (
            population.select(np.resize(np.arange(count), length)) if length > count else population
        )
        call_index = np.full(length, 0 if padded.fields is None else step_index + 1, np.uint32)
        stream = self._stream_class(self._key, padded.ids, call_index, padded.stream_state)
        domain, is_live = _ArrayDomain(self._float_dtype, length), np.arange(length) < count
        frame = Frame(domain, stream, step_index, is_live, padded.fields, self.walk.tallies)
        operands = [x[padded.rows].T.view(WalkArray) for x in arguments.operand_values]
        self.walk.run_frame(frame, arguments.rebuild_args(operands, self.keeps_arg_dtypes))
        frame.widen_fields(self.field_dtypes)
        return StepRecord(count, padded, frame, self.walk.locate_scores(frame))

    def iterate_steps(self, population: Population) -> Iterator[StepRecord]:
        """Yield the record of `start`, and then that of each step until no walk is live."""
        step_index = 0
        while len(population.items):
            yield (record := self.check_call(population, step_index))
            frame = record.frame
            step_index += not frame.is_start
            population = record.population._replace(
                stream_state=frame.stream.state, fields=frame.fields
            ).select(np.flatnonzero(frame.is_live))

    @np.errstate(all="ignore")
    def check_call(self, population: Population, step_index: int) -> StepRecord:
        """`call_once`, which raises a ValueError for the first walk that fails."""
        with defer_validation():
            record = self.call_once(population, step_index)
        for cause, has_failed in find_failures(record.frame, record.scores, self.walk.max_steps):
            if has_failed.any():
                population = record.population.select(np.flatnonzero(has_failed)[:1])
                raise self.explain_failure(population, step_index, cause)
        return record

    def explain_failure(self, population: Population, step_index: int, cause: str) -> ValueError:
        """The error for one walk, given its state before the step."""
        try:  # With range checks on, a constructor names an invalid parameter.
            self.call_once(population, step_index)
        except ValueError as error:
            cause += f". There, {str(error).partition(' in row ')[0]}"
        row = format_row_label(int(population.rows[0]), self.walk.arguments.batch_shape)
        if population.fields is None:
            return ValueError(f"walk {population.indices[0]}{row} failed in start: {cause}")
        state = []
        for name, field in population.fields.items():
            values = tuple(x[0].item() for x in field.components)
            state.append(f"{name}={values if field.point_class else values[0]}")
        return ValueError(
            f"walk {population.indices[0]}{row} failed in step {step_index}: {cause}. Its state "
            f"before that step was {', '.join(state)}"
        )
