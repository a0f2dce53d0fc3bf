"""`Sampler.spawn`: disjoint substreams, and their use in worker processes."""

import textwrap

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusample as gs
from gpusample.sequences import xorshift_jumps
from tests.support.helpers import SEQUENCES, run_python

SPHERE = gs.UniformSphere()


def build_sampler_tree(sequence):
    root = gs.Sampler(8, device="cpu", sequence=sequence).skip(1000)
    first, second = root.spawn(3), root.spawn(3)
    return [root, *first, *second, *first[0].spawn(2), *first[0].spawn(5), *second[2].spawn(1)]


@pytest.mark.parametrize("sequence", SEQUENCES)
def test_children_are_repeatable_and_distinct(sequence):
    draws = [[sampler.bits(1000) for sampler in build_sampler_tree(sequence)] for _ in range(2)]
    assert_array_equal(*draws)
    assert len(np.unique(draws[0])) == np.size(draws[0])


def test_substreams_partition_period():
    """Each substream ends exactly where another starts, modulo the period."""
    samplers = build_sampler_tree("xorshift64*")
    starts = [sampler._sequence.state for sampler in samplers]
    ends = [
        int(xorshift_jumps.jump_states(np.array([start], np.uint64), sampler._sequence.limit)[0])
        for start, sampler in zip(starts, samplers, strict=True)
    ]
    assert sorted(ends) == sorted(starts)
    assert sum(sampler._sequence.limit for sampler in samplers) == 2**64 - 1


def test_exhausted_substream_raises():
    child = gs.Sampler(1, device="cpu").spawn(1000)[7].skip(2**53 - 3)
    child.sample(SPHERE, 1)
    for call in (
        lambda: child.sample(SPHERE, 1),
        lambda: child.skip(2),
        lambda: child.mean(lambda d: d.z, SPHERE, 1),
        lambda: child.spawn(1),
    ):
        with pytest.raises(ValueError, match=r"only 1 left.*philox"):
            call()
    assert child.position == 2**53 - 1


def test_repeated_spawn_does_not_exhaust_period():
    root = gs.Sampler(1)
    for _ in range(300):
        children = root.spawn(8)
    children[0].skip(2**48)
    assert children[0].position == 2**48


WORKER_SCRIPT = """
    import multiprocessing, sys
    import gpusample as gs

    root = gs.Sampler(5, device="cpu")
    root.sample(gs.UniformSphere(), 10**6)  # The parent's threads are running at the fork.
    used, *children = root.spawn(3)
    used.bits(1)

    def run_worker(i):
        error_count = 0
        for sampler in (root, used) if sys.argv[1] == "fork" else ():
            try:
                sampler.bits(1)
            except RuntimeError as error:
                error_count += "spawn(k)" in str(error)
        return error_count, children[i].sample(gs.UniformRotation(), 10**6).sum()

    if __name__ == "__main__":
        with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
            error_counts, sums = zip(*pool.map(run_worker, range(2)))
        parent_sums = tuple(child.sample(gs.UniformRotation(), 10**6).sum() for child in children)
        print(*error_counts, sums == parent_sums, sums[0] != sums[1])
"""


@pytest.mark.parametrize(("method", "error_count"), [("fork", "2"), ("spawn", "0")])
def test_worker_processes(tmp_path, method, error_count):
    (tmp_path / "job.py").write_text(textwrap.dedent(WORKER_SCRIPT))
    result = run_python(tmp_path / "job.py", method)
    assert result.stdout.split() == [error_count, error_count, "True", "True"], result.stderr
