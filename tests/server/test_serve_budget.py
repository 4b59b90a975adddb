"""Sharing, admission and eviction, a turn at a time."""

import logging

import openai
import pytest
from serve_support import BLOCK_BYTES, ENDLESS, cached, read, text_of, wait_until, words

import mlx_paged as mp


def budget(blocks):
    return "--kv-cache-bytes", blocks * BLOCK_BYTES


def reused(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_16_requests_store_and_read_2048_shared_tokens_once(serve, hold, alone):
    client = serve()
    stepper = hold(client)
    prompts = [f"{words(2048)} w{n} {words(7, n)}" for n in range(16)]
    sent = [stepper.send(prompt, 16, **ENDLESS) for prompt in prompts]
    stepper.turn(8)
    assert len(stepper.running) == 16
    stepper.finish()
    replies = [read(one) for one in sent]
    assert [reused(reply) for reply in replies] == [0] + [2048] * 15
    needed = (2048 + 16 * (8 + 16)) * BLOCK_BYTES / 16
    assert client.scheduler.engine.manager.peak_used_bytes <= 1.1 * needed
    assert replies[-1]["choices"][0]["text"].split() == alone(prompts[-1], 16)


def test_requests_with_one_prefix_become_neighbours(serve, hold, monkeypatch):
    stepper, sent, lengths = hold(serve()), [], []
    for n in range(4):
        sent.append(stepper.send(f"{words(512, n % 2)} w{n} w5", 30, **ENDLESS))
        stepper.turn(3)
    attend = mp.KVPool.attend_shared_prefix

    def spy(pool, q, prefix_tables, prefix_lens, *args, **options):
        lengths.append(prefix_lens.tolist())
        return attend(pool, q, prefix_tables, prefix_lens, *args, **options)

    monkeypatch.setattr(mp.KVPool, "attend_shared_prefix", spy)
    stepper.turn()
    assert lengths == [[512, 512]] * 2


def test_a_prefix_ends_at_the_first_token_that_differs(serve, alone):
    client, tokens = serve(), words(60).split()
    client.complete(" ".join(tokens))
    for position in (47, 32, 5, 0):
        prompt = " ".join([*tokens[:position], "w96", *tokens[position + 1 :]])
        reply = client.complete(prompt, **ENDLESS)
        assert (cached(reply), text_of(reply).split()) == (position, alone(prompt, 6))


def test_the_least_recently_used_prefix_goes_first(serve):
    client = serve(*budget(11))
    a, b, c, d = (f"w{n} {words(39)}" for n in range(4))  # 3 blocks each
    hits = [cached(client.complete(prompt)) for prompt in (a, b, c, a, d, a, c, b)]
    assert hits == [0, 0, 0, 39, 0, 39, 39, 0]


@pytest.mark.parametrize(
    "limit", [("--prompt-cache-size", 1), ("--prompt-cache-bytes", 4 * BLOCK_BYTES)]
)
def test_mlx_lms_limits_on_idle_prefixes(serve, limit):
    client = serve(*limit)
    a, b = (f"w{n} {words(39)}" for n in range(2))
    assert [cached(client.complete(prompt)) for prompt in (a, a, b, a)] == [0, 39, 0, 0]


def test_requests_wait_in_order(serve, hold, caplog):
    caplog.set_level(logging.INFO, "mlx_paged.serve")
    client = serve(*budget(8))
    client.complete("w0 w5")
    stepper = hold(client)
    first, large, small = (stepper.send(f"w{n} {words(n)}", 8, **ENDLESS) for n in (60, 61, 2))
    stepper.turn(4)
    # The small one would fit. And evicting would not help the large one, so nothing has gone.
    assert (stepper.running, stepper.waiting) == ([first.job], [large.job, small.job])
    assert len(client.scheduler.engine.idle) == 1
    assert "1 of them idle; prefix hits 0 of 2, 0 tokens; 1 running, 2 waiting" in caplog.text
    stepper.finish()
    assert [read(one)["usage"]["completion_tokens"] for one in (first, large, small)] == [8] * 3


@pytest.mark.parametrize("body", [{}, {"stream": True}, {"seed": 1}])
def test_what_can_never_fit_is_refused(serve, body):
    client = serve(*budget(4))
    with pytest.raises(openai.BadRequestError, match=r"never fit: 50 tokens .* 20,480 .* 16,384"):
        client.complete(words(50), 15, **body)
    for _ in range(2):  # the second from a prefix, with no block to spare
        assert client.complete(words(50), 14, **ENDLESS).usage.total_tokens == 64


def test_a_refusal_does_not_wait_its_turn(serve, hold):
    stepper = hold(serve(*budget(4)))
    sent = [stepper.send(words(40, n), count) for n, count in enumerate((8, 8, 99))]
    stepper.turn()
    assert "never fit" in read(sent[2])["error"]["message"] and stepper.waiting == [sent[1].job]


def test_a_window_admits_what_full_layers_could_not(serve, alone):
    # One of its two layers is full: 13 half-size blocks, and 4 for the other.
    client = serve(*budget(9), "--prefill-step-size", 16, family="gemma3_text")
    for _ in range(2):
        reply = client.complete(words(200), **ENDLESS)
        assert text_of(reply).split() == alone(words(200), 6, "gemma3_text")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("turns", [0, 1, 8], ids=["queued", "reading", "decoding"])
def test_a_client_that_leaves_frees_its_place(serve, hold, turns, stream):
    stepper = hold(serve(*budget(40), "--prefill-step-size", 16))
    running, waiting = (stepper.send(words(50, n), 500, stream=stream, **ENDLESS) for n in (0, 1))
    stepper.turn(turns)
    assert (stepper.busy_blocks > 0) == (turns > 0)
    for connection in (running, waiting):
        connection.close()
    wait_until(lambda: running.job.is_cancelled and waiting.job.is_cancelled)
    stepper.turn()
    assert (stepper.running, stepper.waiting, stepper.busy_blocks) == ([], [], 0)


def test_a_client_that_leaves_stops_an_unbatched_request(serve, hold):
    client = serve()
    connection = client.send(words(9), 10**6, seed=1, stream=True, **ENDLESS)
    with connection.getresponse() as response:
        assert response.status == 200
    assert hold(client).busy_blocks == 0
