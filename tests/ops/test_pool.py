import copy

import mlx.core as mx
import numpy as np
import pytest
from support import DTYPES, ids, memory_baseline, same_bits

import mlx_paged as mp
from mlx_paged._testing.problems import random_problem

MB = 2**20


def rows(value, heads=1, dim=64):
    return mx.full((1, heads, dim), value, mx.float32)


def read_first_token(pool, block=0, heads=1):
    return pool.attend(rows(0, heads), mx.array([[block]]), mx.array([1]))


@pytest.mark.parametrize("dtype", DTYPES, ids=ids)
def test_attends_to_what_was_written(backend, dtype):
    problem = random_problem([5, 200], dtype=dtype, alibi_slopes=True)
    blocks = problem.k_cache.shape[0]
    pool = mp.KVPool(blocks, 2, 64, dtype=dtype)
    k, v = (cache.swapaxes(1, 2).flatten(0, 1) for cache in problem.arrays[1:3])
    slots = mx.arange(blocks * 16)
    pool.write(k, v, slots)
    problem.compare(
        *pool.attend(problem.q, *problem.arrays[3:], **problem.options, return_lse=True)
    )
    assert all(map(same_bits, pool.gather(slots[::-3]), (k[::-3], v[::-3])))


def test_sizes():
    pool = mp.KVPool(10, 3, 64, dtype=mx.float16, block_size=8, v_head_dim=32)
    assert (pool.num_blocks, pool.block_size, pool.dtype) == (10, 8, mx.float16)
    assert pool.nbytes == 10 * 3 * 8 * (64 + 32) * 2


def test_gather_gives_zeros_outside_the_pool(backend):
    pool = mp.KVPool(1, 1, 64, dtype=mx.float32, v_head_dim=8)
    pool.write(rows(1), rows(2, dim=8), mx.array([15]))
    k, v = pool.gather(mx.array([15, -1, 16]))
    assert (k[:, 0, 63].tolist(), v[:, 0, 7].tolist()) == ([1, 0, 0], [2, 0, 0])


def test_resize_keeps_the_blocks_that_fit(backend):
    pool = mp.KVPool(0, 1, 64, dtype=mx.float32)
    pool.resize(40)
    for block in (0, 39):
        pool.write(rows(0), rows(block + 1), mx.array([block * 16]))
    before = read_first_token(pool, 39)
    pool.resize(2)
    assert pool.nbytes == 2 * 2 * 16 * 64 * 4
    pool.resize(50)
    after = [read_first_token(pool, block) for block in (0, 39)]
    assert [out[0, 0, 0].item() for out in (*after, before)] == [1, 0, 40]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_write_does_not_overtake_a_read(backend, order):
    pool = mp.KVPool(1, 1, 64, dtype=mx.float32)
    outs = []
    for value in (1, 2):
        pool.write(rows(0), rows(value), mx.array([0]))
        outs.append(read_first_token(pool))
    for index in order:
        assert (outs[index] == index + 1).all()


