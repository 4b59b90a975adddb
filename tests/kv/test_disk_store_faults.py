"""Whatever happens to the disk or the process, the chunk store at most misses."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
from cache_support import interrupted, nth_line
from disk_support import (
    assert_holds,
    chunk,
    disk_bytes,
    file_of,
    fill,
    held,
    key,
    paused_writes,
    room_for,
    stores_fixture,  # noqa: F401
)

from mlx_paged._kv.disk.store import MissingError


def drafts(directory):
    return list(directory.rglob("*.draft"))


def test_every_changed_bit_and_every_cut_is_caught(stores, tmp_path, caplog):
    store, path = stores(), file_of(tmp_path, 0)
    fill(store, [0])
    whole = path.read_bytes()
    number = int.from_bytes(whole)
    damaged = [(number ^ 1 << bit).to_bytes(len(whole)) for bit in range(8 * len(whole))]
    damaged += [whole[:length] for length in range(len(whole))] + [whole + b"\0"]
    for contents in damaged:
        path.write_bytes(contents)
        assert store.get(key(0)) is None
        assert key(0) not in store
    assert len(caplog.records) == len(damaged)
    fill(store, [0])
    assert_holds(store, [0])


def test_a_stream_ends_with_an_error_at_any_damage(stores, tmp_path):
    store, path, rows = stores(), file_of(tmp_path, 0), np.arange(20, dtype=np.uint8)

    def streamed(sizes=(12, 8)):
        return [piece.tolist() for piece in store.stream(key(0), list(sizes))]

    with paused_writes():
        store.put(key(0), {"rows": rows}, wait=True)
        from_the_queue = streamed()
    store.flush()
    assert streamed() == from_the_queue == [list(range(12)), list(range(12, 20))]
    whole = path.read_bytes()
    damaged = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    damaged += [whole[:length] for length in range(len(whole))] + [whole + b"\0"]
    cases = [(contents, (12, 8)) for contents in damaged] + [(whole, (12, 7)), (whole, (12, 99))]
    for contents, sizes in cases:
        path.write_bytes(contents)
        with pytest.raises(MissingError):
            streamed(sizes)
        assert key(0) not in store


def test_a_file_under_another_name_is_caught_and_its_room_is_free_again(stores, tmp_path, caplog):
    store = stores(room_for(2))
    fill(store, range(2))
    shutil.copyfile(file_of(tmp_path, 0), file_of(tmp_path, 1))
    assert store.get(key(1)) is None
    assert "another name" in caplog.text
    fill(store, [1])
    assert_holds(store, range(2))


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize(("code", "stays"), [(errno.EMFILE, True), (errno.EIO, False)])
def test_a_file_that_cannot_be_read(stores, monkeypatch, caplog, code, stays):
    store = stores()
    fill(store, [0])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", failing(code))
        assert store.get(key(0)) is None
    assert os.strerror(code) in caplog.text
    assert (key(0) in store) == stays


@pytest.mark.parametrize("usage", [None, b"", b"\1" * 16, b"\1" * 99])
def test_the_count_of_bytes_is_rebuilt(stores, tmp_path, usage):
    store = stores(room_for(3))
    fill(store, range(3))
    (path,) = tmp_path.rglob("usage")
    path.unlink()
    if usage is not None:
        path.write_bytes(usage)
    fill(store, [3])
    assert held(store, range(4)) == [1, 2, 3]
    assert disk_bytes(tmp_path) == room_for(3)


@pytest.mark.parametrize("call", ["mkdir", "open", "fsync", "rename"])
def test_a_full_disk(stores, tmp_path, monkeypatch, caplog, call):
    store = stores(room_for(3))
    fill(store, [0])
    with monkeypatch.context() as patch:
        patch.setattr(Path if call == "mkdir" else os, call, failing(errno.ENOSPC))
        fill(store, range(1, 6))
        assert len(caplog.records) == 1 and "No space left" in caplog.text
        stores().close()
    assert held(store, range(6)) == [0]
    assert drafts(tmp_path) == []
    fill(store, [1, 2])
    assert_holds(store, range(3))


@pytest.mark.parametrize("while_writing", [False, True])
def test_a_vanished_directory(stores, tmp_path, caplog, while_writing):
    store = stores(room_for(2))
    fill(store, [0])
    with paused_writes() as has_paused:
        if while_writing:
            store.put(key(1), chunk(1), wait=True)
            has_paused.wait()
        shutil.rmtree(tmp_path)
    store.flush()
    store.touch([key(0)])
    assert store.get(key(0)) is None
    fill(store, [2, 3])
    assert held(store, range(4)) == [2, 3]
    assert len(caplog.records) == 1


def test_a_suspended_process_that_holds_the_lock(stores, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("mlx_paged._kv.disk.space._LOCK_TIMEOUT_S", 0.01)
    store = stores()
    fill(store, [0])
    with filelock.FileLock(file_of(tmp_path, 0).with_name("lock")):
        fill(store, [1])
        assert_holds(store, [0])
    assert key(1) not in store and "lock" in caplog.text
    fill(store, [1])
    assert_holds(store, [1])


def test_only_abandoned_drafts_are_removed(stores, tmp_path):
    writing = stores()
    with paused_writes() as has_paused:
        writing.put(key(0), chunk(0), wait=True)
        has_paused.wait()
        live = drafts(tmp_path)
        live[0].with_name("00.draft").write_bytes(b"half")
        stores().flush()
        assert drafts(tmp_path) == live
    writing.flush()
    assert_holds(writing, [0])


def test_an_interrupt_at_every_line(stores, tmp_path):
    def use():
        opened.append(store := stores(room_for(4), max_queued_bytes=1))
        store.touch([key(0), key(1)])
        for number in (1, 2):
            store.put(key(number), chunk(number), wait=True)
        store.get(key(0))
        store.close()

    fill(stores(), [0])
    for line in itertools.count():
        opened = []
        was_interrupted = interrupted(use, nth_line(line))
        for store in opened:
            store.close()
            assert_holds(store, {0, *held(store, [1, 2])})
        assert drafts(tmp_path) == []
        if not was_interrupted:
            break
        for number in (1, 2):
            file_of(tmp_path, number).unlink(missing_ok=True)
    assert line > 100
    assert_holds(opened[0], range(3))


PRELUDE = """
import itertools, os, random, resource, signal, sys, time
from pathlib import Path
from disk_support import *
from mlx_paged._kv.disk.store import ChunkStore
def open_store(max_bytes=None):
    return ChunkStore(sys.argv[1], max_bytes=max_bytes, max_queued_bytes=1000)
