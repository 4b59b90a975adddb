"""Causal prefill of one prompt, against dense attention."""

import mlx.core as mx

from ..harness import (
    HEAD_DIM,
    HEADS,
    ON_GPU,
    Workload,
    dense_sdpa,
    duration,
    header,
    make_workload,
    print_device,
    row,
    time_call,
    time_layer,
)

TOKENS = 4096
OPERATIONS = 4 * HEADS * HEAD_DIM * TOKENS * (TOKENS + 1) / 2


def gpu_peers(workload: Workload) -> dict[str, float]:
    caches, q = workload.dense_caches(), workload.dense_q()
    layers = {"mx.fast SDPA, dense": dense_sdpa(caches, "causal")}
    if mx.cuda.is_available():
        from .peers.steel_peer import steel_attention

        layers["MLX's Metal kernel, translated"] = steel_attention(q, caches)
    for layer in layers.values():
        workload.check(layer(q, 0))
    return {name: time_layer(layer, q) for name, layer in layers.items()}


def cpu_peers(workload: Workload) -> dict[str, float]:
    from .peers.torch_peer import from_torch, sdpa, to_torch

    arrays = [to_torch(array) for array in (workload.dense_q(), *workload.dense_caches()[0])]
    options = {"is_causal": True, "enable_gqa": True}
    workload.check(from_torch(sdpa(*arrays, **options)))
    return {"torch SDPA, dense": time_call(lambda _: sdpa(*arrays, **options))}


def main() -> None:
    print_device()
    workload = make_workload([TOKENS], TOKENS, mx.bfloat16 if ON_GPU else mx.float32, copies=1)
    peers = gpu_peers(workload) if ON_GPU else cpu_peers(workload)
    ours = time_layer(workload.paged(), workload.q)
    header("Kernel", "Time", "TFLOP/s", "Our speed over it")
    for name, time in {"Paged": ours, **peers}.items():
        row(name, duration(time), f"{OPERATIONS / time / 1e12:.3g}", f"{time / ours:.2f}")


if __name__ == "__main__":
    main()
