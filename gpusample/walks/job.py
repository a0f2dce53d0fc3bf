"""A job that fills tallies, and the tasks that it is divided into."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from gpusample.backends.base import Backend
from gpusample.compiler.dtypes import DType
from gpusample.distributions.base import Distribution
from gpusample.estimation.runners import Runner, TaskEvaluator
from gpusample.kernel.exact_sums import ExactSums
from gpusample.propagation.sources import Draws
from gpusample.sequences import Sequence
from gpusample.util.arrays import Indices
from gpusample.walks.tally import Tally


class TallyTask(NamedTuple):
    """Some items of each substream, counted among those with an index in [`start`, `stop`).

    Group g of a row is substream `row · group_count + g`. An item is a walk or a sample.
    """

    substreams: Indices
    start: int
    stop: int
    first_item: int
    items_per_stream: int

    @property
    def sample_count(self) -> int:
        return len(self.substreams) * self.items_per_stream


class TallySums(NamedTuple):
    """A task's result. Each tally's sums are at `index in substreams · cell_count + cell`."""

    step_count: int
    sums: tuple[ExactSums, ...]

    def merge(self, other: "TallySums") -> "TallySums":
        sums = tuple(map(ExactSums.merge, self.sums, other.sums))
        return TallySums(self.step_count + other.step_count, sums)


type TallyRunner = Runner[TallyTask, TallySums]


class Segments(NamedTuple):
    """For each substream, the items `first + j · index_stride` of its row, for j < `counts`."""

    substreams: Indices
    rows: Indices
    first: Indices
    counts: Indices
    index_stride: int

    def slice_items(self, start: int, count: int) -> "Segments":
        first = self.first + start * self.index_stride
        return self._replace(first=first, counts=np.clip(self.counts - start, 0, count))

    def select(self, chosen: slice) -> "Segments":
        return self._replace(**{x: getattr(self, x)[chosen] for x in self._fields[:4]})


@dataclass
class TallyJob(ABC):
    """It is picklable, so any machine can run any of its tasks.

    Attributes:
        min_count: The items that each row takes even if a tolerance is met.
    """

    #: The public method, for checkpoints and messages.
    method: ClassVar[str]
    #: What the progress bar counts.
    item_name: ClassVar[str]
    #: The fewest items that are worth a Dask task.
    min_remote_task_size: ClassVar[int]

    tallies: Mapping[str, Tally]
    batch_shape: tuple[int, ...]
    sequence: Sequence
    float_dtype: DType
    position: int
    shared: bool
    group_count: int
    min_count: int

    @property
    def distributions(self) -> list[Distribution]:
        return []

    @property
    def row_count(self) -> int:
        return math.prod(self.batch_shape)

    @abstractmethod
    def locate_groups(self, start: int, stop: int) -> tuple[Indices, Indices, int]:
        """Each group's first index in [start, stop), its item count, and the indices' stride."""

    @abstractmethod
    def describe_draws(self, max_n: int, check_schedule: tuple[int, ...]) -> Draws:
        """`max_n` is the most items that a row took."""

    @abstractmethod
    def create_evaluator(self, backend: Backend) -> TaskEvaluator[TallyTask, TallySums]: ...

    @abstractmethod
    def list_identifying_values(self) -> dict[str, object]:
        """The user's code and data by name, for checkpoints."""

    def locate_segments(self, task: TallyTask) -> Segments:
        rows, groups = np.divmod(task.substreams, self.group_count)
        first, counts, stride = self.locate_groups(task.start, task.stop)
        segments = Segments(task.substreams, rows, first[groups], counts[groups], stride)
        return segments.slice_items(task.first_item, task.items_per_stream)
