"""What the engine does not compute twice."""

import architectures
import pytest
from engine_support import KINDS, drain, greedy, reply, shared_model
from lm_support import make_model, make_prompt


def checked(engine, model, prompt, **options):
    completion = reply(engine, prompt, max_tokens=4, **options)
    assert completion.tokens == greedy(model, prompt, 4)
    return completion


@pytest.mark.filterwarnings("ignore:.*No layer can be paged")
@pytest.mark.parametrize(
    ("family", "partial"),
    [
        ("llama", 24),
        ("gemma3_text", 24),
        ("lfm2", 22),
        ("falcon_h1", 22),
        ("plamo", 24),
        ("deepseek_v32", 24),
        ("minimax_m3_vl", 24),
    ],
)
def test_a_chat_goes_on_after_a_restart(make_engine, tmp_path, family, partial):
    model, prompt = shared_model(family), make_prompt(30)
    with make_engine(model, cache_dir=tmp_path) as engine:
        answer = checked(engine, model, prompt).tokens
    with make_engine(make_model(family), cache_dir=tmp_path) as engine:
        assert checked(engine, model, [*prompt, *answer, 5, 6]).cached_tokens == 33
        assert checked(engine, model, prompt[:25]).cached_tokens == partial
    other = make_model(family, seed=1)
    assert checked(make_engine(other, cache_dir=tmp_path), other, prompt).cached_tokens == 0


@pytest.mark.parametrize("family", KINDS.values())
def test_closing_keeps_what_has_been_read(make_engine, tmp_path, family):
    model, prompt = shared_model(family), make_prompt(70)
    with make_engine(model, cache_dir=tmp_path, prefill_step_size=16) as engine:
        request = engine.add(prompt)
        assert [update.prompt_read for update in drain(engine, 2)[request]] == [0, 16, 32]
    assert request.is_finished
    assert checked(make_engine(model, cache_dir=tmp_path), model, prompt).cached_tokens == 32


@pytest.mark.parametrize("family", ["gemma3_text", "lfm2"])
def test_a_system_prompt_outlasts_a_long_chat(make_engine, family):
    model, system = shared_model(family), make_prompt(100)
    engine, chat = make_engine(model, max_prefixes=5, prefill_step_size=16), system
    for turn in range(6):
        before, chat = len(chat), chat + make_prompt(20, turn)
        completion = checked(engine, model, chat, checkpoints=[100])
        assert completion.cached_tokens == (before - 1 if turn else 0)
        chat = chat + completion.tokens
    assert checked(engine, model, system + make_prompt(21)).cached_tokens == 100


@pytest.mark.parametrize("family", ["gemma3_text", "lfm2"])
def test_a_checkpoint_is_taken_where_prompts_part(make_engine, family):
    model, common = shared_model(family), make_prompt(100)
    engine = make_engine(model, prefill_step_size=16)
    prompts = [[*common, seed, *make_prompt(70, seed)] for seed in range(3)]
    assert [checked(engine, model, prompt).cached_tokens for prompt in prompts] == [0, 0, 100]


@pytest.mark.parametrize("family", KINDS.values())
def test_prompts_that_come_together_share_their_prefix(make_engine, family):
    model, common = shared_model(family), make_prompt(100)
    prompts = [[*common, seed, *make_prompt(9, seed)] for seed in range(4)]
    engine = make_engine(model, prefill_step_size=32)
    completions = engine.generate(prompts, max_tokens=4)
    assert [each.tokens for each in completions] == [greedy(model, p, 4) for p in prompts]
    assert engine.stats.prompt_tokens == 100 + 4 * 10


def test_neighbours_read_a_shared_prefix_once(make_engine, calls):
    model, texts = shared_model("llama"), [make_prompt(520, seed) for seed in range(2)]
    engine = make_engine(model)
    for number in range(4):
        engine.add([*texts[number % 2], number], max_tokens=9)
    drain(engine, 4)
    calls.clear()
    engine.step()
    assert engine.stats.running == 4 and calls == {"attend_shared_prefix": 2}


def test_chunked_attention_resumes_only_where_it_can(make_engine):
    model, first = architectures.build("llama4"), list(range(60))
    engine = make_engine(model, prefill_step_size=16)
    checked(engine, model, first)
    assert checked(engine, model, first[:52] + first[:9]).cached_tokens == 52
    checked(engine, model, first[:45] + first[:9])


@pytest.mark.parametrize("name", ["/dev/null/x", "~no-such-user/x", "loop/x"])
def test_a_cache_dir_that_cannot_be_made_is_named(name, make_engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match=f"cache_dir must be a folder .* but is {name}"):
        make_engine(make_model("llama"), cache_dir=name)
