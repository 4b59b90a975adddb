"""Eviction in the block manager, against NumPy."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from support import memory_baseline

import mlx_paged as mp
from mlx_paged._testing.problems import compare

BLOCK = 4
SPEC = mp.LayerSpec(2, 8, dtype=mx.float32)
LAYERS = [
    SPEC,
    mp.LayerSpec(1, 8, dtype=mx.float32, window=5),
    mp.LayerSpec(1, 8, dtype=mx.float32, v_head_dim=16),
]
BLOCK_BYTES = 2 * 2 * BLOCK * 8 * 4  # of SPEC
EVICTION = mp.Eviction(24, first=2, recent=5, queries=3)  # 12 slots come before the recent ones
SINKS = np.array([0.5, -1, 2, 0], np.float32)
OPTIONS = {"scale": 0.7, "softcap": 6.0}


class Tokens:
    """A vocabulary of random queries, keys and values, and attention over them in NumPy."""

    def __init__(self, layers=(SPEC,), eviction=EVICTION, kv_cache_dtype="auto", **options):
        self.manager = mp.BlockManager(
            layers, block_size=BLOCK, eviction=eviction, kv_cache_dtype=kv_cache_dtype, **options
        )
        self.layers, rng, count = layers, np.random.default_rng(0), 500
        self.q, self.given, self.stored = [], [], []
        for spec in layers:
            heads, sizes = spec.num_kv_heads, (8, spec.v_head_dim or 8)
            self.q.append(rng.standard_normal((count, 4, 8), np.float32))
            self.given.append([rng.standard_normal((count, heads, n), np.float32) for n in sizes])
            pool = mp.KVPool(
                count,
                heads,
                8,
                v_head_dim=sizes[1],
                dtype=mx.float32,
                kv_cache_dtype=kv_cache_dtype,
            )
            pool.write(*map(mx.array, self.given[-1]), mx.arange(count))
            self.stored.append([np.array(rows) for rows in pool.gather(mx.arange(count))])

    def feed(self, sequences, additions):
        """Returns each layer's attention, not yet evaluated."""
        step = self.manager.append(sequences, list(map(len, additions)))
        new, outs = [token for part in additions for token in part], []
        for layer, given in enumerate(self.given):
            step.write(layer, *(mx.array(rows[new]) for rows in given))
            q = mx.array(self.q[layer][new])
            outs.append(step.attend(layer, q, sinks=mx.array(SINKS), **OPTIONS))
        return outs

    def sequence(self, *additions):
        sequence = self.manager.new_sequence()
        for tokens in additions:
            self.feed([sequence], [tokens])
        return sequence

    def attention(self, layer, tokens, positions, at):
        """Weights `[H, held]` and output `[H, Dv]` of the query at `at`, over `positions`."""
        kv_heads = np.arange(4) * positions.shape[1] // 4
        positions = positions.T[kv_heads]
        k, v = (rows[np.array(tokens)[positions], kv_heads[:, None]] for rows in self.stored[layer])
        scores = np.einsum("hd,htd->ht", self.q[layer][tokens[at]].astype(float), k)
        scores = OPTIONS["softcap"] * np.tanh(scores * OPTIONS["scale"] / OPTIONS["softcap"])
        is_seen = (positions <= at) & (positions > at - (self.layers[layer].window or at + 1))
        weights = np.exp(scores) * is_seen
        weights /= (weights.sum(axis=1) + np.exp(SINKS))[:, None]
        return weights, np.einsum("ht,htd->hd", weights, v)

    def positions(self, sequence):
        return [np.array(sequence.positions(layer)) for layer in range(len(self.layers))]

    def assert_holds(self, sequence, tokens):
        """Each slot has the very bits that were stored for the position that it names."""
        assert len(sequence) == len(tokens)
        for layer, positions in enumerate(self.positions(sequence)):
            if self.layers[layer].window is None:
                assert len(positions) == len(tokens) - sequence.evicted
            assert (np.diff(np.sort(positions, axis=0), axis=0) > 0).all()
            held, heads = np.array(tokens, int)[positions], np.arange(positions.shape[1])
            for actual, stored in zip(sequence.read(layer), self.stored[layer], strict=True):
                np.testing.assert_array_equal(np.array(actual), stored[held, heads])

    def assert_chose_best(self, layer, tokens, before, after, queries, eviction=EVICTION):
        """`tokens` and `before` are from before the eviction, which `queries` scored."""
        mass = sum(self.attention(layer, tokens, before, at)[0] for at in queries)
        mass = mass.reshape(before.shape[1], -1, len(before)).sum(axis=1)
        recent = eviction.recent + (len(tokens) - eviction.recent) % BLOCK
        for head, order in enumerate(np.argsort(before.T)):
            stays = np.isin(before[order, head], after[:, head])
            between = slice(eviction.first, -recent)
            assert stays[: eviction.first].all() and stays[-recent:].all()
            ranks, stays = mass[head, order][between], stays[between]
            assert ranks[stays].min() >= ranks[~stays].max() - 1e-5


