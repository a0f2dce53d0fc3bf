"""Running tasks in this process or on a Dask cluster. Results are yielded in task order."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gpusample.backends.base import Backend
from gpusample.backends.registry import open_backend
from gpusample.estimation.layout import OutputLayout
from gpusample.estimation.options import DaskClient, DaskFuture
from gpusample.estimation.transport import deserialize_job, serialize_job
from gpusample.meshes.mesh import Mesh

_MAX_DASK_TASKS_PER_SECOND = 200  # to limit the scheduler's load
_TASKS_IN_FLIGHT_PER_THREAD = 3
_THREAD_COUNT_TTL_SECONDS = 2  # Workers can join and leave during a job.


class SizedTask(Protocol):
    """A named tuple of a task's arguments."""

    @property
    def sample_count(self) -> int: ...

    def __iter__(self) -> Iterator[object]: ...


class TaskEvaluator[T: SizedTask, R](Protocol):
    """Runs one job's tasks on one device. Sizes are in samples."""

    @property
    def fallback_reason(self) -> str | None: ...

    @property
    def layout(self) -> OutputLayout | None: ...

    @property
    def initial_task_size(self) -> int: ...

    @property
    def min_task_size(self) -> int: ...

    @property
    def min_task_seconds(self) -> float:
        """The duration that amortizes a task's fixed cost."""

    def __call__(self, task: T) -> R: ...


#: It is picklable, and holds the job.
type EvaluatorFactory[T: SizedTask, R] = Callable[[Backend], TaskEvaluator[T, R]]


@dataclass(slots=True)
class TaskResult[R]:
    value: R
    elapsed_seconds: float
    fallback_reason: str | None
    layout: OutputLayout | None
    min_task_size: int
    min_task_seconds: float


def _run_task[T: SizedTask, R](evaluator: TaskEvaluator[T, R], task: T) -> TaskResult[R]:
    start_time = time.perf_counter()
    value = evaluator(task)
    seconds = time.perf_counter() - start_time
    minimums = evaluator.min_task_size, evaluator.min_task_seconds
    return TaskResult(value, seconds, evaluator.fallback_reason, evaluator.layout, *minimums)


class Runner[T: SizedTask, R](ABC):
    """Adapts the task size so that a task takes `target_seconds`. It never affects a result."""

    target_seconds = 0.1
    fallback_reason: str | None = None
    layout: OutputLayout | None = None

    def __init__(self, initial_task_size: int) -> None:
        self._task_size = initial_task_size

    @property
    def fused(self) -> bool:
        return self.layout is not None and self.fallback_reason is None

    def get_task_size(self, remaining_samples: int) -> int:
        """Return the next task's sample count. `remaining_samples` precede the next check."""
        return self._task_size

    def _record_result(self, task: T, result: TaskResult[R]) -> None:
        self.fallback_reason, self.layout = result.fallback_reason, result.layout
        target_seconds = max(self.target_seconds, result.min_task_seconds)
        ideal_size = task.sample_count * target_seconds / max(result.elapsed_seconds, 1e-6)
        # Overhead dominates the time of a small task, so one never lowers the size.
        if ideal_size > self._task_size or 2 * task.sample_count >= self._task_size:
            max_size = 16 * task.sample_count + self._task_size
            self._task_size = int(max(result.min_task_size, min(ideal_size, max_size)))

    @abstractmethod
    def run(self, tasks: Iterator[T]) -> Generator[R]: ...


class LocalRunner[T: SizedTask, R](Runner[T, R]):
    def __init__(self, evaluator: TaskEvaluator[T, R]) -> None:
        self._evaluator = evaluator
        self.fallback_reason, self.layout = evaluator.fallback_reason, evaluator.layout
        super().__init__(evaluator.initial_task_size)

    def run(self, tasks: Iterator[T]) -> Generator[R]:
        for task in tasks:
            result = _run_task(self._evaluator, task)
            self._record_result(task, result)
            yield result.value


class _SerializedJob:
    """A pickled `EvaluatorFactory`. Each worker opens its own device, and traces the job once."""

    def __init__(self, payload: bytes, device: str) -> None:
        self._payload, self._device = payload, device
        self._evaluator: TaskEvaluator[SizedTask, object] | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["_SerializedJob"], tuple[bytes, str]]:
        return _SerializedJob, (self._payload, self._device)

    def get_evaluator(self, meshes: Sequence[Mesh]) -> TaskEvaluator[SizedTask, object]:
        with self._lock:  # Otherwise each of a worker's threads would build the meshes' trees.
            if self._evaluator is None:
                # One thread per task: Dask already runs as many tasks as a worker has threads.
                backend = open_backend(self._device, 1)
                self._evaluator = deserialize_job(self._payload, meshes)(backend)
            return self._evaluator


def _run_remote_task(
    job: _SerializedJob,
    meshes: Sequence[Mesh],
    task_class: Callable[..., SizedTask],
    *fields: object,
) -> TaskResult[Any]:
    return _run_task(job.get_evaluator(meshes), task_class(*fields))


class DaskRunner[T: SizedTask, R](Runner[T, R]):
    """Keeps a bounded number of tasks in flight for each of the cluster's threads."""

    def __init__(
        self,
        create_evaluator: EvaluatorFactory[T, R],
        device: str,
        client: DaskClient,
        min_task_size: int,
    ) -> None:
        super().__init__(min_task_size)
        self._client, self._min_task_size = client, min_task_size
        self._thread_count, self._thread_count_expiry = 1, -math.inf
        # A task, not scattered data, so that the scheduler can recompute it if its worker dies.
        payload, self._meshes = serialize_job(create_evaluator, client)
        self._job = client.submit(_SerializedJob, payload, device.partition(":")[0], pure=False)

    def _get_thread_count(self) -> int:
        if time.monotonic() > self._thread_count_expiry:
            self._thread_count = max(1, sum(self._client.nthreads().values()))
            self._thread_count_expiry = time.monotonic() + _THREAD_COUNT_TTL_SECONDS
            self.target_seconds = max(0.4, self._thread_count / _MAX_DASK_TASKS_PER_SECOND)
        return self._thread_count

    def get_task_size(self, remaining_samples: int) -> int:
        balanced_size = remaining_samples // (4 * self._get_thread_count())
        return min(self._task_size, max(self._min_task_size, balanced_size))

    def run(self, tasks: Iterator[T]) -> Generator[R]:
        in_flight: deque[tuple[T, DaskFuture[TaskResult[R]]]] = deque()
        try:
            while True:
                while len(in_flight) < _TASKS_IN_FLIGHT_PER_THREAD * self._get_thread_count():
                    if (task := next(tasks, None)) is None:
                        break
                    future = self._client.submit(
                        _run_remote_task, self._job, self._meshes, type(task), *task, pure=False
                    )
                    in_flight.append((task, future))
                if not in_flight:
                    return
                result = in_flight[0][1].result()
                self._record_result(in_flight.popleft()[0], result)
                yield result.value
        finally:
            for _, future in in_flight:
                future.release()
