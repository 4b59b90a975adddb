// Paddle's int8 cache write, with one scale per sequence and head.

#pragma once

#include "common.h"
#include "shared/quantise.h"

// A threadgroup takes one head of one sequence, along x, of K or of V, along y.
template <typename T, int NUM_THREADS>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void write_int8_cache_kv(
    const constant Int8CacheParams& params [[buffer(0)]],
    const device T* k [[buffer(1)]],
    const device T* v [[buffer(2)]],
    device uchar* cache_kv [[buffer(3)]],
    device float* k_quant [[buffer(4)]],
    device float* v_quant [[buffer(5)]],
    device float* k_dequant [[buffer(6)]],
    device float* v_dequant [[buffer(7)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  constexpr int kSimdgroups = NUM_THREADS / kSimdSize;
  constexpr int kPack = 16 / sizeof(T);
  threadgroup uint largest_by_simdgroup[kSimdgroups];

  const bool is_key = position.y == 0;
  const int sequence = int(position.x) / params.num_heads;
  const int head = int(position.x) % params.num_heads;
  const constant DenseStrides& strides = is_key ? params.k : params.v;
  const device T* source = (is_key ? k : v) + sequence * strides.sequence + head * strides.head;

  uint largest = 0;
  for (int token = int(simdgroup); token < params.num_tokens; token += kSimdgroups) {
    for (int dim = int(lane); dim < params.head_dim; dim += kSimdSize) {
      largest =
          max(largest, magnitude_bits(float(source[token * strides.token + dim * strides.dim])));
    }
  }
  largest = simd_max(largest);
  if (lane == 0) {
    largest_by_simdgroup[simdgroup] = largest;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int i = 0; i < kSimdgroups; ++i) {
    largest = max(largest, largest_by_simdgroup[i]);
  }

  const float quant = paddle_quant_scale(largest);
  if (simdgroup == 0 && lane == 0) {
    (is_key ? k_quant : v_quant)[position.x] = quant;
    (is_key ? k_dequant : v_dequant)[position.x] = 1.0f / quant;
  }

  device uchar* target = cache_kv + (is_key ? 0 : params.cache_half_stride) +
                         sequence * params.cache.sequence + head * params.cache.head;
  for (int token = int(simdgroup); token < params.num_tokens; token += kSimdgroups) {
    for (int dim = int(lane); dim < params.head_dim; dim += kSimdSize) {
      const float value = float(source[token * strides.token + dim * strides.dim]);
      // The memory of K's [max_len, dims] holds [dims / pack, max_len, pack].
      const int flat = is_key ? (dim / kPack * params.max_len + token) * kPack + dim % kPack
                              : token * params.head_dim + dim;
      target
          [flat / params.head_dim * params.cache.token +
           flat % params.head_dim * params.cache.dim] = uchar(encode_byte(kUint8, value * quant));
    }
  }
}
