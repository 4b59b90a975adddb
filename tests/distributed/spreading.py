"""Deals a whole attention problem out to ranks, by the documented rule and not by the product's."""

import dataclasses

import mlx.core as mx
import numpy as np

import mlx_paged as mp
from mlx_paged._testing.problems import WILD_BLOCK


def owners(stripes, length):
    return np.resize(np.repeat(np.arange(len(stripes)), stripes), length)


def share_of(problem, stripes, rank, block_size=16):
    """The problem with only this rank's tokens in its caches, and unused slots still poisoned.

    A `block_size` of None makes them dense.
    """
    lengths, whole_size = problem.context_lens.tolist(), problem.k_cache.shape[2]
    own = [np.flatnonzero(owners(stripes, length) == rank) for length in lengths]
    size = block_size or max(map(len, own)) + 1
    needed = [-(-len(positions) // size) if block_size else 1 for positions in own]
    free = iter(np.random.default_rng(rank).permutation(sum(needed)) if block_size else range(99))
    tables = np.full((len(own), max(needed)), WILD_BLOCK, np.int32)
    # Of each slot, the slot of the whole cache that it copies. -1 is one that holds poison.
    sources = np.full((sum(needed), size), -1)
    for sequence, positions in enumerate(own):
        blocks = np.array([next(free) for _ in range(needed[sequence])], int)
        whole_blocks = np.array(problem.block_tables[sequence])[positions // whole_size]
        indices = np.flatnonzero(whole_blocks != WILD_BLOCK)
        tables[sequence, indices // size] = blocks[indices // size]
        slots = whole_blocks[indices] * whole_size + positions[indices] % whole_size
        sources[blocks[indices // size], indices % size] = slots

    def deal(cache):
        by_slot = cache.swapaxes(1, 2).flatten(0, 1)
        poison = mx.full(by_slot[:1].shape, 127 if cache.itemsize == 1 else np.nan, cache.dtype)
        return mx.concatenate([by_slot, poison])[mx.array(sources)].swapaxes(1, 2)

    scales = {x: deal(problem.options[x]) for x in ("k_scale", "v_scale") if x in problem.options}
    return dataclasses.replace(
        problem,
        k_cache=deal(problem.k_cache),
        v_cache=None if problem.v_cache is None else deal(problem.v_cache),
        block_tables=mx.array(tables) if block_size else None,
        options={**problem.options, **scales},
    )


def attend_share(share, shard, **options):
    return mp.context_parallel_attention(
        share.q,
        (share.k_cache, share.v_cache),
        share.block_tables,
        share.context_lens,
        shard=shard,
        return_lse=True,
        **{**share.options, **options},
    )
