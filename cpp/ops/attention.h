#pragma once

#include "ops/batch.h"
#include "ops/options.h"
#include "ops/storage.h"

namespace mlx_paged {

// A call of attention. Its checks bring the arrays, in place, to the types that kernels take.
struct Attention {
  CacheArguments caches;
  Batch batch;
  AttentionOptions options;
};

// kNoMask for a type that no mask can have.
MaskType mask_type(mx::Dtype type);

// All checks but those of the storage. `v_cache` is null for a call that reads none.
void check_attention_shapes(
    const Call& call, Batch& batch, const mx::array* v_cache, AttentionOptions& options);

Storage check_attention(const Call& call, Attention& attention);

// Where the stored keys have had the Hadamard rotation, q needs it too.
void hadamard_rotate_queries(const Call& call, Batch& batch, const Storage& storage);

// Returns out, then lse if `returns_lse`, then aliases of a pool's arrays.
std::vector<mx::array> paged_attention(const Call& call, Attention& attention, bool returns_lse);

// Returns out and lse.
std::vector<mx::array> merge_attention_states(
    const Call& call, const mx::array& outs, const mx::array& lses);

// The same for two results of paged_attention on the same queries, without a copy on a GPU.
std::vector<mx::array> merge_two_results(
    const Call& call, const std::vector<mx::array>& first, const std::vector<mx::array>& second);

} // namespace mlx_paged
