"""A row of a CPU table that compares any distribution with peers that are written for it."""

from functools import partial

import gpusample as gs
from benchmarks.peer_checks import MAX_ROW_COUNT, make_distribution_check
from benchmarks.timing import build_peer_jobs
from benchmarks.workload import scale_count

SAMPLE_COUNT = scale_count(10**7, MAX_ROW_COUNT)


def compare_sampling(table, label, distribution, dtype, factories, *arguments):
    """Each peer's job is `factory(SAMPLE_COUNT, dtype, *arguments)`."""
    job = partial(gs.Sampler(1, device="cpu", dtype=dtype).sample, distribution, SAMPLE_COUNT)
    check = make_distribution_check(job())
    peers = build_peer_jobs(factories, SAMPLE_COUNT, dtype, *arguments)
    table.compare(label, dtype, job, peers, check)
