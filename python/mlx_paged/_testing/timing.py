"""How long lazy work takes."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable

import mlx.core as mx

# Takes an array and the number of the call, and returns an array of the same shape.
Layer = Callable[[mx.array, int], mx.array]

enqueue: Callable[[mx.array], None] = mx.async_eval

ROUNDS = 5
WARM_UP_ROUNDS = 2  # they compile and allocate
_ROUND_SECONDS = 0.008
_MOST_CALLS = 400


def on_gpu() -> bool:
    return mx.default_device().type == mx.gpu


def median_seconds(measure: Callable[[], float], rounds: int = ROUNDS) -> float:
    return statistics.median([measure() for _ in range(WARM_UP_ROUNDS + rounds)][WARM_UP_ROUNDS:])


def wall_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_call(function: Callable[[int], object], calls: int = 1) -> float:
    """Seconds per call of a function that waits for its own work."""
    return (
        median_seconds(lambda: wall_seconds(lambda: deque(map(function, range(calls)), 0))) / calls
    )


def chain(layer: Layer, x: mx.array, calls: int, first: int = 0) -> mx.array:
    for call in range(first, first + calls):
        x = layer(x, call)
    return x


def time_layer(layer: Layer, x: mx.array, calls: int = 0) -> float:
    """Seconds per call, where each waits for the one before, as a model's layers do.

    That includes MLX's cost to launch the work, but not Python's to build the graph.
    """
    calls = calls or calls_per_round(layer, x)
    rounds: deque[mx.array] = deque()
    for index in range(WARM_UP_ROUNDS + ROUNDS + on_gpu()):
        rounds.append(chain(layer, rounds[-1] if rounds else x, calls, index * calls))
    if on_gpu():
        return _pipelined_seconds(rounds) / calls
    return median_seconds(lambda: wall_seconds(lambda: mx.eval(rounds.popleft()))) / calls


def _pipelined_seconds(rounds: deque[mx.array]) -> float:
    """A GPU idles until MLX has encoded many launches, which would spoil a short round's time.

    So each round is queued before the last one ends, and what counts is the pace of their ends.
    """
    ends = []
    enqueue(rounds[0])
    while len(rounds) > 1:
        enqueue(rounds[1])
        mx.eval(rounds.popleft())
        ends.append(time.perf_counter())
    mx.eval(rounds[0])
    # Average two rounds at a time: noticing one round's end late makes the next look short.
    ends = ends[WARM_UP_ROUNDS - 1 :]
    return statistics.median((end - start) / 2 for start, end in zip(ends, ends[2:], strict=False))


def calls_per_round(layer: Layer, x: mx.array) -> int:
    def seconds(calls: int) -> float:
        out = chain(layer, x, calls)
        return wall_seconds(lambda: mx.eval(out))

    calls = 1
    while (best := min(seconds(calls), seconds(calls))) < _ROUND_SECONDS / 4:
        if (calls := 4 * calls) > _MOST_CALLS:
            return _MOST_CALLS
    return min(math.ceil(calls * _ROUND_SECONDS / best), _MOST_CALLS)
