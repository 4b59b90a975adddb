"""Four bits under the block manager, where each query sees its latest tokens unquantised."""

import dataclasses
import itertools

import mlx.core as mx
import numpy as np
import pytest
from cache_support import interrupted, nth_line
from support import memory_baseline

import mlx_paged as mp
from mlx_paged._kv.recent import RECENT_TOKENS
from mlx_paged._testing import reference
from mlx_paged._testing.problems import compare, compare_lse, to_numpy

DIMS, HEADS, LONG = 16, 2, RECENT_TOKENS + 40
FULL = mp.LayerSpec(1, DIMS, dtype=mx.float32)
LAYERS = [FULL, *(dataclasses.replace(FULL, window=size) for size in (RECENT_TOKENS + 30, 9)), FULL]
FORMATS = ["int4", "k8v4"]


@dataclasses.dataclass
class Known:
    """A sequence, its keys and values as `[2, tokens, 1, D]`, and what its recent tier holds."""

    sequence: mp.PagedSequence
    given: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((2, 0, 1, DIMS)))
    exact_from: int = 0  # from this position on, no recent token may have been rebuilt


class Model:
    def __init__(self, stored="int4", layers=LAYERS, seed=0, **options):
        self.manager = mp.BlockManager(layers, kv_cache_dtype=stored, **options)
        self.rng = np.random.default_rng(seed)

    def new(self, length=0):
        known = Known(self.manager.new_sequence())
        if length:
            self.step([known], [length])
        return known

    def draw(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def rough(self, rows):
        stored, slots = self.manager.kv_cache_dtype, mx.arange(rows.shape[1])
        pool = mp.KVPool(len(slots), 1, DIMS, dtype=mx.float32, block_size=1, kv_cache_dtype=stored)
        pool.write(*mx.array(rows.astype(np.float32)), slots)
        return to_numpy(mx.stack(list(pool.gather(slots))))

    def latest(self, known, layer):
        """Its tokens as the recent tier has them. Each must be exact or, if it may be, rebuilt."""
        given, held = (
            known.given * (layer + 1),
            to_numpy(mx.stack(list(known.sequence.read(layer)))),
        )
        window = min(self.manager.layers[layer].window or RECENT_TOKENS, RECENT_TOKENS)
        seen = slice(max(given.shape[1] + 1 - window, 0), given.shape[1])
        found = held[:, held.shape[1] - (seen.stop - seen.start) :]
        is_exact, is_rough = (
            np.isclose(found, rows[:, seen], atol=1e-5).all(axis=(0, 2, 3))
            for rows in (given, self.rough(given))
        )
        assert (is_exact | is_rough & (np.arange(seen.start, seen.stop) < known.exact_from)).all()
        given[:, seen] = found
        return given

    def expected(self, q, recent, rough, window, options):
        """Row by row, since each query takes other keys from each tier."""
        results, first = [], rough.shape[1] - len(q)
        for row, end in enumerate(range(first + 1, rough.shape[1] + 1)):
            is_recent = (np.arange(end) >= end - RECENT_TOKENS)[:, None, None]
            k, v = np.where(is_recent, recent[:, :end], rough[:, :end]).swapaxes(1, 2)[:, None]
            arrays = q[row : row + 1], k, v, None, np.array([end])
            results.append(reference.attention(*arrays, window=window, **options))
        return results

    def step(self, batch, counts, fused=False, window=None, **options):
        layers = range(len(self.manager.layers))
        before = [[self.latest(known, layer) for known in batch] for layer in layers]
        step = self.manager.append([known.sequence for known in batch], counts)
        new, q = self.draw(2, sum(counts), 1, DIMS), self.draw(sum(counts), HEADS, DIMS)
        parts = list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *counts]))))
        for known, part in zip(batch, parts, strict=True):
            known.given = np.concatenate([known.given, new[:, part]], axis=1)
        exact = {n: to_numpy(v) if isinstance(v, mx.array) else v for n, v in options.items()}
        for layer, spec in enumerate(self.manager.layers):
            rows, lse = new * (layer + 1), None
            if fused:
                step.write_decode(layer, *mx.array(rows)[:, :, :, None])
                out = step.attend_decode(layer, mx.array(q)[:, :, None], window=window, **options)
            else:
                step.write(layer, *mx.array(rows))
                out, lse = step.attend(
                    layer, mx.array(q), window=window, return_lse=True, **options
                )
            narrowest = min(filter(None, (window, spec.window)), default=None)
            results = []
            for known, old, part in zip(batch, before[layer], parts, strict=True):
                recent = np.concatenate([old, rows[:, part]], axis=1)
                rough = self.rough(known.given * (layer + 1))
                results += self.expected(q[part], recent, rough, narrowest, exact)
            expected_out, expected_lse = map(np.concatenate, zip(*results, strict=True))
            compare(out.reshape(q.shape), expected_out)
            if lse is not None:
                compare_lse(lse, expected_lse)


