"""Correct kernels compute in the simulator what they would on a GPU, and raise no fault."""

import struct
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from metal_snippets import (
    COMMON,
    LENIENT_MATH,
    PARAMETERS,
    kernel,
    linux_only,
    mlx_source,
    simulate,
)
from support import reads_recent_mlx_kernels

from mlx_paged import _ext
from mlx_paged._toolchain import clang, simulator, translate

pytestmark = linux_only

X = np.arange(64, dtype=np.float32)
LANES = X.reshape(2, 32)
COPY = kernel("out[index] = x[index];")


def test_builtins():
    parameters = """
        device float* out [[buffer(2)]],
        uint3 a [[thread_position_in_grid]],
        uint3 b [[thread_position_in_threadgroup]],
        uint3 c [[threadgroup_position_in_grid]],
        uint3 d [[threadgroups_per_grid]],
        uint3 e [[threads_per_grid]],
        uint3 f [[threads_per_threadgroup]],
        ushort g [[simdgroup_index_in_threadgroup]],
        uint h [[simdgroups_per_threadgroup]],
        uint i [[thread_index_in_simdgroup]],
        uint j [[thread_index_in_threadgroup]],
        uint k [[threads_per_simdgroup]]"""
    body = """
        const uint3 vectors[] = {a, b, c, d, e, f, uint3(g, h, i), uint3(j, k, 0)};
        if (a.x == 75 && a.y == 2 && a.z == 3) {
          for (int n = 0; n < 24; ++n) out[n] = vectors[n / 3][n % 3];
        }"""
    out = simulate(kernel(body, parameters=parameters), threads=40, grid=(2, 3, 4), out_size=24)
    assert out.reshape(8, 3).tolist() == [
        [75, 2, 3],
        [35, 0, 0],
        [1, 2, 3],
        [2, 3, 4],
        [80, 3, 4],
        [40, 1, 1],
        [1, 2, 3],
        [35, 32, 0],
    ]


def test_simd_operations():
    lane = np.arange(32)
    cases = {
        "simd_sum(v)": LANES.sum(1, keepdims=True),
        "simd_max(v)": LANES.max(1, keepdims=True),
        "simd_min(-int(v))": -LANES.max(1, keepdims=True),
        "simd_sum(float2(v, 1)).y": 32,
        "simd_prefix_inclusive_sum(uint(v))": LANES.cumsum(1),
        "simd_prefix_exclusive_sum(v)": LANES.cumsum(1) - LANES,
        "simd_any(index == 40)": [[0], [1]],
        "simd_all(index != 40)": [[1], [0]],
        "simd_broadcast(v, 3)": LANES[:, 3:4],
        "simd_shuffle(half(v), 31 - lane)": LANES[:, ::-1],
        "simd_shuffle_xor(uchar2(0, v), 5).y": LANES[:, lane ^ 5],
        "simd_shuffle_up(v, 2)": LANES[:, np.where(lane < 2, lane, lane - 2)],
        "simd_shuffle_down(v, 2)": LANES[:, np.where(lane < 30, lane + 2, lane)],
    }
    stores = "".join(f"out[{64 * i} + index] = {case};\n" for i, case in enumerate(cases))
    out = simulate(kernel("const float v = x[index];\n" + stores), out_size=64 * len(cases))
    for result, (case, expected) in zip(out.reshape(-1, 2, 32), cases.items(), strict=True):
        np.testing.assert_array_equal(result, np.broadcast_to(expected, (2, 32)), case)


@pytest.mark.parametrize("type", ["float", "half", "bfloat"])
def test_matrix_product(type):
    body = """
        // As in MLX's steel/attn/mma.h.
        const uint quad = lane / 4;
        const uint at = ((quad & 4) + lane / 2 % 4) * 8 + (quad & 2) * 2 + lane % 2 * 2;
        simdgroup_matrix<T, 8, 8> a, b;
        simdgroup_matrix<float, 8, 8> c;
        for (int i = 0; i < 2; ++i) {
          a.thread_elements()[i] = T(x[at + i]);
          b.thread_elements()[i] = T(x[64 + at + i]);
          c.thread_elements()[i] = x[128 + at + i];
        }
        simdgroup_multiply_accumulate(c, a, b, c);
        *reinterpret_cast<device float2*>(out + at) =
            reinterpret_cast<thread float2&>(c.thread_elements());"""
    a, b, c = x = np.random.default_rng(0).integers(-99, 99, (3, 8, 8)).astype(np.float32)
    out = simulate(kernel(body), mx.array(x), type=type, threads=32)
    np.testing.assert_array_equal(out.reshape(8, 8), a @ b + c)


@pytest.mark.parametrize(("type", "dtype"), [("half", mx.float16), ("bfloat", mx.bfloat16)])
def test_every_16_bit_operation_rounds(type, dtype):
    x = mx.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1e-7, -7e4, np.inf, np.nan, 0.1, 1 / 3])
    source = kernel("const T v = T(x[index]); out[index] = float(v * v - v);")
    v = x.astype(dtype)
    out = simulate(source, x, type=type, threads=x.size, out_size=x.size)
    np.testing.assert_array_equal(out, (v * v - v).astype(mx.float32))


def test_vectors():
    body = """
        const float4 v = reinterpret_cast<const device float4*>(x)[1];
        float4 w = float4(half4(v)) * 2.0f - float4(v.zw, v.xy);
        w += float4(v > 5.0f);
        reinterpret_cast<device float4*>(out)[0] = -w;
        out[4] = as_type<half2>(as_type<uint>(half2(1.5h, 2.5h)) >> 16).x;"""
    assert simulate(kernel(body), threads=1, out_size=5).tolist() == [-2, -3, -9, -10, 2.5]


