#include "ops/plan.h"

#include "environment.h"
#include "ops/operation.h"
#include "ops/storage.h"

namespace mlx_paged {
namespace {

// Takes context_lens, and cu_seqlens_q if there is one.
class PlanAttention final : public Operation {
 public:
  PlanAttention(mx::Stream stream, const gpu::PlanLayout& layout)
      : Operation(stream), layout_(layout) {}

  const char* name() const override { return "PlanAttention"; }

 private:
  Outputs describe_outputs(const Arrays&) const override {
    return {{layout_.list_shape(), mx::int32}};
  }

  // If the batch has changed, the plan is left unmade, and attention plans for itself.
  void check_replay(const Arrays&) override {}

  void evaluate(const Arrays& inputs, Arrays& outputs) override {
    const int sequences = layout_.batch.num_sequences;
    const bool is_same_batch = inputs[0].shape(0) == sequences &&
                               (!layout_.has_cu_seqlens || inputs[1].shape(0) == sequences + 1);
    if (outputs[0].size() == 0 || !is_same_batch) {
      return;
    }
    const auto cu_seqlens_q = layout_.has_cu_seqlens ? std::optional(inputs[1]) : std::nullopt;
    gpu::Queue queue(*launcher(), stream());
    for (const gpu::PassLayout& pass : std::span(layout_.passes, layout_.num_passes)) {
      if (pass.has_list) {
        gpu::fill_plan(
            queue, layout_.batch, pass.work, inputs[0], cu_seqlens_q, std::nullopt, outputs[0]);
      }
    }
  }

  gpu::PlanLayout layout_;
};

std::string describe_batch(const BatchParams& batch, bool has_cu_seqlens) {
  return std::to_string(batch.num_queries) + " queries of " + std::to_string(batch.num_sequences) +
         " sequences, " + std::to_string(batch.num_kv_heads * batch.group) + " query heads, " +
         std::to_string(batch.num_kv_heads) + " KV heads and " + (has_cu_seqlens ? "" : "no ") +
         "cu_seqlens_q";
}

} // namespace

gpu::Splitting splitting_with_override(gpu::Splitting requested) {
  const std::optional<int> forced = environment::positive_integer("MLX_PAGED_NUM_SPLITS");
  return forced ? gpu::Splitting{.requested = *forced} : requested;
}

Plan plan_attention(
    const Call& call,
    Batch batch,
    const std::optional<mx::array>& v_cache,
    std::optional<int> v_head_dim,
    std::optional<int> window,
    std::optional<int> max_query_len,
    std::optional<int> max_context_len) {
  check_batch(call, batch, window);
  check_values(call, batch.k_cache, v_cache, v_head_dim);
  if (v_cache) {
    check_head_size(call, "v_cache", *v_cache, cache_shape(*v_cache).head_dim);
  }
  call.expect_at_least("max_query_len", max_query_len.value_or(0), 0);
  call.expect_at_least("max_context_len", max_context_len.value_or(0), 0);
  const BatchParams params = batch_params(batch, /*causal=*/true, window);
  const bool is_ragged = batch.cu_seqlens_q.has_value();

  gpu::PlanLayout layout{.batch = params, .has_cu_seqlens = is_ragged};
  if (gpu::Launcher* launcher = launcher_for(call.stream()); launcher && params.num_queries > 0) {
    const mx::array& values = v_cache ? *v_cache : batch.k_cache;
    const gpu::PlanRequest request{
        .batch = params,
        .has_cu_seqlens = is_ragged,
        .head =
            {.item_size = int(batch.q.itemsize()),
             .key_dims = batch.q.shape(2),
             .value_dims = v_head_dim.value_or(cache_shape(values).head_dim),
             .has_scales = !mx::issubdtype(batch.k_cache.dtype(), mx::floating),
             .is_latent = v_head_dim.has_value(),
             .has_int4_values = values.dtype() == gpu::kInt4Words},
        .splitting = splitting_with_override({}),
        .longest_context = max_context_len.value_or(params.capacity),
        .is_reused = true};
    layout = gpu::lay_out_plan(request, max_query_len, launcher->device_info(call.stream()));
  }

  Arrays inputs = {batch.context_lens};
  if (is_ragged) {
    inputs.push_back(*batch.cu_seqlens_q);
  }
  return {
      Operation::apply(std::make_shared<PlanAttention>(call.stream(), layout), inputs)[0], layout};
}

bool fits(const gpu::PlanLayout& layout, const BatchParams& batch, bool has_cu_seqlens) {
  const BatchParams& planned = layout.batch;
  return planned.num_sequences == batch.num_sequences && planned.num_queries == batch.num_queries &&
         planned.num_kv_heads == batch.num_kv_heads && planned.group == batch.group &&
         bool(layout.has_cu_seqlens) == has_cu_seqlens;
}

void check_plan(const Call& call, const Plan& plan, const BatchParams& batch, bool has_cu_seqlens) {
  if (!fits(plan.layout, batch, has_cu_seqlens)) {
    call.fail(
        "plan was made for ", describe_batch(plan.layout.batch, plan.layout.has_cu_seqlens),
        ", but the call has ", describe_batch(batch, has_cu_seqlens));
  }
  if (plan.items.dtype() != mx::int32 || plan.items.shape() != plan.layout.list_shape()) {
    call.fail("plan must be as plan_attention returned it");
  }
}

} // namespace mlx_paged
