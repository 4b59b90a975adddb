"""In the simulator, only the functions that must honour infinity and NaN do."""

from collections.abc import Mapping

import mlx.core as mx
import numpy as np
import pytest
from metal_snippets import LENIENT_MATH, kernel, linux_only, simulate

pytestmark = linux_only

WRONG = 12345
X = np.float32([0.75, 2.5, np.inf, -np.inf, np.nan])

with np.errstate(all="ignore"):
    ELEMENTARY = {
        f"{name}(v)": getattr(np, name)(X)
        for name in ("cos", "exp", "exp2", "log", "log2", "sin", "sqrt", "tanh")
    } | {"rsqrt(v)": 1 / np.sqrt(X)}
EXTREMA = {
    "max(v, 1.0f)": np.fmax(X, 1),
    "max(1.0f, v)": np.fmax(X, 1),
    "min(v, 1.0f)": np.fmin(X, 1),
    "min(1.0f, v)": np.fmin(X, 1),
}
FAST = {
    **ELEMENTARY,
    **EXTREMA,
    **{f"fast::{call}": result for call, result in ELEMENTARY.items()},
    **{f"f{call}": result for call, result in EXTREMA.items()},
    **{f"{name}(v)": getattr(np, name)(X) for name in ("abs", "ceil", "fabs", "floor", "rint")},
    "round(v)": np.floor(X + 0.5),
    "clamp(v, 1.0f, 2.0f)": np.fmin(np.fmax(X, 1), 2),
    "clamp(1.0f, 0.0f, v)": np.fmin(X, 1),
}
EXACT = {
    **{f"precise::{call}": result for call, result in (ELEMENTARY | EXTREMA).items()},
    **{f"{name}(v)": getattr(np, name)(X) for name in ("isfinite", "isinf", "isnan")},
    "fma(v, 2.0f, 1.0f)": 2 * X + 1,
    "copysign(v, -1.0f)": -np.abs(X),
    "select(0.0f, v, true)": X,
    "max(half(v), 1.0h)": np.fmax(X, 1),
}


def check(cases: Mapping[str, np.ndarray], prefix: str = "", x: np.ndarray = X) -> None:
    stores = "".join(f"out[{x.size * i} + index] = {call};\n" for i, call in enumerate(cases))
    source = prefix + kernel("const float v = x[index];\n" + stores)
    out = simulate(source, mx.array(x), threads=x.size, out_size=x.size * len(cases))
    for result, (call, expected) in zip(out.reshape(-1, x.size), cases.items(), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-6, err_msg=call)


def test_fast_functions_are_wrong_for_infinity_and_nan() -> None:
    check({call: np.where(np.isfinite(X), result, WRONG) for call, result in FAST.items()})


def test_the_others_follow_ieee() -> None:
    check(EXACT)


def test_a_source_may_ask_for_lenient_functions() -> None:
    check(FAST | {"fast::tanh(v)": np.where(np.isposinf(X), np.nan, np.tanh(X))}, LENIENT_MATH)


@pytest.mark.parametrize("prefix", ["", LENIENT_MATH], ids=["fast", "lenient"])
def test_one_lane_spoils_its_simdgroups_extrema(prefix: str) -> None:
    lanes = np.ones((X.size, 32), np.float32)
    lanes[:, 7] = X
    is_right = np.isfinite(X) | bool(prefix)
    cases = {
        "simd_max(v)": np.where(is_right, np.fmax(X, 1), WRONG),
        "simd_min(float2(0, v)).y": np.where(is_right, np.fmin(X, 1), WRONG),
        "simd_max(half(v))": np.fmax(X, 1),
        "simd_sum(v)": X + 31,
    }
    check({call: result.repeat(32) for call, result in cases.items()}, prefix, lanes.ravel())