"""


def run_python(code, directory):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + code, directory]
    result = subprocess.run(
        command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result


def test_exit_without_close_and_a_fork_and_a_write_that_stops_halfway(stores, tmp_path):
    code = """
store = open_store()
store.flush()
if not os.fork():
    assert not store.put(key(9), chunk(9), wait=True)
    store.close()
    os._exit(0)
assert os.wait()[1] == 0
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
store.put(key(8), {"a": np.zeros(4096)}, wait=True)
for number in range(5):
    store.put(key(number), chunk(number), wait=True)
"""
    (line,) = run_python(code, tmp_path).stderr.splitlines()
    assert "Could not write a chunk" in line
    assert drafts(tmp_path) == []
    store = stores()
    assert held(store, range(10)) == list(range(5))
    assert_holds(store, range(5))


def test_two_processes_that_are_killed_at_random_moments(stores, tmp_path):
    code = """
def write_for_ever(has_begun):
    store = open_store(room_for(10))
    for count in itertools.count():
        number = random.randrange(40)
        store.put(key(number), chunk(number), wait=True)
        store.touch([key(random.randrange(40))])
        if count == 0:
            os.write(has_begun, b".")

random.seed(0)
for _ in range(100):
    (begun, has_begun), children = os.pipe(), []
    for seed in (random.random(), random.random()):
        if not (pid := os.fork()):
            random.seed(seed)
            write_for_ever(has_begun)
        children.append(pid)
    for pid in children:
        os.read(begun, 1)
    for pid in children:
        time.sleep(random.random() / 100)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    os.close(begun), os.close(has_begun)
    assert disk_bytes(Path(sys.argv[1])) <= room_for(10)
    for number in range(40):
        if (path := file_of(Path(sys.argv[1]), number)).exists():
            np.testing.assert_equal(chunk_file.read(path, key(number)), chunk(number))
"""
    assert run_python(code, tmp_path).stderr == ""
    store = stores(room_for(10))
    assert held(store, range(40))
    fill(store, range(40, 50))
    assert_holds(store, range(40, 50))
    assert disk_bytes(tmp_path) == room_for(10)
