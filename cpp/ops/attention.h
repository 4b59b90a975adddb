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

// A call whose arguments have been checked, and brought to the types that kernels take.
struct Attention {
  Batch batch;
  Storage storage;
  AttentionOptions options;
};

// All checks but those of the storage. It converts the arrays of `options` in place.
Batch check_attention_shapes(
    const Call& call,
    Batch batch,
    const std::optional<mx::array>& v_cache,
    AttentionOptions& options);

Attention check_attention(
    const Call& call, Batch batch, const CacheArguments& caches, AttentionOptions options);

// Against turned keys, q must be turned.
Attention with_turned_queries(const Call& call, Attention attention);

// Returns out and lse, then a pool's arrays handed on.
std::vector<mx::array> paged_attention(
    const Call& call, Batch batch, const CacheArguments& caches, AttentionOptions options);

// Returns out and lse.
std::vector<mx::array> merge_attention_states(
    const Call& call, const mx::array& outs, const mx::array& lses);

// The same for two results of paged_attention on the same queries, without a copy on a GPU.
std::vector<mx::array> merge_two_results(
    const Call& call, const std::vector<mx::array>& first, const std::vector<mx::array>& second);

} // namespace mlx_paged
