"""The chunk store on a disk that works: contents, files, the budget and the queue."""

import gc
import os
import stat
import threading
import time

import mlx.core as mx
import numpy as np
import pytest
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

from mlx_paged._kv.disk.store import ChunkStore


def varied_arrays():
    noise = np.random.default_rng(0).bytes(240)
    types = ["u1", "i8", "f2", "i1", "u2", "f4", "i2", "u4", "i4", "u8"]
    return {name: np.frombuffer(noise, name).reshape(2, -1, 3) for name in types} | {
        "odd": np.array([True, False, True]),
        "scalar": np.array(2.5, np.float32),
        "empty": np.zeros((0, 4), np.int32),
        'a "name", é': np.arange(12).reshape(3, 4).T[::-1],
    }


def described(arrays):
    return {name: (a.dtype, a.shape, a.tobytes()) for name, a in arrays.items()}


def test_the_same_bits_come_back(stores):
    store, arrays = stores(), varied_arrays() | {"f8": np.array([np.nan, -0.0])}
    assert key(0) not in store and store.get(key(0)) is None
    with paused_writes():
        assert store.put(key(0), arrays, wait=False)
        assert key(0) in store
        assert described(store.get(key(0))) == described(arrays)
    store.put(key(1), {}, wait=True)
    store.close()
    again = stores().get(key(0))
    assert described(again) == described(arrays)
    assert list(again) == list(arrays)
    assert all(array.flags.aligned for array in again.values())
    assert stores().get(key(1)) == {}


def test_files_are_safetensors(stores, tmp_path):
    store = stores()
    store.put(key(0), varied_arrays(), wait=True)
    store.flush()
    path = str(file_of(tmp_path, 0))
    arrays, metadata = mx.load(path, return_metadata=True)
    assert described({name: np.array(a) for name, a in arrays.items()}) == described(
        varied_arrays()
    )
    assert (metadata["format"], metadata["key"]) == ("mlx-paged-chunks-v1", key(0).hex())
    strict_reader = pytest.importorskip("safetensors.numpy")
    assert described(strict_reader.load_file(path)) == described(varied_arrays())


def test_a_key_is_written_once(stores, tmp_path):
    first, second = stores(), stores()
    with paused_writes():
        for store in (first, first, second):
            assert store.put(key(0), chunk(0), wait=False)
    first.flush()
    second.flush()
    inode = file_of(tmp_path, 0).stat().st_ino
    assert second.put(key(0), chunk(1), wait=True)
    second.flush()
    assert file_of(tmp_path, 0).stat().st_ino == inode
    assert disk_bytes(tmp_path) == room_for(1)
    assert_holds(first, [0])


def test_only_the_owner_can_read(tmp_path):
    previous = os.umask(0)
    try:
        store = ChunkStore(tmp_path / "new", max_bytes=None)
        fill(store, [0])
        store.close()
    finally:
        os.umask(previous)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {0o700, 0o600}


def test_other_files_and_other_formats_are_left_alone(stores, tmp_path):
    tmp_path.chmod(0o755)
    name = f"{key(0).hex()}.safetensors"
    others = [name, "00.draft", f"mlx-paged-chunks-v2/{name}", "mlx-paged-chunks-v1/notes.txt"]
    for other in others:
        (tmp_path / other).parent.mkdir(exist_ok=True)
        (tmp_path / other).write_bytes(b"not ours" * 999)
    store = stores(room_for(2))
    assert store.get(key(0)) is None
    fill(store, range(5))
    assert held(store, range(5)) == [3, 4]
    assert {(tmp_path / other).read_bytes() for other in others} == {b"not ours" * 999}
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_a_folder_that_is_not_ours_is_refused(stores, tmp_path, monkeypatch):
    folder = tmp_path / "mlx-paged-chunks-v1"
    folder.symlink_to(tmp_path)
    with pytest.raises(PermissionError, match="is a link"):
        stores()
    folder.unlink()
    folder.mkdir()
    folder.chmod(0o755)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="another user"):
        stores()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o755


