"""examples/engine.py writes what stock mlx-lm writes, and reads no prompt twice."""

import sys

import engine
import pytest
from lm_support import alone, make_model, make_prompt, save_model

import mlx_paged as mp

BLOCK_BYTES = 16 * 2 * 2 * 2 * 8 * 4


@pytest.mark.parametrize("blocks", [100, 7], ids=["with room", "with preemptions"])
def test_requests_that_join_late(fast_backend, blocks):
    model, system = make_model(), make_prompt(20)
    prompts = [system + make_prompt(length) for length in (1, 30, 9, 12)]
    expected = [alone(model, prompt, 30).argmax(axis=1).tolist() for prompt in prompts]
    manager = engine.make_manager(model, max_bytes=blocks * BLOCK_BYTES)
    with mp.PrefixCache(manager) as prefixes:
        runner, requests = engine.Engine(model, manager, prefixes, chunk=24), []
        for prompt in prompts:
            requests.append(runner.add(prompt, 30))
            runner.step()
        runner.run()
    assert [request.reply for request in requests] == expected
    assert (runner.preemptions > 0) == (blocks == 7)
    assert runner.preemptions or runner.computed_tokens == 20 + 52 + 4 * 29
    assert manager.used_bytes == 0


def test_a_second_run_computes_only_the_last_token(tmp_path, monkeypatch, capsys):
    folder = save_model(tmp_path, make_model(), "w1 {{ messages[0].content }} w2")
    arguments = ["--model", folder, "--cache-dir", str(tmp_path / "cache"), "--max-tokens", "4"]
    monkeypatch.setattr(sys, "argv", ["engine.py", *arguments, "--prompt", "w5 w6 w7"])
    engine.main()
    first = capsys.readouterr().out
    engine.main()
    assert first.endswith("Computed 5 of the prompts' 5 tokens\n")
    assert capsys.readouterr().out == first.replace("Computed 5", "Computed 1")
