"""The block manager, without mlx-lm."""

import copy
import math
import pickle
import threading

import mlx.core as mx
import numpy as np
import pytest
from support import memory_baseline

import mlx_paged as mp
from mlx_paged._testing import reference
from mlx_paged._testing.problems import compare, to_numpy

SPEC = mp.LayerSpec(1, 8, dtype=mx.float32)
BLOCK_BYTES = 2 * 4 * 8 * 4


def windowed(window):
    return mp.LayerSpec(1, 8, dtype=mx.float32, window=window)


def make_manager(*layers, **options):
    return mp.BlockManager(layers or [SPEC], block_size=4, **options)


def as_rows(tokens, layer):
    return mx.broadcast_to(
        mx.array(tokens, mx.float32)[:, None, None] + layer / 4, (len(tokens), 1, 8)
    )


def append(manager, sequences, additions):
    """Each token is a number, and its keys and values say which, and in what layer."""
    step = manager.append(sequences, [len(tokens) for tokens in additions])
    tokens = [token for part in additions for token in part]
    for layer in range(len(manager.layers)):
        step.write(layer, -as_rows(tokens, layer), as_rows(tokens, layer))
    return step


def filled(manager, tokens):
    sequence = manager.new_sequence()
    append(manager, [sequence], [list(tokens)])
    return sequence


def assert_holds(manager, sequence, tokens):
    assert len(sequence) == len(tokens)
    for layer, spec in enumerate(manager.layers):
        k, v = sequence.read(layer)
        assert len(v) >= min(len(tokens), (spec.window or len(tokens) + 1) - 1)
        expected = [token + layer / 4 for token in tokens[len(tokens) - len(v) :]]
        assert v[:, 0, 7].tolist() == expected == (-k[:, 0, 0]).tolist()


@pytest.mark.parametrize("seed", range(6))
def test_random_operations(fast_backend, seed):
    rng = np.random.default_rng(seed)
    layers = [SPEC, windowed(5), SPEC, windowed(int(rng.integers(1, 14)))]
    manager = make_manager(*layers, max_bytes=90 * BLOCK_BYTES, trim_margin=seed % 3)
    live, numbers = {}, iter(range(1, 10**6))
    results, refusals = [], 0

    def grow():
        batch = [list(live)[i] for i in rng.permutation(len(live))[: rng.integers(1, 5)]]
        counts = [rng.integers(1, 12), *rng.choice([0, 1, 1, 1, 9], len(batch) - 1)]
        additions = [[next(numbers) for _ in range(count)] for count in counts]
        step = append(manager, batch, additions)
        for sequence, tokens in zip(batch, additions, strict=True):
            live[sequence] += tokens
        # With q = 0, attention is the mean of what a query sees. It is evaluated only at the end.
        layer = int(rng.integers(len(layers)))
        means = [
            np.mean(live[sequence][:end][-(layers[layer].window or end) :]) + layer / 4
            for sequence, count in zip(batch, counts, strict=True)
            for end in range(len(sequence) - count + 1, len(sequence) + 1)
        ]
        results.append((step.attend(layer, mx.zeros((len(means), 1, 8)))[:, 0, 0], means))

    def fork(sequence):
        live[sequence.fork()] = list(live[sequence])

    def trim(sequence):
        sequence.trim(int(rng.integers(sequence.max_trim + 1)))
        del live[sequence][len(sequence) :]

    def free(sequence):
        del live[sequence]
        if rng.random() < 0.5:
            sequence.free()

    def restore(sequence):
        contents = [sequence.read(layer) for layer in range(len(layers))]
        live[manager.restore(len(sequence), contents)] = list(live[sequence])

    actions = [lambda _: grow(), fork, trim, free, restore, lambda _: manager.shrink()]
    for turn in range(250):
        if not live or rng.random() < 0.04:
            live[manager.new_sequence()] = []
        action = rng.choice(actions, p=[0.55, 0.13, 0.1, 0.16, 0.03, 0.03])
        before = manager.used_bytes, manager.reserved_bytes
        try:
            action(list(live)[rng.integers(len(live))])
        except mp.OutOfBlocksError:
            refusals += 1
            assert (manager.used_bytes, manager.reserved_bytes) == before
        assert manager.used_bytes <= manager.reserved_bytes <= manager.max_bytes
        assert [len(sequence) for sequence in live] == [len(tokens) for tokens in live.values()]
        if turn % 10 == 9:
            for item in live.items():
                assert_holds(manager, *item)
            item = None

    assert refusals > 0
    for out, means in reversed(results):
        np.testing.assert_allclose(np.array(out), means, rtol=1e-5)
    live.clear()
    assert manager.used_bytes == 0
    manager.shrink()
    assert manager.reserved_bytes == 0


