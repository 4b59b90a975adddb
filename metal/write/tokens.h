// Stores tokens in a cache, and gathers them. A simdgroup takes one head of one token: the grid's x
// is the token, and its y runs over the heads of q, then k, then v.

#pragma once

#include "kv/rows.h"
#include "shared/hadamard.h"
#include "shared/quantise.h"
#include "write/rope.h"

struct Simdgroup {
  int lane;
  int lanes;

  METAL_FUNC void sync() const thread { simdgroup_barrier(mem_flags::mem_threadgroup); }
};

enum Role { kQuery, kKey, kValue };

// One head of one token.
struct TokenRow {
  Role role;
  int token;
  int head;

  METAL_FUNC const constant RowSet& set(const constant TokenParams& params) const thread {
    return role == kQuery ? params.q : (role == kKey ? params.k : params.v);
  }

  METAL_FUNC int format(int of_both) const thread {
    return role == kKey ? key_format(of_both) : value_format(of_both);
  }

  METAL_FUNC int64_t in_rows(const constant RowSet& set, int dim) const thread {
    return token * set.rows.token + head * set.rows.head + dim * set.rows.dim;
  }

  static METAL_FUNC DimLayout dims(const constant RowSet& set) {
    return DimLayout{set.cache.pack, set.cache.pack_stride, set.cache.dim_stride};
  }

  METAL_FUNC int64_t in_cache(const constant RowSet& set, Slot slot, int element) const thread {
    return row_offset(set.cache, slot, head) + dims(set).offset(element);
  }

  // `scales` is null where one value serves.
  METAL_FUNC float scale(
      const constant RowSet& set, Slot slot, const device float* scales) const thread {
    return scales == nullptr ? set.scales.value : scales[row_offset(set.scales, slot, head)];
  }
};

template <int NUM_THREADS>
METAL_FUNC TokenRow token_row(const constant TokenParams& params, uint3 position, uint simdgroup) {
  const int token = int(position.x);
  const int key_head = int(position.y * (NUM_THREADS / kSimdSize) + simdgroup) - params.q.num_heads;
  if (key_head < 0) {
    return TokenRow{kQuery, token, key_head + params.q.num_heads};
  }
  return key_head < params.k.num_heads ? TokenRow{kKey, token, key_head}
                                       : TokenRow{kValue, token, key_head - params.k.num_heads};
}

METAL_FUNC uint largest_magnitude(const threadgroup float* row, int dims, int lane) {
  uint largest = 0;
  for (int dim = lane; dim < dims; dim += kSimdSize) {
    largest = max(largest, magnitude_bits(row[dim]));
  }
  return simd_max(largest);
}

// Returns the row's scale.
METAL_FUNC float store_nibbles(
    const threadgroup float* row, int dims, device uchar* bytes, int lane) {
  const uint largest = largest_magnitude(row, dims, lane);
  const float unit = int4_unit(largest);
  float squares = 0.0f;
  for (int dim = lane; dim < dims; dim += kSimdSize) {
    squares += row[dim] / unit * (row[dim] / unit);
  }
  squares = simd_sum(squares);
  const float steps = int4_steps_per_unit(sqrt(squares / float(dims)));
  float level_squares = 0.0f;
  for (int i = lane; i < dims / 2; i += kSimdSize) {
    const uint low = round_to_int4(row[2 * i] / unit * steps);
    const uint high = round_to_int4(row[2 * i + 1] / unit * steps);
    level_squares += int4_level(low) * int4_level(low) + int4_level(high) * int4_level(high);
    bytes[i] = uchar(low | (high << 4));
  }
  return int4_scale(largest, sqrt(squares / simd_sum(level_squares)));
}

template <int FORMAT>
METAL_FUNC void store_bytes(
    const constant TokenParams& params,
    TokenRow at,
    Slot slot,
    const threadgroup float* row,
    device uchar* cache,
    device float* scales,
    int lane) {
  const constant RowSet& set = at.set(params);
  float scale;
  if (params.finds_scales != 0) {
    scale = row_scale(FORMAT, largest_magnitude(row, set.head_dim, lane));
    if (lane == 0) {
      scales[row_offset(set.scales, slot, at.head)] = scale;
    }
  } else {
    scale = at.scale(set, slot, scales);
  }
  for (int dim = lane; dim < set.head_dim; dim += kSimdSize) {
    cache[at.in_cache(set, slot, dim)] = uchar(encode_byte(FORMAT, row[dim] / scale));
  }
}

