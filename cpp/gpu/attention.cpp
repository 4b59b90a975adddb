#include "gpu/features.h"
#include "gpu/reduce.h"
#include "metal/shared/scratch.h"

namespace mlx_paged::gpu {
namespace {

Kernel attention_kernel(
    const AttentionParams& params,
    const AttentionArrays& arrays,
    const PlanLayout& layout,
    int partition_size,
    int fma_rows,
    bool has_lse,
    int threads) {
  const mx::Dtype type = arrays.q.dtype();
  const int size = params.block_size;
  const int block_size = arrays.block_tables && (size == 8 || size == 16 || size == 32) ? size : 0;
  FunctionConstants constants = attention_features(params, arrays);
  constants.insert(
      constants.end(), {{constant::use_partitioning, layout.params.work.max_merges > 0},
                        {constant::use_work_list, bool(layout.has_list)},
                        {constant::sequences_per_lane, layout.sequences_per_lane()},
                        {constant::use_sinks, arrays.options.sinks.has_value()},
                        {constant::use_lse, has_lse},
                        {constant::value_load_bytes, load_bytes(arrays.v_cache, params.v)},
                        {constant::use_value_quads, has_value_quads(arrays, params)},
                        {constant::use_value_scales, arrays.v_scales.has_value()}});
  return {
      "attention/attention.h",
      "paged_attention",
      {type,
       {"hs", params.head_dim},
       {"bs", block_size},
       {"nt", threads},
       {"nsl32_ps", partition_size},
       {"vs", params.value_dim},
       {"rt", layout.row_tiles},
       {"kv", params.format},
       {"fma", fma_rows}},
      constants,
      threads};
}

} // namespace

void attend(
    Queue& queue,
    const AttentionParams& params,
    const AttentionArrays& arrays,
    Splitting splitting,
    const std::optional<PlanLayout>& plan,
    Access cache_access,
    const mx::array& out,
    const std::optional<mx::array>& lse) {
  const BatchParams& batch = params.batch;
  const bool is_ragged = arrays.cu_seqlens_q.has_value();
  const int partition_size = splitting.in_partitions ? kPartitionSize : 0;
  const DeviceInfo device = queue.device_info();
  Tiles tiles = choose_tiles(
      device.vendor, int(arrays.q.itemsize()), params.head_dim, params.value_dim,
      expected_rows(batch, is_ragged, std::nullopt), !is_ragged);

  PlanLayout layout{};
  bool follows_plan = false;
  const Kernel kernel = queue.fit(tiles.simdgroups * kSimdSize, [&](int threads) {
    tiles.simdgroups = threads / kSimdSize;
    follows_plan =
        plan && plan->params.work.tile_rows == tile_rows(tiles.simdgroups, plan->row_tiles);
    layout = follows_plan ? *plan
                          : lay_out_plan(
                                batch, is_ragged, splitting, tiles, device.cores, params.value_dim,
                                batch.capacity, /*is_reused=*/false);
    Kernel candidate = attention_kernel(
        params, arrays, layout, partition_size, tiles.fma_rows, lse.has_value(), threads);
    candidate.resident = layout.row_tiles == tiles.row_tiles ? tiles.resident : 1;
    candidate.reads_once = int64_t(batch.num_queries) * batch.group <=
                           int64_t(batch.num_sequences) * tile_rows(1, layout.row_tiles);
    return candidate;
  });

  const WorkParams& work = layout.params.work;
  std::optional<mx::array> items;
  if (layout.has_list) {
    items = follows_plan ? *arrays.plan_items : queue.scratch(layout.list_shape(), mx::int32);
    if (!follows_plan) {
      fill_plan(
          queue, layout, arrays.context_lens, arrays.cu_seqlens_q, arrays.requested_splits, *items);
    }
  }
  const TiledAttentionParams tiled{params, work};
  std::optional<mx::array> scratch;
  if (work.max_merges > 0) {
    scratch = queue.shared_scratch(scratch_layout(&tiled).size);
  }

  queue.launch(
      kernel, tiled,
      Buffers()
          .read(arrays.q)
          .cache(arrays.k_cache, cache_access)
          .cache(arrays.v_cache, cache_access)
          .read(arrays.context_lens)
          .read(arrays.block_tables)
          .read(arrays.cu_seqlens_q)
          .read(arrays.options.alibi_slopes)
          .read(arrays.options.sinks)
          .read(arrays.options.tree_mask)
          .read(items)
          .write(out)
          .write(lse)
          .write(scratch)
          .cache(arrays.k_scales, cache_access)
          .cache(arrays.v_scales, cache_access)
          .read(arrays.options.cache_indirection),
      int64_t(work.max_items) * batch.num_kv_heads);

  if (scratch) {
    reduce(queue, tiled, layout.usual_parts, partition_size, items, *scratch, arrays, out, lse);
  }
}

void count_splits(
    Queue& queue,
    const SplitCountParams& params,
    const std::vector<mx::array>& lengths,
    const mx::array& splits) {
  const Kernel kernel = queue.fit(kDefaultThreads, [&](int threads) {
    return simple_kernel("plan/split_counts.h", "prepare_varlen_num_blocks", threads, {});
  });
  Buffers buffers;
  for (const mx::array& length : lengths) {
    buffers.read(length);
  }
  queue.launch(kernel, params, buffers.write(splits), std::min(params.batch_size, 1));
}

} // namespace mlx_paged::gpu