def test_forks_share_until_they_write(fast_backend, calls):
    manager = make_manager()
    first = filled(manager, range(10))
    second, third = first.fork(), first.fork()
    assert manager.used_bytes == 3 * BLOCK_BYTES
    append(manager, [first, second, third], [[10], [20], [30]])
    # The last to write keeps the block.
    assert (manager.used_bytes, calls["copy_blocks"]) == (5 * BLOCK_BYTES, 1)
    for sequence, last in ((first, 10), (second, 20), (third, 30)):
        assert_holds(manager, sequence, [*range(10), last])


def test_window_frees_blocks(fast_backend):
    manager = make_manager(windowed(8), max_bytes=3 * BLOCK_BYTES)
    sequence = manager.new_sequence()
    for token in range(100):
        append(manager, [sequence], [[token]])
    assert_holds(manager, sequence, list(range(100)))
    with pytest.raises(ValueError, match=r"at most 1, but is 9.*window has freed"):
        sequence.trim(9)
    assert len(sequence) == 100


def test_trim_margin():
    manager = make_manager(windowed(3), trim_margin=7)
    sequence = manager.new_sequence()
    for token in range(40):
        append(manager, [sequence], [[token]])
        assert sequence.max_trim >= min(len(sequence), 7)


def test_budget_can_be_used_to_the_last_block(fast_backend):
    manager = make_manager(SPEC, windowed(4), max_bytes=20 * BLOCK_BYTES)
    sequence = filled(manager, range(40))
    # The window's pool has to give its blocks to the other.
    for token in range(40, 72):
        append(manager, [sequence], [[token]])
    with pytest.raises(mp.OutOfBlocksError, match="5,376 bytes, but max_bytes is 5,120"):
        manager.append([sequence])
    assert_holds(manager, sequence, list(range(72)))


def test_pools_grow_seldom_and_shrink_when_idle(calls):
    manager = make_manager()
    sequence = manager.new_sequence()
    for _ in range(200):
        manager.append([sequence], 100)
    # By 256 tokens up to 3,072, and from there by a twelfth.
    assert calls["resize"] <= 3072 / 256 + math.log(20_000 / 3072, 13 / 12)
    assert manager.reserved_bytes <= 1.1 * manager.used_bytes
    peak = manager.used_bytes
    survivor = filled(manager, range(9))
    del sequence
    active = mx.get_active_memory()
    append(manager, [survivor], [[9]])
    mx.synchronize()
    assert active - mx.get_active_memory() > 0.9 * peak
    assert manager.reserved_bytes < peak / 50
    assert manager.peak_used_bytes == peak + 3 * BLOCK_BYTES
    assert_holds(manager, survivor, list(range(10)))


def test_default_budget_is_a_share_of_the_device(monkeypatch):
    monkeypatch.setattr(mx, "device_info", lambda _: {"max_recommended_working_set_size": 1000})
    monkeypatch.setattr(mx, "get_active_memory", lambda: 200)
    assert make_manager().max_bytes == 600


def test_any_thread_may_free():
    manager = make_manager()
    sequences = [filled(manager, range(9))]
    thread = threading.Thread(target=sequences.clear)
    thread.start()
    thread.join()
    assert manager.used_bytes == 0


@pytest.mark.parametrize("counts", [[1] * 6, [2, 0, 1, 3, 1, 1]])
def test_long_shared_prefixes_are_read_once(fast_backend, calls, counts):
    manager = mp.BlockManager([mp.LayerSpec(2, 16, dtype=mx.float32)])
    mx.random.seed(0)

    def grow(sequences, counts):
        step = manager.append(sequences, counts)
        step.write(0, *mx.random.normal((2, sum(counts), 2, 16)))
        return step

    first, loner, second = (manager.new_sequence() for _ in range(3))
    grow([first, loner, second], [600, 5, 1030])
    batch = [first, first.fork(), first.fork(), loner, second, second.fork()]
    batch[1].trim(70)
    q, sinks = mx.random.normal((sum(counts), 4, 16)), mx.random.normal((4,))
    out = grow(batch, counts).attend(0, q, sinks=sinks)
    assert (calls["attend_shared_prefix"], calls["attend"]) == (1, 0)

    ends = np.cumsum(counts)
    for sequence, begin, end in zip(batch, ends - counts, ends.tolist(), strict=True):
        if begin < end:
            k, v = (to_numpy(rows).swapaxes(0, 1)[None] for rows in sequence.read(0))
            expected, _ = reference.attention(
                to_numpy(q)[begin:end],
                k,
                v,
                None,
                np.array([len(sequence)]),
                cu_seqlens_q=np.array([0, end - begin]),
                sinks=to_numpy(sinks),
            )
            compare(out[int(begin) : end], expected)