@pytest.mark.parametrize("seed", range(4), ids=["0", "1-two_streams", "2", "3-two_streams"])
def test_program_order_under_any_evaluation_order(backend, seed):
    # Long reads on a GPU, so that a write that did not wait would land first.
    length = 16 if backend == "simulator" else 4096
    blocks = length // 16
    rng = np.random.default_rng(seed)
    streams = [None, mx.new_stream(mx.default_device())] if seed % 2 else [None]
    pool = mp.KVPool(2 * blocks, 1, 64, dtype=mx.float32)
    tables = mx.arange(2 * blocks).reshape(2, 1, blocks)
    last_slots = [length - 1, 2 * length - 1]
    stored, reads = [0, 0], []

    for step in range(1, 300):
        action, half, stream = rng.integers(6), int(rng.integers(2)), rng.choice(streams)
        slot = mx.array([last_slots[half]])
        if action < 2:
            pool.write(rows(0), rows(step * length), slot, stream=stream)
            stored[half] = step
        elif action == 2:
            pool.copy_blocks(slot // 16, mx.array([last_slots[1 - half] // 16]), stream=stream)
            stored[1 - half] = stored[half]
        elif action == 3:
            reads.append((pool.gather(slot, stream=stream)[1] / length, stored[half]))
        else:
            out = pool.attend(
                rows(0), tables[half], mx.array([length]), num_splits=1, stream=stream
            )
            reads.append((out, stored[half]))
        if reads and rng.random() < 0.1:
            (mx.eval, mx.async_eval)[rng.integers(2)](reads[rng.integers(len(reads))][0])

    pool.eval()
    for index in rng.permutation(len(reads)):
        out, expected = reads[index]
        assert out[0, 0, 0].item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
@pytest.mark.parametrize("reader", ["attend", "scores", "gather", "step"])
def test_readers_bind_the_pool_so_that_writes_wait(
    kernel_backend, launches, reader, kv_cache_dtype
):
    """Only a real GPU lets a write overtake a read, but the bindings show it everywhere."""
    pool = mp.KVPool(1, 1, 64, dtype=mx.float32, kv_cache_dtype=kv_cache_dtype)
    batch = mx.array([[0]]), mx.array([1])
    calls = {
        "attend": lambda: pool.attend(rows(0), *batch),
        "scores": lambda: pool.scores(rows(0), *batch, mx.zeros((1, 1))),
        "gather": lambda: pool.gather(mx.array([0])),
        "step": lambda: pool.step(rows(0), rows(0), rows(0), *batch),
    }
    mx.eval(calls[reader]())
    arrays = (1 if reader == "scores" else 2) * (2 if kv_cache_dtype == "int8" else 1)
    assert list(launches()[-1].accesses.values()).count("ordered_read") == arrays


@pytest.mark.parametrize("evaluate", [mx.eval, mx.async_eval])
def test_peak_memory_is_flat(fast_backend, evaluate):
    pool = mp.KVPool(4096, 8, 64, dtype=mx.float32)
    assert pool.nbytes == 256 * MB
    pool.eval()
    before = memory_baseline()
    for step in range(100):
        pool.write(rows(0, 8), rows(step, 8), mx.array([0]))
        out = read_first_token(pool, heads=8)
        evaluate(out)
    assert (out == 99).all()
    assert mx.get_peak_memory() - before < 8 * MB


def test_unread_handles_do_not_grow_a_chain(fast_backend, tmp_path):
    pool = mp.KVPool(1, 1, 64, dtype=mx.float32)
    memory = []
    for step in range(12_000):
        pool.write(rows(0), rows(step), mx.array([0]))
        mx.eval(read_first_token(pool))
        if step in (100, 11_999):
            mx.synchronize()
            memory.append(mx.get_active_memory())
    assert memory[1] - memory[0] < 64 * 1024

    out = read_first_token(pool)
    mx.export_to_dot(str(tmp_path / "graph.dot"), out)
    assert "StoreTokens" not in (tmp_path / "graph.dot").read_text()
    assert (out == 11_999).all()


@pytest.mark.parametrize(
    "use",
    [
        lambda pool: pool.write(rows(0), rows(5), mx.array([0])),
        lambda pool: pool.gather(mx.array([0])),
        lambda pool: pool.copy_blocks(mx.array([1]), mx.array([0])),
        lambda pool: pool.resize(0),
        lambda pool: pool.eval(),
        read_first_token,
    ],
)
def test_raises_inside_compile_and_stays_usable(use):
    pool = mp.KVPool(2, 1, 64, dtype=mx.float32)
    pool.write(rows(0), rows(1), mx.array([0]))
    with pytest.raises(RuntimeError, match=r"\[KVPool\..*mx\.compile"):
        mx.compile(lambda x: (use(pool), x)[1])(mx.zeros(1))
    assert (read_first_token(pool) == 1).all()


def test_a_refused_write_changes_nothing():
    pool = mp.KVPool(1, 1, 64, dtype=mx.float32)
    with pytest.raises(ValueError, match=r"\[KVPool.write\] v and"):
        pool.write(rows(1), rows(1, dim=8), mx.array([0]))
    assert (pool.gather(mx.array([0]))[0] == 0).all()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_cannot_be_copied(duplicate):
    with pytest.raises(TypeError, match="cannot be copied"):
        duplicate(mp.KVPool(1, 1, 64, dtype=mx.float32))
