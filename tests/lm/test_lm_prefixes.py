"""A model's namespace, its recurrent states in the budget, and its caches across threads."""

import concurrent.futures

import mlx.core as mx
import pytest
from lm_support import alone, assert_agree, feed, make_model, make_prompt, stock_alone, stream
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers
from support import BACKENDS, memory_baseline


def test_the_namespace_follows_the_model(install):
    handle = install(model := make_model())
    names = [handle.namespace]
    alone(model, [1, 2])
    twin = make_model()
    assert handle.namespace == install(twin).namespace == names[0]
    model.layers[1].mlp.up_proj.weight[0, 0] += 1e-3
    names.append(handle.namespace)
    model.layers[0].self_attn.rope.base += 1
    names.append(handle.namespace)
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": 1.0, "dropout": 0.0})
    assert len({*names, handle.namespace}) == 4


def test_what_is_counted_is_what_mlx_holds(fast_backend, install):
    """Ten caches are kept from a batch of 16."""
    # MLX for a GPU rounds buffers up to pages of 16 KB, even the CPU's, so states must be larger.
    model = make_model("falcon_h1", mamba_d_state=32768 if "gpu" in BACKENDS else 1024)
    before, handle = memory_baseline(), install(model)
    generator = BatchGenerator(model, stream=stream(), prefill_batch_size=16)
    generator.insert([make_prompt(5, seed) for seed in range(16)], list(range(1, 17)))
    kept = []
    while responses := generator.next_generated():
        kept += [response.prompt_cache for response in responses if response.finish_reason]
    del kept[10:], generator
    mx.synchronize()
    state_bytes = sum(layer[0].nbytes for layer in kept[0])
    assert handle.manager.state_bytes == state_bytes
    blocks = sum(layer[1].nbytes for cache in kept for layer in cache)
    assert handle.used_bytes == 10 * state_bytes + blocks
    assert mx.get_active_memory() - before == pytest.approx(handle.reserved_bytes, rel=0.05)


def test_a_caller_may_put_states_back_and_trim_the_rest(install):
    expected, prompt = stock_alone("lfm2", 12), make_prompt(12)
    install(model := make_model("lfm2"))
    recurrent, paged = cache = make_prompt_cache(model)
    feed(model, cache, prompt[:7])
    states = list(recurrent.cache)
    feed(model, cache, [1, 2, 3])
    assert trim_prompt_cache(cache, 3) == 0
    recurrent.cache = states
    assert paged.is_trimmable() and paged.trim(3) == 3
    assert_agree(alone(model, prompt[7:], prompt_cache=cache), expected)


def fail_in_the_sampler(model, cache):
    def sampler(logprobs):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        alone(model, make_prompt(9), prompt_cache=cache, sampler=sampler)


def leave_a_pass_unevaluated(model, cache):
    model(mx.array([make_prompt(9)]), cache=cache)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
@pytest.mark.parametrize("mishap", [fail_in_the_sampler, leave_a_pass_unevaluated])
def test_another_thread_generates_after_a_mishap(fast_backend, install, family, mishap):
    expected, prompt = stock_alone(family, 12), make_prompt(12)
    install(model := make_model(family))
    sound, broken = make_prompt_cache(model), make_prompt_cache(model)
    with concurrent.futures.ThreadPoolExecutor(1) as first:
        first.submit(alone, model, prompt[:7], 0, prompt_cache=sound).result()
        first.submit(lambda: mx.eval([layer.state for layer in sound])).result()
        first.submit(mishap, model, broken).result()
        assert_agree(alone(model, prompt), expected)
    assert_agree(alone(model, prompt[7:], prompt_cache=sound), expected)
    with pytest.raises(RuntimeError, match="another thread left its last step unevaluated"):
        feed(model, broken, [1])