def test_bad_calls_change_nothing():
    manager = make_manager()
    good, freed = filled(manager, range(5)), manager.new_sequence()
    freed.free()
    freed.free()
    rows = as_rows([1], 0)
    for call, error, message in [
        (lambda: manager.append([good, good]), ValueError, "comes twice"),
        (lambda: manager.append([good, freed]), ValueError, "has been freed"),
        (
            lambda: manager.append([good, make_manager().new_sequence()]),
            ValueError,
            r"\[1\] is not",
        ),
        (lambda: manager.append(good), TypeError, "must be a list"),
        (lambda: manager.append([good], [1, 2]), ValueError, "one entry for each"),
        (lambda: manager.append([good], -1), ValueError, "at least 0, but is -1"),
        (lambda: manager.append([good], 1.5), ValueError, "must be an int"),
        (lambda: manager.append([]), ValueError, "at least one new token"),
        (lambda: manager.append([good], 2**60), mp.OutOfBlocksError, "max_bytes"),
        (lambda: manager.restore(2, [(rows, rows)]), ValueError, "last 2 to 2 tokens"),
        (lambda: manager.restore(1, [(rows, rows[..., :4])]), ValueError, r"\[tokens, 1, 8\]"),
        (lambda: manager.restore(1, []), ValueError, "must have 1 entries"),
        (lambda: good.trim(6), ValueError, "at most 5, but is 6"),
        (lambda: good.read(1), ValueError, "layer must be 0 to 0"),
        (lambda: copy.copy(good), TypeError, "Use fork"),
        (lambda: mx.compile(lambda _: manager.append([good]))(rows), RuntimeError, "mx.compile"),
        (lambda: make_manager(windowed(0)), ValueError, r"layers\[0\].window"),
        (lambda: make_manager((1, 8)), TypeError, "must be a LayerSpec"),
        (lambda: make_manager(max_bytes=0), ValueError, "max_bytes"),
    ]:
        with pytest.raises(error, match=message):
            call()
        assert_holds(manager, good, list(range(5)))
        assert manager.used_bytes == 2 * BLOCK_BYTES


def test_a_step_ends_with_the_next():
    manager = make_manager()
    sequence, rows = manager.new_sequence(), as_rows([1], 0)
    step = manager.append([sequence])
    with pytest.raises(ValueError, match="layer must be 0 to 0, but is 3"):
        step.write(3, rows, rows)
    manager.append([sequence])
    with pytest.raises(RuntimeError, match="has ended"):
        step.write(0, rows, rows)


