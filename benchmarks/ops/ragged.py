"""Uneven batches, draft tokens, windows, shared prefixes and the planner, against plain decode."""

import mlx.core as mx
import numpy as np

import mlx_paged as mp
from mlx_paged._testing.problems import compare, to_numpy

from ..harness import (
    BLOCK_SIZE,
    Workload,
    duration,
    header,
    make_workload,
    name_of,
    print_device,
    row,
    time_layer,
)

EVEN = [(1, 32 * 1024), (8, 8 * 1024), (24, 8 * 1024), (64, 2 * 1024)]
UNEVEN = [32 * 1024] + [512] * 31


def seconds(workload: Workload, **options: int) -> float:
    return time_layer(workload.paged(**options), workload.q)


def compare_times(case: str, time: float, baseline: str, baseline_time: float) -> None:
    row(case, duration(time), baseline, duration(baseline_time), f"{time / baseline_time:.2f}")


def shared_prefix(sequences: int = 32, prefix: int = 8192, own: int = 256) -> None:
    apart = make_workload([prefix + own] * sequences)
    cut = prefix // BLOCK_SIZE
    own_tables, own_lengths = apart.tables[:, cut:], apart.lengths - prefix
    # Calls rotate through the prefixes, as they do through caches elsewhere.
    prefixes = [(apart.tables[s : s + 1, :cut], mx.array([prefix])) for s in range(sequences)]
    tables = [mx.concatenate([mx.repeat(p, sequences, 0), own_tables], 1) for p, _ in prefixes]
    mx.eval(own_tables, own_lengths, prefixes, tables)

    def once(q: mx.array, call: int) -> mx.array:
        out: mx.array = mp.shared_prefix_attention(
            q, *apart.caches[0], *prefixes[call % sequences], own_tables, own_lengths
        )
        return out

    def each(q: mx.array, call: int) -> mx.array:
        return mp.paged_attention(q, *apart.caches[0], tables[call % sequences], apart.lengths)

    compare(once(apart.q, 0), to_numpy(each(apart.q, 0)))
    case, time = "32 share 8k, with 256 of their own", time_layer(once, apart.q)
    compare_times(case, time, "each has its own copy", seconds(apart))
    compare_times(case, time, "shared blocks, read by each", time_layer(each, apart.q))


def planned_splits() -> None:
    header("Batch", "Planned", "Best fixed", "Splits", "Ratio")
    batches = {name_of(count, tokens): [tokens] * count for count, tokens in EVEN}
    for name, lengths in {**batches, "32k + 31 x 512": UNEVEN}.items():
        workload = make_workload(lengths)
        counts = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
        best, count = min((seconds(workload, num_splits=count), count) for count in counts)
        planned = seconds(workload)
        row(name, duration(planned), duration(best), count, f"{planned / best:.2f}")


def main() -> None:
    print_device()
    header("Case", "Time", "Baseline", "Time", "Ratio")
    even = seconds(make_workload([sum(UNEVEN) // len(UNEVEN)] * len(UNEVEN)))
    compare_times("32k + 31 x 512", seconds(make_workload(UNEVEN)), "32 x 1,520", even)

    mixed = np.random.default_rng(0).integers(256, 4096, 128).tolist()
    mean = sum(mixed) // len(mixed)
    even = seconds(make_workload([mean] * len(mixed)))
    compare_times("128 of 256 to 4k", seconds(make_workload(mixed)), f"128 x {mean:,}", even)

    one, four = (seconds(make_workload([8192] * 8, queries)) for queries in (1, 4))
    compare_times("8 x 8k, 4 draft tokens", four, "1 token", one)

    for count in (1, 16):
        windowed = seconds(make_workload([32 * 1024] * count, copies=4), window=1024)
        short = seconds(make_workload([1024] * count, copies=4))
        compare_times(f"{count} x 32k, window of 1k", windowed, f"{count} x 1k", short)

    shared_prefix()
    planned_splits()


if __name__ == "__main__":
    main()
