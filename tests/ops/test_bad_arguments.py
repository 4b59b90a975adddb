"""Wrong shapes, types and options raise at the call, and say what is wrong."""

import inspect

import mlx.core as mx
import numpy as np
import pytest

import mlx_paged as mp


def ints(*shape):
    return mx.zeros(shape, mx.int32)


CACHE = mx.zeros((5, 2, 16, 64))
GOOD = {
    "q": mx.zeros((3, 4, 64)),
    "k": mx.zeros((3, 2, 64)),
    "v": mx.zeros((3, 2, 64)),
    "k_cache": CACHE,
    "v_cache": CACHE,
    "block_tables": ints(3, 2),
    "context_lens": ints(3),
    "prefix_tables": ints(1, 2),
    "prefix_lens": ints(1),
    "slot_mapping": ints(3),
    "caches": [CACHE],
    "src": ints(2),
    "dst": ints(2),
    "outs": mx.zeros((2, 3, 4, 8)),
    "lses": mx.zeros((2, 3, 4)),
    "batch_size": 3,
    "num_heads": 4,
    "num_kv_heads": 2,
    "block_m": 8,
    "block_n": 8,
    "max_splits": 4,
    "num_blocks": 2,
    "head_dim": 64,
    "dtype": mx.float16,
    "cache_kv": mx.zeros((2, 1, 2, 9, 64), mx.uint8),
}
VLLM = {"k_cache": mx.zeros((5, 2, 16, 16, 4)), "v_cache": mx.zeros((5, 2, 64, 16))}
INT8 = dict.fromkeys(["k_cache", "v_cache"], CACHE.astype(mx.int8))
UINT8 = dict.fromkeys(["k_cache", "v_cache"], CACHE.astype(mx.uint8))
SCALES = dict.fromkeys(["k_scale", "v_scale"], mx.ones((5, 2, 16)))
PROMPTS = dict.fromkeys("kv", mx.zeros((1, 2, 9, 64)))
ODD = mx.zeros((5, 2, 16, 60))
PLAN = mp.plan_attention(mx.zeros((2, 4, 64)), CACHE, ints(2, 2), ints(2))


def call(operation, changes):
    parameters = inspect.signature(operation).parameters
    return operation(**{**{name: GOOD[name] for name in parameters if name in GOOD}, **changes})


