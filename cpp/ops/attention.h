#pragma once

#include <variant>

#include "ops/batch.h"
#include "ops/plan.h"
#include "ops/storage.h"

namespace mlx_paged {

using NumSplits = std::variant<std::monostate, int, mx::array>;

struct AttentionOptions {
  std::optional<float> scale;
  bool causal = true;
  std::optional<int> window;
  std::optional<int> cyclic_window;
  std::optional<float> softcap;
  std::optional<mx::array> alibi_slopes;
  std::optional<mx::array> sinks;
  std::optional<mx::array> tree_mask;
  std::optional<mx::array> cache_indirection;
  NumSplits num_splits;
  std::optional<Plan> plan;
  bool in_partitions = false; // of 512 tokens, as in vLLM's v2
  bool is_step = false;       // each sequence has just stored its last token
};

// A call of attention. Its checks bring the arrays, in place, to the types that kernels take.
struct Attention {
  CacheArguments caches;
  Batch batch;
  AttentionOptions options;
};

// All checks but those of the storage. `v_cache` is null for a call that reads no values.
void check_attention_shapes(
    const Call& call, Batch& batch, const mx::array* v_cache, AttentionOptions& options);

Storage check_attention(const Call& call, Attention& attention);

// Against turned keys, q must be turned.
void turn_queries(const Call& call, Batch& batch, const Storage& storage);

// Returns out, then lse if `returns_lse`, then a pool's arrays handed on.
std::vector<mx::array> paged_attention(const Call& call, Attention& attention, bool returns_lse);

// Returns out and lse.
std::vector<mx::array> merge_attention_states(
    const Call& call, const mx::array& outs, const mx::array& lses);

// The same for two results of paged_attention on the same queries, without a copy on a GPU.
std::vector<mx::array> merge_two_results(
    const Call& call, const std::vector<mx::array>& first, const std::vector<mx::array>& second);

} // namespace mlx_paged
