// Fills Paddle's uint8 cache, which has one scale for each sequence and head.

#pragma once

#include "cpu/simd/quantise.h"

namespace mlx_paged::cpu::ISA {

// Quantises one head of one sequence, and returns its factor. Calls write(token, its bytes).
template <class Type, class Write>
float quantise_head(
    const Int8CacheParams& params,
    const DenseStrides& strides,
    const typename Type::Stored* head,
    Write write) {
  const int dims = params.head_dim;
  Row row;
  uint32_t largest = 0;
  for (int token = 0; token < params.num_tokens; ++token) {
    decode_row<Type>(head + token * strides.token, strides.dim, dims, 1, row);
    largest = std::max(largest, largest_magnitude(row, dims));
  }
  const float quant = paddle_quant_scale(largest);
  for (int token = 0; token < params.num_tokens; ++token) {
    uint8_t bytes[kMaxHeadSize];
    decode_row<Type>(head + token * strides.token, strides.dim, dims, 1, row);
    quantise_row(kUint8, row, dims, [quant](Floats x) { return x * quant; }, bytes);
    write(token, bytes);
  }
  return quant;
}

// K is [dims / Pack, max_len, Pack], laid over axes that are [max_len, dims] and have any strides.
template <int Pack>
void write_packed_key(
    const Int8CacheParams& params, int64_t token, const uint8_t* bytes, uint8_t* head) {
  const DenseStrides strides = params.cache;
  const int dims = params.head_dim;
  const int64_t step = int64_t{params.max_len} * Pack;
  const int64_t step_lines = step / dims, step_columns = step % dims;
  int64_t line = token * Pack / dims, column = token * Pack % dims;
  for (int dim = 0; dim < dims; dim += Pack) {
    uint8_t* target = head + line * strides.token + column * strides.dim;
    copy_elements(bytes + dim, 1, target, strides.dim, Pack);
    const bool wraps = column + step_columns >= dims;
    line += step_lines + wraps;
    column += step_columns - wraps * dims;
  }
}

inline void write_int8_cache(
    FloatType type,
    const Int8CacheParams& params,
    const void* k,
    const void* v,
    uint8_t* cache,
    std::array<float*, 4> scales) {
  const int64_t heads = int64_t{params.num_sequences} * params.num_heads;
  const int64_t head_work = int64_t{kQuantiseWork} * params.num_tokens * params.head_dim;
  parallel_steps(2 * heads, head_work, [&](int64_t task) {
    const int half = task / heads; // 0: K, 1: V
    const int64_t index = task % heads;
    const auto offset = [&](const DenseStrides& strides) {
      return index / params.num_heads * strides.sequence + index % params.num_heads * strides.head;
    };
    const DenseStrides& strides = half == 0 ? params.k : params.v;
    uint8_t* target = cache + half * params.cache_half_stride + offset(params.cache);
    with_format(type, [&]<class Type>(Type) {
      using Element = typename Type::Stored;
      const auto write = [&](int token, const uint8_t* bytes) {
        if (half == 0) {
          write_packed_key<kChunkElements<Element>>(params, token, bytes, target);
        } else {
          uint8_t* line = target + token * params.cache.token;
          copy_elements(bytes, 1, line, params.cache.dim, params.head_dim);
        }
      };
      const Element* source = static_cast<const Element*>(half == 0 ? k : v) + offset(strides);
      const float quant = quantise_head<Type>(params, strides, source, write);
      scales[half][index] = quant;
      scales[2 + half][index] = 1 / quant;
    });
  });
}

} // namespace mlx_paged::cpu::ISA
