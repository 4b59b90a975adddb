"""No request waits for a kernel to be compiled."""

import os
import subprocess
import sys

import pytest
import warm_launches
from engine_support import greedy, reply, shared_model
from lm_support import make_prompt

from mlx_paged import lm


def kernels(log):
    lines = (line for line in log.splitlines() if line.startswith("[mlx_paged]"))
    return {
        line.partition(", grid")[0] + line.partition("threads")[2].partition("buffers")[0]
        for line in lines
    }


@pytest.mark.parametrize("arguments", ["llama 8 auto", "gemma3_text 2 int8"])
def test_requests_need_no_further_kernel(simulator, arguments):
    environment = os.environ | {"MLX_PAGED_LOG": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, warm_launches.__file__, *arguments.split()]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    at_start, later = map(kernels, result.stderr.split(warm_launches.MARK))
    assert len(later) > 10 and sorted(later - at_start) == []


def test_warming_up_leaves_nothing_behind(fast_backend):
    model, prompt = shared_model("lfm2"), make_prompt(5)
    with lm.Engine(model, None, max_bytes=4096) as engine:
        assert engine.manager.peak_used_bytes == engine.manager.reserved_bytes == 0
        assert reply(engine, prompt, max_tokens=4).tokens == greedy(model, prompt, 4)