# The words that each message must hold, besides the operation's name.
WRONG_VALUES = {
    mp.paged_attention: [
        ({"q": mx.zeros((3, 64))}, "q|[T, H, D]|(3, 64)"),
        ({"q": ints(3, 4, 64)}, "q|float32, float16 or bfloat16|int32"),
        ({"q": mx.zeros((3, 4, 64), mx.float16)}, "q|k_cache|float16|float32"),
        ({"q": mx.zeros((3, 4, 32))}, "q|k_cache|head size|(3, 4, 32)|(5, 2, 16, 64)"),
        ({"q": mx.zeros((3, 3, 64))}, "q has 3|k_cache has 2|multiple"),
        ({"q": mx.zeros((4, 4, 64))}, "q|context_lens|(4, 4, 64)|(3,)"),
        ({"q": mx.zeros((3, 4, 60)), "k_cache": ODD}, "q|multiple of 8|60"),
        ({"k_cache": mx.zeros((5, 2, 16))}, "k_cache|[blocks, Hkv, block_size, D]|(5, 2, 16)"),
        ({"k_cache": mx.zeros((5, 0, 16, 64))}, "k_cache|at least one head"),
        ({"v_cache": mx.zeros((5, 2, 16, 584))}, "v_cache|576|584"),
        ({"v_cache": mx.zeros((4, 2, 16, 64))}, "v_cache|k_cache|blocks|(4, 2, 16, 64)"),
        ({"v_cache": mx.zeros((5, 1, 16, 64))}, "v_cache|k_cache|heads"),
        ({"v_cache": mx.zeros((5, 2, 8, 64))}, "v_cache|k_cache|block size"),
        ({"v_cache": CACHE.astype(mx.float16)}, "v_cache|k_cache|float16|float32"),
        ({"block_tables": mx.zeros((3, 2))}, "block_tables|integer|float32"),
        ({"block_tables": ints(2, 2)}, "block_tables|context_lens|(2, 2)|(3,)"),
        ({"block_tables": None, "k_cache": CACHE[:2]}, "block_tables|k_cache|3 sequences"),
        ({"context_lens": ints(3, 1)}, "context_lens|[S]|(3, 1)"),
        ({"cu_seqlens_q": ints(3)}, "cu_seqlens_q|context_lens|(3,)"),
        ({"scale": float("nan")}, "scale|finite|nan"),
        ({"scale": "0.1"}, "scale|float|str"),
        ({"softcap": -1.0}, "softcap|-1"),
        ({"causal": "no"}, "causal|True or False|str"),
        ({"window": 0}, "window|at least 1|0"),
        ({"window": 2.5}, "window|int|float"),
        ({"window": 4, "causal": False}, "window|causal"),
        ({"alibi_slopes": mx.zeros(2)}, "alibi_slopes|q|heads|(2,)"),
        ({"sinks": mx.zeros((1, 4))}, "sinks|[H]|(1, 4)"),
        ({"tree_mask": ints(3, 1)}, "tree_mask|bool|int32"),
        ({"tree_mask": mx.zeros((2, 1), mx.bool_)}, "tree_mask|q|(2, 1)"),
        (INT8, "8-bit|k_scale|None"),
        ({**INT8, "k_scale": 1.0}, "8-bit|v_scale|None"),
        ({**UINT8, **SCALES}, "uint8|kv_cache_dtype|fp8|auto"),
        ({**INT8, **SCALES, "kv_cache_dtype": "fp8"}, "fp8|k_cache|uint8|int8"),
        ({"kv_cache_dtype": "int4"}, "kv_cache_dtype|int4"),
        ({"v_scale": 1.0}, "v_scale|8-bit|float32"),
        ({**INT8, **SCALES, "k_scale": 0.0}, "k_scale|not 0"),
        ({**INT8, **SCALES, "k_scale": mx.ones(2)}, "k_scale|(5, 2, 16)|(2,)"),
        ({**INT8, **SCALES, "v_scale": mx.ones((1, 3, 1))}, "v_scale|(5, 2, 16)|(1, 3, 1)"),
        ({**INT8, **SCALES, "v_scale": mx.array(1, mx.float16)}, "v_scale|float32|float16"),
        ({"cache_indirection": ints(2, 2, 9)}, "cache_indirection|context_lens|(2, 2, 9)"),
        ({"num_splits": 0}, "num_splits|at least 1|0"),
        ({"num_splits": ints(2)}, "num_splits|context_lens|(2,)"),
        ({"plan": PLAN}, "plan|2 sequences|3 sequences"),
        ({"plan": PLAN, "num_splits": 2}, "plan|num_splits"),
    ],
    mp.paged_attention_v1: [
        ({}, "k_cache|[blocks, Hkv, D/x, block_size, x]|(5, 2, 16, 64)"),
        ({**VLLM, "q": mx.zeros((3, 4, 32))}, "q|k_cache|head size"),
    ],
    mp.paged_attention_v2: [
        ({**VLLM, "v_cache": CACHE}, "v_cache|[blocks, Hkv, D, block_size]|(5, 2, 16, 64)"),
    ],
    mp.shared_prefix_attention: [
        ({"window": 4}, "window|not support"),
        ({"prefix_lens": ints(2)}, "prefix_lens|cu_seqlens_prefix|(2,)"),
        ({"prefix_tables": ints(2, 2)}, "prefix_tables|prefix_lens|(2, 2)"),
        ({"prefix_tables": ints(2)}, "prefix_tables|[P, max_blocks]|(2,)"),
        ({"prefix_lens": mx.zeros(1)}, "prefix_lens|integer|float32"),
        ({"cu_seqlens_prefix": ints(3)}, "cu_seqlens_prefix|prefix_lens|(3,)"),
        ({"return_lse": "yes"}, "return_lse|True or False|str"),
    ],
    mp.plan_attention: [
        ({"max_query_len": -1}, "max_query_len|at least 0|-1"),
        ({"v_cache": None, "v_head_dim": 72}, "v_head_dim|64|72"),
        ({"v_head_dim": 32}, "v_head_dim|v_cache must be None"),
        ({"v_cache": mx.zeros((5, 2, 16))}, "v_cache|(5, 2, 16)"),
        ({"v_cache": mx.zeros((5, 2, 16, 0))}, "v_cache|head size|(5, 2, 16, 0)"),
    ],
    mp.merge_attention_states: [
        ({"outs": mx.zeros((3, 4, 8))}, "outs|[N, T, H, Dv]|(3, 4, 8)"),
        ({"lses": mx.zeros((2, 3, 5))}, "lses|outs|(2, 3, 5)|(2, 3, 4, 8)"),
        ({"lses": mx.zeros((2, 3, 4), mx.float16)}, "lses|float32|float16"),
    ],
    mp.prepare_varlen_num_blocks: [
        ({"num_heads": 5}, "num_heads|num_kv_heads|5 and 2"),
        ({"block_n": 0}, "block_n|at least 1|0"),
        ({"seqlen_k": -1}, "seqlen_k|at least 0|-1"),
        ({"cu_seqlens_k": ints(3)}, "cu_seqlens_k|4 entries|(3,)"),
        ({"leftpad_k": mx.zeros(3)}, "leftpad_k|integer|float32"),
    ],
    mp.reshape_and_cache: [
        ({"k": mx.zeros((3, 2, 32))}, "k|k_cache|head size|(3, 2, 32)"),
        ({"v": mx.zeros((3, 1, 64))}, "v|v_cache|heads|(3, 1, 64)"),
        ({"v": mx.zeros((3, 2, 64), mx.float16)}, "v|v_cache|float16|float32"),
        ({"slot_mapping": ints(2)}, "k|slot_mapping|(2,)"),
    ],
    mp.quantize_and_cache: [
        (SCALES, "k_cache|int8 or uint8|float32"),
        ({**INT8, **SCALES, "k_scale": mx.ones((1, 2, 1))}, "k_scale|(5, 2, 16)|(1, 2, 1)"),
    ],
    mp.write_int8_cache_kv: [
        ({}, "k|[B, H, L, D]|(3, 2, 64)"),
        ({**PROMPTS, "v": mx.zeros((1, 2, 8, 64))}, "v|k|(1, 2, 8, 64)"),
        (
            {**PROMPTS, "cache_kv": mx.zeros((2, 1, 2, 8, 64), mx.uint8)},
            "cache_kv|(2, 1, 2, 8, 64)",
        ),
        ({**PROMPTS, "cache_kv": ints(2, 1, 2, 9, 64)}, "cache_kv|uint8|int32"),
    ],
    mp.masked_multihead_attention: [
        ({"rope_dims": 3}, "rope_dims|even|3"),
        ({"rope_dims": 66}, "rope_dims|64|66"),
        ({"rope_dims": 8, "rope_freqs": mx.ones(8)}, "rope_freqs|rope_dims|(8,)"),
        ({"rope_dims": 8, "rope_base": 0}, "rope_base|positive|0"),
        ({"cyclic_window": 0}, "cyclic_window|at least 1|0"),
        ({"k": mx.zeros((2, 2, 64))}, "k|context_lens|(2, 2, 64)"),
    ],
    mp.copy_blocks: [
        ({"dst": ints(3)}, "src|dst|(2,)|(3,)"),
        ({"caches": [CACHE, mx.array(0)]}, "caches[1]|()"),
    ],
    mp.KVPool: [
        ({"num_blocks": -1}, "num_blocks|-1"),
        ({"num_blocks": 2**30}, "num_blocks|block_size|at most"),
        ({"head_dim": 60}, "head_dim|multiple of 8|60"),
        ({"block_size": 1.5}, "block_size|int|1.5"),
        ({"kv_cache_dtype": "uint8"}, "kv_cache_dtype|int8|fp8|uint8"),
        ({"dtype": mx.int32}, "dtype|int32"),
        ({"dtype": "float16"}, "dtype|mx.float16"),
    ],
}

