"""A made-up model whose keys, values and states tell which tokens came before them."""

import gc
import itertools
import operator
import os
import sys

import mlx.core as mx
import numpy as np

import mlx_paged as mp
from mlx_paged import _kv

CORE = os.path.dirname(_kv.__file__)
BLOCK = 4
BLOCK_BYTES = 2 * BLOCK * 8 * 4  # of one layer
STATE = mp.StateSpec((2, 32), mx.float32)
STATE_BYTES = BLOCK_BYTES
FULL = mp.LayerSpec(1, 8, dtype=mx.float32)
WINDOW = mp.LayerSpec(1, 8, dtype=mx.float32, window=6)
KINDS = {
    "full": {"layers": [FULL]},
    "window": {"layers": [FULL, WINDOW]},
    "hybrid": {"layers": [FULL], "states": [STATE]},
    "all": {"layers": [WINDOW, FULL, FULL], "states": [STATE]},
    "windows only": {"layers": [WINDOW]},
    "states only": {"layers": [], "states": [STATE]},
    "evicting": {"layers": [FULL, WINDOW], "eviction": mp.Eviction(24, recent=5, queries=3)},
}


def make_manager(kind="full", **options):
    return mp.BlockManager(**{"block_size": BLOCK, **KINDS[kind], **options})


def codes(tokens):
    """For each token, a number that depends on it and on all before it."""
    mixed = itertools.accumulate(tokens, lambda code, t: (code * 31 + int(t)) % 65521, initial=7)
    return np.array(list(mixed)[1:], np.float32)


def states_of(manager, tokens):
    code = codes(tokens)[-1].item() if len(tokens) else 0
    return tuple(mx.full(spec.shape, code, spec.dtype) for spec in manager.states)


def write(manager, step, prompts, counts):
    new = np.concatenate([codes(p)[len(p) - n :] for p, n in zip(prompts, counts, strict=True)])
    rows = mx.broadcast_to(mx.array(new)[:, None, None], (len(new), 1, 8))
    for layer in range(len(manager.layers)):
        step.write(layer, -rows - layer / 4, rows + layer / 4)
        if step.evicts(layer):
            step.attend(layer, mx.cos(rows) / 65521)


def feed(manager, sequences, prompts):
    """Lengthens each sequence to its prompt, in one step."""
    counts = [len(p) - len(s) for s, p in zip(sequences, prompts, strict=True)]
    write(manager, manager.append(sequences, counts), prompts, counts)
    for sequence, prompt, count in zip(sequences, prompts, counts, strict=True):
        if count:
            sequence.states = states_of(manager, prompt)


def computed(manager, tokens, sequence=None):
    """The last token takes a step of its own, so that windows move on."""
    sequence = manager.new_sequence() if sequence is None else sequence
    for end in (len(tokens) - 1, len(tokens)):
        if end > len(sequence):
            feed(manager, [sequence], [tokens[:end]])
    return sequence


def assert_holds(manager, sequence, tokens):
    assert len(sequence) == len(tokens)
    expected = codes(tokens)
    for layer, spec in enumerate(manager.layers):
        k, v = (np.array(rows)[:, 0] for rows in sequence.read(layer))
        if spec.window:
            assert len(v) >= min(len(tokens), spec.window - 1)
        else:
            assert len(v) == len(tokens) - sequence.evicted
        wanted = expected[np.array(sequence.positions(layer))] + layer / 4
        assert (v == wanted).all() and (k == -wanted).all()
    for state, wanted in zip(sequence.states, states_of(manager, tokens), strict=True):
        assert mx.array_equal(state, wanted)


def matched(manager, prefixes, tokens):
    """The length of the match, whose contents are checked."""
    sequence = prefixes.match(tokens)
    assert_holds(manager, sequence, tokens[: len(sequence)])
    return len(sequence)


def keep(manager, prefixes, *prompts):
    """Inserts each prompt, computing only what is not cached."""
    for tokens in prompts:
        prefixes.insert(tokens, computed(manager, tokens, prefixes.match(tokens)))


def text(length, seed=0):
    """Tokens that begin with the seed, so that two texts share nothing."""
    return [seed, *np.random.default_rng(seed).integers(1000, size=length).tolist()][:length]


def shared_length(a, b):
    return len(list(itertools.takewhile(bool, map(operator.eq, a, b))))


def interrupted(call, is_the_place, folder=CORE):
    """Raises KeyboardInterrupt before the folder's first line for whose frame that is true.

    Returns whether it did.
    """

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(folder):
            return None
        if event == "line" and is_the_place(frame):
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    gc.disable()  # the finaliser of an earlier test's garbage would swallow the interrupt
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
        gc.enable()
    return False


def nth_line(number):
    lines = itertools.count()
    return lambda _: next(lines) == number