def test_fast_tanh_overflows():
    body = "out[0] = precise::tanh(x[63]); out[1] = fast::tanh(x[63]);"
    np.testing.assert_array_equal(simulate(kernel(body), threads=1, out_size=2), [1, np.nan])


def test_barriers_order_memory():
    body = """
        threadgroup float shared[64];
        shared[index] = x[index];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        const float mirrored = shared[63 - index];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        shared[index] = mirrored;
        simdgroup_barrier(mem_flags::mem_threadgroup);
        out[index] = shared[index ^ 1];
        threadgroup_barrier(mem_flags::mem_device);
        out[64 + index] = out[63 - index];"""
    np.testing.assert_array_equal(simulate(kernel(body), out_size=128)[64:], X[np.arange(64) ^ 1])


def test_function_constants_and_params():
    before = """
        constant bool negate [[function_constant(1)]];
        constant int shift [[function_constant(2)]];
        constant bool unused [[function_constant(3)]];
        constant bool has_shift = shift > 0;
        constant float table[] = {1, 10};
        struct Params { float scale; int entry; };"""
    parameters = "const constant Params& params [[buffer(0)]]," + PARAMETERS
    body = """
        const float value = x[index] * params.scale + (has_shift ? shift : table[params.entry]);
        out[index] = negate ? -value : value;"""
    source, params = kernel(body, before, parameters), struct.pack("fi", 2, 1)
    for constants, expected in [({1: False, 2: 0}, 2 * X + 10), ({1: True, 2: 3}, -2 * X - 3)]:
        np.testing.assert_array_equal(
            simulate(source, params=params, constants=constants), expected
        )


def test_view_with_negative_strides():
    reversed_view = mx.arange(100, dtype=mx.float32)[80:16:-1]
    out = simulate(kernel("out[index] = x[-int(index)];"), reversed_view)
    np.testing.assert_array_equal(out, 80 - X)


def test_launches_from_several_threads():
    source = kernel(
        "out[index] = simd_sum(x[index]) + n;", "constant int n [[function_constant(0)]];"
    )

    def run(n):
        return simulate(source, mx.array(np.ones(64, np.float32)), constants={0: n})[0]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, range(200))) == list(range(32, 232))


@pytest.mark.parametrize("unchecked", ["0", "1"])
@pytest.mark.parametrize("window", [0, pytest.param(20, marks=reads_recent_mlx_kernels)])
def test_mlx_decode_kernel(monkeypatch, unchecked, window):
    monkeypatch.setenv("MLX_PAGED_SIMULATE_UNCHECKED", unchecked)
    # Stands for MLX's utils.h, which overloads on address spaces.
    limits = "template <typename T> struct Limits { STATIC_CONST T finite_min = -65504; };\n"
    heads, kv_heads, keys, dim, scale = 4, 2, 70, 64, 0.125
    rng = np.random.default_rng(0)
    q = rng.standard_normal((heads, dim), np.float32)
    k, v = rng.standard_normal((2, kv_heads, keys, dim), np.float32)
    strides = [np.uint64(keys * dim), np.uint64(dim)]
    arguments = [np.int32(heads // kv_heads), np.int32(keys), *strides, *strides, np.float32(scale)]
    out = mx.array(np.zeros_like(q))

    _ext.simulate(
        translate.to_clang(LENIENT_MATH + COMMON + limits + mlx_source("sdpa_vector.h")),
        function="sdpa_vector",
        template_arguments=f"float, {dim}",
        constants={**dict.fromkeys(range(20, 26), False), 27: window},
        params=b"",
        inputs={i: mx.array(a) for i, a in [*enumerate([q, k, v]), *enumerate(arguments, 4)]},
        outputs={3: out},
        grid=(heads, 1, 1),
        threads=1024,
    )

    k, v = (a[:, -window:].repeat(heads // kv_heads, 0).astype(np.float64) for a in (k, v))
    weights = np.exp(np.einsum("hd,hkd->hk", q, k) * scale)
    expected = np.einsum("hk,hkd->hd", weights / weights.sum(1, keepdims=True), v)
    np.testing.assert_allclose(out, expected, atol=2e-6)


def test_compiled_kernels_are_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = translate.to_clang(COPY) + 'instantiate_kernel("test", test, float)'
    checked = simulator.build(source, True, _ext.__file__)
    unchecked = simulator.build(source, False, _ext.__file__)
    assert sorted(map(str, simulator.cache_directory().iterdir())) == sorted([checked, unchecked])

    monkeypatch.delattr(clang, "run")
    assert simulator.build(source, True, _ext.__file__) == checked


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_compiles_for_either_machine(machine, tmp_path):
    source = translate.to_clang(kernel("out[index] = simd_sum(float(T(x[index]) * T(2)));"))
    source += 'instantiate_kernel("test", test, bfloat)'
    library = tmp_path / "kernel.so"
    simulator.compile_and_link(source, simulator.compile_flags(machine, checked=True), library)
    assert b"__tsan_read4" in library.read_bytes()


def test_compile_error_names_its_line():
    with pytest.raises(RuntimeError, match=r"body\.h:2:\d+: error: use of undeclared identifier"):
        simulate(kernel("out[0] = 1;\nout[1] = missing;"))


def test_missing_compiler_names_the_cure(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(clang.ToolchainError, match=r"mlx-paged\[test\]"):
        clang.run("clang", "--version")
