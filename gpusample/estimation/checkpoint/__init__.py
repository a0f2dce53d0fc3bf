"""Saving a job's progress and resuming it. docs/large-jobs.md describes the formats."""

from gpusample.estimation.checkpoint.file import Checkpoint, CheckpointError

__all__ = ["Checkpoint", "CheckpointError"]