def test_bad_input(stores, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        ChunkStore(tmp_path / "file", max_bytes=None)
    with pytest.raises(ValueError, match="negative"):
        stores(-1)
    store = stores()
    for bad_key in ("text", b"", bytes(65)):
        with pytest.raises(ValueError, match="key must be"):
            store.put(bad_key, chunk(0), wait=True)
    for array in ([1], mx.zeros(1), np.array(["a"]), np.zeros(1, ">f4")):
        with pytest.raises(TypeError, match="must be a NumPy array"):
            store.put(key(0), {"a": array}, wait=True)
    with pytest.raises(ValueError, match="name of an array"):
        store.put(key(0), {"__metadata__": np.zeros(1)}, wait=True)
    store.close()
    store.close()
    store.flush()
    with pytest.raises(ValueError, match="closed"):
        store.put(key(0), chunk(0), wait=True)
    assert key(0) not in store


@pytest.mark.parametrize("seed", range(3))
def test_least_recently_used_goes_first_across_stores_and_restarts(stores, tmp_path, seed):
    random, budget = np.random.default_rng(seed), room_for(6)
    users, oldest_first = [stores(budget), stores(budget)], []
    for _ in range(120):
        user, action = random.integers(2), random.random()
        numbers = random.choice(16, 3, replace=False).tolist()
        if action < 0.6:
            fill(users[user], numbers[:1])
            if numbers[0] not in oldest_first:
                oldest_first = [*oldest_first, numbers[0]][-6:]
        elif action < 0.9:
            present = [number for number in numbers if number in oldest_first]
            users[user].touch(map(key, present))
            oldest_first = [n for n in oldest_first if n not in present] + present[::-1]
        else:
            users[user].close()
            users[user] = stores(budget)
        assert held(users[1 - user], range(16)) == sorted(oldest_first)
        assert disk_bytes(tmp_path) <= budget
    assert_holds(users[0], oldest_first)


@pytest.mark.parametrize("touched", ["before", "while queued"])
def test_a_chain_beyond_the_budget_keeps_its_start(stores, touched):
    store, chain = stores(room_for(3)), range(6)
    fill(store, [10, 11])
    if touched == "before":
        store.touch(map(key, chain))
        fill(store, chain)
    else:
        with paused_writes():
            for number in chain:
                store.put(key(number), chunk(number), wait=False)
            store.touch(map(key, chain))
        store.flush()
    assert held(store, range(12)) == [0, 1, 2]
    fill(store, [7])
    assert held(store, range(12)) == [0, 1, 7]


def test_a_smaller_budget_applies_on_opening(stores):
    fill(stores(), range(5))
    store = stores(room_for(2))
    store.flush()
    assert held(store, range(5)) == [3, 4]


def test_the_default_budget_leaves_half_of_the_free_space(stores, tmp_path, monkeypatch):
    def disk_usage(_):
        return type("Usage", (), {"free": 2 * room_for(3) + 64 - disk_bytes(tmp_path)})

    monkeypatch.setattr("shutil.disk_usage", disk_usage)
    store = stores()
    fill(store, range(8))
    assert held(store, range(8)) == [5, 6, 7]


def test_a_chunk_beyond_the_budget_removes_nothing(stores, caplog):
    store = stores(room_for(2))
    fill(store, [0])
    for n in (1, 2):
        store.put(key(n), {"a": np.zeros(n * room_for(2), np.uint8)}, wait=True)
    store.flush()
    assert held(store, range(3)) == [0]
    assert caplog.text.count("exceed the budget") == 1


def test_a_time_from_a_wrong_clock_keeps_nothing_for_ever(stores, tmp_path):
    fill(stores(), range(2))
    for number in range(2):
        os.utime(file_of(tmp_path, number), (time.time() + 1e6,) * 2)
    store = stores(room_for(2))
    fill(store, [2, 3])
    assert held(store, range(4)) == [2, 3]


def test_a_put_does_not_list_the_files(stores, monkeypatch):
    store, scans, scandir = stores(room_for(50)), [], os.scandir
    store.flush()
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
    fill(store, range(200))
    assert len(scans) == 3  # One scan serves as many removals as it found files.
    assert held(store, range(200)) == list(range(150, 200))


def test_the_queue_is_bounded(stores):
    store = stores(max_queued_bytes=2 * sum(array.nbytes for array in chunk(0).values()))
    waiting = threading.Thread(target=lambda: store.put(key(3), chunk(3), wait=True))
    with paused_writes():
        assert [store.put(key(n), chunk(n), wait=False) for n in range(3)] == [True, True, False]
        waiting.start()
        waiting.join(0.05)
        assert held(store, range(4)) == [0, 1]
    waiting.join()
    store.flush()
    assert_holds(store, [0, 1, 3])
    assert store.put(key(4), {"large": np.zeros(2**16)}, wait=False)


def test_a_dropped_store_writes_what_it_has_and_ends_its_thread(stores, tmp_path):
    before = set(threading.enumerate())
    store = ChunkStore(tmp_path, max_bytes=None)
    (thread,) = set(threading.enumerate()) - before
    with paused_writes():
        store.put(key(0), chunk(0), wait=False)
        del store
        gc.collect()
    thread.join(30)
    assert not thread.is_alive()
    assert_holds(stores(), [0])