WRONG_TYPES = {
    mp.paged_attention: [
        ({"q": np.zeros((3, 4, 64))}, "q|mx.array|ndarray"),
        ({"context_lens": [1, 2, 3]}, "context_lens|mx.array|list"),
        ({"v_cache": None}, "v_cache|mx.array|NoneType"),
        ({"alibi_slopes": 0.5}, "alibi_slopes|mx.array|float"),
        ({"plan": ints(3)}, "plan|plan_attention"),
        ({"stream": "gpu"}, "stream|str"),
    ],
    mp.masked_multihead_attention: [({"return_lse": True}, "no option|return_lse")],
    mp.quantize_and_cache: [({**INT8, **SCALES, "k_scale": 1.0}, "k_scale|mx.array|float")],
    mp.paged_attention_v1: [({"k_cache": [1]}, "k_cache|mx.array|list")],
    mp.reshape_and_cache: [({"slot_mapping": [0, 1, 2]}, "slot_mapping|mx.array|list")],
    mp.copy_blocks: [({"caches": CACHE}, "caches|list"), ({"caches": [1]}, "caches|mx.array|int")],
}


@pytest.mark.parametrize(
    ("operation", "changes", "words", "error"),
    [
        pytest.param(operation, changes, words, error, id=f"{operation.__name__}-{words}")
        for error, table in [(ValueError, WRONG_VALUES), (TypeError, WRONG_TYPES)]
        for operation, cases in table.items()
        for changes, words in cases
    ],
)
def test_message(operation, changes, words, error):
    with pytest.raises(error) as raised:
        call(operation, changes)
    prefix, _, message = str(raised.value).partition(" ")
    assert prefix == f"[{operation.__name__}]"
    for word in words.split("|"):
        assert word in message


