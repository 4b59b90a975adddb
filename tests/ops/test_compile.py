"""The operations under mx.compile and on other streams."""

import mlx.core as mx
import pytest
from support import same_bits

import mlx_paged as mp
from mlx_paged._testing.problems import random_problem

pytestmark = pytest.mark.usefixtures("backend")


def test_a_compiled_step_equals_the_plain_one():
    def step(q, k_cache, v_cache, tables, lengths):
        slots = tables[:, 0] * 16
        caches = mp.reshape_and_cache(q[:, :2], q[:, 2:], k_cache, v_cache, slots)
        return mp.paged_attention(q, *caches, tables, lengths, softcap=9.0), *caches

    compiled = mx.compile(step)
    for seed in range(2):
        arrays = random_problem([5, 200], seed=seed).arrays
        assert all(map(same_bits, compiled(*arrays), step(*arrays)))


def test_two_writes_to_one_cache_stay_apart():
    @mx.compile
    def write_both(rows):
        cache = mx.zeros((1, 1, 4, 8))
        return [mp.reshape_and_cache(rows, rows, cache, cache, mx.array([s]))[0] for s in (0, 1)]

    for value in (1.0, 2.0):
        first, second = write_both(mx.full((1, 1, 8), value))
        assert first[0, 0, :, 0].tolist() == [value, 0, 0, 0]
        assert second[0, 0, :, 0].tolist() == [0, value, 0, 0]


@pytest.mark.parametrize("planned", [False, True])
def test_shapeless(planned):
    def attend(q, k_cache, v_cache, tables, lengths, offsets):
        batch = (tables, lengths)
        plan = mp.plan_attention(q, k_cache, *batch, cu_seqlens_q=offsets) if planned else None
        return mp.paged_attention(q, k_cache, v_cache, *batch, cu_seqlens_q=offsets, plan=plan)

    compiled = mx.compile(attend, shapeless=True)
    for lengths, queries in [([5, 300], [1, 2]), ([40, 9], [30, 1]), ([70, 1, 33], [2, 1, 9])]:
        problem = random_problem(lengths, queries)
        problem.compare(compiled(*problem.arrays, problem.options["cu_seqlens_q"]))


def replay_cases():
    cache, rows, ids = mx.zeros((3, 2, 16, 64)), mx.zeros((2, 2, 64)), mx.array([0, 1])
    bytes_, scales, tables = cache.astype(mx.int8), mx.ones((3, 2, 16)), mx.array([[0], [1]])
    paddle = [mx.zeros((1, 2, 4, 8)), mx.zeros((1, 2, 4, 8)), mx.zeros((2, 1, 2, 4, 8), mx.uint8)]

    def scaled(q, k_cache, v_cache, tables, lengths, scales, sinks):
        options = {"k_scale": scales, "v_scale": scales, "sinks": sinks}
        return mp.paged_attention(q, k_cache, v_cache, tables, lengths, **options)

    def step(*arrays):
        return mp.masked_multihead_attention(*arrays[:-1], rope_dims=4, rope_freqs=arrays[-1])

    return [
        (scaled, [rows, bytes_, bytes_, tables, ids, scales, mx.zeros(2)]),
        (step, [rows, rows, rows, cache, cache, tables, ids, mx.ones(2)]),
        (mp.quantize_and_cache, [rows, rows, bytes_, bytes_, scales, scales, ids]),
        (lambda src, dst: mp.copy_blocks([cache], src, dst), [ids * 0, ids + 1]),
        (mp.merge_attention_states, [mx.zeros((2, 3, 4, 8)), mx.zeros((2, 3, 4))]),
        (mp.write_int8_cache_kv, paddle),
    ]


@pytest.mark.parametrize("case", range(6))
def test_a_shapeless_replay_checks_its_shapes(case):
    operation, arrays = replay_cases()[case]
    compiled = mx.compile(lambda *arrays: operation(*arrays), shapeless=True)
    mx.eval(compiled(*map(mx.array, arrays)))
    for index, array in enumerate(arrays):
        changed = [*arrays[:index], mx.concatenate([array, array]), *arrays[index + 1 :]]
        with pytest.raises(ValueError, match=r"must|does not fit"):
            compiled(*map(mx.array, changed))


def test_a_plan_as_an_argument():
    problem = random_problem([5, 600])
    q, k_cache, _, *batch = problem.arrays
    plan = mp.plan_attention(q, k_cache, *batch)
    mx.eval(plan)
    compiled = mx.compile(lambda plan, *arrays: mp.paged_attention(*arrays, plan=plan))
    problem.compare(compiled(plan, *problem.arrays))


def test_streams_and_devices():
    problem = random_problem([5, 200])
    device = mx.default_device()
    for stream in (device, device.type, mx.new_stream(device), mx.cpu):
        problem.compare(mp.paged_attention(*problem.arrays, stream=stream))
