"""Kills processes at random moments while they write prefixes, and checks what they left.

Two write to one directory at a time, within a budget that makes them remove each other's files.
"""

import argparse
import itertools
import multiprocessing
import os
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

import mlx_paged as mp

LAYERS = [mp.LayerSpec(2, 64, dtype=mx.float32, window=window) for window in (None, 40)]
STATE = mp.StateSpec((64, 256), mx.float32)
TURN, TURNS, CHATS = 150, 4, 12
MAX_DISK_BYTES = 8 * 2**20


class Report(NamedTuple):
    matches: int
    matched_tokens: int
    unfinished_files: int  # seen just after a kill


def open_cache(directory: Path) -> tuple[mp.BlockManager, mp.PrefixCache]:
    manager = mp.BlockManager(LAYERS, states=[STATE])
    return manager, mp.PrefixCache(
        manager, directory=directory, max_disk_bytes=MAX_DISK_BYTES, max_prefixes=2
    )


def chat(number: int) -> Any:
    """All begin with the same turn."""
    own = np.random.default_rng(number).integers(1000, size=TURN * (TURNS - 1))
    return np.concatenate([np.arange(TURN), own])


def rows(tokens: Any, layer: int) -> mx.array:
    """Each token's depend on all the tokens before it."""
    sums = mx.array(np.cumsum(tokens), mx.float32)
    return sums[:, None, None] + mx.arange(128).reshape(2, 64) + layer / 2


def write_for_ever(directory: Path, seed: int, is_writing: Connection) -> None:
    manager, prefixes = open_cache(directory)
    rng = np.random.default_rng(seed)
    for count in itertools.count():
        tokens, sequence = chat(int(rng.integers(CHATS))), manager.new_sequence()
        for end in range(TURN, len(tokens) + 1, TURN):
            step = manager.append([sequence], TURN)
            for layer in range(len(LAYERS)):
                new = rows(tokens[:end], layer)[-TURN:]
                step.write(layer, new, -new)
            sequence.states = [mx.full(STATE.shape, int(tokens[:end].sum()), STATE.dtype)]
            prefixes.insert(tokens[:end], sequence)
        if count == 0:
            is_writing.send(None)


def checked_matches(directory: Path) -> list[int]:
    lengths, (_, prefixes) = [], open_cache(directory)
    with prefixes:
        for tokens in map(chat, range(CHATS)):
            sequence = prefixes.match(tokens)
            tokens = tokens[: len(sequence)]
            is_right = (sequence.states[0] == int(tokens.sum())).all()
            for layer in range(len(LAYERS)):
                k, v = sequence.read(layer)
                expected = rows(tokens, layer)[len(tokens) - len(k) :]
                is_right &= mx.array_equal(k, expected) & mx.array_equal(v, -expected)
            if not is_right:
                raise AssertionError(f"A match of {len(tokens)} tokens has wrong values.")
            lengths.append(len(tokens))
    return lengths


def run(directory: Path, count: int) -> Report:
    """Raises AssertionError at a wrong value, or if a writer ends by itself."""
    context, rng = multiprocessing.get_context("spawn"), np.random.default_rng(0)
    lengths, unfinished = [], 0
    for first in range(0, count, 2):
        pipes = [context.Pipe() for _ in range(2)]
        writers = [
            context.Process(target=write_for_ever, args=(directory, first + n, end), daemon=True)
            for n, (_, end) in enumerate(pipes)
        ]
        for writer, (_, end) in zip(writers, pipes, strict=True):
            writer.start()
            end.close()
        for is_writing, _ in pipes:
            is_writing.recv()
        for writer in writers:
            time.sleep(rng.uniform(0, 0.1))
            writer.kill()
            writer.join()
            if writer.exitcode != -9:
                raise AssertionError(f"A writer ended with {writer.exitcode}.")
        unfinished += len(list(directory.rglob("*.draft")))
        lengths += checked_matches(directory)
        if sum(map(os.path.getsize, directory.glob("*/*"))) > MAX_DISK_BYTES:
            raise AssertionError("The files exceed their budget.")
    return Report(sum(map(bool, lengths)), sum(lengths), unfinished)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="of kills")
    count = parser.parse_args().count
    with tempfile.TemporaryDirectory() as directory:
        report = run(Path(directory), count)
    print(
        f"{count} kills left {report.unfinished_files} unfinished files. Afterwards, "
        f"{report.matches} matches of {report.matched_tokens:,} tokens had no wrong value."
    )


if __name__ == "__main__":
    main()
