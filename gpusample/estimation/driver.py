"""The main loop of every job: runs the tasks up to each convergence check, and saves progress."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Protocol

from gpusample.estimation.checkpoint import Checkpoint
from gpusample.estimation.checkpoint.encoding import Document
from gpusample.estimation.runners import Runner, SizedTask
from gpusample.util.progress import Progress


class Tracker[T: SizedTask, R](Protocol):
    """A job's progress. An interrupt at any point must leave a state that can be encoded."""

    @property
    def is_finished(self) -> bool: ...

    @property
    def total_sample_count(self) -> int | None:
        """None if a tolerance decides it."""

    def generate_tasks(self, get_task_size: Callable[[int], int]) -> Iterator[T]:
        """Yield the tasks up to the next check. Their results are added in the same order."""

    def add_result(self, result: R) -> None: ...

    def check_convergence(self) -> None: ...

    def get_status(self) -> tuple[int, str]:
        """Return the progress bar's sample count and text."""

    def encode_state(self) -> Document: ...


def run_job[T: SizedTask, R](
    tracker: Tracker[T, R],
    runner: Runner[T, R],
    checkpoint: Checkpoint | None,
    show_progress: bool | None,
    item_name: str = "samples",
) -> None:
    def save_state(now: bool = False) -> None:
        if checkpoint:
            checkpoint.save(tracker.encode_state, now=now)

    with Progress(show_progress, tracker.total_sample_count, item_name) as progress:
        save_state()  # An unwritable path raises before any task runs.
        try:
            while not tracker.is_finished:
                with closing(runner.run(tracker.generate_tasks(runner.get_task_size))) as results:
                    for result in results:
                        tracker.add_result(result)
                        progress.update(tracker.get_status)
                        save_state()
                tracker.check_convergence()
        except KeyboardInterrupt:
            save_state(now=True)
            raise
        progress.update(tracker.get_status, final=True)
    save_state(now=True)
