"""What the sweep times. Each checks its result first, and unless `timed` does no more."""

import statistics
import time
from collections.abc import Callable

import mlx.core as mx

from mlx_paged._testing.bandwidth import measure_bandwidth
from mlx_paged._testing.cases import Case, checked_layers, measure, time_in_turns
from mlx_paged._testing.problems import compare, to_numpy
from mlx_paged._testing.timing import chain, enqueue

from ..harness import ON_GPU, Layer, Workload, time_layer, with_peak_bytes

Figures = dict[str, float]

# Too few for MLX to make the host wait for the device.
HOST_CALLS = 32 if ON_GPU else 4
REPEATS, BANDWIDTH_REPEATS = 3 if ON_GPU else 9, 5


def paged(case: Case, timed: bool) -> Figures:
    workload = case.workload(copies=0 if timed else 1)
    planned = workload.paged(plan=workload.plan())
    compare(planned(workload.q, 0), to_numpy(workload.paged()(workload.q, 0)))
    if not timed:
        checked_layers(workload)
        return {}
    figures = measure(workload) | {"working_bytes": working_bytes(workload)}
    # Only a GPU launches a planner, and only for several sequences.
    has_planner = ON_GPU and case.sequences > 1
    figures["planned_seconds"] = (
        time_layer(planned, workload.q) if has_planner else figures["seconds"]
    )
    return figures


def checked(case: Case, timed: bool) -> Workload:
    workload = case.workload(copies=0 if timed else 1)
    workload.check_exactly(workload.paged()(workload.q, 0))
    return workload


def paged_alone(case: Case, timed: bool) -> Figures:
    """Ours, with no plan and no peer. A mixed batch takes turns with its two parts."""
    cases = [case]
    if case.decodes:
        chunk = case._replace(decodes=0)
        cases += [chunk, chunk._replace(sequences=case.decodes, queries=1)]
    workload, *parts = (checked(x, timed) for x in cases)
    if not timed:
        return {}
    seconds, *apart = time_in_turns([(x.paged(), x.q) for x in (workload, *parts)])
    figures = {"bytes": workload.nbytes, "working_bytes": working_bytes(workload)}
    return {**figures, "seconds": seconds, **({"apart_seconds": sum(apart)} if apart else {})}


def mlx_sdpa(case: Case, timed: bool) -> Figures:
    """It also checks every row of ours."""
    workload = case.workload(copies=0 if timed else 1)
    _, sdpa = checked_layers(workload)
    return {"sdpa_seconds": time_layer(sdpa, workload.dense_q()) if timed else 0}


def beside_bandwidth(case: Case, timed: bool) -> Figures:
    """A case's share of the bandwidth of that moment, which on a shared CPU can halve in a run."""
    workload = checked(case, timed)

    def share() -> float:
        best = max(measure_bandwidth().values())
        return workload.nbytes / time_layer(workload.paged(), workload.q) / best

    return {"share": statistics.median(share() for _ in range(BANDWIDTH_REPEATS if timed else 1))}


def interleaved(pair: tuple[Case, Case], timed: bool) -> Figures:
    """A case's time over its baseline's. A shared CPU drifts too much to time them apart."""
    workloads = [checked(case, timed) for case in pair]
    times = [
        [time_layer(x.paged(), x.q) for x in workloads] for _ in range(REPEATS if timed else 1)
    ]
    return {"over_baseline": statistics.median(own / baseline for own, baseline in times)}


def working_bytes(workload: Workload) -> int:
    """The peak of one call, beyond its inputs."""
    return with_peak_bytes(lambda: mx.eval(workload.paged()(workload.q, 0)))[1]


def host_cost(case: Case, timed: bool) -> Figures:
    """Seconds that the calling thread spends on a call: to build it, and then to queue it."""
    workload = case.workload(copies=1)
    ours, sdpa = checked_layers(workload)
    contest = {"": (ours, workload.q), "sdpa_": (sdpa, workload.dense_q())}
    mx.eval([q for _, q in contest.values()])
    samples: dict[str, list[float]] = {}
    for _ in range(25 if timed else 1):
        for name, (layer, q) in contest.items():
            start = time.perf_counter()
            out = chain(layer, q, HOST_CALLS)
            built = time.perf_counter()
            enqueue(out)
            queued = time.perf_counter()
            mx.synchronize()
            samples.setdefault(f"{name}build_seconds", []).append(built - start)
            samples.setdefault(f"{name}queue_seconds", []).append(queued - built)
    return {name: statistics.median(found) / HOST_CALLS for name, found in samples.items()}


def time_peer(
    name: str, case: Case, timed: bool, make_layer: Callable[[Workload], Layer]
) -> Figures:
    """A peer whose result is wrong is timed all the same, and the report says so."""
    workload = case._replace(cache="bfloat16").workload(copies=1)
    layer, q = make_layer(workload), workload.dense_q()
    error = workload.error_of_peer(layer(q, 0))
    return {f"{name}_error": error, f"{name}_seconds": time_layer(layer, q) if timed else 0}


def metal_kernel(case: Case, timed: bool) -> Figures:
    from .peers.vector_peer import vector_attention

    def make_layer(workload: Workload) -> Layer:
        return vector_attention(workload.dense_q(), workload.dense_caches(copies=0))

    return time_peer("metal", case, timed, make_layer)


def steel_kernel(case: Case, timed: bool) -> Figures:
    from .peers.steel_peer import steel_attention

    def make_layer(workload: Workload) -> Layer:
        return steel_attention(workload.dense_q(), workload.dense_caches(copies=0))

    return time_peer("metal", case, timed, make_layer)


def mlx_lm_8_bit(case: Case, timed: bool) -> Figures:
    from mlx_lm.models.base import quantized_scaled_dot_product_attention

    def make_layer(workload: Workload) -> Layer:
        # Twice the copies, since each is half the size.
        dense = workload.dense_caches(copies=0) * 2
        caches = [[mx.quantize(x, group_size=64, bits=8) for x in pair] for pair in dense]
        mx.eval(caches)
        # It scales its queries in place.
        return lambda q, call: quantized_scaled_dot_product_attention(
            mx.array(q), *caches[call % len(caches)], scale=case.head_dim**-0.5, mask=None
        )

    return time_peer("mlx_lm", case, timed, make_layer)


def torch_sdpa(case: Case, timed: bool) -> Figures:
    """With cuDNN on a GPU, and else as torch chooses."""
    from .peers import torch_peer

    backend = "CUDNN_ATTENTION" if ON_GPU else None
    return {"torch_seconds": torch_peer.attention(case, timed, backend)}


def flash_attention(case: Case, timed: bool) -> Figures:
    from .peers import torch_peer

    return {"flash_seconds": torch_peer.attention(case, timed, torch_peer.FLASH)}


def bandwidth(_: None, timed: bool) -> Figures:
    return measure_bandwidth()


def torch_bandwidth(_: None, timed: bool) -> Figures:
    from .peers import torch_peer

    return {"torch's copy": torch_peer.copy_bandwidth()}
