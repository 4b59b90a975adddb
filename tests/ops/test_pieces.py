"""A call that could meet the watchdog of macOS is cut into several primitives."""

import mlx.core as mx
import pytest
from support import attend, attention_launches, same_bits

import mlx_paged as mp
from mlx_paged import _ext
from mlx_paged._testing.problems import compare, random_problem, to_numpy

pytestmark = pytest.mark.usefixtures("kernel_backend")

COMMIT_SLOT = 30


@pytest.fixture
def cut(monkeypatch):
    return lambda: monkeypatch.setenv("MLX_PAGED_PIECE_MFLOP", "4")


def primitives(array, name, tmp_path):
    mx.export_to_dot(str(tmp_path / "graph.dot"), array)
    return (tmp_path / "graph.dot").read_text().count(f'"{name}"')


@pytest.mark.parametrize(
    ("lengths", "queries"),
    [([300], [100]), ([90, 700, 5, 41], [70, 4, 0, 1]), ([700, 3, 40, 600], None)],
    ids=["prompt", "ragged", "decode"],
)
def test_pieces_give_the_same_bits(lengths, queries, cut, tmp_path):
    problem = random_problem(lengths, queries, sinks=True)
    whole = attend(problem)
    assert primitives(whole[0], "PagedAttention", tmp_path) == 1
    cut()
    pieces = attend(problem)
    assert primitives(pieces[0], "PagedAttention", tmp_path) > 2
    assert all(map(same_bits, whole, pieces))


def test_each_piece_asks_for_one_commit(cut, launches, tmp_path):
    problem = random_problem([300], [100])
    mx.eval(attend(problem))
    assert not any(COMMIT_SLOT in launch.accesses for launch in launches())
    cut()
    out = attend(problem)[0]
    pieces = primitives(out, "PagedAttention", tmp_path)
    mx.eval(out)
    assert sum(COMMIT_SLOT in launch.accesses for launch in launches()) == pieces


def test_a_causal_prompt_of_64k_is_cut_on_apple(kernel_backend, tmp_path):
    if kernel_backend == "gpu" and not mx.metal.is_available():
        pytest.skip("only macOS has the watchdog")
    length = 2**16
    q, cache = mx.zeros((length, 32, 128)), mx.zeros((1, 8, length, 128))
    offsets = mx.array([0, length])
    out = mp.paged_attention(q, cache, cache, None, offsets[1:], cu_seqlens_q=offsets)
    flops_per_core = 4 * length**2 * 32 * 128 / _ext.core_count()
    # A core of an M1 does about 2e11 a second, and five seconds are allowed.
    assert flops_per_core / primitives(out, "PagedAttention", tmp_path) <= 2e11


def test_masses_in_pieces(cut, tmp_path):
    problem = random_problem([300, 90], [100, 3])
    q, k_cache, _, *batch = problem.arrays
    lse = attend(problem)[1]
    mx.eval(lse)
    whole = mp.paged_attention_scores(q, k_cache, *batch, lse, **problem.options)
    cut()
    pieces = mp.paged_attention_scores(q, k_cache, *batch, lse, **problem.options)
    assert primitives(pieces, "PagedAttentionScores", tmp_path) > 2
    assert same_bits(whole, pieces)


def test_a_write_waits_for_the_last_piece(cut, launches):
    cut()
    pool = mp.KVPool(20, 1, 64, dtype=mx.float32)
    ones, slots = mx.ones((320, 1, 64)), mx.arange(320)
    pool.write(ones, ones, slots)
    offsets = mx.array([0, 320])
    out = pool.attend(ones, mx.arange(20)[None], offsets[1:], cu_seqlens_q=offsets)
    pool.write(ones, 2 * ones, slots)
    pool.eval()
    assert len(attention_launches(launches)) > 2
    compare(out, to_numpy(ones))


@pytest.mark.parametrize("shapeless", [False, True])
def test_pieces_under_compile(cut, shapeless):
    cut()

    def call(*arrays):
        return mp.paged_attention(*arrays[:5], cu_seqlens_q=arrays[5])

    compiled = mx.compile(call, shapeless=shapeless)
    for queries in (100, 130, 2):
        problem = random_problem([300], [queries])
        problem.compare(compiled(*problem.arrays, problem.options["cu_seqlens_q"]))
