#include "ops/attention_inputs.h"

#include <cmath>

namespace mlx_paged {
namespace {

BeamParams beam_params(const std::optional<mx::array>& indirection, const ScalarOptions& options) {
  if (!indirection) {
    return {};
  }
  return {
      .group_stride = stride(*indirection, 0),
      .beam_stride = stride(*indirection, 1),
      .token_stride = short_stride(indirection, 2),
      .beams = indirection->shape(1),
      .width = indirection->shape(2),
      .by_cyclic_index = indirection->shape(2) == options.cyclic_window,
      .owns_last = options.is_step};
}

MaskParams mask_params(const std::optional<mx::array>& mask) {
  if (!mask) {
    return {};
  }
  const int rank = int(mask->ndim());
  const bool has_columns = rank > 0 && mask->shape(-1) != 1;
  return {
      .token_stride = rank > 2 ? stride(*mask, -3) : 0,
      .head_stride = rank > 1 ? stride(*mask, -2) : 0,
      .key_stride = has_columns ? short_stride(*mask, -1) : 0,
      .width = has_columns ? mask->shape(-1) : kLongestContext,
      .type = mask_type(mask->dtype())};
}

SelectionParams selection_params(const std::optional<mx::array>& indices, int span) {
  if (!indices) {
    return {};
  }
  return {
      stride(*indices, 0), stride(*indices, 1), short_stride(*indices, 2), indices->shape(2), span};
}

} // namespace

AttentionSettings pack_attention(
    const Attention& attention, const Storage& storage, Arrays& inputs) {
  const Batch& batch = attention.batch;
  const AttentionOptions& options = attention.options;
  const int* requested = std::get_if<int>(&options.num_splits);
  const mx::array* requests = std::get_if<mx::array>(&options.num_splits);
  const gpu::Splitting splitting = splitting_with_override(
      {requested ? *requested : 0, requests != nullptr, options.in_partitions});
  // A plan made on the CPU holds no tiles.
  const bool has_plan = options.plan && options.plan->layout.num_passes > 0;

  const AttentionArrays arrays{
      .q = batch.q,
      .k_cache = storage.k.data,
      .v_cache = storage.v.data,
      .context_lens = batch.context_lens,
      .k_scales = storage.k.scales,
      .v_scales = storage.v.scales,
      .block_tables = batch.block_tables,
      .cu_seqlens_q = batch.cu_seqlens_q,
      .requested_splits = splitting.per_sequence ? std::optional(*requests) : std::nullopt,
      .plan_items = has_plan ? std::optional(options.plan->items) : std::nullopt,
      .options = options.arrays};
  const auto required = {&arrays.q, &arrays.k_cache, &arrays.v_cache, &arrays.context_lens};
  inputs.reserve(OptionalInputs::kMaxCount);
  for (const mx::array* array : required) {
    inputs.push_back(*array);
  }
  return {
      .present = OptionalInputs(arrays, inputs),
      .options = options.scalars,
      .format = storage.format,
      .k_scale = storage.k.scale,
      .v_scale = storage.v.scale,
      .latent_dims = storage.latent_dims,
      .returns_caches = storage.pooled,
      .splitting = splitting,
      .plan = has_plan ? std::optional(options.plan->layout) : std::nullopt};
}

AttentionArrays AttentionSettings::unpack(const Arrays& inputs) const {
  AttentionArrays in{inputs[0], inputs[1], inputs[2], inputs[3]};
  present.unpack(inputs.begin() + 4, in);
  return in;
}

void AttentionSettings::continue_results(const Arrays& inputs, Outputs& outputs) const {
  for (size_t i = 0; piece.index > 0 && i < outputs.size(); ++i) {
    outputs[i].alias_of = int(inputs.size() - outputs.size() + i);
  }
}

void AttentionSettings::return_caches(const Arrays& inputs, Outputs& outputs) const {
  const int caches = !returns_caches ? 0 : (latent_dims > 0 ? 1 : 2);
  for (int i = 0; i < caches; ++i) {
    outputs.push_back(alias(inputs, 1 + i));
  }
  for (int i = 0; i < caches && format != kPlain; ++i) {
    outputs.push_back(alias(inputs, 4 + i));
  }
}

Arrays apply_in_pieces(
    AttentionSettings settings, Arrays inputs, const gpu::CallSize& size, const MakePiece& make) {
  std::shared_ptr<Operation> whole = make(settings);
  if (gpu::Launcher* launcher = whole->launcher()) {
    settings.piece = gpu::first_piece(launcher->device_info(whole->stream()), size);
  }
  if (!settings.piece.asks_for_commit) {
    return Operation::apply(std::move(whole), std::move(inputs));
  }
  const bool returns_caches = settings.returns_caches;
  const size_t own_inputs = inputs.size();
  // The last piece waits for the others, so a pool need wait only for that one.
  settings.returns_caches = false;
  for (; settings.piece.index < settings.piece.count - 1; ++settings.piece.index) {
    const Arrays results = Operation::apply(make(settings), inputs);
    inputs.erase(inputs.begin() + own_inputs, inputs.end());
    inputs.insert(inputs.end(), results.begin(), results.end());
  }
  settings.returns_caches = returns_caches;
  return Operation::apply(make(settings), std::move(inputs));
}

void check_replayed_attention(
    const Call& call,
    const AttentionArrays& in,
    const AttentionSettings& settings,
    bool has_values) {
  AttentionOptions options{{.key_span = settings.options.key_span}, in.options};
  if (settings.latent_dims > 0) {
    check_latent_dims(call, in.k_cache, settings.latent_dims);
  }
  if (in.requested_splits) {
    options.num_splits = *in.requested_splits;
  }
  Batch batch{in.q, in.k_cache, in.block_tables, in.context_lens, in.cu_seqlens_q};
  check_attention_shapes(call, batch, has_values ? &in.v_cache : nullptr, options);
  check_scale_shape(call, "k_scale", in.k_scales, in.k_cache);
  check_scale_shape(call, "v_scale", in.v_scales, in.v_cache);
}

AttentionParams attention_params(const AttentionArrays& in, const AttentionSettings& settings) {
  const CacheShape cache = cache_shape(in.k_cache);
  const ScalarOptions& options = settings.options;
  const int cyclic_window = options.cyclic_window.value_or(0);
  ScoreOptions score = options.score;
  if (std::isnan(score.scale)) {
    score.scale = float(1 / std::sqrt(double(cache.head_dim)));
  }
  BatchParams batch = batch_params(in, options.causal, options.window);
  batch.capacity = capacity_of(cache, in.block_tables, cyclic_window);
  batch.lens_stride = short_stride(in.context_lens, 0);
  batch.offsets_stride = short_stride(in.cu_seqlens_q, 0);
  return {
      .q = row_strides(in.q),
      .k = cache_layout(in.k_cache),
      .v = cache_layout(in.v_cache),
      .k_scale = scale_layout(in.k_scales, settings.k_scale),
      .v_scale = scale_layout(in.v_scales, settings.v_scale),
      .beams = beam_params(in.options.cache_indirection, options),
      .mask = mask_params(in.options.mask),
      .selection = selection_params(in.options.key_indices, options.key_span),
      .table_row_stride = in.block_tables ? stride(*in.block_tables, 0) : 0,
      .tree_row_stride = in.options.tree_mask ? stride(*in.options.tree_mask, 0) : 0,
      .batch = batch,
      .head_dim = cache.head_dim,
      .value_dim = settings.value_dim(in.v_cache),
      .num_blocks = cache.blocks,
      .block_size = cache.block_size,
      .table_stride = short_stride(in.block_tables, 1),
      .tree_stride = short_stride(in.options.tree_mask, 1),
      .tree_width = in.options.tree_mask ? in.options.tree_mask->shape(1) : 0,
      .slopes_stride = short_stride(in.options.alibi_slopes, 0),
      .sinks_stride = short_stride(in.options.sinks, 0),
      .score = score,
      .format = settings.format,
      .cyclic_window = cyclic_window,
      .is_latent = settings.latent_dims > 0};
}

cpu::AttentionArrays cpu_pointers(const AttentionArrays& in) {
  cpu::AttentionArrays pointers{
      .q = in.q.data<void>(),
      .k_cache = in.k_cache.data<void>(),
      .v_cache = in.v_cache.data<void>(),
      .context_lens = in.context_lens.data<int32_t>(),
      .block_tables = data_or_null<int32_t>(in.block_tables),
      .cu_seqlens_q = data_or_null<int32_t>(in.cu_seqlens_q),
      .k_scales = data_or_null<float>(in.k_scales),
      .v_scales = data_or_null<float>(in.v_scales)};
  for_each_array_option(
      []<typename T>(const char*, const T*& pointer, const std::optional<mx::array>& array) {
        pointer = data_or_null<T>(array);
      },
      pointers.options, in.options);
  return pointers;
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
      settings.cache_access(), settings.piece, out, lse);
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