@dataclasses.dataclass
class Expected:
    tokens: list = dataclasses.field(default_factory=list)
    queries: list = dataclasses.field(default_factory=list)  # positions whose queries are at hand


@pytest.mark.parametrize(("seed", "kv_cache_dtype"), list(enumerate(["auto", "int8", "fp8"] * 2)))
def test_random_operations(fast_backend, seed, kv_cache_dtype):
    rng = np.random.default_rng(seed)
    max_bytes = (52 if kv_cache_dtype == "auto" else 19) * 1024
    world = Tokens(LAYERS, kv_cache_dtype=kv_cache_dtype, max_bytes=max_bytes)
    manager, live, results = world.manager, {}, []
    evictions = refusals = 0

    def grow(_):
        nonlocal evictions
        batch = [list(live)[i] for i in rng.permutation(len(live))[: rng.integers(1, 5)]]
        counts = [rng.choice([1, 1, 2, 7, 30]), *rng.choice([0, 1, 1, 1, 9], len(batch) - 1)]
        additions = [rng.integers(500, size=count).tolist() for count in counts]
        before = [(world.positions(sequence), sequence.evicted) for sequence in batch]
        outs = world.feed(batch, additions)
        layer, expected = int(rng.integers(len(LAYERS))), []
        for sequence, new, (held, evicted) in zip(batch, additions, before, strict=True):
            state, after = live[sequence], world.positions(sequence)
            is_due = len(held[0]) >= EVICTION.budget and bool(new and state.queries)
            assert (sequence.evicted > evicted) == is_due
            if is_due:
                evictions += 1
                assert len(after[0]) - len(new) < EVICTION.budget
                for i in (0, 2):
                    world.assert_chose_best(i, state.tokens, held[i], after[i], state.queries)
            added = range(len(state.tokens), len(sequence))
            state.tokens += new
            state.queries = [*state.queries, *added][-EVICTION.queries :]
            if new and len(after[0]) <= EVICTION.budget - EVICTION.queries:
                state.queries = []
            expected += [world.attention(layer, state.tokens, after[layer], at)[1] for at in added]
        results.append((outs[layer], expected))  # evaluated only at the end

    def fork(sequence):
        live[sequence.fork()] = Expected(list(live[sequence].tokens), live[sequence].queries)

    def trim(sequence):
        sequence.trim(int(rng.integers(min(sequence.max_trim, 12) + 1)))
        del live[sequence].tokens[len(sequence) :]
        live[sequence].queries = [at for at in live[sequence].queries if at < len(sequence)]

    def restore(sequence):
        contents = [sequence.read(layer) for layer in range(len(LAYERS))]
        if sequence.evicted:
            with pytest.raises(ValueError, match="must hold the last"):
                manager.restore(len(sequence), contents)
        elif kv_cache_dtype == "auto":
            live[manager.restore(len(sequence), contents)] = Expected(list(live[sequence].tokens))

    actions = [grow, fork, trim, live.pop, restore, lambda _: manager.shrink()]
    for turn in range(160):
        if not live or rng.random() < 0.04:
            live[manager.new_sequence()] = Expected()
        action = rng.choice(actions, p=[0.56, 0.16, 0.1, 0.1, 0.05, 0.03])
        sizes = manager.used_bytes, manager.reserved_bytes, [each.evicted for each in live]
        try:
            action(list(live)[rng.integers(len(live))])
        except mp.OutOfBlocksError:
            refusals += 1
            assert sizes == (manager.used_bytes, manager.reserved_bytes, [s.evicted for s in live])
        assert manager.used_bytes <= manager.peak_used_bytes <= max_bytes
        assert manager.used_bytes <= manager.reserved_bytes <= max_bytes
        if turn % 10 == 9:
            for each in live:
                world.assert_holds(each, live[each].tokens)
            each = None

    assert evictions > 10 and refusals > 0
    for out, expected in reversed(results):
        compare(out, np.array(expected))
    live.clear()
    assert manager.used_bytes == 0


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8", "fp8"])
def test_each_head_keeps_what_it_looks_at(backend, kv_cache_dtype):
    manager = mp.BlockManager(
        [SPEC], block_size=BLOCK, eviction=EVICTION, kv_cache_dtype=kv_cache_dtype
    )
    sequence, needles = manager.new_sequence(), [20, 41]
    k, v = np.random.default_rng(0).uniform(-0.1, 0.1, (2, 61, 2, 8)).astype(np.float32)
    k[needles, [0, 1]], v[needles, [0, 1]] = 5, 7
    for part in (slice(60), slice(60, 61)):
        step = manager.append([sequence], part.stop - len(sequence))
        step.write(0, mx.array(k[part]), mx.array(v[part]))
        out = step.attend(0, mx.ones((len(k[part]), 4, 8)))
    assert [[n in head for n in needles] for head in sequence.positions(0).T.tolist()] == [
        [True, False],
        [False, True],
    ]
    np.testing.assert_allclose(np.array(out), 7, rtol=1e-3)
    assert (len(sequence), sequence.evicted) == (61, 40)


