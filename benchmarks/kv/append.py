"""The host's time for one decode step's `append`, at 24 layers and 2,000 tokens a sequence."""

import time

import mlx.core as mx

import mlx_paged as mp

from ..harness import header, print_device, row

FULL, WINDOW = (mp.LayerSpec(1, 8, dtype=mx.float16, window=n) for n in (None, 128))
BATCHES = 1, 16, 64
STEPS, ROUNDS = 32, 12


def seconds(manager: mp.BlockManager, batch: int) -> float:
    """The best round, which leaves out those in which a pool grew."""
    sequences, times = [manager.new_sequence() for _ in range(batch)], []
    manager.append(sequences, [2000 + n for n in range(batch)])
    for _ in range(ROUNDS):
        start = time.thread_time()
        for _ in range(STEPS):
            manager.append(sequences, [1] * batch)
        times.append((time.thread_time() - start) / STEPS)
    return min(times)


def main() -> None:
    print_device()
    header("Layers", *(f"{batch} sequences, us" for batch in BATCHES))
    for name, layers, eviction in [
        ("Full", [FULL] * 24, None),
        ("Half with a window", [FULL, WINDOW] * 12, None),
        ("Evicting", [FULL] * 24, mp.Eviction(8192)),
    ]:
        times = (seconds(mp.BlockManager(layers, eviction=eviction), n) for n in BATCHES)
        row(name, *(f"{each * 1e6:.0f}" for each in times))


if __name__ == "__main__":
    main()
