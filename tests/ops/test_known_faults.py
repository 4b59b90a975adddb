"""Faults that other attention libraries have shipped."""

import dataclasses
import math

import mlx.core as mx
import numpy as np
import pytest
from support import BACKENDS, DTYPES, attend, check, ids, uniform_problem

import mlx_paged as mp
from mlx_paged._testing.problems import pack_keys, random_problem, to_numpy

# The CPU splits contexts by its own rule, and ignores `num_splits`.
any_split = pytest.mark.parametrize(
    ("backend", "num_splits"),
    [(name, n) for name in BACKENDS for n in ([None] if name == "cpu" else [None, 1, 5])],
    indirect=["backend"],
)


def assert_all(array, value):
    np.testing.assert_allclose(to_numpy(array), value, rtol=1e-5)


def as_vllm(operation, problem):
    q, k_cache, v_cache, *batch = problem.arrays
    by_dim = mx.contiguous(v_cache.swapaxes(2, 3))
    return operation(q, pack_keys(k_cache), by_dim, *batch, **problem.options)


@pytest.mark.parametrize("dtype", DTYPES, ids=ids)
def test_unused_slots_do_not_leak(backend, dtype):
    problem = uniform_problem(np.ones(17), dtype)
    assert_all(attend(problem)[0], 1)
    assert_all(as_vllm(mp.paged_attention_v1, problem), 1)


@any_split
def test_recycled_blocks_behind_a_window(backend, num_splits):
    values = np.where(np.arange(1500) < 1484, np.nan, np.arange(1500))
    assert_all(attend(uniform_problem(values, window=16), num_splits=num_splits)[0], 1491.5)


@any_split
def test_an_empty_sequence_is_written(backend, num_splits):
    problem = random_problem([0, 5, 700])
    out, lse = attend(problem, num_splits=num_splits)
    assert (out[0] == 0).all()
    assert mx.isneginf(lse[0]).all()
    problem.compare(out, lse)


def test_empty_states_merge_without_nan(backend):
    out, lse = mp.merge_attention_states(mx.zeros((2, 1, 1, 8)), mx.full((2, 1, 1), -math.inf))
    assert (out == 0).all()
    assert mx.isneginf(lse).all()


def test_offsets_past_32_bits(backend, monkeypatch):
    monkeypatch.delenv("MLX_PAGED_SIMULATE_DEVICE_RACES")  # its records would dwarf the cache
    blocks = 2**31 // (16 * 64) + 2
    needed = blocks * 16 * 64
    scales = {"k_scale": 1.0, "v_scale": 1.0}  # int8 takes half the memory to get that far
    limit = mx.device_info(mx.gpu).get("max_buffer_length", needed) if backend == "gpu" else needed
    if limit < needed:
        pytest.skip("this GPU cannot hold so large a buffer")
    ones = mx.ones((1, 1, 64), mx.float16)
    slot = mx.array([(blocks - 1) * 16])
    k_cache, v_cache = mp.reshape_and_cache(
        ones[..., :8],
        7 * ones,
        mx.zeros((blocks, 1, 16, 8), mx.int8),
        mx.zeros((blocks, 1, 16, 64), mx.int8),
        slot,
        **scales,
    )
    (v_cache,) = mp.copy_blocks([v_cache], mx.array([blocks - 1]), mx.array([blocks - 2]))
    tables = mx.array([[blocks - 1], [blocks - 2], [1]])
    q = mx.zeros((3, 1, 8), mx.float16)
    out = mp.paged_attention(q, k_cache, v_cache, tables, mx.array([1, 1, 1]), **scales)
    assert out[:, 0, 0].tolist() == [7, 7, 0]
    del k_cache, v_cache
    mx.clear_cache()


@any_split
def test_partial_sums_are_not_half_precision(backend, num_splits):
    problem = uniform_problem(np.full(4096, 60_000), mx.float16)
    assert_all(attend(problem, num_splits=num_splits)[0], 60_000)


def test_threadgroup_memory_does_not_grow(kernel_backend):
    check(random_problem([300], head_dim=256))
    problem = random_problem([9000], heads=1, kv_heads=1)
    problem.compare(as_vllm(mp.paged_attention_v1, problem))


def test_alibi_distance_is_signed(backend):
    problem = uniform_problem(np.arange(4), alibi_slopes=mx.array([math.log(2)]))
    assert_all(attend(problem)[0], 34 / 15)


@any_split
def test_alibi_does_not_restart_in_each_part(backend, num_splits):
    problem = uniform_problem(1024 - np.arange(1025), alibi_slopes=mx.array([math.log(2)]))
    assert_all(attend(problem, num_splits=num_splits)[0], 1)
    assert_all(as_vllm(mp.paged_attention_v2, problem), 1)


def test_tanh_does_not_overflow(backend):
    problem = uniform_problem([0, 2], softcap=50.0, scale=1.0)
    problem.k_cache[0, 0, :2, 0] = mx.array([5000.0, 10_000.0])
    assert_all(attend(dataclasses.replace(problem, q=mx.ones((1, 1, 64))))[0], 1)


@any_split
@pytest.mark.parametrize("length", [8, 800])
def test_a_sink_counts_once(backend, length, num_splits):
    out, lse = attend(uniform_problem(np.ones(length), sinks=mx.zeros(1)), num_splits=num_splits)
    assert_all(out, length / (length + 1))
    assert_all(lse, math.log(length + 1))
