"""What we take to be true of MLX's own attention."""

import mlx.core as mx
import pytest
from support import memory_baseline

from mlx_paged._base import dense


@pytest.mark.parametrize("size", [64, 128, 256, 512])
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
def test_fused_means_that_no_scores_are_built(size, dtype, fast_backend):
    q_shape, k_shape = (1, 16, 256, size), (1, 1, 8192, size)
    fused = dense.is_fused(q_shape, k_shape, size, dtype, False, mx.default_device().type)
    if fast_backend == "cpu":
        assert not fused and dense.default_gather_from() == dense.NEVER
        return
    assert fused or size > 128 or dtype == mx.float32
    q, k = mx.ones(q_shape, dtype), mx.ones(k_shape, dtype)
    mx.eval(q, k)
    before = memory_baseline()
    mx.eval(mx.fast.scaled_dot_product_attention(q, k, k, scale=1.0, mask="causal"))
    assert fused == (mx.get_peak_memory() - before < 16 * 256 * 8192 * dtype.size)


@pytest.mark.parametrize(
    ("info", "macos", "expected"),
    [
        ({"architecture": "applegpu_g16s"}, "26.2", 0),
        ({"architecture": "applegpu_g17g"}, "26.2", 256),
        ({"architecture": "applegpu_g18s"}, "27.0.1", 256),
        ({"architecture": "applegpu_g17g"}, "26.1", 0),
        ({"architecture": "applegpu_g17p"}, "26.2", 0),
        ({"architecture": "air64_v27"}, "26.2", 0),
        ({"architecture": "sm_90"}, "", 0),
    ],
)
def test_gathers_by_default_only_where_mlx_has_better_units(info, macos, expected, monkeypatch):
    monkeypatch.setattr(mx, "device_info", lambda device: info)
    monkeypatch.setattr("platform.mac_ver", lambda: (macos,))
    assert dense._gpu_gather_from.__wrapped__() == expected
