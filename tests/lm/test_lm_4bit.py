"""Four bits through mlx-lm's generators and files, the engine and the generate command."""

import functools
import sys

import architectures
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from lm_support import (
    alone,
    assert_agree,
    batched,
    feed,
    make_model,
    make_prompt,
    save_model,
    stream,
)
from mlx_lm.generate import speculative_generate_step
from mlx_lm.models.cache import load_prompt_cache, make_prompt_cache

import mlx_paged as mp
from mlx_paged import _cli, lm
from mlx_paged._kv.recent import RECENT_TOKENS

LONG = RECENT_TOKENS + 40
PROMPTS = [make_prompt(length) for length in (LONG, 20, LONG + 21)]
CHANGES = {
    "gemma3_text": {"sliding_window": RECENT_TOKENS + 12},  # it reaches into the four bits
    "gemma4_text": {"sliding_window": RECENT_TOKENS + 12},
    "lfm2": {"hidden_size": 64, "block_dim": 64},
}
KINDS = {"dense": "llama", "windowed": "gemma3_text", "hybrid": "lfm2"}

each_kind = pytest.mark.parametrize("family", KINDS.values(), ids=KINDS)


def model_of(family="llama", seed=0):
    return make_model(family, seed, head_dim=16, **CHANGES.get(family, {}))


def in_chunks(model, tokens, size):
    cache = make_prompt_cache(model)
    starts = range(0, len(tokens), size)
    return np.concatenate([feed(model, cache, tokens[at : at + size]) for at in starts])


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean())


@functools.cache
def expected(family, prompt, count):
    """The log probabilities of a prompt that runs alone, by mlx-lm's generator on int4."""
    with lm.install(model := model_of(family), kv_cache_dtype="int4"):
        return alone(model, list(prompt), count)


def assert_replies(engine, family, prompts, count, **options):
    completions = engine.generate(prompts, max_tokens=count, **options)
    copies = [prompt for prompt in prompts for _ in range(options.get("n", 1))]
    for prompt, completion in zip(copies, completions, strict=True):
        logprobs = expected(family, tuple(prompt), count)
        assert completion.tokens == logprobs.argmax(axis=1).tolist()
        assert_agree(completion.logprobs, logprobs.max(axis=1))
    return completions


@pytest.fixture
def engine_of(make_engine):
    """An engine on int4, which must hold only idle prefixes when the test ends."""
    engines = []

    def make(family, **options):
        options = {"kv_cache_dtype": "int4", "max_bytes": 2**24} | options
        engines.append(make_engine(model_of(family), **options))
        return engines[-1]

    yield make
    for engine in engines:
        assert engine.manager.reserved_bytes <= engine.manager.max_bytes
        engine.prefixes.clear()
        assert engine.manager.used_bytes == 0


def two_tiers(attention, q, k, v, *, mask, **options):
    """Of a whole prompt: each key comes twice, as given and rounded, and a query sees one."""
    slots = mx.arange(length := k.shape[2])
    pool = mp.KVPool(length, k.shape[1], k.shape[3], dtype=k.dtype, kv_cache_dtype="int4")
    pool.write(k[0].swapaxes(0, 1), v[0].swapaxes(0, 1), slots)
    k, v = (
        mx.concatenate([given, rough.swapaxes(0, 1)[None]], axis=2)
        for given, rough in zip((k, v), pool.gather(slots), strict=True)
    )
    distance = slots[:, None] - slots
    is_seen = distance >= 0 if isinstance(mask, str) else mask
    mask = mx.concatenate(
        [is_seen & (distance < RECENT_TOKENS), is_seen & (distance >= RECENT_TOKENS)], axis=-1
    )
    return attention(q, k, v, mask=mask, **options)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma4_text", "gpt_oss", "lfm2"])
def test_only_old_tokens_are_rounded_whatever_the_chunks(install, monkeypatch, family):
    model, tokens = model_of(family), PROMPTS[0]
    with monkeypatch.context() as patch:
        attention = functools.partial(two_tiers, mx.fast.scaled_dot_product_attention)
        patch.setattr(mx.fast, "scaled_dot_product_attention", attention)
        rounded = in_chunks(model, tokens, LONG)
    assert np.abs(rounded - in_chunks(model, tokens, LONG)).max() > 1e-3
    install(model, kv_cache_dtype="int4")
    for size in (20, 50, LONG):
        assert_agree(in_chunks(model, tokens, size), rounded)


