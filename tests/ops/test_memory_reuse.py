"""A result may take the memory of q, and calls may share their scratch."""

import mlx.core as mx
import numpy as np
import pytest
from support import attend, reversed_in_memory, same_bits, strided

import mlx_paged as mp
from benchmarks.harness import with_peak_bytes
from mlx_paged._testing.problems import quantised, random_problem

pytestmark = pytest.mark.usefixtures("kernel_backend")

PROBLEMS = {
    "decode": lambda: random_problem([900, 0, 60]),
    "prefill": lambda: random_problem([900, 70, 5], [40, 70, 0]),
    "int8": lambda: quantised(random_problem([900, 60]), "int8"),
    "wider values": lambda: random_problem([900, 60], head_dim=24, value_dim=40),
}


def lone(q):
    """A copy whose memory no unfinished work holds."""
    q = q * 1
    mx.eval(q)
    mx.synchronize()
    return q


def attend_with(q, problem, **options):
    return mp.paged_attention(q, *problem.arrays[1:], **problem.options, **options)


@pytest.mark.parametrize("name", PROBLEMS)
def test_queries_that_nothing_holds_give_the_same_bits(name):
    problem = PROBLEMS[name]()
    before = np.array(problem.q)
    out, lse = attend(problem)
    problem.compare(out, lse)
    # Apart from the assertions, which keep what they name.
    alone = attend_with(lone(problem.q), problem)
    with_lse = attend_with(lone(problem.q), problem, return_lse=True)
    assert all(map(same_bits, (alone, *with_lse), (out, out, lse)))
    np.testing.assert_array_equal(np.array(problem.q), before)


def test_queries_at_an_odd_offset():
    problem = PROBLEMS["prefill"]()
    q = lone(mx.pad(problem.q.flatten(), (1, 0)))[1:].reshape(problem.q.shape)
    mx.eval(q)
    out = attend_with(q, problem)
    del q
    problem.compare(out)


@pytest.mark.parametrize("view", [strided, lambda q: reversed_in_memory(q, 1)])
def test_a_view_of_queries_gives_a_contiguous_result(view):
    problem = PROBLEMS["decode"]()
    out = attend_with(view(lone(problem.q)), problem)
    assert same_bits(out, attend(problem)[0])
    assert np.asarray(memoryview(out)).flags.c_contiguous


def test_queries_that_are_read_later_stay_whole():
    problem = PROBLEMS["decode"]()
    q = lone(problem.q)
    difference = attend_with(q, problem) - q
    del q
    assert same_bits(difference, attend(problem)[0] - problem.q)


def test_the_result_takes_no_memory_of_its_own():
    problem = random_problem([40], [40], heads=16)
    mx.eval(problem.arrays, problem.options)

    def peak(holds_queries):
        q = lone(problem.q)
        out = attend_with(q, problem)
        if not holds_queries:
            del q
        return with_peak_bytes(lambda: mx.eval(out))[1]

    assert peak(holds_queries=False) < problem.q.nbytes / 2 < peak(holds_queries=True)


def test_split_calls_that_do_not_wait_for_each_other(kernel_backend):
    """They are long on a GPU, so that a scratch that was written too early would show."""
    longest, repeats = (20_000, 20) if kernel_backend == "gpu" else (700, 1)
    problems = [random_problem([longest - 50 * i] * count) for i, count in enumerate([1, 3, 2, 1])]
    alone = []
    for problem in problems:
        alone.append(attend(problem)[0])
        mx.eval(alone[-1])
    together = [attend(problem)[0] for problem in problems * repeats]
    mx.eval(together)
    assert all(map(same_bits, together, alone * repeats))
