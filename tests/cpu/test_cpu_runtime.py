"""The thread pool, and how the instruction set and the thread count are chosen."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from cpu_batches import make_batch
from cpu_builds import HOST_IS_ARM


@pytest.mark.parametrize("mode", ["concurrently", "after_fork"])
def test_the_pool_serves_callers(host_kernels, mode):
    batch = make_batch([5000, 40, 700], [1, 40, 3], dims=(64, 64))
    batch.check(replace(host_kernels, mode=mode))


@pytest.mark.parametrize("mode", ["without_memory", "without_scratch"])
def test_attention_gives_nan_when_memory_runs_out(host_kernels, mode):
    results = make_batch([5000, 40], [1, 40]).attend(replace(host_kernels, mode=mode))
    assert all(np.isnan(result).all() for result in results)


def test_index_scores_are_nan_when_memory_runs_out(host_kernels):
    kernels = replace(host_kernels, mode="without_memory")
    batch = make_batch([50, 40], kv_heads=1)
    assert np.isnan(batch.index_scores(kernels, np.ones((2, 2), np.float32))).all()


@pytest.mark.skipif(HOST_IS_ARM or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
def test_an_old_processor_meets_no_new_instruction(host_kernels):
    old = replace(host_kernels, command=("qemu-x86_64", "-cpu", "qemu64", *host_kernels.command))
    assert old.settings()[0] == "baseline"
    make_batch([2000, 40], [1, 20], dtype="float16", layouts=("packed", "transposed")).check(old)


def test_variables_are_obeyed(kernels):
    assert kernels.settings(MLX_PAGED_NUM_THREADS="7") == (kernels.isa, 7, "")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs processor affinity")
def test_threads_default_to_the_usable_cores(host_kernels):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert host_kernels.settings(MLX_PAGED_NUM_THREADS="")[1:] == (1, "")
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("name", "value"),
    [("MLX_PAGED_NUM_THREADS", value) for value in ("0", "-2", "4x", "2.5", "all", "4294967297")]
    + [("MLX_PAGED_CPU_ISA", "avx")],
)
def test_a_bad_value_is_reported_and_not_used(host_kernels, name, value):
    *chosen, error = host_kernels.settings(**{name: value})
    assert name in error and f"'{value}'" in error
    assert host_kernels.settings(**{name: ""}) == (*chosen, "")
