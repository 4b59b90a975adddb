"""DeepSeek's indexer on a paged cache, against MLX's operations on a dense one."""

import mlx.core as mx

import mlx_paged as mp
from mlx_paged._testing.problems import to_numpy
from mlx_paged._testing.workload import expect_close

from ..harness import (
    MIB,
    ON_GPU,
    draw,
    duration,
    header,
    make_workload,
    name_of,
    print_device,
    row,
    time_and_peak,
)

HEADS, HEAD_DIM = 64, 128
# Sequences, their tokens and their queries.
SHAPES = (
    [(1, 65536, 1), (24, 65536, 1), (1, 65536, 256)] if ON_GPU else [(2, 4096, 1), (1, 512, 64)]
)
CALLS = 8 if ON_GPU else 1


@mx.compile
def from_operations(q: mx.array, weights: mx.array, k: mx.array) -> mx.array:
    """`q` is `[S, queries, H, D]`, and `k` is `[S, 1, tokens, D]`. It leaves causality out."""
    products = mx.unflatten(q.flatten(1, 2) @ k[:, 0].swapaxes(1, 2), 1, q.shape[1:3])
    return (mx.maximum(products, 0) * weights[..., None]).sum(axis=2)


def compare(sequences: int, tokens: int, queries: int) -> None:
    load = make_workload(
        [tokens] * sequences, queries, copies=1, heads=HEADS, kv_heads=1, head_dim=HEAD_DIM
    )
    weights = draw(load.q.shape[:2], load.q.dtype)
    paged = load.q, weights, load.caches[0][0], load.tables, load.lengths
    dense = *(mx.unflatten(x, 0, (sequences, -1)) for x in paged[:2]), load.dense_caches()[0][0]
    mx.eval(paged, dense)
    ways = [lambda: mp.paged_index_scores(*paged, **load.options), lambda: from_operations(*dense)]
    expect_close(to_numpy(ways[0]()[-1]), to_numpy(ways[1]()[-1, -1]))
    (ours, theirs), peaks = zip(*(time_and_peak(way, CALLS) for way in ways), strict=True)
    name = f"{name_of(sequences, tokens)}, {queries} queries"
    row(name, duration(ours), f"{theirs / ours:.1f}", *(f"{peak / MIB:.1f} MiB" for peak in peaks))


def main() -> None:
    print_device()
    header("Case", "Time", "Over MLX's operations", "Peak memory", "Theirs")
    for shape in SHAPES:
        compare(*shape)


if __name__ == "__main__":
    main()