def test_more_bits_are_more_accurate():
    model, errors = model_of(), []
    exact = in_chunks(model, tokens := make_prompt(400), 400)[300:]
    for stored in ("int8", "k8v4", "int4"):
        with lm.install(model, kv_cache_dtype=stored):
            errors.append(error(in_chunks(model, tokens, 400)[300:], exact))
    assert 0 < errors[0] < errors[1] < errors[2] < 0.15


def test_a_model_that_loops_over_its_layers_sees_its_new_tokens_exactly(install):
    model, tokens = architectures.build("iquestloopcoder"), list(range(80))
    exact = in_chunks(model, tokens, 40)
    install(model, kv_cache_dtype="int4")
    assert_agree(in_chunks(model, tokens, 40), exact)


@each_kind
def test_a_batch_of_mlx_lm_equals_each_prompt_alone(install, family):
    handle = install(model := model_of(family), kv_cache_dtype="int4")
    results = batched(model, {0: PROMPTS[:2], 4: PROMPTS[2:]}, [8] * 3, prefill_step_size=70)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_agree(result, expected(family, tuple(prompt), 8))
    assert handle.used_bytes == 0


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_mlx_lms_rejected_drafts_change_nothing(install, family):
    model, draft = model_of(family), model_of(seed=1)
    for each in (model, draft):
        install(each, kv_cache_dtype="int4")
    steps = speculative_generate_step(
        mx.array(PROMPTS[0]), model, draft, stream(), max_tokens=8, num_draft_tokens=5
    )
    assert_agree([step[1].tolist() for step in steps], expected(family, tuple(PROMPTS[0]), 8))


def test_a_beam_has_the_log_probability_of_its_tokens(install, folder):
    install(model := model_of(), kv_cache_dtype="k8v4")
    for beam in lm.beam_search(model, mlx_lm.load(folder)[1], PROMPTS[0], 3, max_tokens=5):
        logits = in_chunks(model, PROMPTS[0] + beam.tokens, 1000)[LONG - 1 :]
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        assert_agree(beam.logprob, logprobs[range(5), beam.tokens].sum())


@each_kind
def test_a_file_holds_plain_keys_and_the_recent_ones_exactly(tmp_path, family):
    model, path = model_of(family), str(tmp_path / "cache.safetensors")
    feed(model, stock := make_prompt_cache(model), PROMPTS[0])
    with lm.install(model, kv_cache_dtype="int4") as handle:
        feed(model, cache := make_prompt_cache(model), PROMPTS[0])
        handle.save_prompt_cache(path, cache)
        resumed = feed(model, handle.load_prompt_cache(path), [1, 2, 3])
        # Loading rounds the older tokens again, which moves them far less than the first time.
        assert error(resumed, feed(model, cache, [1, 2, 3])) < 0.005
    # Only the first attention layer's keys and values depend on no rounded token.
    saved, exact = (c[1 if family == "lfm2" else 0] for c in (load_prompt_cache(path), stock))
    for name in ("keys", "values"):
        held = np.array(getattr(saved, name))[0]
        given = np.array(getattr(exact, name))[0, :, LONG - held.shape[1] : LONG]
        assert_agree(held[:, -RECENT_TOKENS:], given[:, -RECENT_TOKENS:])
        assert 0.03 < error(held[:, :-RECENT_TOKENS], given[:, :-RECENT_TOKENS]) < 0.15


@each_kind
@pytest.mark.parametrize("chunk", [25, 2048])
def test_replies_depend_on_neither_chunks_nor_neighbours(engine_of, family, chunk):
    assert_replies(engine_of(family, prefill_step_size=chunk), family, PROMPTS, 8, n=2)


@each_kind
def test_replies_do_not_depend_on_drafts(engine_of, free_drafts, family):
    engine = engine_of(family, draft_model=model_of(seed=1), num_draft_tokens=16)
    assert_replies(engine, family, PROMPTS[:1], 8)
    assert_replies(engine, family, PROMPTS[1:], 8)
    assert engine.stats.drafted_tokens > engine.stats.accepted_tokens


@each_kind
def test_a_preempted_reply_goes_on_as_it_was(engine_of, tmp_path, family):
    prompts, count = [make_prompt(60), make_prompt(61)], 110
    manager = engine_of(family).manager
    budget = 2 * manager.max_growth(0, 140, 1)
    engine = engine_of(family, max_bytes=budget, cache_dir=tmp_path)
    assert_replies(engine, family, prompts, count)
    assert engine.stats.preemptions