def test_decoding_stays_within_the_budget(fast_backend):
    world = Tokens(max_bytes=EVICTION.budget // BLOCK * BLOCK_BYTES)
    sequence = world.sequence(*([token] for token in range(100)))
    world.assert_holds(sequence, list(range(100)))
    assert sequence.evicted >= 100 - EVICTION.budget


@pytest.mark.parametrize(
    ("eviction", "first"),
    [(dataclasses.replace(EVICTION, queries=0), 2), (mp.Eviction(24, first=4, recent=16), 4)],
)
def test_without_scores_the_first_and_the_newest_stay(fast_backend, monkeypatch, eviction, first):
    monkeypatch.delattr(mp.KVPool, "scores")
    world = Tokens(eviction=eviction)
    sequence = world.sequence(range(50), range(50, 70), [70])
    world.assert_holds(sequence, list(range(71)))
    for head in sequence.positions(0).T.tolist():
        assert sorted(head) == [*range(first), *range(first + sequence.evicted, 71)]


def test_a_fork_evicts_without_disturbing_the_others(fast_backend):
    world = Tokens(max_bytes=14 * BLOCK_BYTES)
    parent = world.sequence(range(40))
    child, blocker = parent.fork(), world.sequence([0])
    with pytest.raises(mp.OutOfBlocksError):  # it needs three copies, and a new block
        world.feed([child], [[40]])
    assert (child.evicted, world.manager.used_bytes) == (0, 11 * BLOCK_BYTES)
    world.assert_holds(child, list(range(40)))

    blocker.free()
    world.feed([child], [[40]])
    assert (child.evicted, parent.evicted) == (20, 0)
    world.assert_holds(child, list(range(41)))
    world.assert_holds(parent, list(range(40)))


def test_a_block_that_another_drops_needs_no_copy(fast_backend):
    world = Tokens(max_bytes=13 * BLOCK_BYTES)
    long = world.sequence(range(40))
    short = long.fork()
    short.trim(18)
    world.feed([short, long], [range(50, 56), [40]])
    assert world.manager.used_bytes == world.manager.max_bytes
    world.assert_holds(short, [*range(22), *range(50, 56)])
    world.assert_holds(long, list(range(41)))


def test_trim_stops_at_the_evicted_tokens(fast_backend):
    world = Tokens()
    sequence = world.sequence(range(41), [41, 42])
    assert sequence.max_trim == EVICTION.recent + 2
    with pytest.raises(ValueError, match=r"at most 7, but is 8.*eviction has freed"):
        sequence.trim(8)
    sequence.trim(7)
    world.feed([sequence], [[99]])
    world.assert_holds(sequence, [*range(36), 99])


def test_a_restored_sequence_waits_for_queries(fast_backend):
    world = Tokens()
    sequence = world.manager.restore(40, [world.sequence(range(40)).read(0)])
    world.feed([sequence], [[40]])
    (before,) = world.positions(sequence)
    world.feed([sequence], [[41]])
    assert len(before) == 41
    world.assert_chose_best(0, list(range(41)), before, *world.positions(sequence), [40])


def test_all_readers_of_a_layer_have_a_say(fast_backend):
    """As in models whose later layers share an earlier one's keys."""
    manager = mp.BlockManager([SPEC], block_size=BLOCK, eviction=mp.Eviction(48, recent=8))
    sequence, k = manager.new_sequence(), mx.zeros((90, 2, 8))
    k[45], k[65] = 5, -5
    step = manager.append([sequence], 90)
    step.write(0, k, k)
    for heads, sign in ((4, 1), (2, -1)):
        step.attend(0, sign * mx.ones((90, heads, 8)))
    manager.append([sequence])
    assert all({45, 65} <= set(head) for head in sequence.positions(0).T.tolist())


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_evicting_copies_no_pool(fast_backend, kv_cache_dtype):
    spec = mp.LayerSpec(2, 64, dtype=mx.bfloat16)
    manager = mp.BlockManager([spec], eviction=mp.Eviction(64), kv_cache_dtype=kv_cache_dtype)
    ballast, sequence = manager.new_sequence(), manager.new_sequence()
    manager.append([ballast], 50_000)
    before = memory_baseline()
    for _ in range(4):
        step = manager.append([sequence], 40)
        step.write(0, *mx.ones((2, 40, 2, 64), mx.bfloat16))
        mx.async_eval(out := step.attend(0, mx.ones((40, 4, 64), mx.bfloat16)))
    compare(out, np.ones(out.shape))
    assert sequence.evicted > 0
    assert mx.get_peak_memory() - before < manager.reserved_bytes / 8


def test_a_long_step_leaves_only_its_last_queries(fast_backend):
    manager = mp.BlockManager([SPEC], eviction=mp.Eviction(64))
    sequence = manager.new_sequence()
    step = manager.append([sequence], 512)
    step.write(0, *mx.zeros((2, 512, 2, 8)))
    q = mx.random.normal((512, 64, 8))
    mx.eval(step.attend(0, q))
    mx.synchronize()
    active, size = mx.get_active_memory(), q.nbytes
    del q
    assert active - mx.get_active_memory() >= size


def test_options_that_need_distances_are_refused(fast_backend):
    manager = mp.BlockManager(LAYERS[:2], eviction=mp.Eviction(64))
    step, q = manager.append([manager.new_sequence()]), mx.zeros((1, 2, 8))
    step.write(0, q, q)
    step.write(1, q[:, :1], q[:, :1])
    for name, value in {"window": 3, "alibi_slopes": mx.ones(2)}.items():
        with pytest.raises(ValueError, match=f"{name} cannot apply to layer 0, which evicts"):
            step.attend(0, q, **{name: value})
        assert step.attend(1, q, **{name: value}).shape == q.shape


def test_a_refused_query_does_not_score(fast_backend):
    world = Tokens()
    sequence = world.sequence(range(40))
    with pytest.raises(ValueError, match="type"):
        world.manager._ledger.step.attend(0, mx.zeros((40, 4, 8), mx.float16))
    world.feed([sequence], [[40]])
    world.assert_holds(sequence, list(range(41)))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: mp.Eviction(0), ValueError, "budget must be an int of at least 1"),
        (lambda: mp.Eviction(0.25), ValueError, "budget must be an int"),
        (lambda: mp.Eviction(64, first=-1), ValueError, "first must be"),
        (lambda: mp.Eviction(64, recent=0), ValueError, "recent must be"),
        (lambda: mp.Eviction(64, queries=True), ValueError, "queries must be"),
        (lambda: mp.Eviction(32), ValueError, "at least 42 tokens, but is 32"),
        (lambda: mp.Eviction(256, recent=256), ValueError, "256 recent ones"),
        (lambda: 256, TypeError, r"such as mp.Eviction\(1024\), but is 256"),
    ],
)
def test_bad_policies(make, error, message):
    with pytest.raises(error, match=message):
        mp.BlockManager([SPEC], eviction=make())
