"""What the engine does not compute twice."""

import architectures
import pytest
from engine_support import KINDS, drain, greedy, reply, shared_model
from lm_support import make_model, make_prompt

from mlx_paged import lm
from mlx_paged._kv.disk.chunk_file import FORMAT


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


@pytest.mark.parametrize(
    ("name", "kind", "fault"),
    [
        ("/dev/null/x", NotADirectoryError, "/dev/null is not a folder"),
        (".", NotADirectoryError, f"{FORMAT} is not a folder"),
        ("~no-such-user/x", FileNotFoundError, "~no-such-user/x leads nowhere"),
        ("loop/x", OSError, "loop"),
        ("", ValueError, "but is ''"),
        (5, ValueError, "but is 5"),
    ],
)
def test_a_bad_cache_dir_is_refused_before_the_warm_up(name, kind, fault, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lm.Engine, "_warm_up", None)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / FORMAT).touch()
    with pytest.raises(kind, match=rf"^\[lm.Engine\] cache_dir must be a .*{fault}"):
        lm.Engine(make_model("llama"), None, cache_dir=name)


def test_a_cache_dir_that_fails_only_on_opening_is_named(make_engine, tmp_path):
    (tmp_path / FORMAT).symlink_to(tmp_path)
    with pytest.raises(PermissionError, match=r"cache_dir cannot be opened: .* is a link"):
        make_engine(make_model("llama"), cache_dir=tmp_path)
