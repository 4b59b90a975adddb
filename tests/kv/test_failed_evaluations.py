"""A step that MLX cannot evaluate costs its own sequences, and no others."""

import mlx.core as mx
import pytest
from cache_support import assert_holds, computed, feed, make_manager, matched, text

import mlx_paged as mp

FAILURE = "GatherMM"


def failing_rows(count):
    """On the CPU this product takes only float32, which MLX finds when it evaluates it."""
    a, b = mx.ones((count, 1, 8), mx.float16), mx.ones((1, 8, 8), mx.float16)
    indices = mx.zeros(count, mx.uint32)
    return mx.gather_mm(a, b, rhs_indices=indices, stream=mx.cpu).astype(mx.float32)


def run(manager, sequence, k, q):
    step = manager.append([sequence], len(k))
    for layer in range(len(manager.layers)):
        step.write(layer, k, k)
    return step.attend(0, q)


def fail(manager, sequence, count):
    with pytest.raises(RuntimeError, match=FAILURE):
        mx.eval(run(manager, sequence, failing_rows(count), mx.ones((count, 1, 8))))


NEXT_CALLS = {
    "append": lambda manager, kept: manager.append([kept.fork()]),
    "new sequence": lambda manager, kept: computed(manager, text(5, 2)).read(0),
    "read": lambda manager, kept: kept.read(0),
    "restore": lambda manager, kept: manager.restore(0, [(mx.ones((0, 1, 8)),) * 2] * 2).read(0),
    "shrink": lambda manager, kept: manager.shrink(),
}


@pytest.mark.parametrize("next_call", NEXT_CALLS)
@pytest.mark.parametrize(("kind", "count"), [("window", 1), ("window", 9), ("evicting", 1)])
def test_other_sequences_go_on(fast_backend, kind, count, next_call):
    manager = make_manager(kind)
    prefixes = mp.PrefixCache(manager)
    prefixes.insert(text(9, 1), computed(manager, text(9, 1)))
    kept = computed(manager, text(22))
    fail(manager, lost := kept.fork(), count)
    fork = lost.fork()
    mx.eval(NEXT_CALLS[next_call](manager, kept))
    for call in (lambda: manager.append([lost]), lambda: fork.read(0)):
        with pytest.raises(RuntimeError, match=f"The sequence is lost.*{FAILURE}"):
            call()
    assert_holds(manager, computed(manager, text(40), kept), text(40))
    assert matched(manager, prefixes, text(9, 1)) == 9
    kept.free()
    prefixes.close()
    manager.shrink()
    assert manager.reserved_bytes == 0


def test_a_failed_prompt_cannot_be_continued():
    manager = make_manager()
    fail(manager, sequence := manager.new_sequence(), 4)
    with pytest.raises(RuntimeError, match="The sequence is lost"):
        manager.append([sequence])


def test_failed_queries_and_a_failed_restore_lose_no_tokens():
    manager = make_manager()
    sequence, rows = manager.new_sequence(), mx.ones((3, 1, 8))
    with pytest.raises(RuntimeError, match=FAILURE):
        mx.eval(run(manager, sequence, rows, failing_rows(3)))
    with pytest.raises(RuntimeError, match=FAILURE):
        manager.restore(3, [(failing_rows(3), rows)])
    assert mx.array_equal(sequence.read(0)[0], rows)


def test_abandoned_writes_cannot_reach_the_next_owner_of_their_blocks():
    manager = make_manager("window")
    step, rows = manager.append([lost := manager.new_sequence()], 4), mx.ones((4, 1, 8))
    for layer, k in enumerate([rows, rows]):
        step.write(layer, k, k)
    step = manager.append([lost])
    step.write(0, failing_rows(1), rows[:1])
    late = mx.ones((1, 1, 8))
    for _ in range(200):  # so deep that MLX meets the failure first
        late = late + 1
    step.write(1, late, late)
    stale = step.attend(1, late)
    assert_holds(manager, heir := computed(manager, text(6)), text(6))
    mx.eval(stale)
    assert_holds(manager, heir, text(6))


def test_a_batch_that_goes_on_decoding_evaluates_nothing(monkeypatch):
    manager = make_manager()
    sequence = computed(manager, text(5))
    for name in ("eval", "async_eval"):
        monkeypatch.setattr(mx, name, None)
    feed(manager, [sequence], [text(6)])
    monkeypatch.undo()
    assert_holds(manager, sequence, text(6))