def test_prompts_chunks_and_decodes(backend):
    model = Model(layers=LAYERS[:2])
    batch = [model.new(), model.new()]
    for counts in ([LONG + 50, 3], [4, 20], [1, LONG], [0, 40]):
        model.step(batch, counts)
    for fused in (False, True):
        model.step(batch, [1, 1], fused)


@pytest.mark.parametrize("window", [None, 5, RECENT_TOKENS, RECENT_TOKENS + 1])
@pytest.mark.parametrize("option", ["softcap", "sinks", "alibi_slopes"])
def test_options(fast_backend, window, option):
    model = Model()
    value = 2.0 if option == "softcap" else mx.array([0.02, 0.3])
    batch = [model.new(), model.new(LONG)]
    for counts in ([LONG, 2], [3, 3], [1, 1]):
        fused = counts == [1, 1] and option != "alibi_slopes"
        model.step(batch, counts, fused, window, scale=0.3, **{option: value})


def test_a_tree_of_drafts_equals_its_branches(fast_backend):
    model = Model(layers=[FULL])
    known, new, q = model.new(LONG), model.draw(2, 3, 1, DIMS), model.draw(3, HEADS, DIMS)

    def attend(rows, **options):
        step = model.manager.append([fork := known.sequence.fork()], len(rows))
        step.write(0, *mx.array(new[:, rows]))
        out = step.attend(0, mx.array(q[rows]), **options)
        assert len(fork) == LONG + len(rows)
        return out

    tree = attend([0, 1, 2], tree_mask=mx.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]]) > 0)
    compare(tree[:2], to_numpy(attend([0, 1])))
    # A slot further on, the last draft takes one more of its keys from the four bits.
    assert reference.relative_error(to_numpy(tree[2]), to_numpy(attend([0, 2])[1])) < 0.05


def test_neighbours_read_a_shared_prefix_once(fast_backend, calls):
    model = Model(layers=[FULL])
    first = model.new(800)
    batch = [first, dataclasses.replace(first, sequence=first.sequence.fork())]
    for fused in (False, True):
        model.step(batch, [1, 1], fused, sinks=mx.array([1.0, 2.0]))
    assert calls["attend_shared_prefix"] == 2


@pytest.mark.parametrize("seed", range(6))
def test_forks_trims_and_a_tight_budget(fast_backend, seed):
    options = {"stored": FORMATS[seed % 2], "block_size": [16, 5, 64][seed % 3], "trim_margin": 40}
    budget = 2 * Model(**options).manager.max_growth(0, 400, 200)
    model = Model(seed=seed, max_bytes=budget, **options)
    rng, live = model.rng, [model.new()]
    for _ in range(45):
        known, action = live[rng.integers(len(live))], rng.integers(6)
        if action == 0:
            live.append(dataclasses.replace(known, sequence=known.sequence.fork()))
        elif action == 1:
            count = int(min(rng.choice([3, 50, 300]), known.sequence.max_trim))
            known.sequence.trim(count)
            known.given = known.given[:, : len(known.sequence)]
            known.exact_from = len(known.sequence)
        else:
            batch = [known, *(other for other in live if other is not known and rng.random() < 0.5)]
            counts = [
                int(rng.choice([1, 1, 4, 32, 33, LONG])),
                *rng.choice([0, 1, 5], len(batch) - 1),
            ]
            fits = model.manager.can_append([each.sequence for each in batch], counts)
            try:
                model.step(batch, counts, fused=set(counts) == {1})
            except mp.OutOfBlocksError:
                assert not fits
                live = live[-1:] if len(live) > 1 else [model.new()]
        assert model.manager.reserved_bytes <= model.manager.max_bytes
    del live, known, batch
    assert model.manager.used_bytes == 0


