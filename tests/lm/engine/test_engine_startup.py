"""No request waits for a kernel to be compiled."""

import os
import subprocess
import sys

import mlx.core as mx
import pytest
import warm_launches
from engine_support import greedy, reply, shared_model
from lm_support import make_prompt

import mlx_paged as mp
from mlx_paged import lm
from mlx_paged.lm._engine import startup


def kernels(log):
    lines = (line for line in log.splitlines() if line.startswith("[mlx_paged]"))
    return {
        line.partition(", grid")[0] + line.partition("threads")[2].partition("buffers")[0]
        for line in lines
    }


@pytest.mark.parametrize(("family", "stored"), [("gemma3_text", "int8"), ("llama", "int4")])
def test_requests_need_no_further_kernel(simulator, family, stored):
    environment = os.environ | {"MLX_PAGED_LOG": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["MLX_PAGED_SIMULATE_CORES"] = "40"
    command = [sys.executable, warm_launches.__file__, family, "4", "1", stored]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    at_start, later = map(kernels, result.stderr.split(warm_launches.MARK))
    assert len(later) > 10 and sorted(later - at_start) == []


@pytest.mark.filterwarnings("ignore:.*No layer can be paged")
@pytest.mark.parametrize("family", ["falcon_h1", "deepseek_v3", "gemma3n", "gpt2", "plamo"])
@pytest.mark.parametrize("eviction", [None, mp.Eviction(64)])
def test_warming_up_leaves_nothing_behind(monkeypatch, caplog, family, eviction):
    """As on a GPU, but with fewer shapes."""
    monkeypatch.setattr(startup.device, "runs_kernels", lambda: True)
    for name, value in {"_CONTEXTS": (70,), "_WIDTHS": (1, 3), "_OWN_TOKENS": 9}.items():
        monkeypatch.setattr(startup, name, value)
    model, prompt = shared_model(family), make_prompt(5)
    with mx.stream(mx.cpu), lm.Engine(model, None, max_bytes=2**16, eviction=eviction) as engine:
        assert engine.manager.peak_used_bytes == engine.manager.reserved_bytes == 0
        assert reply(engine, prompt, max_tokens=4).tokens == greedy(model, prompt, 4)
    assert not caplog.records
