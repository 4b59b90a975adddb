"""Numbered chunks of one size, and ways to look at a store."""

import contextlib
import hashlib
import os
import threading
from unittest import mock

import numpy as np
import pytest

from mlx_paged._kv.disk import chunk_file
from mlx_paged._kv.disk.store import ChunkStore


def key(number):
    return hashlib.sha256(str(number).encode()).digest()


def chunk(number):
    return {"keys": np.full((4, 8), number, np.uint16), "state": np.arange(5.0) + number}


def room_for(count):
    """That many chunks, and the file that counts their bytes."""
    return count * sum(piece.nbytes for piece in chunk_file.encode(key(0), chunk(0))) + 16


def file_of(directory, number):
    return directory / chunk_file.FORMAT / f"{key(number).hex()}.safetensors"


def disk_bytes(directory):
    return sum(path.stat().st_size for path in (directory / chunk_file.FORMAT).glob("*"))


def fill(store, numbers):
    for number in numbers:
        assert store.put(key(number), chunk(number), wait=True)
        store.flush()


def held(store, numbers):
    return [number for number in numbers if key(number) in store]


def assert_holds(store, numbers):
    for number in numbers:
        np.testing.assert_equal(store.get(key(number)), chunk(number))


@contextlib.contextmanager
def paused_writes():
    """Writers stop before they sync. It yields an event that is set once one has."""
    has_paused, go_on = threading.Event(), threading.Event()
    with mock.patch.object(os, "fsync", lambda _: has_paused.set() or go_on.wait()):
        try:
            yield has_paused
        finally:
            go_on.set()


@pytest.fixture(name="stores")
def stores_fixture(tmp_path):
    """Opens stores on the test's directory, and closes them when it ends."""
    opened = []

    def open_store(max_bytes=None, **options):
        opened.append(ChunkStore(tmp_path, max_bytes=max_bytes, **options))
        return opened[-1]

    yield open_store
    for store in opened:
        store.close()
