"""Every option against the float64 reference, with one process playing all ranks."""

import dataclasses
import random

import mlx.core as mx
import numpy as np
import pytest
from spreading import attend_share, share_of
from support import DTYPES, ids

import mlx_paged as mp
from mlx_paged._testing.problems import compare, pack_keys, quantised, random_problem, to_numpy

LENGTHS = [70, 1, 0, 33, 48, 5, 20]
# Whole prompts, chunks, a decode, no query, and more queries than keys.
QUERIES = [37, 1, 1, 33, 0, 7, 1]


def windowed(*args, window=None, **options):
    """Slots behind the window hold tokens, as they would in use."""
    problem = random_problem(*args, **options)
    problem.options["window"] = window
    return problem


@pytest.fixture
def spread(on_ranks):
    def spread(problem, stripes, block_size=16, change=lambda share: share):
        def attend(shard):
            share = share_of(problem, stripes, shard.group.rank(), block_size)
            return attend_share(change(share), shard)

        return on_ranks(stripes, attend)

    return spread


@pytest.mark.parametrize("queries", [None, QUERIES], ids=["decode", "ragged"])
@pytest.mark.parametrize(
    ("stripes", "options"),
    [
        ((16, 16), {}),
        ((16, 16, 16), {"sinks": True, "softcap": 2.0, "scale": 0.3}),
        ((0, 32, 16), {"sinks": True, "tree_mask": True}),
        ((5, 3), {"causal": False}),
        ((16, 16, 16), {"window": 21, "sinks": True}),
        ((1, 0, 1, 1), {"alibi_slopes": True, "sinks": True}),
    ],
    ids=lambda value: "-".join(map(str, value)),
)
def test_options(backend, spread, queries, stripes, options):
    problem = windowed(LENGTHS, queries, **options)
    problem.compare(*spread(problem, stripes))


@pytest.mark.parametrize("seed", range(120))
def test_options_combine(fast_backend, spread, seed):
    choose = random.Random(seed).choice
    lengths = [choose([0, 1, 2, 15, 16, 17, 40, 97, 150]) for _ in range(choose([1, 2, 5]))]
    queries = choose([None, *[[choose([0, 1, 3, 18, 45]) for _ in lengths]] * 2])
    options = {name: True for name in ("sinks", "tree_mask", "alibi_slopes") if choose([0, 0, 1])}
    options |= choose([{}, {"causal": False}, *[{"window": choose([1, 2, 16, 23, 64, 999])}] * 2])
    stripes = choose([(16,), (16, 16), (8, 8, 8), (3, 0, 20), (1, 1, 1), (4,) * 8])
    if "alibi_slopes" in options:
        stripes = tuple(min(stripe, 1) for stripe in stripes)
        if queries:
            options = {k: v for k, v in options.items() if k not in ("tree_mask", "causal")}
    block_size = choose([1, 4, 16, 16 if "window" in options else None])
    problem = windowed(lengths, queries, head_dim=16, value_dim=8, seed=seed, **options)
    problem.compare(*spread(problem, stripes, block_size))


@pytest.mark.parametrize("dtype", DTYPES, ids=ids)
@pytest.mark.parametrize("stored", [None, "int8", "uint8", "fp8"])
def test_types(fast_backend, spread, dtype, stored):
    problem = windowed(LENGTHS, QUERIES, dtype=dtype, window=30, sinks=True)
    problem = quantised(problem, stored) if stored else problem
    out, lse = spread(problem, (16, 16, 16))
    assert (out.dtype, lse.dtype) == (dtype, mx.float32)
    problem.compare(out, lse)


def test_packed_keys_other_index_types_and_splits(fast_backend, spread):
    def change(share):
        share.options["cu_seqlens_q"] = share.options["cu_seqlens_q"].astype(mx.uint8)
        share.options["num_splits"] = [2] * len(LENGTHS)
        return dataclasses.replace(
            share,
            k_cache=pack_keys(share.k_cache),
            block_tables=share.block_tables.astype(mx.uint32),
            context_lens=share.context_lens.astype(mx.uint8),
        )

    problem = windowed(LENGTHS, QUERIES, window=np.int64(40))
    problem.compare(*spread(problem, (16, 16), change=change))


