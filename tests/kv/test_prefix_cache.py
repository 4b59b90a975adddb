"""The prefix cache in memory."""

import copy
import gc
import tracemalloc

import mlx.core as mx
import numpy as np
import pytest
from cache_support import (
    BLOCK_BYTES,
    FULL,
    KINDS,
    STATE_BYTES,
    assert_holds,
    computed,
    interrupted,
    keep,
    make_manager,
    matched,
    shared_length,
    text,
)
from support import memory_baseline

import mlx_paged as mp


def open_cache(kind="full", blocks=1000, **options):
    manager = make_manager(kind, max_bytes=blocks * BLOCK_BYTES)
    return manager, mp.PrefixCache(manager, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_matches_are_the_longest_that_can_go_on(kind):
    rng, (manager, prefixes) = np.random.default_rng(0), open_cache(kind, blocks=10**5)
    kept = {(): 0}

    def near_one_that_is_kept():
        tokens = list(kept)[rng.integers(len(kept))]
        tokens = tokens[: rng.integers(len(tokens) + 1)] if rng.random() < 0.5 else tokens
        return [*tokens, *rng.choice([-(2**63), -1, 2**63 - 1], rng.integers(9)).tolist()]

    for _ in range(80):
        tokens = near_one_that_is_kept()
        sequence = computed(manager, tokens, prefixes.match(tokens))
        prefixes.insert(tokens, sequence)
        kept[tuple(tokens)] = len(tokens) - sequence.max_trim
        tokens = near_one_that_is_kept()
        shared = {each: shared_length(each, tokens) for each in kept}
        longest = max(length for each, length in shared.items() if length >= kept[each])
        assert matched(manager, prefixes, tokens) == longest
    assert len(prefixes) == len(kept) - 1
    del sequence
    assert manager.usage.idle_bytes == prefixes.nbytes == manager.used_bytes
    while prefixes.evict():
        matched(manager, prefixes, near_one_that_is_kept())
    assert (len(prefixes), manager.used_bytes) == (0, 0)


def test_the_caller_keeps_its_sequence_and_its_tokens():
    (manager, prefixes), tokens = open_cache(), np.array(text(10))
    sequence = computed(manager, text(10))
    prefixes.insert(tokens, sequence)
    tokens[:] = 0
    sequence.trim(3)
    computed(manager, [*text(7), 1, 2], sequence)
    assert matched(manager, prefixes, text(10)) == 10
    assert len(prefixes.match(mx.array(text(6), mx.uint32))) == 6


def test_idle_prefixes_give_way_only_for_what_is_needed():
    manager, prefixes = open_cache(blocks=9)
    a, b, c = (text(12, seed) for seed in range(3))
    keep(manager, prefixes, a, b, c)
    prefixes.match(a)
    sequence = manager.new_sequence()
    assert manager.can_append([sequence], 36) and not manager.can_append([sequence], 37)
    with pytest.raises(mp.OutOfBlocksError) as refusal:
        manager.append([sequence], 37)
    assert (len(prefixes), refusal.value.needed_bytes) == (3, 10 * BLOCK_BYTES)
    computed(manager, text(12, 3), sequence)
    assert [matched(manager, prefixes, tokens) for tokens in (a, b, c)] == [12, 0, 12]


def test_a_block_shared_only_with_an_idle_prefix_needs_no_copy():
    manager, prefixes = open_cache("hybrid", blocks=3)
    keep(manager, prefixes, text(6))
    sequence = prefixes.match(text(6))
    assert manager.can_append([sequence], 2)
    assert_holds(manager, computed(manager, text(8), sequence), text(8))


def test_leaves_go_first_and_a_prefix_in_use_last():
    manager, prefixes = open_cache(blocks=8)
    system, other = text(8), text(8, 1)
    keep(manager, prefixes, other, system, system + text(8, 2), system + text(8, 3))
    running = prefixes.match(other)
    prefixes.match(system + text(8, 2))
    prefixes.match(system + text(8, 3))
    newcomer = computed(manager, text(16, 4))
    assert [matched(manager, prefixes, t) for t in (other, system + text(8, 3))] == [8, 8]
    assert len(running) + len(newcomer) == 24


@pytest.mark.parametrize("limit", [{"max_prefixes": 4}, {"blocks": 60}, {"max_bytes": 56 * 256}])
def test_a_long_chat_keeps_its_system_prompt_and_its_newest_turns(limit):
    manager, prefixes = open_cache("hybrid", **limit)
    chat = text(200)
    keep(manager, prefixes, *(chat[:length] for length in range(40, 201, 8)))
    assert len(prefixes) <= 10
    for length in (40, 192, 200):
        assert matched(manager, prefixes, [*chat[:length], -1]) == length


def test_a_long_system_prompt_outlives_the_checkpoints_within_it():
    manager, prefixes = open_cache("states only", max_prefixes=4)
    chat = text(14_000)
    keep(manager, prefixes, *(chat[:n] for n in (4096, 5000, 8192, 11_000, 12_288, 14_000)))
    assert matched(manager, prefixes, [*chat[:5000], -1]) == 5000


def test_a_half_written_step_is_refused():
    manager, prefixes = open_cache("window")
    manager.append([sequence := manager.new_sequence()]).write(0, *mx.zeros((2, 1, 1, 8)))
    with pytest.raises(ValueError, match="has not been written in every layer"):
        prefixes.insert([1], sequence)


def test_a_checkpoint_at_a_branch_outlives_the_others():
    manager, prefixes = open_cache("hybrid", max_prefixes=6)
    chat = text(100)
    keep(manager, prefixes, chat[:10], chat[:12], chat[:30], chat[:50], chat[:70])
    keep(manager, prefixes, [*chat[:12], -1], [*chat[:12], -2])
    assert [matched(manager, prefixes, chat[:n]) for n in (10, 12, 30, 70)] == [10, 12, 12, 70]


def test_limits():
    manager, prefixes = open_cache(max_prefixes=2)
    keep(manager, prefixes, text(5, 1), text(5), text(9))
    assert [matched(manager, prefixes, t) for t in (text(5, 1), text(5), text(9))] == [5, 5, 9]

    manager, prefixes = open_cache("hybrid", max_prefixes=1)
    keep(manager, prefixes, text(5), text(9))
    assert [matched(manager, prefixes, text(n)) for n in (5, 9)] == [0, 9]

    manager, prefixes = open_cache(max_bytes=4 * BLOCK_BYTES)
    a, b, c, too_long = text(8), text(8, 1), text(8, 2), text(17, 3)
    keep(manager, prefixes, a, b, c, too_long)
    assert [matched(manager, prefixes, t) for t in (a, b, c, too_long)] == [0, 8, 8, 0]

    manager, prefixes = open_cache(max_prefixes=0)
    keep(manager, prefixes, a)
    assert manager.used_bytes == 0


@pytest.mark.parametrize("kind", ["hybrid", "windows only"])
def test_suggested_checkpoints_find_a_common_part_by_the_third_prompt(kind):
    (manager, prefixes), hits = open_cache(kind, blocks=10**4), []
    for seed in (1, 2, 3):
        prompt = text(100) + text(20, seed)
        sequence = prefixes.match(prompt)
        hits.append(len(sequence))
        for length in [*prefixes.suggest_checkpoints(prompt, len(sequence)), len(prompt)]:
            prefixes.insert(prompt[:length], computed(manager, prompt[:length], sequence))
    assert hits == [0, 0, 100]
    assert prefixes.suggest_checkpoints(text(9000), 50) == [100, 4096, 8192, 8992]
    assert open_cache("full")[1].suggest_checkpoints(text(9000)) == []


def test_the_callers_arrays():
    manager, prefixes = open_cache(blocks=6)
    own = {"rows": mx.arange(64, dtype=mx.float32)}
    prefixes.insert(text(8), computed(manager, text(8)), arrays=own, arrays_max_trim=3)
    own["rows"][0] = -1
    assert manager.used_bytes == 3 * BLOCK_BYTES
    sequence, arrays, excess = prefixes.find(text(5))
    assert (len(sequence), arrays["rows"].tolist(), excess) == (5, list(range(64)), 3)
    assert prefixes.find(text(4))[1:] == ({}, 0)
    assert prefixes.suggest_checkpoints(text(4) + text(4, 1)) == [4]

    # These can go back to the first, which would otherwise be held twice.
    prefixes.insert(text(12), computed(manager, text(12), sequence), arrays=own, arrays_max_trim=9)
    assert (len(prefixes), manager.used_bytes) == (1, 4 * BLOCK_BYTES)
    prefixes.insert(text(12), sequence, arrays={"too large": mx.zeros(1000)})
    assert prefixes.find(text(12)).arrays.keys() == {"rows"}
    del sequence
    assert_holds(manager, computed(manager, text(24, 1)), text(24, 1))


def test_idle_states_keep_no_batch_alive():
    spec = mp.StateSpec((64, 1024), mx.float32)
    before, manager = memory_baseline(), mp.BlockManager([FULL], states=[spec])
    prefixes = mp.PrefixCache(manager)
    for seed in range(10):
        batch, sequence = mx.random.normal((16, *spec.shape)), computed(manager, text(9, seed))
        mx.eval(batch)
        sequence.states = [batch[3]]
        prefixes.insert(text(9, seed), sequence, arrays={"more": batch[4]})
    del batch, sequence
    mx.synchronize()
    assert manager.reserved_bytes > 20 * 64 * 1024 * 4
    assert mx.get_active_memory() - before == pytest.approx(manager.reserved_bytes, rel=0.05)


def lines_run_by(call):
    lines = []
    interrupted(call, lambda frame: lines.append(frame.f_lineno))
    return len(lines)


@pytest.mark.parametrize("kind", ["full", "window", "hybrid"])
def test_the_work_of_a_look_up_does_not_grow_with_the_prefixes(kind):
    manager = make_manager(kind, block_size=64)
    prefixes, system, lines = mp.PrefixCache(manager), text(2000), []
    start = computed(manager, system)
    for number in range(200):
        if number == 100:
            tracemalloc.start()
        manager.append([sequence := start.fork()], 2)
        prefixes.insert([*system, number, 0], sequence)
        if number in (9, 199):
            lines.append(lines_run_by(lambda: prefixes.match([*system, 5, 0, 1])))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert lines[1] == lines[0]
    assert held / 100 < len(system) * 8 / 4  # the shared tokens are stored once


def test_a_cache_that_is_dropped_or_closed_frees_its_prefixes():
    manager, prefixes = open_cache("hybrid", blocks=8)
    with mp.PrefixCache(manager) as other:
        keep(manager, other, text(8))
        keep(manager, prefixes, text(8, 1))
        assert other.nbytes == 2 * BLOCK_BYTES + STATE_BYTES == manager.used_bytes / 2
        computed(manager, text(28, 2))
        assert len(other) == len(prefixes) == 0
        keep(manager, other, text(8))
    other.close()
    keep(manager, prefixes, text(8, 1))
    gc.disable()
    try:
        del prefixes
        assert manager.used_bytes == 0
    finally:
        gc.enable()
    with pytest.raises(ValueError, match="is closed"):
        other.match([1])


def test_bad_calls_change_nothing():
    manager, prefixes = open_cache()
    keep(manager, prefixes, text(5))
    good, freed = computed(manager, [1, 2]), manager.new_sequence()
    freed.free()
    for tokens in ([1.0, 2.0], [[1, 2]], "ab", [True, False], [1, 2**63], [1, 2**64], None):
        with pytest.raises(ValueError, match="flat list of integers that fit in int64"):
            prefixes.insert(tokens, good)
    for call, error, message in [
        (lambda: prefixes.insert([1], good), ValueError, "all 2 of the sequence, but there are 1"),
        (lambda: prefixes.insert([], freed), ValueError, "has been freed"),
        (lambda: prefixes.insert([], make_manager().new_sequence()), ValueError, "not from this"),
        (lambda: prefixes.insert([1, 2], good, arrays=[1]), TypeError, "must be a dict"),
        (lambda: prefixes.insert([1, 2], good, arrays={"a": 1}), TypeError, "must be an mx.array"),
        (lambda: prefixes.insert([1, 2], good, arrays_max_trim=-1), ValueError, "at least 0"),
        (lambda: prefixes.suggest_checkpoints([1], -1), ValueError, "start must be"),
        (lambda: copy.copy(prefixes), TypeError, "cannot be copied"),
        (lambda: mp.PrefixCache(None), TypeError, "must be a BlockManager"),
        (lambda: mp.PrefixCache(manager, namespace=1), TypeError, "must be a str"),
        (lambda: mp.PrefixCache(manager, directory=""), ValueError, "must be a path"),
        (lambda: mp.PrefixCache(manager, directory=__file__), OSError, "py is not a folder"),
        (lambda: mp.PrefixCache(manager, max_prefixes=-1), ValueError, "max_prefixes"),
        (lambda: mp.PrefixCache(manager, max_disk_bytes="1GB"), ValueError, "max_disk_bytes"),
    ]:
        with pytest.raises(error, match=message):
            call()
    prefixes.insert([], manager.new_sequence())
    assert (len(prefixes), matched(manager, prefixes, text(5))) == (1, 5)


def test_a_large_full_cache_seldom_resizes_its_pools(monkeypatch, calls):
    def resizes(large_budget):
        monkeypatch.setattr("mlx_paged._kv.budget._LARGE_BUDGET", large_budget)
        states, rng = [mp.StateSpec((20 * STATE_BYTES,), mx.uint8)], np.random.default_rng(0)
        manager = make_manager(states=states, max_bytes=2000 * BLOCK_BYTES)
        prefixes = mp.PrefixCache(manager)
        for number in range(200):
            if number == 100:
                calls.clear()
            manager.append([sequence := manager.new_sequence()], length := rng.integers(4, 300))
            prefixes.insert([number] * length, sequence)
        assert manager.used_bytes > 0.85 * manager.max_bytes
        return calls["resize"]

    assert resizes(large_budget=0) < resizes(large_budget=2**30) / 4
