"""Hits on models whose caches cannot go back to any token."""

import pytest
from serve_support import BLOCK_BYTES, ENDLESS, cached, read, text_of, words


@pytest.mark.parametrize("flags", [(), ("--prompt-cache-size", 6)], ids=["default", "few"])
def test_a_system_prompt_outlives_a_long_chat(serve, flags):
    client, system = serve(*flags, family="lfm2"), {"role": "system", "content": words(100)}

    def ask(messages):
        reply = client.openai.chat.completions.create(
            model="default_model", messages=messages, max_tokens=4, **ENDLESS
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        return cached(reply)

    chat, hits = [system], []
    for turn in range(7):
        chat.append({"role": "user", "content": words(9, turn)})
        hits.append(ask(chat))
    assert hits == sorted(set(hits))
    assert ask([system, {"role": "user", "content": words(9, 99)}]) >= 102


@pytest.mark.parametrize("family", ["lfm2", "gemma3_text"])
def test_prompts_that_differ_near_their_ends(serve, alone, family):
    client, hits = serve("--prefill-step-size", 16, family=family), []
    for number in range(3):
        prompt = f"{words(100)} w{number} {words(60, number)}"
        reply = client.complete(prompt, **ENDLESS)
        assert text_of(reply).split() == alone(prompt, 6, family)
        hits.append(cached(reply))
    assert hits == [0, 0, 100]


def test_states_count_in_the_budget(serve, hold, alone):
    state_bytes = serve(family="falcon_h1").scheduler.engine.manager.state_bytes
    client = serve("--kv-cache-bytes", 2 * (state_bytes + BLOCK_BYTES), family="falcon_h1")
    stepper = hold(client)
    sent = [stepper.send(words(9, n), 6, **ENDLESS) for n in range(5)]
    stepper.turn(2)
    assert len(stepper.running) == 2
    stepper.finish()
    for n, one in enumerate(sent):
        assert not one.job.was_in_failed_batch
        assert read(one)["choices"][0]["text"].split() == alone(words(9, n), 6, "falcon_h1")