def test_a_step_describes_its_batch(fast_backend):
    manager = make_manager(SPEC, windowed(3))
    first, second, third = filled(manager, range(10)), filled(manager, [7]), manager.new_sequence()
    step = append(manager, [first, second, third], [[10, 11, 12], [], [20]])
    assert (step.positions.tolist(), step.cu_seqlens_q.tolist()) == ([10, 11, 12, 0], [0, 3, 3, 4])
    assert step.positions.dtype == step.cu_seqlens_q.dtype == mx.int32
    for layer, lengths in enumerate([[13, 1, 1], [5, 1, 1]]):
        tables = step.block_tables(layer).tolist()
        assert step.context_lens(layer).tolist() == lengths
        places = [(0, at) for at in range(lengths[0] - 3, lengths[0])] + [(2, 0)]
        slots = [tables[row][at // 4] * 4 + at % 4 for row, at in places]
        assert step.slot_mapping(layer).tolist() == slots


def test_attend_refuses_what_would_be_wrong():
    manager = make_manager()
    filled(manager, range(4)).free()
    step, rows = manager.append([manager.new_sequence()], 4), as_rows(list(range(4)), 0)
    with pytest.raises(ValueError, match=r"has not been written .* Call write first"):
        step.attend(0, rows)
    step.write(0, rows, rows)
    for q in (rows[:3], mx.zeros((5, 1, 8))):
        with pytest.raises(ValueError, match="a row for each of the step's 4 tokens"):
            step.attend(0, q)
    with pytest.raises(ValueError, match="in a step of one token each"):
        step.write_decode(0, rows[:1, None], rows[:1, None])


@pytest.mark.parametrize("length", [5, 600], ids=["fused", "with a shared prefix"])
def test_decoding_in_mlxs_layout(fast_backend, length):
    manager = make_manager(SPEC, SPEC)
    batch = [first := filled(manager, [2] * length), first.fork()]
    step, q = manager.append(batch), mx.zeros((2, 1, 1, 8))
    with pytest.raises(ValueError, match=r"but have \(\(2, 1, 1, 8\), \(1, 1, 1, 8\)\)"):
        step.write_decode(0, q, q[:1])
    for layer in range(2):
        step.write_decode(layer, -as_rows([4, 8], layer)[:, None], as_rows([4, 8], layer)[:, None])
    outs = step.attend_decode(0, q, window=2)[:, 0], step.attend(1, q[:, 0], window=2)
    assert [out[:, 0, 0].tolist() for out in outs] == [[3, 5], [3.25, 5.25]]
    assert_holds(manager, batch[1], [2] * length + [8])


@pytest.mark.parametrize("integer", [np.uint8, np.uint32, np.int64])
def test_numpy_integers_work_as_ints_do(integer):
    spec = mp.LayerSpec(integer(1), integer(8), dtype=mx.float32, window=integer(50))
    options = {"block_size": integer(4), "trim_margin": integer(0)}
    managers = mp.BlockManager([spec], **options), make_manager(windowed(50))
    sequences = [manager.new_sequence() for manager in managers]
    for manager, sequence in zip(managers, sequences, strict=True):
        for start in range(0, 300, 30):
            append(manager, [sequence], [list(range(start, start + 30))])
        assert_holds(manager, sequence, list(range(300)))
    assert managers[0].used_bytes == managers[1].used_bytes


def test_questions_change_nothing():
    manager = make_manager(max_bytes=4 * BLOCK_BYTES)
    sequence = filled(manager, range(5))
    step, rows = manager.append([sequence]), as_rows([5], 0)
    assert manager.can_append([sequence], 10) and not manager.can_append([sequence], 11)
    with pytest.raises(mp.OutOfBlocksError) as refusal:
        manager.check_append([sequence], 11)
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.needed_bytes, error.max_bytes) == (5 * BLOCK_BYTES, 4 * BLOCK_BYTES)
    assert manager.max_growth(6, 16, 10) == 3 * BLOCK_BYTES  # with a copy of the last block
    assert (manager.usage, sequence.layer_bytes(0)) == ((2, 0, 0), 2 * BLOCK_BYTES)
    step.write(0, -rows, rows)
    assert_holds(manager, sequence, list(range(6)))


def test_a_preallocated_pool_is_never_resized(calls):
    before = memory_baseline()
    manager = make_manager(max_bytes=1000 * BLOCK_BYTES, preallocate=True)
    assert mx.get_active_memory() - before >= manager.reserved_bytes == manager.max_bytes
    for length in (1, 4000, 1):
        assert_holds(manager, filled(manager, range(length)), list(range(length)))
    assert (calls["resize"], manager.reserved_bytes) == (0, manager.max_bytes)


def test_preallocated_pools_still_give_every_block():
    manager = make_manager(SPEC, windowed(400), max_bytes=100 * BLOCK_BYTES, preallocate=True)
    assert manager.reserved_bytes >= 98 * BLOCK_BYTES
    assert_holds(manager, filled(manager, range(200)), list(range(200)))


def test_min_growth():
    manager = mp.BlockManager([mp.LayerSpec(1, 8, dtype=mx.float32)], min_growth=1000)
    manager.append([manager.new_sequence()], 16)
    assert manager.reserved_bytes == (1 + 63) * 16 * 64


def test_max_growth_under_eviction():
    layer = mp.LayerSpec(1, 8, dtype=mx.float32)
    manager = mp.BlockManager([layer], eviction=mp.Eviction(64, queries=0))
    sequence = manager.new_sequence()
    for _ in range(20):
        manager.append([sequence], 21).write(0, *mx.zeros((2, 21, 1, 8)))
    assert manager.peak_used_bytes == manager.max_growth(0, 420, 21) == 6 * 16 * 64
