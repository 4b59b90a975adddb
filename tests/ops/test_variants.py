"""Every choice that tuning can make gives the right result."""

import dataclasses

import mlx.core as mx
import pytest
from support import attend, check, ids

from mlx_paged import _ext
from mlx_paged._testing.problems import compare, pack_keys, quantised, random_problem, stored_as

pytestmark = pytest.mark.usefixtures("kernel_backend")

LENGTHS = [0, 1, 45, 700]


@pytest.fixture(autouse=True)
def plain_fma():
    _ext.set_tuning(fma_rows=2)
    yield
    _ext.set_tuning()


def variant(launches):
    return f"fma{launches()[0].size('fma')}"


@pytest.mark.parametrize(
    ("dtype", "head_dim", "value_dim", "block_size", "rows"),
    [
        (mx.float32, 64, 64, 8, 2),
        (mx.float32, 128, 128, 32, 1),
        (mx.float16, 80, 80, 16, 2),
        (mx.float16, 256, 256, 16, 1),
        (mx.bfloat16, 96, 96, 8, 1),
        (mx.bfloat16, 112, 112, 32, 2),
        (mx.bfloat16, 128, 128, 16, 2),
        (mx.bfloat16, 192, 192, None, 1),
        (mx.float16, 24, 40, 5, 2),
    ],
    ids=ids,
)
def test_fma_sizes(dtype, head_dim, value_dim, block_size, rows, launches):
    sizes = {"head_dim": head_dim, "value_dim": value_dim, "block_size": block_size}
    check(random_problem(LENGTHS, dtype=dtype, heads=2 * rows, **sizes))
    assert variant(launches) == f"fma{rows}"


@pytest.mark.parametrize("rows", [1, 2])
def test_fma_with_score_rules_and_vllm_layouts(rows):
    rules = {"alibi_slopes": True, "softcap": 3.0, "sinks": True, "window": 600}
    problem = random_problem(LENGTHS, dtype=mx.float16, heads=2 * rows, **rules)
    caches = {"k_cache": pack_keys(problem.k_cache), "v_cache": stored_as(problem.v_cache, 2, 3)}
    problem.compare(*attend(dataclasses.replace(problem, **caches)))


@pytest.mark.parametrize(("stored", "rows"), [("int8", 1), ("uint8", 2), ("fp8", 2)])
def test_fma_on_8bit_caches(stored, rows):
    check(quantised(random_problem(LENGTHS, dtype=mx.bfloat16, heads=2 * rows), stored))


def test_fma_keeps_a_nan_to_its_row():
    problem = random_problem([100], dtype=mx.float16, heads=2, kv_heads=1)
    expected = problem.expected()[0]
    problem.q[0, 0, 5] = mx.nan
    out, _ = attend(problem)
    assert mx.isnan(out[0, 0]).all()
    compare(out[:, 1], expected[:, 1])


@pytest.mark.parametrize(
    ("fma_rows", "given"),
    [(0, {"heads": 2}), (1, {}), (2, {"heads": 6}), (2, {"queries": [1]}), (2, {"head_dim": 576})],
    ids=str,
)
def test_matrices_serve_the_rest(fma_rows, given, launches, monkeypatch):
    monkeypatch.setenv("MLX_PAGED_TILES", "apple")  # whose registers a head of 576 passes
    _ext.set_tuning(fma_rows=fma_rows)
    check(random_problem([40], dtype=mx.float16, **given))
    assert variant(launches) == "fma0"


@pytest.mark.parametrize("heads", [2, 28])
@pytest.mark.parametrize(("simdgroups", "tokens_per_split"), [(2, 64), (8, 256)])
def test_threadgroup_and_split_sizes(simdgroups, tokens_per_split, heads, launches):
    _ext.set_tuning(fma_rows=2, simdgroups=simdgroups, tokens_per_split=tokens_per_split)
    chosen = {"fma_rows": 2, "simdgroups": simdgroups, "tokens_per_split": tokens_per_split}
    assert _ext.tuning().items() >= chosen.items()
    check(random_problem([3, 1100], dtype=mx.float16, heads=heads))
    assert launches()[0].threads == 32 * simdgroups


@pytest.mark.parametrize(("rows", "keys"), [(32, 16), (64, 32), (128, 64)])
def test_prompt_tiles(rows, keys, launches):
    _ext.set_tuning(prompt_rows=rows, prompt_keys=keys)
    check(random_problem([200], [150], dtype=mx.float16, head_dim=32))
    launch = launches()[0]
    assert launch.size("sk") <= keys
    assert launch.threads // 32 // launch.size("ds") * launch.size("rt") * 8 >= rows


@pytest.mark.parametrize("choice", [{"fma_rows": 3}, {"simdgroups": 3}, {"tokens_per_split": 0}])
def test_a_choice_out_of_range_changes_nothing(choice):
    before = _ext.tuning()
    with pytest.raises(ValueError, match=f"{next(iter(choice))} must be one of"):
        _ext.set_tuning(**choice)
    assert _ext.tuning() == before
