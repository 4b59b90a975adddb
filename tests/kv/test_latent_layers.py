"""Layers that store keys only."""

import mlx.core as mx
import numpy as np
import pytest
from support import attention_launches

import mlx_paged as mp

LATENT = mp.LayerSpec(1, 24, dtype=mx.float32, v_head_dim=16, latent=True)
KEYS = mx.random.normal((23, 1, 24), key=mx.random.key(0))


def make_manager(*layers, **options):
    return mp.BlockManager(layers or [LATENT], block_size=4, **options)


def filled(manager, count):
    sequence = manager.new_sequence()
    manager.append([sequence], count).write(0, KEYS[:count], None)
    return sequence


@pytest.mark.parametrize(("stored", "token_bytes"), [("auto", 96), ("int8", 28), ("fp8", 28)])
def test_a_token_takes_its_key_alone(stored, token_bytes):
    manager = make_manager(kv_cache_dtype=stored, max_bytes=20 * token_bytes)
    sequence = filled(manager, 20)
    assert manager.used_bytes == manager.max_growth(0, 20, 20) == 20 * token_bytes
    assert not manager.can_append([sequence])
    k, v = sequence.read(0)
    assert mx.allclose(k, KEYS[:20], rtol=1 / 16, atol=0.02) and mx.array_equal(v, k[..., :16])


@pytest.mark.parametrize("window", [None, 6])
def test_steps_equal_those_of_a_layer_with_values(fast_backend, window):
    sizes = {"dtype": mx.float32, "v_head_dim": 16, "window": window}
    manager = make_manager(mp.LayerSpec(1, 24, **sizes, latent=True), mp.LayerSpec(1, 24, **sizes))
    sequences = [manager.new_sequence(), manager.new_sequence()]
    step, q = manager.append(sequences, [18, 5]), mx.random.normal((23, 3, 24))
    step.write(0, KEYS, None)
    step.write(1, KEYS, KEYS[..., :16])
    assert mx.allclose(step.attend(0, q), step.attend(1, q), atol=1e-5)

    step = manager.append([*sequences, sequences[0].fork()])
    k, q = KEYS[:3, :, None], q[:3, :, None]
    step.write_decode(0, k, None)
    step.write_decode(1, k, k[..., :16])
    outs = [step.attend_decode(layer, q, softcap=2.0) for layer in (0, 1)]
    assert mx.allclose(*outs, atol=1e-5)
    assert mx.allclose(outs[0][:, :, 0], step.attend(1, q[:, :, 0], softcap=2.0), atol=1e-5)


@pytest.mark.parametrize(
    ("heads", "head_dim", "v_head_dim", "latent"), [(20, 576, 512, True), (64, 192, 128, False)]
)
def test_a_step_is_planned_for_the_size_of_its_values(
    kernel_backend, tiles, launches, heads, head_dim, v_head_dim, latent
):
    sizes = {"dtype": mx.bfloat16, "v_head_dim": v_head_dim, "latent": latent}
    q = mx.zeros((2, heads, head_dim), mx.bfloat16)
    pool = mp.KVPool(1, 1, head_dim, **sizes)
    mx.eval(pool.attend(q, mx.zeros((2, 128), mx.int32), mx.array([1, 1])))
    (unplanned,) = attention_launches(launches)

    wide = mp.LayerSpec(1, head_dim, dtype=mx.bfloat16)
    manager = mp.BlockManager([wide, mp.LayerSpec(1, head_dim, **sizes)])
    sequences = [manager.new_sequence() for _ in range(2)]
    manager.append(sequences, [2047, 1])
    step = manager.append(sequences)
    k = q[:, :1]
    step.write(0, k, k)
    step.write(1, k, None if latent else k[..., :v_head_dim])
    step.attend(0, q)  # its plan must not serve the next layer
    mx.eval(step.attend(1, q))
    assert [launch.grid for launch in attention_launches(launches)] == [unplanned.grid]


def test_restore_takes_a_read_or_keys_alone():
    manager = make_manager()
    k, v = filled(manager, 9).read(0)
    for contents in ((k, v), (k, None)):
        assert mx.array_equal(manager.restore(9, [contents]).read(0)[0], KEYS[:9])
    with pytest.raises(ValueError, match=r"values of layer 0 must be \[tokens, 1, 16\]"):
        manager.restore(9, [(k, k)])
    assert manager.used_bytes == 0


def test_values_are_given_exactly_where_they_are_stored():
    manager = make_manager(LATENT, mp.LayerSpec(1, 24, dtype=mx.float32))
    step, k = manager.append([sequence := manager.new_sequence()]), KEYS[:1]
    for write, rows in ((step.write, k), (step.write_decode, k[:, :, None])):
        with pytest.raises((TypeError, ValueError), match=r"\bv\b"):
            write(0, rows, rows[..., :16])
        with pytest.raises((TypeError, ValueError), match=r"\bv\b"):
            write(1, rows, None)
    with pytest.raises(TypeError, match=r"values of layer 1 must be an mx\.array"):
        manager.restore(1, [(k, None), (k, None)])
    step.write(0, k, None)
    assert mx.array_equal(sequence.read(0)[0], k)


@pytest.mark.parametrize("stored", ["auto", "int8"])
def test_prefixes_come_back_from_disk(tmp_path, stored):
    tokens = np.arange(23)
    manager = make_manager(kv_cache_dtype=stored)
    with mp.PrefixCache(manager, directory=tmp_path) as prefixes:
        prefixes.insert(tokens, sequence := filled(manager, 23))
    with mp.PrefixCache(make_manager(kv_cache_dtype=stored), directory=tmp_path) as prefixes:
        assert mx.array_equal(prefixes.match(tokens[:21]).read(0)[0], sequence.read(0)[0][:21])
    with_values = mp.LayerSpec(1, 24, dtype=mx.float32, v_head_dim=16)
    other = make_manager(with_values, kv_cache_dtype=stored)
    with mp.PrefixCache(other, directory=tmp_path) as prefixes:
        assert len(prefixes.match(tokens)) == 0


@pytest.mark.parametrize("entry", [KEYS[:9], KEYS[:2], (KEYS[:9],), None])
def test_restore_says_that_it_takes_pairs(entry):
    with pytest.raises(ValueError, match=r"contents\[0\] must be a pair.*\(keys, None\)"):
        make_manager(LATENT).restore(9, [entry])
