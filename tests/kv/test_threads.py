"""Steps may move between threads, even after one has left work that no other can evaluate."""

import concurrent.futures

import mlx.core as mx
import pytest
from cache_support import assert_holds, computed, feed, make_manager, matched, text

import mlx_paged as mp


def on_a_thread(call):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def evaluated(manager, sequence):
    mx.eval([manager.pending_writes(layer) for layer in range(len(manager.layers))])
    return sequence


@pytest.mark.parametrize("kind", ["full", "window", "evicting"])
def test_an_unevaluated_step_costs_only_its_own_sequences(kind):
    manager = make_manager(kind)
    prefixes = mp.PrefixCache(manager)

    def first_thread():
        kept = evaluated(manager, computed(manager, text(22)))
        prefixes.insert(text(9, 1), computed(manager, text(9, 1)))
        lost = computed(manager, text(25), kept.fork())
        lost.read(0)
        return kept, lost, lost.fork()

    kept, *lost = on_a_thread(first_thread)
    assert_holds(manager, computed(manager, text(40), kept), text(40))
    assert matched(manager, prefixes, text(9, 1)) == 9
    for sequence in lost:
        with pytest.raises(RuntimeError, match="another thread left its last step unevaluated"):
            manager.append([sequence])
    del kept
    prefixes.close()
    assert manager.used_bytes == 0


def test_a_sequence_evicts_with_the_queries_of_other_threads():
    manager = make_manager("evicting")
    sequence = manager.new_sequence()

    def decode():
        step, rows = manager.append([sequence]), mx.ones((1, 1, 1, 8))
        for layer in range(2):
            step.write_decode(layer, rows, rows)
            assert mx.allclose(step.attend_decode(layer, rows), rows)

    for _ in range(30):
        on_a_thread(decode)
    assert sequence.evicted


def test_evaluated_steps_move_between_threads():
    manager = make_manager("window")
    sequence = manager.new_sequence()
    for length in range(1, 12):
        on_a_thread(lambda n=length: evaluated(manager, feed(manager, [sequence], [text(n)])))
    assert_holds(manager, sequence, text(11))
