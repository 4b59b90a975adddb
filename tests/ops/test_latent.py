"""Latent caches, whose values are the first dims of their keys."""

import dataclasses
import functools

import mlx.core as mx
import numpy as np
import pytest
from support import attend, attention_launches, check, same_bits

import mlx_paged as mp
from mlx_paged._testing.problems import compare, quantised, random_problem, to_numpy

pytestmark = pytest.mark.usefixtures("backend")

DEEPSEEK = {"dtype": mx.bfloat16, "head_dim": 576, "value_dim": 512, "kv_heads": 1, "latent": True}
# Neither the keys nor the values fill their slices.
SMALL = {"dtype": mx.float16, "head_dim": 104, "value_dim": 72, "kv_heads": 1, "latent": True}


@pytest.mark.parametrize("stored", [None, "int8"])
def test_deepseek_s_sizes(tiles, stored):
    problem = random_problem([0, 45, 150], heads=20, **DEEPSEEK)
    problem = quantised(problem, stored) if stored else problem
    check(problem)
    check(problem, num_splits=2)


def test_a_batch_of_prompts_and_decodes_on_several_heads():
    check(random_problem([60, 7, 33], [25, 1, 2], heads=8, window=40, **SMALL | {"kv_heads": 2}))


def test_values_as_wide_as_the_keys():
    check(random_problem([40, 9], latent=True))


def test_the_kernel_reads_each_token_once(backend, launches):
    check(random_problem([50], heads=2, **SMALL))
    assert [x.size("lt") for x in attention_launches(launches)] == [1] * (backend != "cpu")


@pytest.mark.parametrize("dim", [3, 100], ids=["of the value", "of the key alone"])
def test_a_nan_reaches_just_the_rows_that_see_it(dim):
    problem = random_problem([45], [6], heads=4, **SMALL)
    expected = problem.expected()[0]
    problem.k_cache[problem.block_tables[0, 2], 0, 43 % 16, dim] = mx.nan
    out, lse = attend(problem)
    compare(out[:4], expected[:4])
    assert mx.isnan(out[4:]).all()
    assert mx.isnan(lse[4:]).all()


def test_a_shared_prefix():
    problem = random_problem([50], [3], heads=4, **SMALL)
    q, k_cache, _, tables, _ = problem.arrays
    parts = tables[:, :2], mx.array([32]), tables[:, 2:], mx.array([18])
    problem.compare(mp.shared_prefix_attention(q, k_cache, None, *parts, **problem.options))


def test_writes_take_keys_alone():
    k, slots = mx.random.normal((3, 1, 64), key=mx.random.key(0)), mx.array([17, -1, 2])
    empty, scales = mx.zeros((2, 1, 16, 64)), mx.zeros((2, 1, 16))
    k_cache, v_cache = mp.reshape_and_cache(k, None, empty, None, slots)
    assert v_cache is None
    assert same_bits(k_cache, mp.reshape_and_cache(k, k, empty, empty, slots)[0])

    empty = empty.astype(mx.int8)
    alone = mp.quantize_and_cache(k, None, empty, None, scales, None, slots)
    both = mp.quantize_and_cache(k, k, empty, empty, scales, scales, slots)
    assert alone[1::2] == (None, None)
    assert all(map(same_bits, alone[::2], both[::2]))


@pytest.mark.parametrize(("stored", "bytes_per_token"), [("auto", 1152), ("int8", 580)])
def test_a_pool_stores_a_token_once(stored, bytes_per_token):
    pool = mp.KVPool(
        3, 1, 576, dtype=mx.bfloat16, v_head_dim=512, latent=True, kv_cache_dtype=stored
    )
    assert pool.latent
    assert pool.nbytes == 48 * bytes_per_token

    problem = random_problem([40], heads=20, block_size=None, **DEEPSEEK)
    keys, batch = problem.k_cache[0, 0, :40, None], (mx.arange(3)[None], problem.context_lens)
    pool.write(keys[:39], None, mx.arange(39))
    out = pool.step(problem.q, keys[39:], None, *batch)
    k, v = pool.gather(mx.arange(40))
    np.testing.assert_allclose(to_numpy(k), to_numpy(keys), atol=0 if stored == "auto" else 0.04)
    assert same_bits(v, k[..., :512])
    assert same_bits(out, pool.attend(problem.q, *batch))
    dataclasses.replace(problem, k_cache=k.swapaxes(0, 1)[None]).compare(out)


def test_a_shapeless_compile_checks_the_new_head_size():
    @functools.partial(mx.compile, shapeless=True)
    def run(q, k_cache, lengths):
        return mp.paged_attention(q, k_cache, None, None, lengths, v_head_dim=64)

    run(mx.zeros((1, 1, 64)), mx.zeros((1, 1, 4, 64)), mx.array([4]))
    with pytest.raises(ValueError, match="v_head_dim must be a multiple of 8 from 8 to"):
        run(mx.zeros((1, 1, 32)), mx.zeros((1, 1, 4, 32)), mx.array([4]))


def latent_pool(**given):
    return mp.KVPool(1, 1, 64, dtype=mx.float32, **{"v_head_dim": 32, "latent": True} | given)


CACHE, ROWS, ONE = mx.zeros((1, 1, 16, 64)), mx.zeros((1, 1, 64)), mx.array([1])


def attend_to(k_cache=CACHE, v_cache=None, **options):
    return mp.paged_attention(ROWS, k_cache, v_cache, None, ONE, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (attend_to, TypeError, "v_cache must be an mx.array, unless v_head_dim"),
        (lambda: attend_to(v_cache=CACHE, v_head_dim=8), ValueError, "v_cache must be None"),
        (lambda: attend_to(v_head_dim=72), ValueError, "v_head_dim must be .* 64, but is 72"),
        (lambda: attend_to(v_head_dim=12), ValueError, "v_head_dim must be a multiple of 8"),
        (lambda: attend_to(v_head_dim=0), ValueError, "v_head_dim must be a multiple of 8"),
        (lambda: attend_to(v_head_dim=8, v_scale=1.0), ValueError, "v_scale must be None"),
        (
            lambda: attend_to(CACHE.reshape(1, 1, 16, 16, 4), v_head_dim=8),
            ValueError,
            "A latent k_cache must have shape",
        ),
        (lambda: mp.reshape_and_cache(ROWS, ROWS, CACHE, None, ONE), TypeError, "v_cache must be"),
        (lambda: mp.reshape_and_cache(ROWS, None, CACHE, CACHE, ONE), TypeError, "v must be an"),
        (lambda: latent_pool(v_head_dim=72), ValueError, "at most head_dim, 64, but is 72"),
        (lambda: latent_pool(latent=1), ValueError, "latent must be True or False"),
        (lambda: latent_pool().write(ROWS, ROWS, ONE), ValueError, "v must be None"),
        (lambda: latent_pool(latent=False).write(ROWS, None, ONE), TypeError, "v must be an"),
        (
            lambda: latent_pool().step(ROWS, ROWS, None, None, ONE, rope_dims=8),
            ValueError,
            "rope_dims must be 0",
        ),
        (
            lambda: latent_pool().attend(ROWS, None, ONE, v_head_dim=8),
            ValueError,
            "keeps its own v_head_dim",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
