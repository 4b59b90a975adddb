"""Masks, selected keys and index scores in a step, whose positions count freed tokens too."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_paged as mp
from mlx_paged._base.options import OPTIONS, supported_by

HEADS = 2


def make_step(rng, window, counts, **options):
    """Also returns each row's position, and the keys of its whole sequence."""
    layer = mp.LayerSpec(1, 8, dtype=mx.float32, window=window, latent=True)
    manager = mp.BlockManager([layer], block_size=4, **options)
    starts = rng.integers(1, 40, len(counts)).tolist()
    keys = rng.standard_normal((len(counts), 48, 1, 8), np.float32)
    sequences = [manager.new_sequence() for _ in counts]
    for added in (starts, counts):
        new = [k[len(s) : len(s) + n] for k, s, n in zip(keys, sequences, added, strict=True)]
        step = manager.append(sequences, added)
        step.write(0, mx.array(np.concatenate(new)), None)
    return step, sequences, np.array(step.positions), np.repeat(keys[:, :, 0], counts, axis=0)


def visible(positions, window):
    behind = positions[:, None] - np.arange(48)
    return (behind >= 0) & (behind < (window or 48))


@pytest.mark.parametrize("seed", range(8))
def test_masks_and_indices_name_absolute_positions(fast_backend, seed):
    rng = np.random.default_rng(seed)
    window, span = [None, 5, 9, 14][seed % 4], int(rng.integers(1, 6))
    counts = [1, 1, 1] if seed < 4 else [5, 0, 2]
    step, _, positions, keys = make_step(rng, window, counts)
    q = rng.standard_normal((len(keys), HEADS, 8), np.float32)
    mask = rng.random((len(keys), HEADS, 48)) < 0.7
    # Around each query, so that some fall behind the window and some ahead of the query.
    indices = positions[:, None, None] // span + rng.integers(-9, 2, (len(keys), 1, 8))
    times = (indices[..., None] == np.arange(48) // span).sum(axis=2)
    masking = {"mask": mx.array(mask)}
    selecting = {"key_indices": mx.array(indices.astype(np.int32)), "key_span": span}
    for options, seen in ((masking, mask), (selecting, times), (masking | selecting, mask * times)):
        weights = np.exp(np.einsum("thd,tjd->thj", q, keys, dtype=np.float64) / 8**0.5)
        weights *= seen * visible(positions, window)[:, None]
        expected = weights @ keys / np.maximum(weights.sum(axis=2, keepdims=True), 1e-30)
        np.testing.assert_allclose(step.attend(0, mx.array(q), **options), expected, atol=1e-5)


@pytest.mark.parametrize("window", [None, 6])
def test_beams_name_absolute_positions(fast_backend, window):
    rng = np.random.default_rng(2)
    keys, q = (rng.standard_normal((2, count, 8), np.float32) for count in (30, HEADS))
    layer = mp.LayerSpec(1, 8, dtype=mx.float32, window=window, latent=True)
    manager = mp.BlockManager([layer], block_size=4)
    sequences = [manager.restore(29, [(mx.array(k[:29, None]), None)]) for k in keys]
    step = manager.append(sequences)
    step.write(0, mx.array(keys[:, 29:]), None)
    beams = rng.integers(0, 2, (2, 30), np.int32)
    seen = keys[beams, np.arange(30)][:, -(window or 30) :]
    weights = np.exp(q @ seen.swapaxes(1, 2) / 8**0.5)
    actual = step.attend(0, mx.array(q), cache_indirection=mx.array(beams[None]))
    np.testing.assert_allclose(actual, weights @ seen / weights.sum(2, keepdims=True), atol=1e-5)


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("counts", [[1, 1], [4, 0, 3]], ids=["decode", "chunks"])
def test_index_scores_have_a_column_for_each_position(fast_backend, window, counts):
    rng = np.random.default_rng(1)
    step, sequences, positions, keys = make_step(rng, window, counts)
    q = rng.standard_normal((len(keys), HEADS, 8), np.float32)
    weights = rng.standard_normal((len(keys), HEADS), np.float32)
    scores = np.einsum("th,thj->tj", weights, np.einsum("thd,tjd->thj", q, keys).clip(0))
    capacity = -(-max(map(len, sequences)) // 4) * 4
    expected = np.where(visible(positions, window), scores, -np.inf)[:, :capacity]
    actual = step.index_scores(0, mx.array(q), mx.array(weights))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_index_scores_see_a_decode_that_was_put_off(fast_backend):
    manager = mp.BlockManager([mp.LayerSpec(1, 8, dtype=mx.float32, latent=True)])
    step, q = manager.append([_ := manager.new_sequence()]), mx.ones((1, 1, 8))
    with pytest.raises(ValueError, match="Call write first"):
        step.index_scores(0, q, mx.ones((1, 1)))
    step.write_decode(0, mx.ones((1, 1, 1, 8)), None)
    assert step.index_scores(0, q, mx.ones((1, 1)))[0, :2].tolist() == [8, -np.inf]


def test_a_layer_that_evicts_refuses_them_by_name():
    eviction = mp.Eviction(64, recent=5, queries=3)
    step, *_ = make_step(np.random.default_rng(0), None, [1], eviction=eviction)
    q = mx.ones((1, HEADS, 8))
    options = {"mask": mx.ones((1, 1, 48)), "key_indices": mx.array([[[0]]]), "key_span": 2}
    options["cache_indirection"] = mx.zeros((1, 1, 48), mx.int32)
    for name, value in options.items():
        with pytest.raises(ValueError, match=f"{name} cannot apply to layer 0, which evicts"):
            step.attend(0, q, **{name: value})
    with pytest.raises(ValueError, match="index_scores cannot apply to layer 0, which evicts"):
        step.index_scores(0, q, mx.ones((1, HEADS)))
    defaults = {name: OPTIONS[name].default for name in options}
    assert mx.array_equal(step.attend(0, q, **defaults), step.attend(0, q))


def test_a_step_takes_its_column_of_the_options_and_refuses_the_rest():
    step, *_ = make_step(np.random.default_rng(0), None, [1, 1])
    q = mx.ones((2, HEADS, 8))
    defaults = {name: OPTIONS[name].default for name in supported_by("batch")}
    assert mx.array_equal(step.attend(0, q, **defaults), step.attend(0, q))
    for name in {*OPTIONS, "misspelt"} - {*defaults, "plan"}:
        with pytest.raises(TypeError, match=rf"^\[BatchStep.attend\] .*no (option )?{name}\b"):
            step.attend(0, q, **{name: 7})
