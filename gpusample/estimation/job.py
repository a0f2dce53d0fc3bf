"""An integral's inputs, and the tasks that it is divided into."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.distributions.base import Distribution
from gpusample.estimation.integrand import Integrand
from gpusample.kernel.reducers import REDUCTION_BLOCK_SIZE
from gpusample.propagation.sources import Draws
from gpusample.sequences import Sequence


@dataclass
class Job:
    """An integrand and its draws. It is picklable, so any machine can run any of its tasks.

    Replicate r of a row is substream `row · replicate_count + r`. Substream s starts at draw
    `position + s · stride`.

    Attributes:
        shared: Whether every row uses the draws of row 0 (common random numbers).
        min_samples_per_stream: The samples that each substream takes even if a tolerance is met.
        determinism_required_by: The option, if any, under which f must not draw random numbers.
    """

    integrand: Integrand
    sequence: Sequence
    float_dtype: DType
    position: int
    stride: int
    replicate_count: int
    shared: bool
    min_samples_per_stream: int = 1
    determinism_required_by: str | None = None

    #: The fewest samples that are worth a Dask task.
    min_remote_task_size: ClassVar[int] = 2**20

    @property
    def method(self) -> str:
        return "integrate" if self.integrand.weighted else "mean"

    @property
    def distributions(self) -> list[Distribution]:
        return self.integrand.distributions

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.integrand.batch_shape

    @property
    def substream_count(self) -> int:
        return self.integrand.row_count * self.replicate_count

    @property
    def distinct_substream_count(self) -> int:
        count = self.substream_count
        return min(count, self.replicate_count) if self.shared else count

    @property
    def reserved_draw_count(self) -> int:
        return self.distinct_substream_count * self.stride

    @property
    def min_sample_count(self) -> int:
        return self.substream_count * self.min_samples_per_stream

    def can_correlate(self, has_several_outputs: bool) -> bool:
        """Whether any two elements of the result come from the same samples."""
        return has_several_outputs or (self.shared and self.integrand.row_count > 1)

    def count_consumed_draws(self, max_n: int) -> int:
        """`max_n` is the most samples that a row took."""
        # Substreams start `stride` draws apart, so only a single one can release unused draws.
        if self.distinct_substream_count == 1:
            return max_n * self.integrand.draws_per_sample
        return self.reserved_draw_count

    def describe_draws(self, max_n: int) -> Draws:
        sequence, stop = self.sequence, self.position + self.count_consumed_draws(max_n)
        draws_per_sample = self.integrand.draws_per_sample
        grouping = (sequence.name, self.stride, draws_per_sample, self.replicate_count)
        stream = (sequence.name.removesuffix("*"), sequence.key)  # * only scrambles.
        return Draws(stream, self.position, stop, grouping, self.shared, sequence.replicated)

    def compute_offsets(self, substreams: NDArray[np.int64]) -> NDArray[np.uint64]:
        """Return each substream's first draw, relative to `position`."""
        indices = substreams % self.replicate_count if self.shared else substreams
        return indices.astype(np.uint64) * np.uint64(self.stride)


class Task(NamedTuple):
    """The same range of samples in each of `substreams`: one node of the reduction tree.

    Attributes:
        node_length: If not 0, a result that can be correlated also gives the means of its nodes of
            this length, or else of its blocks.
    """

    substreams: NDArray[np.int64]
    first_sample: int
    samples_per_stream: int
    node_length: int = 0

    @property
    def block_node_length(self) -> int:
        """The `node_length` to ask of a back end: whole blocks, or 0 if the task is one node."""
        length = self.node_length and max(self.node_length, REDUCTION_BLOCK_SIZE)
        return length if length < self.samples_per_stream else 0

    @property
    def sample_count(self) -> int:
        return len(self.substreams) * self.samples_per_stream

    def split_range(self) -> tuple["Task", "Task"]:
        """Return the node's children. The left one has a power of two of samples."""
        left_count = 1 << (self.samples_per_stream - 1).bit_length() - 1
        right_count = self.samples_per_stream - left_count
        return (
            Task(self.substreams, self.first_sample, left_count, self.node_length),
            Task(self.substreams, self.first_sample + left_count, right_count, self.node_length),
        )
