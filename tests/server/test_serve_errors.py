"""No request can end the generating thread, or take another with it."""

import concurrent.futures
import threading

import mlx.core as mx
import openai
import pytest
from mlx_lm import server
from serve_support import ENDLESS, read, text_of, words

from mlx_paged._server.engine import Engine

BAD_BODIES = [
    ({"prompt": ""}, "prompt is empty"),
    ({"prompt": None}, "one string"),
    ({"prompt": ["w1", "w2", "w3"]}, "one string"),
    ({"prompt": [1, 2]}, "one string"),
    ({"temperature": 1.0, "top_k": 1000}, "top_k"),
    ({"temperature": 1.0, "xtc_probability": 0.5, "xtc_threshold": 0.9}, "threshold"),
    ({"logit_bias": {"97": 1}}, "logit_bias takes tokens 0 to 96"),
    ({"repetition_penalty": 10**400}, ""),
    ({"stop": [["w1"]]}, "stop must be"),
    ({"seed": -1}, "seed must be"),
    ({"max_tokens": 10**30}, "never fit"),
]


def test_bad_requests_leave_a_running_one_alone(serve, hold, alone):
    stepper = hold(serve())
    good = stepper.send(words(9), 20, **ENDLESS)
    for body, message in BAD_BODIES:
        bad = stepper.send(**{"prompt": "w5", "max_tokens": 4, **body})
        stepper.turn()
        with bad.getresponse() as response:
            assert response.status == 400 and message in response.read().decode(), body
        assert stepper.running == [good.job]
    stepper.finish()
    assert read(good)["choices"][0]["text"].split() == alone(words(9), 20)


def test_bad_messages_and_models(serve, alone, tmp_path):
    client = serve()
    with pytest.raises(openai.BadRequestError):
        client.chat([])
    with pytest.raises(openai.NotFoundError, match="Cannot load the model"):
        client.complete("w5", model=str(tmp_path))
    with pytest.raises(openai.NotFoundError):
        client.complete("w5", draft_model=[])
    assert text_of(client.complete("w5", **ENDLESS)).split() == alone("w5", 6)


def test_the_openai_client_shows_why_an_option_is_refused(serve):
    client = serve()
    for body, message in [
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"temperature": -1}, "temperature must be at least 0"),
        ({"logit_bias": {"1": None}}, "logit_bias"),
        ({"logit_bias": {"1": 10**400}}, "logit_bias"),
        ({"stream": True, "stream_options": 1}, "stream_options must be of type dict"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            client.complete("w5", **body)
    with client.send("w5", 2, stream=True, stream_options={}).getresponse() as response:
        assert response.read().endswith(b"data: [DONE]\n\n")


def test_a_token_that_only_the_tokenizer_has(serve, hold):
    client = serve()
    stepper = hold(client)
    client.scheduler.model_provider.tokenizer.add_tokens(["added"])
    sent = stepper.send("w5 added", 2)
    stepper.turn()
    assert "which the model lacks" in read(sent)["error"]["message"]


def test_a_table_of_positions_is_not_overrun(serve):
    client = serve(family="gpt2")
    with pytest.raises(openai.BadRequestError, match="exceed the model's 256 positions"):
        client.complete(words(250), 7)
    assert client.complete(words(250), 6, **ENDLESS).usage.total_tokens == 256


@pytest.fixture
def faulty(monkeypatch):
    """A body whose request fails in the middle of a step, some tokens into its reply."""
    make = server._make_logits_processors

    def fault(tokens, logits):
        if len(tokens) > 3:
            raise RuntimeError("a fault")
        return logits

    def with_fault(args):
        return make(args) + [fault] * (args.logits.presence_context_size == 13)

    monkeypatch.setattr(server, "_make_logits_processors", with_fault)
    return {"presence_context_size": 13, **ENDLESS}


@pytest.mark.parametrize("reset_fails", [False, True])
def test_a_batch_outlives_a_fault(serve, hold, alone, faulty, monkeypatch, reset_fails):
    stepper = hold(serve())
    sent = [stepper.send(words(9, n), 12, **ENDLESS) for n in range(2)]
    stepper.turn(4)
    culprit = stepper.send("w5", 12, **faulty)
    with monkeypatch.context() as patch:
        if reset_fails:
            patch.setattr(Engine, "reset", lambda _: mx.zeros(-1))
        stepper.finish()
    assert read(culprit)["error"]["message"] == "Generation failed: RuntimeError: a fault"
    for n, one in enumerate(sent):
        assert one.job.was_in_failed_batch
        assert read(one)["choices"][0]["text"].split() == alone(words(9, n), 12)


@pytest.mark.parametrize("body", [{}, {"seed": 1}], ids=["batched", "unbatched"])
def test_a_fault_reaches_its_client(serve, hold, faulty, body):
    client = serve()
    with pytest.raises(openai.InternalServerError, match="a fault"):
        client.complete("w5", **faulty, **body)
    with pytest.raises(openai.APIError, match="a fault"):
        list(client.complete("w5", stream=True, **faulty, **body))
    assert client.complete("w5", **ENDLESS).usage.completion_tokens == 6
    assert hold(client).busy_blocks == 0


def test_stopping_tells_the_clients(serve, hold):
    client = serve("--decode-concurrency", 1, "--prompt-concurrency", 1)
    stepper = hold(client)
    sent = [stepper.send(words(9, n), 50, **ENDLESS) for n in range(2)]
    stepper.turn()
    assert (len(stepper.running), len(stepper.waiting)) == (1, 1)
    client.scheduler._stop = True
    stepper.release()
    assert [read(one)["error"]["message"] for one in sent] == ["The server is shutting down."] * 2


def test_stopping_ends_an_unbatched_request(serve):
    client = serve()
    chunks = client.complete("w5", 10**6, stream=True, seed=1, **ENDLESS)
    next(chunks)
    with concurrent.futures.ThreadPoolExecutor() as reader:
        rest = reader.submit(list, chunks)
        client.scheduler.stop_and_join()
    assert "shutting down" in str(rest.exception())


def test_the_generating_thread_lets_go_of_mlx_before_it_is_joined(serve, monkeypatch):
    """Left to the thread's end, that aborts the process if Python has begun to exit."""
    scheduler, threads, clear = serve().scheduler, [], mx.clear_streams
    monkeypatch.setattr(
        mx, "clear_streams", lambda: (clear(), threads.append(threading.current_thread()))
    )
    scheduler.stop_and_join()
    assert threads == [scheduler._generation_thread]
