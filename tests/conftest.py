import collections
import contextlib
import os

# MLX's own float32 products round to TF32 on some GPUs, and tests compare with them.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
os.environ.setdefault("MLX_PAGED_SIMULATE_DEVICE_RACES", "1")
# NumPy's threads spin between the reference's small products, and take cores from other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["MLX_PAGED_TUNING"] = os.devnull

import mlx.core as mx
import pytest
from support import BACKENDS, parse_launches

import mlx_paged as mp

# MLX wakes its CPU thread for each operation. If that thread may interrupt the caller, the two
# switch millions of times on busy cores, and tests of models take half as long again. A GPU's
# thread must not wait in that way, since it frees memory that tests measure.
if "gpu" not in BACKENDS:
    with contextlib.suppress(AttributeError, OSError):  # macOS and some sandboxes lack the policy
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def use_backend(name, monkeypatch):
    monkeypatch.setenv("MLX_PAGED_SIMULATE", "1" if name == "simulator" else "0")
    with mx.stream(mx.gpu if name == "gpu" else mx.cpu):
        yield name


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Runs the test on each back end of this machine."""
    yield from use_backend(request.param, monkeypatch)


@pytest.fixture(params=[name for name in BACKENDS if name != "cpu"])
def kernel_backend(request, monkeypatch):
    """Each back end that runs the Metal kernels."""
    yield from use_backend(request.param, monkeypatch)


@pytest.fixture(params=[name for name in BACKENDS if name == "simulator"])
def simulator(request, monkeypatch):
    """For what only the simulator can be told, such as its number of cores."""
    yield from use_backend(request.param, monkeypatch)


@pytest.fixture(params=["apple", "nvidia"])
def tiles(request, monkeypatch):
    """Each make's tile sizes."""
    monkeypatch.setenv("MLX_PAGED_TILES", request.param)
    return request.param


@pytest.fixture(params=[name for name in BACKENDS if name != "simulator"])
def fast_backend(request, monkeypatch):
    """For work that would take the simulator minutes."""
    yield from use_backend(request.param, monkeypatch)


@pytest.fixture
def launches(monkeypatch, capfd):
    """A function that returns the launches since it was last called."""
    monkeypatch.setenv("MLX_PAGED_LOG", "1")
    return lambda: parse_launches(capfd.readouterr().err)


@pytest.fixture
def small_measurements(monkeypatch):
    """Makes benchmarks quick, and their times meaningless."""
    monkeypatch.setattr("mlx_paged._testing.workload.ROTATED_BYTES", 2**20)
    monkeypatch.setattr("mlx_paged._testing.timing._MOST_CALLS", 2)


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of the pools' methods, and of MLX's dense attention as `sdpa`."""
    counts = collections.Counter()

    def count(owner, name, key):
        original = getattr(owner, name)

        def counting(*args, **kwargs):
            counts[key] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counting)

    for name in ("attend", "attend_shared_prefix", "gather", "copy_blocks", "resize"):
        count(mp.KVPool, name, name)
    count(mp.KVPool, "_decode", "attend")
    count(mx.fast, "scaled_dot_product_attention", "sdpa")
    return counts
