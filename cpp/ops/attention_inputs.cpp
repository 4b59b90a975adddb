#include "ops/attention_inputs.h"

#include <cmath>

namespace mlx_paged {
namespace {

BeamParams beam_params(
    const std::optional<mx::array>& indirection, const AttentionSettings& settings) {
  if (!indirection) {
    return {};
  }
  return {
      .group_stride = stride(*indirection, 0),
      .beam_stride = stride(*indirection, 1),
      .token_stride = short_stride(indirection, 2),
      .beams = indirection->shape(1),
      .width = indirection->shape(2),
      .by_cyclic_index =
          settings.cyclic_window > 0 && indirection->shape(2) == settings.cyclic_window,
      .owns_last = settings.is_step};
}

} // namespace

AttentionSettings pack_attention(
    const Attention& attention, const Storage& storage, Arrays& inputs) {
  const Batch& batch = attention.batch;
  const AttentionOptions& options = attention.options;
  const int* wish = std::get_if<int>(&options.num_splits);
  const mx::array* wishes = std::get_if<mx::array>(&options.num_splits);
  const gpu::Splitting splitting =
      splitting_with_override({wish ? *wish : 0, wishes != nullptr, options.in_partitions});
  // A plan made on the CPU holds no tiles.
  const bool has_plan = options.plan && options.plan->layout.row_tiles > 0;

  const AttentionArrays arrays{
      .q = batch.q,
      .k_cache = storage.k.data,
      .v_cache = storage.v.data,
      .context_lens = batch.context_lens,
      .k_scales = storage.k.scales,
      .v_scales = storage.v.scales,
      .block_tables = batch.block_tables,
      .cu_seqlens_q = batch.cu_seqlens_q,
      .alibi_slopes = options.alibi_slopes,
      .sinks = options.sinks,
      .tree_mask = options.tree_mask,
      .cache_indirection = options.cache_indirection,
      .split_wishes = splitting.per_sequence ? std::optional(*wishes) : std::nullopt,
      .plan_items = has_plan ? std::optional(options.plan->items) : std::nullopt};
  const auto required = {&arrays.q, &arrays.k_cache, &arrays.v_cache, &arrays.context_lens};
  inputs.reserve(required.size() + OtherAttentionInputs::kCount);
  for (const mx::array* array : required) {
    inputs.push_back(*array);
  }
  return {
      .present = OtherAttentionInputs(arrays, inputs),
      .scale = options.scale,
      .softcap = options.softcap.value_or(0),
      .causal = options.causal,
      .window = options.window,
      .cyclic_window = options.cyclic_window.value_or(0),
      .is_step = options.is_step,
      .format = storage.format,
      .k_scale = storage.k.scale,
      .v_scale = storage.v.scale,
      .hands_on = storage.pooled,
      .splitting = splitting,
      .plan = has_plan ? std::optional(options.plan->layout) : std::nullopt};
}

AttentionArrays AttentionSettings::unpack(const Arrays& inputs) const {
  AttentionArrays in{inputs[0], inputs[1], inputs[2], inputs[3]};
  present.unpack(inputs.begin() + 4, in);
  return in;
}

void AttentionSettings::hand_on(const Arrays& inputs, Outputs& outputs) const {
  if (hands_on) {
    outputs.push_back(alias(inputs, 1));
    outputs.push_back(alias(inputs, 2));
    if (format != kPlain) {
      outputs.push_back(alias(inputs, 4));
      outputs.push_back(alias(inputs, 5));
    }
  }
}

void check_replayed_attention(const Call& call, const AttentionArrays& in, bool has_values) {
  AttentionOptions options{
      .alibi_slopes = in.alibi_slopes,
      .sinks = in.sinks,
      .tree_mask = in.tree_mask,
      .cache_indirection = in.cache_indirection};
  if (in.split_wishes) {
    options.num_splits = *in.split_wishes;
  }
  Batch batch{in.q, in.k_cache, in.block_tables, in.context_lens, in.cu_seqlens_q};
  check_attention_shapes(call, batch, has_values ? &in.v_cache : nullptr, options);
  check_scale_shape(call, "k_scale", in.k_scales, in.k_cache);
  check_scale_shape(call, "v_scale", in.v_scales, in.v_cache);
}

AttentionParams attention_params(const AttentionArrays& in, const AttentionSettings& settings) {
  const CacheShape cache = cache_shape(in.k_cache);
  BatchParams batch = batch_params(in, settings.causal, settings.window);
  batch.capacity = capacity_of(cache, in.block_tables, settings.cyclic_window);
  batch.lens_stride = short_stride(in.context_lens, 0);
  batch.offsets_stride = short_stride(in.cu_seqlens_q, 0);
  return {
      .q = row_strides(in.q),
      .k = cache_layout(in.k_cache),
      .v = cache_layout(in.v_cache),
      .k_scale = scale_layout(in.k_scales, settings.k_scale),
      .v_scale = scale_layout(in.v_scales, settings.v_scale),
      .beams = beam_params(in.cache_indirection, settings),
      .table_row_stride = in.block_tables ? stride(*in.block_tables, 0) : 0,
      .tree_row_stride = in.tree_mask ? stride(*in.tree_mask, 0) : 0,
      .batch = batch,
      .head_dim = cache.head_dim,
      .value_dim = in.v_cache.shape(3),
      .num_blocks = cache.blocks,
      .block_size = cache.block_size,
      .table_stride = short_stride(in.block_tables, 1),
      .tree_stride = short_stride(in.tree_mask, 1),
      .tree_width = in.tree_mask ? in.tree_mask->shape(1) : 0,
      .slopes_stride = short_stride(in.alibi_slopes, 0),
      .sinks_stride = short_stride(in.sinks, 0),
      .scale = settings.scale.value_or(float(1 / std::sqrt(double(cache.head_dim)))),
      .softcap = settings.softcap,
      .format = settings.format,
      .cyclic_window = settings.cyclic_window};
}

cpu::AttentionArrays cpu_pointers(const AttentionArrays& in) {
  return {
      .q = in.q.data<void>(),
      .k_cache = in.k_cache.data<void>(),
      .v_cache = in.v_cache.data<void>(),
      .context_lens = in.context_lens.data<int32_t>(),
      .block_tables = data_or_null<int32_t>(in.block_tables),
      .cu_seqlens_q = data_or_null<int32_t>(in.cu_seqlens_q),
      .alibi_slopes = data_or_null<float>(in.alibi_slopes),
      .sinks = data_or_null<float>(in.sinks),
      .tree_mask = data_or_null<bool>(in.tree_mask),
      .k_scales = data_or_null<float>(in.k_scales),
      .v_scales = data_or_null<float>(in.v_scales),
      .cache_indirection = data_or_null<int32_t>(in.cache_indirection)};
}

void attend_on_gpu(
    gpu::Queue& queue,
    const AttentionArrays& in,
    const AttentionSettings& settings,
    const mx::array& out,
    const std::optional<mx::array>& lse) {
  const AttentionParams params = attention_params(in, settings);
  const bool has_plan =
      settings.plan && fits(*settings.plan, params.batch, in.cu_seqlens_q.has_value());
  gpu::attend(
      queue, params, in, settings.splitting, has_plan ? settings.plan : std::nullopt,
      settings.cache_access(), out, lse);
}

std::function<void()> attention_task(
    const AttentionArrays& in,
    const AttentionSettings& settings,
    mx::array& out,
    const std::optional<mx::array>& lse) {
  cpu::AttentionArrays arrays = cpu_pointers(in);
  arrays.out = out.data<void>();
  mx::array written = lse ? *lse : cpu_scratch(lse_shape(in.q), mx::float32);
  arrays.lse = written.data<float>();
  // The task holds only the memory: an output's handle would be released while MLX detaches it.
  return [type = float_type(out), params = attention_params(in, settings), arrays,
          memory = written.data_shared_ptr()] { cpu::attend(type, params, arrays); };
}

} // namespace mlx_paged
