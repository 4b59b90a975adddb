"""Recurrent states in the block manager's budget."""

import mlx.core as mx
import numpy as np
import pytest
from cache_support import (
    BLOCK_BYTES,
    FULL,
    STATE,
    STATE_BYTES,
    assert_holds,
    computed,
    feed,
    make_manager,
    states_of,
    text,
)

import mlx_paged as mp


def test_forks_share_states_until_they_grow():
    manager, tokens = make_manager("hybrid"), text(8)
    first = manager.new_sequence()
    assert_holds(manager, first, [])
    assert manager.used_bytes == 0
    second, third = computed(manager, tokens, first).fork(), first.fork()
    assert manager.used_bytes == 2 * BLOCK_BYTES + STATE_BYTES
    manager.append([second, third], [1, 0])
    assert manager.used_bytes == 3 * BLOCK_BYTES + 2 * STATE_BYTES
    assert mx.array_equal(second.states[0], first.states[0])
    second.trim(0)
    second.free()
    feed(manager, [first, third], [[*tokens, 1], [*tokens, 2]])
    assert manager.used_bytes == 4 * BLOCK_BYTES + 2 * STATE_BYTES
    assert_holds(manager, first, [*tokens, 1])
    assert_holds(manager, third, [*tokens, 2])
    pools = sum(pool.nbytes for pool in manager._ledger.groups[0].pools.values())
    assert manager.reserved_bytes == pools + 2 * STATE_BYTES


def test_append_reserves_what_assigning_needs():
    manager = make_manager("hybrid", max_bytes=2 * BLOCK_BYTES + 2 * STATE_BYTES)
    first = computed(manager, text(2))
    second, third = first.fork(), first.fork()
    assert manager.can_append([second]) and not manager.can_append([second, third])
    feed(manager, [second], [text(3)])
    assert manager.used_bytes == manager.reserved_bytes == manager.max_bytes
    with pytest.raises(mp.OutOfBlocksError) as refusal:
        third.states = states_of(manager, [1])
    assert refusal.value.needed_bytes == refusal.value.max_bytes + STATE_BYTES
    assert_holds(manager, third, text(2))
    del first.states
    third.states = states_of(manager, [1])
    assert not first.states[0].any()


def test_free_blocks_make_room_for_states():
    manager = make_manager("hybrid", max_bytes=12 * BLOCK_BYTES)
    computed(manager, text(44)).free()
    first = computed(manager, text(4))
    forks = [first.fork() for _ in range(10)]
    for number, fork in enumerate(forks):
        fork.states = states_of(manager, [number])
        assert manager.reserved_bytes <= manager.max_bytes
    assert manager.used_bytes == manager.max_bytes
    assert_holds(manager, first, text(4))


def test_assigning_to_an_element_changes_no_sequence():
    manager = make_manager("states only")
    sequence, (given,) = computed(manager, [1]), states_of(manager, [1])
    sequence.states = [given]
    given[0] = -1
    sequence.states[0][1] = -1
    assert_holds(manager, sequence, [1])


def test_restore_takes_states():
    manager = make_manager("hybrid")
    first = computed(manager, text(5))
    assert_holds(manager, manager.restore(5, [first.read(0)], states=first.states), text(5))
    blank = manager.restore(5, [first.read(0)])
    assert not blank.states[0].any()
    assert manager.used_bytes == 2 * (2 * BLOCK_BYTES + STATE_BYTES)


def test_bad_states_change_nothing():
    manager = make_manager("hybrid")
    sequence, zeros = computed(manager, text(5)), mx.zeros(STATE.shape)
    assert sequence.max_trim == 0
    for states, error, message in [
        (zeros, TypeError, "must be a tuple of arrays"),
        ((), ValueError, "must have 1 arrays"),
        ((np.zeros(STATE.shape),), TypeError, r"states\[0\] must be an mx.array"),
        ((zeros[None],), ValueError, r"must be \[2, 32\] in .*float32, but is \[1, 2, 32\]"),
        ((zeros.astype(mx.float16),), ValueError, "but is .*float16"),
    ]:
        with pytest.raises(error, match=message):
            sequence.states = states
    for call, error, message in [
        (lambda: sequence.trim(1), ValueError, "recurrent states cannot go back"),
        (lambda: mp.StateSpec(4, mx.float32), TypeError, "a shape and a type"),
        (lambda: mp.StateSpec((4,), "float32"), TypeError, "a shape and a type"),
        (lambda: mp.StateSpec((-1,), mx.float32), ValueError, "each of shape"),
        (lambda: mp.BlockManager([FULL], states=STATE), TypeError, "must be a list"),
        (lambda: mp.BlockManager([FULL], states=[zeros]), TypeError, "must be a StateSpec"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_holds(manager, sequence, text(5))
