"""What each process of a ring runs to test `context_parallel_attention`."""

import os
import signal
import sys
import zlib
from unittest import mock

import mlx.core as mx
import numpy as np
from spreading import attend_share, share_of

import mlx_paged as mp
from mlx_paged._testing.problems import compare, random_problem, to_numpy

GROUP = mx.distributed.init(strict=True, backend="ring")
RANK, RANKS = GROUP.rank(), GROUP.size()


def options_give_the_reference():
    cases = [
        ((16,) * RANKS, None, {"sinks": True, "dtype": mx.bfloat16}),
        ((16,) * RANKS, [40, 1, 0], {"softcap": 2.0, "tree_mask": True, "dtype": mx.float16}),
        ((0, *(16,) * (RANKS - 1)), [40, 1, 3], {"sinks": True}),
        ((1,) * RANKS, [4, 1, 3], {"alibi_slopes": True}),
        ((16,) * RANKS, [0, 0, 0], {}),
    ]
    problems, results = [], []
    for stripes, queries, options in cases:
        problems.append(random_problem([100, 1, 33], queries, **options))
        share = share_of(problems[-1], stripes, RANK)
        results.append(attend_share(share, mp.ContextShard(stripe=stripes)))
    mx.eval(results)  # all in one graph, so the ranks must also agree on an order
    for problem, result in zip(problems, results, strict=True):
        problem.compare(*result)
    return zlib.crc32(b"".join(to_numpy(x).tobytes() for pair in results for x in pair))


def pools_hold_a_share_and_send_only_states(kv_cache_dtype):
    shard, length, heads, dims = mp.ContextShard(), 384, 8, 32
    whole, own = (
        mp.KVPool(tokens // 16, 2, dims, dtype=mx.float16, kv_cache_dtype=kv_cache_dtype)
        for tokens in (length, shard.local_length(length))
    )
    assert own.nbytes * RANKS == whole.nbytes
    whole_table, table = (mx.arange(pool.num_blocks)[None] for pool in (whole, own))
    mx.random.seed(0)
    for start, end in ((0, 200), (200, 382), (382, 383), (383, 384)):
        k, v = mx.random.normal((2, end - start, 2, dims), mx.float16)
        q = mx.random.normal((end - start, heads, dims), mx.float16)
        positions, offsets = mx.arange(start, end), mx.array([0, end - start])
        batch = {"context_lens": mx.array([end]), "cu_seqlens_q": offsets, "window": 250}
        whole.write(k, v, positions)
        own.write(k, v, shard.slot_mapping(table, positions, block_size=16, cu_seqlens_q=offsets))
        with mock.patch.object(mx, "distributed", wraps=mx.distributed) as network:
            out = mp.context_parallel_attention(q, own, table, shard=shard, **batch)
        ((name, (sent,), _),) = network.method_calls
        assert (name, sent.nbytes) == ("all_gather", (end - start) * heads * (2 * dims + 4))
        compare(out, to_numpy(whole.attend(q, whole_table, **batch)))


def agree():
    checksum = options_give_the_reference()
    for kv_cache_dtype in ("auto", "int8", "fp8"):
        pools_hold_a_share_and_send_only_states(kv_cache_dtype)
    print(checksum)


def lose_rank_1():
    shard = mp.ContextShard()
    share = share_of(random_problem([100]), shard.stripes, RANK)
    for step in range(10):
        if (RANK, step) == (1, 3):
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range(4):  # as layers do, several collectives wait in the queue at once
            share.q = attend_share(share, shard)[0]
        assert np.isfinite(to_numpy(share.q)).all()
    print("finished")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
