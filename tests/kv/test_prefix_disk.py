"""Prefixes outlive the process, and whatever happens to their files at most shortens a match."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
import threading
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from cache_support import (
    BLOCK_BYTES,
    FULL,
    KINDS,
    WINDOW,
    assert_holds,
    computed,
    interrupted,
    keep,
    make_manager,
    matched,
    nth_line,
    shared_length,
    text,
)
from disk_support import disk_bytes, paused_writes
from support import same_bits

import mlx_paged as mp
from benchmarks.kv import kills
from mlx_paged._kv.disk import chunk_file, layout, pacing, saving


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Closes the last cache, and opens the test's directory with a new manager."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(layout, "_MAX_RECORD_TOKENS", 16)
    opened = []

    def restart(kind="full", manager=None, **options):
        if opened:
            opened.pop().close()
        manager = manager or make_manager(kind)
        opened.append(mp.PrefixCache(manager, directory=tmp_path, **options))
        return manager, opened[0]

    yield restart
    opened.pop().close()


def files(directory):
    return sorted(directory.rglob("*.safetensors"))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "evicting"])
def test_matches_after_a_restart(restart, kind):
    rng, kept = np.random.default_rng(0), [[]]

    def near_one_that_is_kept():
        tokens = kept[rng.integers(len(kept))]
        tokens = tokens[: rng.integers(len(tokens) + 1)] if rng.random() < 0.5 else tokens
        return [*tokens, *rng.integers(-1, 2, size=rng.integers(40)).tolist()]

    for _ in range(8):
        manager, prefixes = restart(manager=make_manager(kind, block_size=rng.choice([1, 4, 7])))
        for _ in range(5):
            tokens = near_one_that_is_kept()
            shared = [(shared_length(each, tokens), len(each)) for each in kept]
            exact = max(length for length, whole in shared if length == whole)
            most = exact if manager.states else max(shared)[0]
            assert (most if kind == "full" else exact) <= matched(manager, prefixes, tokens) <= most
            kept.append(near_one_that_is_kept())
            keep(manager, prefixes, kept[-1])
    prefixes.close()
    assert manager.used_bytes == 0


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8", "fp8"])
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
def test_the_same_bits_come_back(fast_backend, restart, monkeypatch, dtype, kv_cache_dtype):
    monkeypatch.setattr(saving, "MAX_RECORD_BYTES", 100)
    layers = [mp.LayerSpec(3, 16, dtype=dtype, v_head_dim=8, window=n) for n in (None, 9, None)]
    specs = [mp.StateSpec((5, 21), dtype), mp.StateSpec((), mx.int64), mp.StateSpec((0,), dtype)]
    rng = np.random.default_rng(0)

    def any_bits(shape, dtype):
        """NaNs with payloads among them."""
        count = int(np.prod(shape)) * dtype.size
        return mx.array(rng.integers(256, size=count, dtype=np.uint8)).view(dtype).reshape(shape)

    def start():
        return restart(manager=mp.BlockManager(layers, kv_cache_dtype=kv_cache_dtype, states=specs))

    def stored(sequence):
        spans = enumerate([range(45), range(37, 45)])
        return [sequence._ledger.read_stored(sequence._key, *span).tobytes() for span in spans]

    manager, prefixes = start()
    step = manager.append([first := manager.new_sequence()], 45)
    for layer in range(3):
        step.write(layer, any_bits((45, 3, 16), dtype), any_bits((45, 3, 8), dtype))
    first.states = [any_bits(spec.shape, spec.dtype) for spec in specs]
    own = {"flags": mx.array([True, False]), "": any_bits((7, 40), mx.bfloat16).T}
    prefixes.insert(text(45), first, arrays=own)

    second, arrays, _ = start()[1].find(text(50))
    assert stored(second) == stored(first) and arrays.keys() == own.keys()
    for layer in range(3):
        assert all(map(same_bits, second.read(layer), first.read(layer)))
    assert all(map(same_bits, [*second.states, *arrays.values()], [*first.states, *own.values()]))


def test_a_window_and_the_callers_arrays_can_go_back(restart):
    manager, prefixes = restart(manager=make_manager("window", trim_margin=8))
    keep(manager, prefixes, text(100))
    manager, prefixes = restart("window")
    assert [matched(manager, prefixes, text(n)) for n in (80, 92, 99)] == [0, 92, 99]

    manager, prefixes = restart(manager=mp.BlockManager([]))
    manager.append([sequence := manager.new_sequence()], 50)
    prefixes.insert(text(50), sequence, arrays={"own": mx.arange(50)}, arrays_max_trim=20)
    _, prefixes = restart(manager=manager)
    assert len(prefixes.match(text(29))) == 0
    for length in (40, 30, 50):
        sequence, arrays, excess = prefixes.find(text(length))
        assert (len(sequence), len(arrays["own"]), excess) == (length, 50, 50 - length)


def test_another_namespace_or_other_layers_match_nothing(restart):
    keep(*restart(namespace="a"), text(20))
    for manager, namespace in [
        (make_manager(), "b"),
        (make_manager(kv_cache_dtype="int8"), "a"),
        (make_manager(layers=[FULL, FULL]), "a"),
        (make_manager(layers=[WINDOW]), "a"),
        (make_manager(layers=[mp.LayerSpec(1, 8, dtype=mx.float16)]), "a"),
        (make_manager("hybrid"), "a"),
    ]:
        assert len(restart(manager=manager, namespace=namespace)[1].match(text(20))) == 0
    assert matched(*restart(namespace="a"), text(20)) == 20


def test_a_shared_prefix_is_written_once_and_loaded_once(restart, tmp_path):
    manager, prefixes = restart("hybrid")
    system = text(400)
    keep(manager, prefixes, system + text(4, 1))
    prefixes.flush()
    first = {path: path.stat().st_ino for path in files(tmp_path)}, disk_bytes(tmp_path)
    keep(manager, prefixes, system + text(4, 2), system[:390])
    manager, prefixes = restart("hybrid")
    assert all(path.stat().st_ino == number for path, number in first[0].items())
    assert disk_bytes(tmp_path) < 1.15 * first[1]
    assert prefixes.suggest_checkpoints(system + text(4, 3)) == [396, 400]
    for tokens in (system + text(4, 1), system + text(4, 2), system[:390]):
        assert matched(manager, prefixes, tokens) == len(tokens)
    assert manager.usage.blocks == 100 + 3  # each has a last block of its own


def test_the_least_recently_used_files_go_first(restart, tmp_path):
    a, b, c = (text(100, seed) for seed in range(3))
    keep(*restart(), a)
    restart()
    limit = int(2.5 * disk_bytes(tmp_path))
    manager, prefixes = restart(max_disk_bytes=limit)
    keep(manager, prefixes, b)
    prefixes.match(a)
    prefixes.match(b)  # from memory
    keep(manager, prefixes, c)
    manager, prefixes = restart(max_disk_bytes=limit)
    assert disk_bytes(tmp_path) <= limit
    assert 16 <= matched(manager, prefixes, a) < 64
    assert [matched(manager, prefixes, tokens) for tokens in (b, c)] == [100, 100]

    keep(manager, prefixes, text(1000, 3))
    assert 100 < matched(*restart(max_disk_bytes=limit), text(1000, 3)) < 250


def test_a_long_chat_keeps_its_system_prompt_on_disk(restart):
    chat = text(60)
    manager, prefixes = restart("states only", max_disk_bytes=12_000)
    for length in range(20, 61, 4):
        keep(manager, prefixes, chat[:length])
        prefixes.flush()
    manager, prefixes = restart("states only")
    assert [matched(manager, prefixes, chat[:n]) for n in (20, 24, 60)] == [20, 20, 60]


def test_a_chat_that_goes_on_after_restarts_keeps_its_system_prompt(restart):
    chat = text(60)
    for length in range(20, 61, 4):
        keep(*restart("states only", max_disk_bytes=12_000), chat[:length])
    manager, prefixes = restart("states only")
    assert [matched(manager, prefixes, chat[:n]) for n in (20, 24, 60)] == [20, 20, 60]


def test_a_checkpoint_beyond_the_budget_pushes_nothing_out(restart, caplog):
    keep(*restart("hybrid", max_disk_bytes=20_000), text(50), text(500, 1))
    assert matched(*restart("hybrid"), text(50)) == 50
    assert "exceed the budget" in caplog.text


def test_a_look_up_reads_few_files_however_long_the_chat(restart, monkeypatch):
    (manager, prefixes), chat = restart("hybrid"), text(200)
    keep(manager, prefixes, *(chat[:length] for length in range(4, 201, 4)))
    prefixes.flush()
    read = mock.Mock(wraps=chunk_file.read)
    monkeypatch.setattr(chunk_file, "read", read)
    assert matched(manager, prefixes, [*chat[:198], -1]) == 196
    assert prefixes.suggest_checkpoints([*chat[:198], -1], 196) == [198]
    assert read.call_count <= 8


@pytest.mark.parametrize("flushes", [False, True])
def test_arrays_can_be_added_to_a_prefix(restart, flushes):
    manager, prefixes = restart()
    prefixes.insert(text(30), sequence := computed(manager, text(30)))
    if flushes:
        prefixes.flush()
    prefixes.insert(text(30), sequence, arrays={"own": mx.array([2])})
    assert prefixes.find(text(30)).arrays["own"].item() == 2
    assert restart()[1].find(text(30)).arrays["own"].item() == 2


def test_an_interrupt_in_the_standard_library_leaves_no_lock_held(restart):
    manager, prefixes = restart()
    sequence = computed(manager, text(3))

    def insert_and_flush():
        prefixes.insert(text(3), sequence)
        prefixes.flush()

    for line in itertools.count():
        if not interrupted(insert_and_flush, nth_line(line), folder=""):
            break
        # In another thread, since a lock that this one held could be reentrant.
        other = threading.Thread(target=prefixes.flush, daemon=True)
        other.start()
        other.join(60)
        assert not other.is_alive()
    assert matched(*restart(), text(3)) == 3


def test_an_interrupted_load_writes_to_no_block_of_a_later_sequence(restart, monkeypatch):
    keep(*restart(), text(100))
    manager, prefixes = restart()
    has_taken, may_write = threading.Event(), threading.Event()
    while_held = manager._ledger.while_held

    def late(*arguments):
        has_taken.set()
        may_write.wait(60)
        while_held(*arguments)

    def write(*arguments):
        assert threading.current_thread() is threading.main_thread() and has_taken.wait(60)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(manager._ledger, "while_held", late)
        patch.setattr(layout.RecordLayout, "write", write)
        with contextlib.suppress(KeyboardInterrupt):
            prefixes.match(text(100))
    assert manager.used_bytes == 0
    later = computed(manager, text(100, 1))
    manager._ledger.finish_writes()
    may_write.set()
    prefixes._disk._loader.flush()
    assert_holds(manager, later, text(100, 1))
    assert matched(manager, prefixes, text(100)) == 100


def test_insert_does_not_wait_but_giving_way_does(restart, monkeypatch):
    monkeypatch.setattr("mlx_paged._kv.disk.tier._MAX_QUEUED_BYTES", 1)
    manager, prefixes = restart(manager=make_manager(max_bytes=40 * BLOCK_BYTES))
    with paused_writes() as has_paused:
        ballast = computed(manager, text(60, 2))
        keep(manager, prefixes, text(100), text(100))
        has_paused.wait()
        ballast.free()
        manager.shrink()  # it moves the blocks that are still to be written
        assert len(prefixes._disk._store._queue.chunks) == 1
    computed(manager, text(160, 1))
    assert len(prefixes) == 0
    assert matched(*restart(), text(100)) == 100


@pytest.mark.parametrize("is_idle", [False, True])
def test_writing_rests_while_steps_run(restart, tmp_path, monkeypatch, is_idle):
    monkeypatch.setattr(pacing, "_IDLE_AFTER_S", 0 if is_idle else 10**4)
    monkeypatch.setattr(pacing, "_REST_FACTOR", 10**9)
    manager, prefixes = restart()
    keep(manager, prefixes, text(100))
    has_finished = prefixes._disk._last_used.finished.acquire(timeout=60 if is_idle else 0.1)
    assert has_finished if is_idle else len(files(tmp_path)) <= 1
    prefixes.flush()
    assert len(files(tmp_path)) == 1 + 7


def test_only_what_fits_in_memory_is_loaded(restart):
    for kind, longest in [("full", 40), ("hybrid", 20), ("states only", 100)]:
        keep(*restart(kind), text(20), text(100))
        manager, prefixes = restart(manager=make_manager(kind, max_bytes=10 * BLOCK_BYTES))
        keep(manager, prefixes, text(12))
        assert matched(manager, prefixes, text(100)) == longest
    manager, prefixes = restart(max_prefixes=0)
    keep(manager, prefixes, text(30, 1))
    assert (matched(manager, prefixes, text(30, 1)), manager.used_bytes) == (30, 0)


def test_what_is_not_saved(restart, tmp_path):
    manager, prefixes = restart("evicting")
    keep(manager, prefixes, text(50))
    assert matched(manager, prefixes, text(50)) == 50
    step = manager.append([sequence := manager.new_sequence()])
    step.write(0, *mx.zeros((2, 1, 1, 8)))
    with pytest.raises(ValueError, match="has not been written in every layer"):
        prefixes.insert([1], sequence)
    prefixes.flush()
    assert files(tmp_path) == []


def test_files_of_format_1_still_load(tmp_path):
    """One text, under three kinds of model. Never write these again: users have such files."""
    shutil.unpack_archive(Path(__file__).with_name("prefixes_v1.zip"), tmp_path)
    tokens = [(7 * i) % 101 - 3 for i in range(70)]
    for kind in ("full", "all", "states only"):
        manager = make_manager(kind)
        with mp.PrefixCache(manager, directory=tmp_path, namespace="v1") as prefixes:
            assert matched(manager, prefixes, tokens) == 70


def test_only_the_owner_can_read_the_files(restart, tmp_path):
    keep(*restart("all"), text(20))
    restart()
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


DAMAGE = {
    "cut": lambda path, data: path.write_bytes(data[: len(data) // 2]),
    "bit": lambda path, data: path.write_bytes(data[:-1] + bytes([data[-1] ^ 1])),
    "gone": lambda path, data: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", ["full", "all"])
def test_a_damaged_file_shortens_the_match_until_it_is_written_again(
    restart, tmp_path, caplog, kind, damage
):
    tokens, lengths = text(40), set()
    keep(*restart(kind), tokens[:20], tokens)
    restart(kind)
    whole = {path: path.read_bytes() for path in files(tmp_path)}
    for victim in whole:
        for path in files(tmp_path):
            path.unlink()
        for path, data in whole.items():
            path.write_bytes(data)
        DAMAGE[damage](victim, whole[victim])
        caplog.clear()
        manager, prefixes = restart(kind)
        lengths.add(length := matched(manager, prefixes, tokens))
        assert length == 40 or damage == "gone" or victim.name in caplog.text
        keep(manager, prefixes, tokens)
        assert matched(*restart(kind), tokens) == 40
        restart(kind)
    assert lengths == ({0, 16, 20, 32} if kind == "full" else {0, 20, 40})


def test_a_prefix_that_leaves_a_lost_chunk_writes_its_own(restart, tmp_path):
    keep(*restart(), text(16))
    restart()
    max(files(tmp_path), key=os.path.getsize).unlink()
    keep(*restart(), text(10) + text(10, 1))
    assert matched(*restart(), text(10) + text(10, 1)) == 20


def test_a_full_disk(restart, monkeypatch, caplog):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    manager, prefixes = restart("all")
    keep(manager, prefixes, text(20))
    prefixes.flush()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        keep(manager, prefixes, text(40))
        prefixes.flush()
    assert "No space left" in caplog.text
    assert matched(manager, prefixes, text(40)) == 40
    assert matched(*restart("all"), text(40)) == 20


def test_two_caches_write_to_one_directory_at_once(restart, tmp_path):
    prompts = [text(30 + seed) + text(30, seed) for seed in range(1, 9)]

    def write(prompts):
        manager = make_manager("all")
        with mp.PrefixCache(manager, directory=tmp_path) as prefixes:
            keep(manager, prefixes, *prompts)
        mx.clear_streams()

    threads = [threading.Thread(target=write, args=[prompts[::step]]) for step in (1, -1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    manager, prefixes = restart("all")
    assert all(matched(manager, prefixes, tokens) in (0, len(tokens)) for tokens in prompts)
    # Where both started a run at once, one lost. Its next insert mends that.
    keep(manager, prefixes, *prompts)
    manager, prefixes = restart("all")
    for tokens in prompts:
        assert_holds(manager, prefixes.match(tokens), tokens)


def test_writers_that_are_killed(tmp_path):
    report = kills.run(tmp_path, count=4)
    assert report.matched_tokens > 0
