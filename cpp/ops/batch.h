// The arguments that describe a batch, which attention and its planner both take.

#pragma once

#include <optional>

#include "metal/shared/params.h"
#include "ops/checks.h"

namespace mlx_paged {

// Leaves room to count a few steps past a context's end in 32 bits.
inline constexpr int kLongestContext = 1 << 30;

struct Batch {
  mx::array q;
  mx::array k_cache;
  std::optional<mx::array> block_tables;
  mx::array context_lens;
  std::optional<mx::array> cu_seqlens_q;
};

// Converts the index arrays to int32 in place.
void check_batch(const Call& call, Batch& batch, std::optional<int> window);

void check_head_size(const Call& call, const char* name, const mx::array& array, int size);

// The longest context that a sequence can have. A `cyclic_window` of 0 is none.
int capacity_of(CacheShape cache, const std::optional<mx::array>& block_tables, int cyclic_window);

// From shapes alone: the strides are left 0.
// `Arrays` is a Batch, or any struct with its first four members.
template <typename Arrays>
BatchParams batch_params(const Arrays& batch, bool causal, std::optional<int> window) {
  const CacheShape cache = cache_shape(batch.k_cache);
  return {
      .num_sequences = batch.context_lens.shape(0),
      .num_queries = batch.q.shape(0),
      .num_kv_heads = cache.heads,
      .group = batch.q.shape(1) / cache.heads,
      .capacity = capacity_of(cache, batch.block_tables, 0),
      .causal = causal,
      .window = window.value_or(0)};
}

} // namespace mlx_paged
