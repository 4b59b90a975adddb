// Each function picks the kernels and grids of one operation. Outputs are allocated already.

#pragma once

#include "array_options.h"
#include "gpu/pieces.h"
#include "gpu/plan.h"
#include "gpu/queue.h"

namespace mlx_paged::gpu {

// A four-bit cache is stored in this type. No other cache is, so the type tells that each element
// holds several dims.
inline constexpr mx::Dtype kInt4Words = mx::uint32;
inline constexpr int kDimsPerInt4Word = 8;

template <typename>
using OptionalArray = std::optional<mx::array>;
using ArrayOptions = ArrayOptionsOf<OptionalArray>;

struct AttentionArrays {
  mx::array q;
  mx::array k_cache;
  mx::array v_cache;
  mx::array context_lens;
  std::optional<mx::array> k_scales;
  std::optional<mx::array> v_scales;
  std::optional<mx::array> block_tables;
  std::optional<mx::array> cu_seqlens_q;
  std::optional<mx::array> requested_splits;
  std::optional<mx::array> plan_items;
  ArrayOptions options;

  static void for_each_optional(auto& in, auto visit) {
    for (auto* member :
         {&in.k_scales, &in.v_scales, &in.block_tables, &in.cu_seqlens_q, &in.requested_splits,
          &in.plan_items}) {
      visit(*member);
    }
    for_each_array_option([&](const char*, auto& option) { visit(option); }, in.options);
  }
};

// `plan` describes `arrays.plan_items`. The call plans again if it does not fit the kernel.
void attend(
    Queue& queue,
    const AttentionParams& params,
    const AttentionArrays& arrays,
    Splitting splitting,
    const std::optional<PlanLayout>& plan,
    Access cache_access,
    Piece piece,
    const mx::array& out,
    const std::optional<mx::array>& lse);

// Of `arrays`, it uses nothing that concerns values, sinks or splits.
void sum_masses(
    Queue& queue,
    const ScoreParams& params,
    const AttentionArrays& arrays,
    const mx::array& lse,
    Access cache_access,
    Piece piece,
    const mx::array& masses);

// Of `arrays`, it uses only q, the keys and the batch.
void score_index(
    Queue& queue,
    const ScoreParams& params,
    const AttentionArrays& arrays,
    const mx::array& weights,
    Access cache_access,
    Piece piece,
    const mx::array& scores);

// `states` are outputs and lse: two arrays that hold all states, or two for each of two states.
// Only the first of two can be rotated.
void merge_states(
    Queue& queue,
    const MergeParams& params,
    bool is_first_rotated,
    const std::vector<mx::array>& states,
    const mx::array& out,
    const mx::array& lse);

// `lengths` are those of q, k, k_new and the left padding.
void count_splits(
    Queue& queue,
    const SplitCountParams& params,
    const std::vector<mx::array>& lengths,
    const mx::array& splits);

struct TokenArrays {
  std::optional<mx::array> q;
  std::optional<mx::array> k;
  std::optional<mx::array> v;
  std::optional<mx::array> places; // the slot mapping, or in a step context_lens
  std::optional<mx::array> block_tables;
  std::optional<mx::array> rope_freqs;
  std::optional<mx::array> k_cache;
  std::optional<mx::array> v_cache;
  std::optional<mx::array> k_scales;
  std::optional<mx::array> v_scales;

  static void for_each_optional(auto& in, auto visit) {
    for (auto* member :
         {&in.q, &in.k, &in.v, &in.places, &in.block_tables, &in.rope_freqs, &in.k_cache,
          &in.v_cache, &in.k_scales, &in.v_scales}) {
      visit(*member);
    }
  }
};

void store_tokens(
    Queue& queue,
    mx::Dtype type,
    const TokenParams& params,
    const TokenArrays& arrays,
    const std::optional<mx::array>& q_out);

// Writes k, and v if there is one.
void gather_tokens(
    Queue& queue, mx::Dtype type, const TokenParams& params, const TokenArrays& arrays);

// `results` are the cache and its four scales.
void write_int8_cache(
    Queue& queue,
    const Int8CacheParams& params,
    const mx::array& k,
    const mx::array& v,
    const std::vector<mx::array>& results);

void copy_blocks(
    Queue& queue,
    int unit_bytes,
    const CopyParams& params,
    const mx::array& source,
    const std::optional<mx::array>& source_ids,
    const std::optional<mx::array>& target_ids,
    const mx::array& target);

} // namespace mlx_paged::gpu
