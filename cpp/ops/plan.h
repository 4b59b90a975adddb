#pragma once

#include "gpu/plan.h"
#include "ops/batch.h"

namespace mlx_paged {

struct Plan {
  mx::array items;
  gpu::PlanLayout layout; // on the CPU, which plans as it runs, only the batch is set
};

// With neither `v_cache` nor `v_head_dim`, the values are taken to be like the keys.
Plan plan_attention(
    const Call& call,
    Batch batch,
    const std::optional<mx::array>& v_cache,
    std::optional<int> v_head_dim,
    std::optional<int> window,
    std::optional<int> max_query_len,
    std::optional<int> max_context_len);

// Whether the plan was made for a batch of this shape.
bool fits(const gpu::PlanLayout& layout, const BatchParams& batch, bool has_cu_seqlens);

void check_plan(const Call& call, const Plan& plan, const BatchParams& batch, bool has_cu_seqlens);

// The parts per sequence that MLX_PAGED_NUM_SPLITS asks for, or else `requested`.
gpu::Splitting splitting_with_override(gpu::Splitting requested);

} // namespace mlx_paged