@pytest.mark.parametrize("last_step", [17, 200])
def test_rejected_drafts_cost_no_recent_token(last_step):
    model = Model(layers=[FULL])
    known = model.new(LONG)
    model.step([known], [last_step])
    known.sequence.trim(16)
    known.given = known.given[:, :-16]
    model.step([known], [1])


def test_a_step_that_is_trimmed_unwritten_leaves_the_recent_tokens():
    model = Model(layers=[FULL])
    known, other = model.new(LONG), model.new(LONG)
    model.manager.append([other.sequence, known.sequence], [40, 5])
    known.sequence.trim(5)
    model.step([known], [1])


def test_an_interrupted_append_loses_no_recent_token():
    model = Model(layers=[FULL])
    for line in itertools.count(0, 13):
        batch = [model.new(LONG), model.new(LONG)]
        sequences = [known.sequence for known in batch]
        was_interrupted = interrupted(
            lambda both=sequences: model.manager.append(both, [2, 40]), nth_line(line)
        )
        sequences[0].trim(len(sequences[0]) - LONG)
        model.step(batch[:1], [1])
        if not was_interrupted:
            break
    del batch, sequences
    assert line > 100 and model.manager.used_bytes == 0


def test_restore_keeps_the_last_tokens_exact():
    model = Model()
    given = model.draw(2, 200, 1, DIMS)
    contents = [tuple(mx.array(given * (layer + 1))) for layer in range(len(LAYERS))]
    model.step([Known(model.manager.restore(200, contents), given.astype(np.float64))], [2])


@pytest.mark.parametrize("layers", [[FULL], LAYERS], ids=["full", "windows"])
@pytest.mark.parametrize("place", ["memory", "disk"])
def test_a_prefix_keeps_its_recent_tokens_and_a_part_of_it_rebuilds_them(tmp_path, layers, place):
    model, tokens = Model(layers=layers), list(range(300))
    known = model.new(299)
    model.step([known], [1])
    prefixes = mp.PrefixCache(model.manager, directory=tmp_path, namespace="test")
    prefixes.insert(tokens, known.sequence)
    if place == "disk":
        prefixes.close()
        model = Model(layers=layers, block_size=8)
        prefixes = mp.PrefixCache(model.manager, directory=tmp_path, namespace="test")
    for length in (100, 250, 290, 300):
        sequence = prefixes.match([*tokens[:length], -1])
        if len(layers) == 1 or length == 300:
            assert len(sequence) == length
        found = Known(sequence, known.given[:, : len(sequence)], 0 if length >= 290 else length)
        model.step([found], [3])
    prefixes.close()


def test_eviction_keeps_the_recent_tier_in_step(fast_backend):
    """All values are equal but the latest, so each output tells how often those were counted."""
    eviction = mp.Eviction(200, recent=RECENT_TOKENS + 5)
    manager = mp.BlockManager([FULL], kv_cache_dtype="int4", eviction=eviction)
    sequence, rng = manager.new_sequence(), np.random.default_rng(0)
    for count in [250, 1, 1, 40, *[1] * 30]:
        step, (k, v) = (
            manager.append([sequence], count),
            mx.array(rng.normal(size=(2, count, 1, DIMS))),
        )
        step.write(0, k, v)
        out = step.attend(0, k, sinks=mx.array([0.5]))
        arrays = [to_numpy(rows).swapaxes(0, 1)[None] for rows in sequence.read(0)]
        lengths = np.array([arrays[0].shape[2]])
        expected = reference.attention(
            to_numpy(k[-1:]), *arrays, None, lengths, sinks=np.array([0.5])
        )
        compare(out[-1:], expected[0])
    assert sequence.evicted >= 80
    assert sequence.max_trim <= len(sequence) - sequence.evicted - RECENT_TOKENS


