"""What a type checker must say of a user's calls. `scripts/lint` gives it to mypy; it never runs.

Strict mypy reports an ignore that is not needed, so each one here asserts an error.
"""

from typing import Any, assert_type

import mlx.core as mx

import mlx_paged as mp
from mlx_paged import lm

WithLse = tuple[mx.array, mx.array]


def mistakes(x: mx.array, pool: mp.KVPool, step: mp.BatchStep, shard: mp.ContextShard) -> None:
    pool.attend(x, x, x, windw=3)  # type: ignore[call-overload]
    pool.attend(x, x, x, window="3")  # type: ignore[call-overload]
    pool.attend(x, x, x, k_scale=1.0)  # type: ignore[call-overload]
    pool.step(x, x, x, x, x, causal=False)  # type: ignore[call-arg]
    pool.scores(x, x, x, x, num_splits=2)  # type: ignore[call-arg]
    pool.attend_shared_prefix(x, x, x, x, x, window=3)  # type: ignore[call-overload]
    step.attend(0, x, cu_seqlens_q=x)  # type: ignore[call-overload]
    mp.paged_attention(x, x, x, x, x, windw=3)  # type: ignore[call-overload]
    mp.paged_attention_scores(x, x, x, x, x, v_scale=1.0)  # type: ignore[call-arg]
    mp.context_parallel_attention(x, pool, x, x, shard=shard, plan=None)  # type: ignore[call-overload]


def misspelt_formats(x: mx.array) -> None:
    mp.paged_attention(x, x, x, x, x, kv_cache_dtype="in8")  # type: ignore[call-overload]
    mp.reshape_and_cache(x, x, x, x, x, kv_cache_dtype="in8")  # type: ignore[arg-type]
    mp.KVPool(1, 1, 8, dtype=mx.float16, kv_cache_dtype="uint8")  # type: ignore[arg-type]
    mp.BlockManager([], kv_cache_dtype="in8")  # type: ignore[arg-type]
    lm.install(None, kv_cache_dtype="in8")  # type: ignore[arg-type]


def results(
    x: mx.array, pool: mp.KVPool, step: mp.BatchStep, shard: mp.ContextShard, flag: bool
) -> None:
    assert_type(mp.paged_attention(x, x, x, x, x, window=3, kv_cache_dtype="fp8"), mx.array)
    assert_type(mp.paged_attention(x, x, x, x, x, return_lse=True), WithLse)
    assert_type(mp.paged_attention(x, x, x, x, x, return_lse=flag), mx.array | WithLse)
    assert_type(pool.attend(x, x, x, window=3), mx.array)
    assert_type(pool.attend(x, x, x, return_lse=True), WithLse)
    assert_type(pool.attend_shared_prefix(x, x, x, x, x), mx.array)
    assert_type(pool.attend_shared_prefix(x, x, x, x, x, return_lse=True), WithLse)
    assert_type(mp.shared_prefix_attention(x, x, x, x, x, x, x), mx.array)
    assert_type(mp.shared_prefix_attention(x, x, x, x, x, x, x, return_lse=True), WithLse)
    assert_type(step.attend(0, x), mx.array)
    assert_type(step.attend(0, x, return_lse=True), WithLse)
    assert_type(mp.context_parallel_attention(x, pool, x, x, shard=shard), mx.array)
    assert_type(mp.context_parallel_attention(x, pool, x, x, shard=shard, return_lse=True), WithLse)


def prompt_caches(handle: lm.Handle) -> None:
    assert_type(handle.load_prompt_cache("file"), list[Any])
    assert_type(handle.load_prompt_cache("file", True), tuple[list[Any], dict[str, str]])
