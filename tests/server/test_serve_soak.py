"""Many clients, some of which leave, under a budget that holds a quarter of them."""

import concurrent.futures
import random

import pytest
from serve_support import BLOCK_BYTES, ENDLESS, words

CLIENTS, REQUESTS, LONGEST_REPLY = 32, 60, 12


@pytest.mark.parametrize("family", ["gemma3_text", "lfm2"])
def test_soak(serve, brake, alone, caplog, family):
    # A request takes up to 4 blocks, and they begin in 6 ways.
    prompts = [f"{words(20 + 2 * (n % 6))} {words(18, n)}" for n in range(12)]
    expected = {prompt: alone(prompt, LONGEST_REPLY, family) for prompt in prompts}
    budget = CLIENTS // 4 * 4 * BLOCK_BYTES
    client = serve("--kv-cache-bytes", budget, "--prefill-step-size", 24, family=family)

    def ask(number):
        """Returns whether it stayed for the reply."""
        choose = random.Random(number).choice
        prompt, length = choose(prompts), choose(range(4, LONGEST_REPLY + 1))
        body = {"prompt": prompt, "max_tokens": length, "stream": number % 3 > 0, **ENDLESS}
        if number % 10 < 2:
            connection = client.send(body)
            if number % 10:
                connection.getresponse().close()
            connection.close()
            return False
        answer = client.ask(body)
        chunks = answer.events[:-1] if body["stream"] else [answer.json]
        text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
        assert text.split() == expected[prompt][:length]
        return True

    held = brake(client)
    with concurrent.futures.ThreadPoolExecutor(CLIENTS) as clients:
        stayed = clients.map(ask, range(REQUESTS))
        # However fast the machine, the budget is met.
        client.wait_for(running=0, waiting=CLIENTS)
        held.release()
        assert sum(stayed) == REQUESTS * 8 // 10

    client.wait_for_open(0)
    client.wait_for(running=0)
    manager = client.engine.manager
    assert manager.usage.blocks == manager.usage.idle_blocks and manager.peak_used_bytes <= budget
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
