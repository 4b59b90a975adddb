"""The error of 8-bit latent caches, as their rotary dims grow larger than the latent vector."""

import argparse

import mlx.core as mx

import mlx_paged as mp

from ..harness import header, print_device, row

# DeepSeek's sizes.
LATENT_DIMS, ROTARY_DIMS = 512, 64
HEADS = 16
FORMATS: tuple[mp.PoolDtype, ...] = ("int8", "fp8")


def attend(q: mx.array, keys: mx.array, stored: mp.PoolDtype) -> mx.array:
    """One decode of `[1, heads, D]` over `[tokens, 1, D]`, which are stored in that format."""
    spec = mp.LayerSpec(1, keys.shape[2], dtype=keys.dtype, v_head_dim=LATENT_DIMS, latent=True)
    manager = mp.BlockManager([spec], kv_cache_dtype=stored)
    sequence = manager.restore(len(keys) - 1, [(keys[:-1], None)])
    step = manager.append([sequence])
    step.write(0, keys[-1:], None)
    return step.attend(0, q)


def errors(rotary_size: float, tokens: int, draws: int) -> list[float]:
    """For each format, the norm of the outputs' error over that of the float32 cache's outputs."""
    mx.random.seed(0)
    sizes = mx.array([1.0] * LATENT_DIMS + [rotary_size] * ROTARY_DIMS)
    # The queries shrink where the keys grow, so the exact scores are the same at every size.
    queries = mx.random.normal((draws, 1, HEADS, len(sizes))) / sizes
    keys = mx.random.normal((draws, tokens, 1, len(sizes))) * sizes
    exact, *others = (
        mx.stack([attend(queries[draw], keys[draw], stored) for draw in range(draws)])
        for stored in ("auto", *FORMATS)
    )
    return [float(mx.linalg.norm(out - exact) / mx.linalg.norm(exact)) for out in others]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--draws", type=int, default=32)
    args = parser.parse_args()
    print_device()
    header("Size of the rotary dims", *FORMATS)
    for size in (1, 10, 50):
        row(size, *(f"{error:.1%}" for error in errors(size, args.tokens, args.draws)))


if __name__ == "__main__":
    main()
