"""What paged caches hold, and what happens at the budget."""

import copy
import gc
import weakref

import mlx.core as mx
import pytest
from lm_support import alone, assert_agree, feed, make_model, make_prompt, stock_alone, stream
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import ArraysCache, LRUPromptCache, make_prompt_cache
from support import memory_baseline

import mlx_paged as mp
from mlx_paged import lm
from mlx_paged.lm._trees import leaves

TOKEN_BYTES = 2 * 2 * 8 * 4  # of one layer


def stock_state_bytes(model):
    cache = make_prompt_cache(model)
    feed(model, cache, [1, 2, 3])
    return sum(leaf.nbytes for leaf in leaves(cache) if isinstance(leaf, ArraysCache))


def test_ragged_batch(fast_backend, install, calls):
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": 8}
    model = make_model(num_hidden_layers=1, intermediate_size=8, **sizes)
    handle = install(model)
    lengths = [8192] + [300] * 15
    generator = BatchGenerator(model, stream=stream(), max_tokens=100)
    generator.insert([make_prompt(length) for length in lengths])
    while len(generator.next()[1]) < len(lengths):
        pass
    needed = sum(lengths) * TOKEN_BYTES // 2
    assert needed <= handle.used_bytes <= 1.1 * needed
    assert handle.reserved_bytes <= 1.4 * needed
    assert generator.prompt_cache_nbytes == handle.used_bytes
    assert calls["copy_blocks"] == 0


def test_a_window_bounds_its_layer(fast_backend, install):
    model = make_model("gemma3_text")
    install(model, block_size=4)
    cache = make_prompt_cache(model)
    alone(model, make_prompt(190), 10, prompt_cache=cache)
    sliding, full = (layer.nbytes // TOKEN_BYTES for layer in cache)
    assert full == 200 and sliding <= 28


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2", "falcon_h1"])
def test_out_of_blocks_leaves_every_layer_as_it_was(fast_backend, install, family):
    model, prompt = make_model(family), make_prompt(14)
    expected = feed(model, make_prompt_cache(model), prompt)
    max_bytes = 2 * 16 * TOKEN_BYTES + stock_state_bytes(model)
    handle = install(model, max_bytes=max_bytes)
    cache = make_prompt_cache(model)
    feed(model, cache, prompt[:10])
    before = handle.used_bytes, handle.reserved_bytes
    with pytest.raises(mp.OutOfBlocksError, match=f"max_bytes is {max_bytes:,}"):
        feed(model, cache, make_prompt(40))
    assert (handle.used_bytes, handle.reserved_bytes) == before
    assert_agree(feed(model, cache, prompt[10:]), expected[10:])


def test_a_batch_goes_on_once_there_is_room(fast_backend, install):
    expected = stock_alone("llama", 12)
    model = make_model()
    install(model, max_bytes=2 * 2 * 16 * TOKEN_BYTES)
    generator = BatchGenerator(model, stream=stream(), max_tokens=8)
    kept, dropped = generator.insert([make_prompt(12), make_prompt(10)])
    responses = []
    with pytest.raises(mp.OutOfBlocksError):
        for _ in range(8):
            responses += generator.next_generated()
    generator.remove([dropped])
    while more := generator.next_generated():
        responses += more
    assert_agree([r.logprobs.tolist() for r in responses if r.uid == kept], expected)


def test_copies_share_blocks_and_part_ways(fast_backend, install):
    model, prompt = make_model(), make_prompt(40)
    expected = [feed(model, None, [*prompt, token])[-1:] for token in range(3)]
    handle = install(model)
    cache = make_prompt_cache(model)
    feed(model, cache, prompt)
    used = handle.used_bytes
    caches = [cache, copy.deepcopy(cache), [copy.deepcopy(layer) for layer in cache]]
    assert handle.used_bytes == used
    for token, each in enumerate(caches):
        assert_agree(feed(model, each, [token]), expected[token])
    assert handle.used_bytes == used + 2 * 2 * 16 * TOKEN_BYTES


@pytest.mark.parametrize(("family", "reused"), [("llama", 20), ("gemma3_text", 0)])
def test_the_servers_prefix_cache(fast_backend, install, family, reused):
    """It trims a longer entry, unless a window has freed what that would need."""
    model, old = make_model(family), make_prompt(60)
    new = old[:20] + make_prompt(5)
    expected = alone(model, new)
    install(model, block_size=4)
    entry, store = make_prompt_cache(model), LRUPromptCache()
    feed(model, entry, old[:-1])
    feed(model, entry, old[-1:])
    store.insert_cache("model", old, entry)
    cache, rest = store.fetch_nearest_cache("model", new)
    assert len(new) - len(rest) == reused
    assert_agree(alone(model, rest, prompt_cache=cache), expected)


def test_decoding_takes_no_memory(fast_backend, install):
    model = make_model()
    handle = install(model)
    cache = make_prompt_cache(model)
    alone(model, make_prompt(2), 1, prompt_cache=cache)
    ballast = handle.manager.new_sequence()
    handle.manager.append([ballast], 100_000)
    before = memory_baseline()
    alone(model, [1], 50, prompt_cache=cache)
    assert mx.get_peak_memory() - before < handle.reserved_bytes / 8


def test_dropping_the_model_needs_no_collector():
    model = make_model()
    handle = lm.install(model)
    alone(model, make_prompt(5))
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()
        handle.uninstall()
    assert handle.reserved_bytes == 0