template <typename T, int FORMAT, int NUM_THREADS>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void store_tokens(
    const constant TokenParams& params [[buffer(0)]],
    const device T* q [[buffer(1), function_constant(use_queries)]],
    const device T* k [[buffer(2), function_constant(use_keys)]],
    const device T* v [[buffer(3), function_constant(use_values)]],
    const device int* places [[buffer(4), function_constant(use_places)]],
    const device int* block_tables [[buffer(5), function_constant(use_block_table)]],
    const device float* rope_freqs [[buffer(6), function_constant(use_rope_freqs)]],
    device T* q_out [[buffer(7), function_constant(use_queries)]],
    device uchar* k_cache [[buffer(8), function_constant(use_keys)]],
    device uchar* v_cache [[buffer(9), function_constant(use_values)]],
    device float* k_scales [[buffer(10), function_constant(use_key_scales)]],
    device float* v_scales [[buffer(11), function_constant(use_value_scales)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane_index [[thread_index_in_simdgroup]]) {
  threadgroup float staged[NUM_THREADS / kSimdSize][kMaxHeadSize];
  const TokenRow at = token_row<NUM_THREADS>(params, position, simdgroup);
  const constant RowSet& set = at.set(params);
  if (at.head >= set.num_heads) {
    return;
  }
  const int lane = int(lane_index);
  const int place = use_places ? places[int64_t(at.token) * params.places_stride] : 0;
  Slot slot = Slot{0, 0};
  const device T* source = use_queries ? q : nullptr;
  device uchar* cache = nullptr;
  device float* scales = nullptr;
  if (at.role != kQuery) {
    slot = slot_of_token(&params, at.token, place, use_block_table ? block_tables : nullptr);
    source = at.role == kKey ? (use_keys ? k : nullptr) : (use_values ? v : nullptr);
    cache = at.role == kKey ? (use_keys ? k_cache : nullptr) : (use_values ? v_cache : nullptr);
    scales = at.role == kKey ? (use_key_scales ? k_scales : nullptr)
                             : (use_value_scales ? v_scales : nullptr);
  }
  if (slot.block < 0) {
    return;
  }

  const bool rotates = at.role != kValue && params.rope.dims > 0;
  if (FORMAT == kPlain && at.role != kQuery && !rotates) {
    for (int dim = lane; dim < set.head_dim; dim += kSimdSize) {
      reinterpret_cast<device T*>(cache)[at.in_cache(set, slot, dim)] =
          source[at.in_rows(set, dim)];
    }
    return;
  }

  threadgroup float* row = staged[simdgroup];
  const Simdgroup team = Simdgroup{lane, kSimdSize};
  for (int dim = lane; dim < set.head_dim; dim += kSimdSize) {
    row[dim] = float(source[at.in_rows(set, dim)]);
  }
  team.sync();
  if (rotates) {
    rotate_row<T>(params.rope, use_rope_freqs ? rope_freqs : nullptr, max(place, 1) - 1, row, lane);
    team.sync();
  }
  apply_rotation(set.rotation, row, set.head_dim, params.unrotates != 0, team);

  if (use_queries && at.role == kQuery) {
    device T* target = q_out + (int64_t(at.token) * set.num_heads + at.head) * set.head_dim;
    for (int dim = lane; dim < set.head_dim; dim += kSimdSize) {
      target[dim] = T(row[dim]);
    }
  } else if (FORMAT == kPlain) {
    for (int dim = lane; dim < set.head_dim; dim += kSimdSize) {
      reinterpret_cast<device T*>(cache)[at.in_cache(set, slot, dim)] = T(row[dim]);
    }
  } else if (at.format(FORMAT) == kInt4) {
    const float scale = store_nibbles(row, set.head_dim, cache + at.in_cache(set, slot, 0), lane);
    if (lane == 0) {
      scales[row_offset(set.scales, slot, at.head)] = scale;
    }
  } else {
    store_bytes<key_format(FORMAT)>(params, at, slot, row, cache, scales, lane);
  }
}

template <typename T, int FORMAT, int NUM_THREADS>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void gather_tokens(
    const constant TokenParams& params [[buffer(0)]],
    const device int* slot_mapping [[buffer(1)]],
    const device uchar* k_cache [[buffer(2)]],
    const device uchar* v_cache [[buffer(3), function_constant(use_values)]],
    const device float* k_scales [[buffer(4), function_constant(use_key_scales)]],
    const device float* v_scales [[buffer(5), function_constant(use_value_scales)]],
    device T* k [[buffer(6)]],
    device T* v [[buffer(7), function_constant(use_values)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane_index [[thread_index_in_simdgroup]]) {
  threadgroup float staged[NUM_THREADS / kSimdSize][kMaxHeadSize];
  const TokenRow at = token_row<NUM_THREADS>(params, position, simdgroup);
  const constant RowSet& set = at.set(params);
  if (at.head >= set.num_heads) {
    return;
  }
  const int lane = int(lane_index);
  const device int* no_tables = nullptr;
  const Slot slot = slot_of_token(
      &params, at.token, slot_mapping[int64_t(at.token) * params.places_stride], no_tables);
  const device uchar* cache = use_values && at.role != kKey ? v_cache : k_cache;
  device T* target = use_values && at.role != kKey ? v : k;

  if (FORMAT == kPlain || slot.block < 0) {
    for (int dim = lane; dim < set.head_dim; dim += kSimdSize) {
      T value = T(0.0f);
      if (slot.block >= 0) {
        value = reinterpret_cast<const device T*>(cache)[at.in_cache(set, slot, dim)];
      }
      target[at.in_rows(set, dim)] = value;
    }
    return;
  }

  threadgroup float* row = staged[simdgroup];
  const Simdgroup team = Simdgroup{lane, kSimdSize};
  const float scale = at.scale(
      set, slot,
      at.role == kKey ? (use_key_scales ? k_scales : nullptr)
                      : (use_value_scales ? v_scales : nullptr));
  // Plain caches have returned above, but this must compile for them too.
  constexpr int kFormat = FORMAT == kPlain ? int(kInt8) : FORMAT;
  const device uchar* stored = cache + at.in_cache(set, slot, 0);
  for (int dim = lane; dim < set.head_dim; dim += kSimdSize) {
    const float code =
        at.role == kKey
            ? decode_dim<Format<float, key_format(kFormat)>>(stored, TokenRow::dims(set), dim)
            : decode_dim<Format<float, value_format(kFormat)>>(stored, TokenRow::dims(set), dim);
    row[dim] = code * scale;
  }
  team.sync();
  apply_rotation(set.rotation, row, set.head_dim, true, team);
  for (int dim = lane; dim < set.head_dim; dim += kSimdSize) {
    target[at.in_rows(set, dim)] = T(row[dim]);
  }
}