def test_a_reply_whose_cache_gave_way_is_computed_again_as_it_was(engine_of):
    prompts, count = [make_prompt(20), make_prompt(30)], 420
    (ample := engine_of("llama")).generate(prompts, max_tokens=count)
    budget = int(0.85 * ample.manager.peak_used_bytes)
    assert_replies(engine := engine_of("llama", max_bytes=budget), "llama", prompts, count)
    assert engine.stats.preemptions


@each_kind
def test_a_chat_goes_on_from_disk_with_its_recent_tokens(engine_of, make_engine, tmp_path, family):
    with make_engine(model_of(family), kv_cache_dtype="int4", cache_dir=tmp_path) as first:
        (reply,) = first.generate(PROMPTS[:1], max_tokens=4)
    prompts = [PROMPTS[0] + reply.tokens + make_prompt(5)]
    (resumed,) = assert_replies(engine_of(family, cache_dir=tmp_path), family, prompts, 4)
    assert resumed.cached_tokens > LONG
    other = engine_of(family, cache_dir=tmp_path, kv_cache_dtype="k8v4")
    assert other.generate(prompts, max_tokens=1)[0].cached_tokens == 0


def test_a_hit_on_part_of_a_prefix_is_near_a_fresh_reply(engine_of):
    engine = engine_of("llama")
    engine.generate([PROMPTS[0] + make_prompt(200)], max_tokens=1)
    (hit,) = engine.generate(PROMPTS[:1], max_tokens=1, top_logprobs=97)
    tokens, logprobs = zip(*hit.top_logprobs[0], strict=True)
    assert hit.cached_tokens == LONG - 1
    assert 0 < error(np.array(logprobs), expected("llama", tuple(PROMPTS[0]), 8)[0, tokens]) < 0.15


def test_the_engine_evicts_as_mlx_lms_generator_does(engine_of, install):
    eviction, prompt = mp.Eviction(208, recent=RECENT_TOKENS + 16, queries=8), make_prompt(200)
    install(model := model_of(), kv_cache_dtype="int4", eviction=eviction)
    logprobs = alone(model, prompt, 50, prompt_cache=(cache := make_prompt_cache(model)))
    assert cache[0].rows.sequences[0].evicted
    completions = engine_of("llama", eviction=eviction).generate([prompt, [1]], max_tokens=50)
    assert_agree(completions[0].logprobs, logprobs.max(axis=1))


@each_kind
def test_the_longest_prompt_that_is_accepted_is_served(engine_of, family):
    budget = engine_of(family).manager.max_growth(0, 300, 16)
    engine = engine_of(family, max_bytes=budget)
    assert 300 <= engine.max_prompt_length < 320
    (completion,) = engine.generate([make_prompt(engine.max_prompt_length)], max_tokens=1)
    assert completion.error is None and len(completion.tokens) == 1


@pytest.mark.parametrize("stored", ["int4", "k8v4"])
def test_the_generate_command(tmp_path, monkeypatch, capsys, stored):
    folder = save_model(tmp_path, model_of(), "{{ messages[0].content }}")
    prompt = " ".join(f"w{token}" for token in make_prompt(400))
    model, tokenizer = mlx_lm.load(folder)
    with lm.install(model, kv_cache_dtype=stored):
        reply = mlx_lm.generate(model, tokenizer, prompt, max_tokens=40)
    assert reply != mlx_lm.generate(model, tokenizer, prompt, max_tokens=40)
    arguments = ["--model", folder, "--max-tokens", "40", "--kv-cache-dtype", stored]
    monkeypatch.setattr(sys, "argv", ["mlx-paged", "generate", *arguments, "--prompt", prompt])
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit:
        _cli.main()
    assert (exit.value.code, capsys.readouterr().out) == (0, reply + "\n")


@pytest.mark.parametrize("stored", ["int4", "k8v4"])
@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {}, "multiples of 16, but those of K and V are 8 and 8"),
        ("deepseek_v3", {}, "cannot store a latent cache"),
        ("deepseek_v32", {}, "Sparse attention takes no"),
        ("minimax_m3_vl", {}, "Sparse attention takes no"),
        ("llama", {"eviction": mp.Eviction(512, recent=64)}, "recent tokens, but recent is 64"),
    ],
)
def test_a_refusal_names_its_reason_and_leaves_the_model(stored, family, options, reason):
    model = make_model(family)
    with pytest.raises(ValueError, match=rf"\[lm.install\] .*{reason}"):
        lm.install(model, kv_cache_dtype=stored, **options)
    with pytest.raises(ValueError, match=rf"\[lm.Engine\] .*{reason}"):
        lm.Engine(model, None, kv_cache_dtype=stored, **options)
    assert "make_cache" not in vars(model)
