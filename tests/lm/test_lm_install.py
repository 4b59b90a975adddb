"""Installing, uninstalling, and what is refused."""

import copy
import subprocess
import sys
import threading

import mlx.core as mx
import mlx.nn as nn
import pytest
from lm_support import (
    SPARSE,
    alone,
    assert_agree,
    batched,
    feed,
    make_model,
    make_prompt,
    stock_alone,
)
from mlx_lm.generate import BatchGenerator
from mlx_lm.models import deepseek_v3, llama
from mlx_lm.models.cache import (
    ArraysCache,
    KVCache,
    RotatingKVCache,
    make_prompt_cache,
    trim_prompt_cache,
)

from mlx_paged import lm


def hooked():
    methods = BatchGenerator.insert_segments, ArraysCache.extract
    methods += (deepseek_v3.DeepseekV3Attention.__call__,)
    return llama.scaled_dot_product_attention, make_prompt_cache, *methods


@pytest.mark.parametrize("family", ["llama", "gpt2", "deepseek_v3"])
def test_uninstall_restores_everything(family):
    model = make_model(family)
    before = hooked(), hasattr(model, "make_cache")
    with lm.install(model) as handle:
        cache = make_prompt_cache(model)
        feed(model, cache, [1, 2])
    handle.uninstall()
    assert (hooked(), hasattr(model, "make_cache")) == before
    assert type(make_prompt_cache(model)[0]) is KVCache
    with pytest.raises(RuntimeError, match="from before uninstall"):
        feed(model, cache, [3])


def test_models_do_not_disturb_each_other(install, calls):
    expected = stock_alone("llama", 12)
    paged, removed, plain = (make_model() for _ in range(3))
    install(paged)
    install(removed).uninstall()
    for model in (removed, plain):
        assert_agree(alone(model, make_prompt(12), kv_bits=8), expected)
    assert calls["attend"] == 0
    assert_agree(alone(paged, make_prompt(12)), expected)
    assert calls["attend"] > 0


@pytest.mark.parametrize("family", ["llama", "gpt2", "deepseek_v3"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy.copy])
def test_a_copy_of_the_model_stands_alone(install, family, duplicate):
    expected, prompt = stock_alone(family, 12), make_prompt(12)
    handle = install(model := make_model(family))
    twin = duplicate(model)
    assert vars(twin).keys() == vars(make_model(family)).keys()
    assert_agree(alone(twin, prompt), expected)
    assert handle.manager.peak_used_bytes == 0
    if family == "gpt2":
        assert type(make_prompt_cache(twin, max_kv_size=8)[0]) is RotatingKVCache
    own_handle = install(twin)
    handle.uninstall()
    assert_agree(alone(twin, prompt), expected)
    assert own_handle.manager.peak_used_bytes > 0


def test_a_model_from_another_package_is_told_so(install, monkeypatch):
    """mlx-vlm has caches and an attention function of its own, under mlx-lm's names."""

    def reason(model):
        with pytest.warns(UserWarning, match="No layer can be paged"):
            return install(model).stock_layers[0]

    model = make_model()
    foreign = type("KVCache", (KVCache,), {"__module__": "mlx_vlm.models.cache"})
    model.make_cache = lambda: [foreign(), foreign()]
    assert "mlx_vlm.models.cache.KVCache, a class from outside mlx-lm" in reason(model)

    class NeedsPixels(nn.Module):
        layers = (None,)

        def __call__(self, tokens, pixel_values, cache=None):
            return pixel_values

    assert "NeedsPixels cannot be called as mlx-lm's models are" in reason(NeedsPixels())

    def own_attention(queries, keys, values, cache, scale, mask):
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)

    monkeypatch.setattr(llama, "scaled_dot_product_attention", own_attention)
    assert "own_attention, which is from outside mlx-lm" in reason(make_model())


def test_install_on_one_thread_and_generate_on_others(install):
    expected = stock_alone("llama", 12)
    model, results = make_model(), []
    install(model)
    for _ in range(2):
        thread = threading.Thread(target=lambda: results.append(alone(model, make_prompt(12))))
        thread.start()
        thread.join()
    assert_agree(results, [expected] * 2)


def test_options_that_cannot_apply_are_refused(install):
    model = make_model()
    install(model)
    for call in (
        lambda: alone(model, [1, 2], max_kv_size=64),
        lambda: batched(model, {0: [[1, 2]]}, [1], max_kv_size=64),
        lambda: make_prompt_cache(model, 64),
    ):
        with pytest.raises(ValueError, match=r"max_kv_size=64.*max_bytes"):
            call()
    with pytest.raises(ValueError, match=r"kv_bits=4.*kv_cache_dtype='int4'"):
        alone(model, [1, 2], kv_bits=4)
    with pytest.raises(ValueError, match="no left_padding"):
        make_prompt_cache(model)[0].prepare(left_padding=[1])


@pytest.mark.parametrize(
    "options", [{"kv_cache_dtype": "int2"}, {"block_size": 0}, {"max_bytes": "1 GB"}], ids=str
)
def test_bad_options(options):
    model, before = make_model(), hooked()
    with pytest.raises(ValueError, match=rf"^\[lm.install\] {next(iter(options))} must be"):
        lm.install(model, **options)
    assert hooked() == before