def test_a_long_sequence_takes_little_more_than_a_quarter():
    def used(stored):
        manager = mp.BlockManager([mp.LayerSpec(1, 128, dtype=mx.bfloat16)], kv_cache_dtype=stored)
        manager.append([sequence := manager.new_sequence()], 32768)
        assert sequence.layer_bytes(0) == manager.used_bytes <= manager.max_growth(0, 32768, 32768)
        return manager.used_bytes

    assert used("int4") / used("auto") < 0.275


def test_a_window_within_the_recent_tokens_is_stored_once():
    layers = [dataclasses.replace(FULL, window=RECENT_TOKENS)]
    managers = [mp.BlockManager(layers, kv_cache_dtype=stored) for stored in ("auto", "int4")]
    assert len({manager.max_growth(0, 1000, 16) for manager in managers}) == 1


@pytest.mark.parametrize("budget", [256, 512])
def test_eviction_leaves_room_to_trim_drafts(budget):
    model = Model(layers=[FULL], eviction=mp.Eviction(budget), trim_margin=16)
    sequence, rows = model.manager.new_sequence(), mx.array(model.draw(budget, 1, DIMS))
    for count in (budget, 1):
        step = model.manager.append([sequence], count)
        step.write(0, rows[:count], rows[:count])
        step.attend(0, rows[:count])
    assert sequence.evicted and sequence.max_trim >= 17


def test_a_prompt_is_never_held_at_full_size():
    layers, tokens = 24, 1024
    manager = mp.BlockManager(
        [mp.LayerSpec(2, 64, dtype=mx.float32)] * layers, kv_cache_dtype="int4"
    )
    step, x = manager.append([sequence := manager.new_sequence()], tokens), mx.ones((tokens, 2, 64))
    mx.eval(x)
    before = memory_baseline()
    for layer in range(layers):
        step.write(layer, x + 1, x + 2)
        x = step.attend(layer, x)
    mx.eval(x)
    mx.synchronize()
    assert mx.get_active_memory() - before < 4 * x.nbytes and len(sequence) == tokens


def test_a_layer_can_be_attended_again_after_later_ones():
    model = Model(layers=[FULL, FULL])
    step = model.manager.append([sequence := model.manager.new_sequence()], 40)
    rows = mx.array(model.draw(40, 1, DIMS))
    step.write(0, rows, rows)
    first = step.attend(0, rows)
    compare(step.attend(0, rows), to_numpy(first))
    step.write(1, rows, rows)
    error = reference.relative_error(to_numpy(step.attend(0, rows)), to_numpy(first))
    assert 0 < error < 0.3 and len(sequence) == 40


def test_what_cannot_work_is_refused_by_name():
    model = Model(layers=[FULL])
    step = model.manager.append([sequence := model.manager.new_sequence()], 200)
    rows = mx.zeros((len(sequence), 1, DIMS))
    step.write(0, rows, rows)
    refused = {
        "mask": mx.array([True]),
        "key_indices": mx.zeros((200, 1, 1), mx.int32),
        "cache_indirection": mx.zeros((1, 1, 200), mx.int32),
        "causal": False,
        "tree_mask": mx.ones((200, 200), mx.bool_),
    }
    for name, value in refused.items():
        with pytest.raises(ValueError, match=rf"{name}.* cannot apply to layer 0, .* 'int4'"):
            step.attend(0, rows, **{name: value})
    with pytest.raises(ValueError, match="index_scores cannot apply"):
        step.index_scores(0, rows, rows[..., 0])
    with pytest.raises(
        ValueError, match=f"at least {RECENT_TOKENS} recent tokens, but recent is 32"
    ):
        mp.BlockManager([FULL], kv_cache_dtype="k8v4", eviction=mp.Eviction(512, recent=32))
    for call in (step.block_tables, sequence.read, model.manager.pending_writes):
        with pytest.raises(ValueError, match="layer must be 0 to 0"):
            call(-1)
