"""Many clients, some of which leave, under a budget that holds a quarter of them."""

import concurrent.futures
import random

import pytest
from serve_support import BLOCK_BYTES, ENDLESS, read, wait_until, words

CLIENTS = 32
LONGEST_REPLY = 12


@pytest.mark.parametrize(("family", "count"), [("llama", 200), ("gemma3_text", 100), ("lfm2", 100)])
def test_soak(serve, hold, alone, monkeypatch, caplog, family, count):
    # A request takes up to 4 blocks, and they begin in 6 ways.
    prompts = [f"{words(20 + 2 * (n % 6))} {words(18, n)}" for n in range(48)]
    expected = {prompt: alone(prompt, LONGEST_REPLY, family) for prompt in prompts}
    budget = CLIENTS // 4 * 4 * BLOCK_BYTES
    client = serve("--kv-cache-bytes", budget, "--prefill-step-size", 24, family=family)
    engine, samples = client.scheduler.engine, []
    step = engine.step

    def sampling_step():
        step()
        pools = [pool for group in engine.manager._ledger.groups for pool in group.pools.values()]
        samples.append((sum(pool.nbytes for pool in pools), len(client.scheduler.waiting)))

    monkeypatch.setattr(engine, "step", sampling_step)

    def ask(number):
        """Returns whether it stayed for the reply."""
        choose = random.Random(number).choice
        prompt, length = choose(prompts), choose(range(4, LONGEST_REPLY + 1))
        body = {"seed": 1, **ENDLESS} if number % 50 == 3 else ENDLESS
        if number % 10 == 0:
            client.send(prompt, length, **body).close()
            return False
        if number % 10 == 1:
            with client.complete(prompt, length, stream=True, **body) as chunks:
                next(chunks)
            return False
        if number % 2:
            text = read(client.send(prompt, length, **body))["choices"][0]["text"]
        else:
            chunks = client.complete(prompt, length, stream=True, **body)
            text = "".join(chunk.choices[0].text for chunk in chunks)
        assert text.split() == expected[prompt][:length]
        return True

    stepper = hold(client)
    with concurrent.futures.ThreadPoolExecutor(CLIENTS) as clients:
        stayed = clients.map(ask, range(count))
        # However fast the machine, the budget is met.
        wait_until(lambda: client.scheduler.requests.qsize() >= CLIENTS)
        stepper.release()
        assert sum(stayed) == count * 8 // 10

    stepper = hold(client)
    stepper.finish()
    assert stepper.busy_blocks == 0
    held, waiting = zip(*samples, strict=True)
    assert max(held) <= budget and max(waiting) > 0
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