def test_misuse(install):
    model, other = make_model(), make_model()
    with pytest.raises(TypeError, match="must be an mlx-lm model, but is tuple"):
        install((model, None))
    install(model)
    install(other)
    with pytest.raises(ValueError, match="installed already"):
        install(model)
    with pytest.raises(ValueError, match="from another model"):
        BatchGenerator(model).insert([[1]], caches=[make_prompt_cache(other)])
    model.set_dtype(mx.float16)
    with pytest.raises(ValueError, match="install again"):
        alone(model, [1])


def test_a_change_to_only_some_layers_is_caught(install):
    model = make_model()
    install(model)
    cache = make_prompt_cache(model)
    feed(model, cache, [1, 2, 3])
    cache[0].trim(1)
    assert [layer.offset for layer in cache] == [2, 3]
    with pytest.raises(RuntimeError, match=r"Only some layers .* trim\(1\)"):
        feed(model, cache, [4])


def test_trimming(install):
    model, prompt = make_model("gemma3_text"), make_prompt(60)
    expected = feed(model, None, prompt)
    install(model, block_size=4)
    cache = make_prompt_cache(model)
    feed(model, cache, prompt[:5])
    assert trim_prompt_cache(cache, 9) == 5
    feed(model, cache, prompt[:59])
    feed(model, cache, prompt[59:])
    assert trim_prompt_cache(cache, 40) == 0
    assert trim_prompt_cache(cache, 16) == 16
    assert_agree(feed(model, cache, prompt[44:]), expected[44:])


def test_mlx_lm_is_optional():
    script = "import sys; sys.modules['mlx_lm'] = None; import mlx_paged._cli; import mlx_paged.lm"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.strip().endswith("pip install 'mlx-paged[lm]'")


@pytest.mark.parametrize("wrong", [lambda x: x.astype(mx.float16), lambda x: x[..., :4]])
def test_values_that_do_not_fit_leave_the_cache_usable(install, wrong):
    model = make_model()
    install(model)
    caches = model.make_cache()
    spec = caches[0].spec
    keys = mx.zeros((1, spec.num_kv_heads, 1, spec.head_dim), spec.dtype)
    with pytest.raises(ValueError, match="Uninstall, and install again"):
        caches[0].update_and_fetch(keys, wrong(keys))
    assert mx.isfinite(model(mx.array([[1]]), cache=caches)).all()
    assert caches[0].offset == 1


@pytest.mark.parametrize("uninstalls_at_once", [True, False])
def test_a_pass_that_fails_to_evaluate_spoils_nothing_else(install, uninstalls_at_once):
    expected = stock_alone("llama", 12)
    handle = install(model := make_model())
    cache = make_prompt_cache(model)
    # On the CPU this product takes only float32, which MLX finds when it evaluates it.
    a, b = mx.ones((1, 3, 32), mx.float16), mx.ones((1, 32, 32), mx.float16)
    failing = mx.gather_mm(a, b, rhs_indices=mx.array([0]), stream=mx.cpu).astype(mx.float32)
    with pytest.raises(RuntimeError, match="GatherMM"):
        mx.eval(model(mx.array([[1, 2, 3]]), cache=cache, input_embeddings=failing))
    if not uninstalls_at_once:
        assert_agree(alone(model, make_prompt(12)), expected)
        with pytest.raises(RuntimeError, match=r"The sequence is lost.*GatherMM"):
            model(mx.array([[4]]), cache=cache)
    handle.uninstall()
    assert handle.reserved_bytes == 0


@pytest.mark.parametrize(
    ("family", "advised"),
    [("deepseek_v3", "fp8"), ("gemma2", "int8"), ("stablelm", "int8"), ("phi", "int8")],
)
def test_kv_bits_is_refused_only_from_where_stock_caches_fail_too(install, family, advised):
    model, prompt = make_model(family), make_prompt(5)
    model.set_dtype(mx.float16 if family == "phi" else mx.float32)
    install(model)
    assert_agree(alone(model, prompt, 2, kv_bits=8), alone(model, prompt, 2))
    with pytest.raises(ValueError, match=f"kv_bits=8.*kv_cache_dtype='{advised}'"):
        alone(model, prompt, 4, kv_bits=8, quantized_kv_start=7)


@pytest.mark.parametrize("family", SPARSE)
def test_options_of_sparse_models(install, family):
    expected, prompt = stock_alone(family, 12), make_prompt(12)
    with install(model := make_model(family)):
        assert_agree(alone(model, prompt, kv_bits=8, quantized_kv_start=0), expected)
        with pytest.raises(ValueError, match=r"give lm\.install max_bytes") as refusal:
            make_prompt_cache(model, 128)
    assert "eviction" not in str(refusal.value)


def test_max_kv_size_applies_where_no_layer_is_paged(install):
    model, prompt = make_model("plamo"), make_prompt(12)
    expected = alone(model, prompt, 3, max_kv_size=8)
    with pytest.warns(UserWarning, match="No layer can be paged"):
        install(model)
    assert make_prompt_cache(model, 8)[0].max_size == 8
    assert_agree(alone(model, prompt, 3, max_kv_size=8), expected)


@pytest.mark.parametrize("kv_cache_dtype", ["int8", "fp8"])
@pytest.mark.parametrize("family", ["deepseek_v3", *SPARSE, "llama"])
def test_int8_warns_of_latents_with_rotary_dims(install, recwarn, family, kv_cache_dtype):
    install(make_model(family), kv_cache_dtype=kv_cache_dtype)
    advice = [w for w in recwarn if "Use kv_cache_dtype='fp8'" in str(w.message)]
    assert len(advice) == (kv_cache_dtype == "int8" and family.startswith("deepseek"))