@pytest.mark.parametrize("name", inspect.signature(mp.paged_attention).parameters)
def test_each_argument_of_attention_arrives_under_its_own_name(name):
    with pytest.raises((TypeError, ValueError), match=rf"\] {name} must be .* but is object"):
        call(mp.paged_attention, {name: object()})


@pytest.mark.parametrize("value", [1.0, None])
def test_a_pool_names_an_unknown_option(value):
    pool = mp.KVPool(5, 2, 64, dtype=mx.float32)
    with pytest.raises(TypeError, match=r"\[KVPool.attend\] There is no option 'soft_cap'"):
        pool.attend(GOOD["q"], GOOD["block_tables"], GOOD["context_lens"], soft_cap=value)


def test_an_8bit_pool_keeps_its_type_and_scales():
    pool = mp.KVPool(5, 2, 64, dtype=mx.float16, kv_cache_dtype="int8")
    with pytest.raises(ValueError, match=r"\[KVPool.write\] k must .*float16, but is .*float32"):
        pool.write(GOOD["k"], GOOD["v"], GOOD["slot_mapping"])
    with pytest.raises(ValueError, match=r"\[KVPool.attend\] A pool keeps its own k_scale"):
        pool.attend(GOOD["q"], GOOD["block_tables"], GOOD["context_lens"], k_scale=1.0)


@pytest.mark.parametrize("name", ["SIMULATE", "VALIDATE", "NUM_SPLITS"])
def test_environment_variables_are_not_misread(name, monkeypatch):
    monkeypatch.setenv(f"MLX_PAGED_{name}", "yes")
    with pytest.raises(ValueError, match=f"MLX_PAGED_{name} must be .* but is 'yes'"):
        call(mp.paged_attention, {"stream": mx.cpu})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prefix_lens": mx.array([99])}, "prefix_lens must be 0 to 32"),
        ({"prefix_lens": mx.array([9]), "prefix_tables": ints(1, 2) + 7}, r"prefix_tables\[0, 0\]"),
        ({"cu_seqlens_prefix": mx.array([0, 2])}, "cu_seqlens_prefix must rise from 0 to 3"),
    ],
)
def test_validation_names_the_arrays_of_a_prefix(changes, message, monkeypatch):
    monkeypatch.setenv("MLX_PAGED_VALIDATE", "1")
    with pytest.raises(ValueError, match=message):
        call(mp.shared_prefix_attention, changes)