@pytest.mark.parametrize(
    ("queries", "stripes", "options"),
    [([3] * 6, (16, 0, 5), {}), (None, (1, 1), {"alibi_slopes": True})],
)
def test_beams(fast_backend, spread, queries, stripes, options):
    beams = mx.array(np.random.default_rng(0).integers(3, size=(2, 3, 50)))
    problem = random_problem([50] * 3 + [9] * 3, queries, cache_indirection=beams, **options)
    problem.compare(*spread(problem, stripes))


def test_a_latent_cache(fast_backend, spread):
    problem = windowed(LENGTHS, QUERIES, value_dim=40, latent=True, window=21)
    problem.compare(*spread(problem, (16, 16)))


def test_blocks_behind_the_window_need_not_exist(fast_backend, spread):
    # The windows begin at 96 and 32, so whole blocks before them are wild and poisoned.
    problem = random_problem([140, 57], [20, 1], window=25)
    problem.compare(*spread(problem, (16, 16)))


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8", "fp8"])
@pytest.mark.parametrize("window", [None, 19])
def test_pools_step_by_step(fast_backend, on_ranks, shards, kv_cache_dtype, window):
    """Nothing is evaluated until the end."""
    stripes, lengths, results = (8, 0, 4), np.zeros(2, int), []
    whole, *pools = (
        mp.KVPool(blocks, 2, 16, dtype=mx.float32, block_size=4, kv_cache_dtype=kv_cache_dtype)
        for blocks in (24, 16, 0, 8)
    )
    whole_tables, *tables = (
        mx.arange(pool.num_blocks).reshape(2, pool.num_blocks // 2) for pool in (whole, *pools)
    )
    for counts in ([25, 3], [1, 1], [0, 30], [14, 1]):
        spans = [np.arange(old, old + new) for old, new in zip(lengths, counts, strict=True)]
        positions, lengths = mx.array(np.concatenate(spans)), lengths + counts
        offsets = mx.array([0, counts[0], sum(counts)])
        q, k, v = mx.random.normal((3, sum(counts), 2, 16), key=mx.random.key(sum(counts)))
        batch = {"context_lens": mx.array(lengths), "cu_seqlens_q": offsets, "window": window}
        whole.write(k, v, mx.array(np.concatenate([spans[0], spans[1] + 48])))
        for shard, pool, own in zip(shards(stripes), pools, tables, strict=True):
            pool.write(k, v, shard.slot_mapping(own, positions, block_size=4, cu_seqlens_q=offsets))

        def attend(shard, q=q, batch=batch):
            rank = shard.group.rank()
            return mp.context_parallel_attention(q, pools[rank], tables[rank], shard=shard, **batch)

        results.append((on_ranks(stripes, attend), whole.attend(q, whole_tables, **batch)))
    for actual, expected in reversed(results):
        compare(actual, to_numpy(expected))


def test_under_compile(fast_backend):
    # A small case, since MLX takes seconds to build each fused kernel for a CPU.
    problem, shard = random_problem([20, 33]), mp.ContextShard()
    attend = mx.compile(
        lambda lengths: attend_share(dataclasses.replace(problem, context_lens=lengths), shard)
    )
    attend(problem.context_lens // 2)
    problem.compare(*attend(problem.context_lens))


@pytest.mark.parametrize("queries", [None, [], [0, 0]])
@pytest.mark.parametrize("options", [{}, {"window": 4}, {"alibi_slopes": True}], ids=str)
def test_no_queries(fast_backend, queries, options):
    problem = random_problem([9] * len(queries or []), queries, sinks=True, **options)
    out, lse = attend_share(problem, mp.ContextShard(stripe=1))
    assert (np.array(out).shape, np.array(lse).shape) == ((0, 4, 64), (0, 4))


@pytest.mark.parametrize("options", [{}, {"window": 20}, {"alibi_slopes": True}], ids=str)
def test_bad_contents_give_nan(fast_backend, spread, options):
    problem = windowed([40, 40, 40], [2, 2, 2], **options)

    def nan_rows(**changes):
        def change(share):
            share.options["cu_seqlens_q"] = mx.array(changes.get("offsets", [0, 2, 4, 6]))
            if "block" in changes:
                share.block_tables[1] = changes["block"]
            share.context_lens = mx.array([40, changes.get("length", 40), 40])
            return share

        return mx.isnan(spread(problem, (1, 1), change=change)[0]).any(axis=(1, 2)).tolist()

    for changes in ({"length": -1}, {"length": 999}, {"length": 2**40}, {"block": 999}):
        assert nan_rows(**changes) == [False, False, True, True, False, False], changes
    for offsets in ([0, 4, 2, 6], [1, 2, 4, 6], [0, 2, 4, 99], [0, -(2**30), 2**30, 6]):
        assert nan_rows(offsets=offsets) == [True] * 6, offsets


def test_validation_passes_what_is_sound(fast_backend, spread, monkeypatch):
    monkeypatch.setenv("MLX_PAGED_VALIDATE", "1")
    problem = windowed(LENGTHS, QUERIES, window=21)
    problem.compare(*spread(problem, (16, 0, 16)))


BEAMS = mx.zeros((1, 2, 20), mx.int32)


@pytest.mark.parametrize(
    ("stripe", "block_size", "options", "message"),
    [
        (16, 16, {"plan": object()}, "plan is not supported"),
        (16, 16, {"cyclic_window": 4}, "no option cyclic_window"),
        (16, None, {"window": 4}, "window needs block_tables"),
        (16, 16, {"window": 4, "cache_indirection": BEAMS}, "window cannot go with cache_ind"),
        (16, 16, {"alibi_slopes": True}, r"alibi_slopes needs .*stripe=1"),
        (1, 16, {"alibi_slopes": True, "causal": False}, "cannot go with causal=False"),
        (1, 16, {"alibi_slopes": True, "tree_mask": True}, "cannot go with tree_mask"),
        (1, 16, {"alibi_slopes": True, "cache_indirection": BEAMS}, "cannot go with cache_ind"),
        (16, 16, {"window": 4, "causal": False}, "window needs causal=True"),
        (16, 16, {"sinks": mx.zeros(3)}, "sinks"),
    ],
)
def test_every_rank_refuses_by_name(shards, stripe, block_size, options, message):
    problem = random_problem([20, 20], [2, 2], **options)
    for rank, shard in enumerate(shards((stripe, 0))):
        with pytest.raises(ValueError, match=rf"^\[context_parallel_attention\] .*{message}"):
            attend_share(share_of(problem, shard.stripes, rank, block_size), shard)


def test_wrong_arguments():
    q, k_cache, v_cache, *batch = random_problem([20]).arrays
    shard, pool = mp.ContextShard(), mp.KVPool(3, 2, 64, dtype=mx.float32)
    with pytest.raises(TypeError, match="cache must be a KVPool or the pair"):
        mp.context_parallel_attention(q, k_cache, *batch, shard=shard)
    with pytest.raises(TypeError, match="shard must be a ContextShard"):
        mp.context_parallel_attention(q, (k_cache, v_cache), *batch, shard=shard.group)
    with pytest.raises(ValueError, match="keeps its own k_scale"):
        mp.context_parallel_attention(q, pool, *batch, shard=shard, k_scale=1.0)
    with pytest.raises(RuntimeError, match=r"inside mx\.compile"):
        mx.compile(lambda q: mp.context_parallel_attention(q, pool, *batch, shard=shard))(q)
