#include <algorithm>

#include "gpu/features.h"

namespace mlx_paged::gpu {
namespace {

// More rows than this take turns on a reduce's threadgroups, most of which find no work.
constexpr int kReduceRows = 16;

std::string grid_suffix(int threads, int partition_size) {
  return "_nt" + to_source(threads) + "_nsl32_ps" + to_source(partition_size);
}

Kernel attention_kernel(
    const AttentionParams& params,
    const AttentionArrays& arrays,
    const PlanLayout& layout,
    int partition_size,
    int fma_rows,
    int threads) {
  const mx::Dtype type = arrays.q.dtype();
  const int size = params.block_size;
  const int block_size = arrays.block_tables && (size == 8 || size == 16 || size == 32) ? size : 0;
  std::vector<FunctionConstant> constants = attention_features(params, arrays);
  constants.insert(
      constants.end(), {{kUsePartitioning, layout.params.work.max_merges > 0},
                        {kUseWorkList, bool(layout.has_list)},
                        {kUseSinks, arrays.sinks.has_value()},
                        {kValueLoadBytes, load_bytes(arrays.v_cache, params.v)},
                        {kUseValueQuads, has_value_quads(arrays, params)},
                        {kUseValueScales, arrays.v_scales.has_value()}});
  return {
      "attention.h",
      "paged_attention",
      template_arguments(
          type, params.head_dim, params.value_dim, block_size, threads, partition_size,
          layout.row_tiles, params.format, fma_rows),
      "paged_attention_" + to_source(type) + "_hs" + to_source(params.head_dim) + "_bs" +
          to_source(block_size) + grid_suffix(threads, partition_size) + "_vs" +
          to_source(params.value_dim) + "_rt" + to_source(layout.row_tiles) + "_kv" +
          to_source(params.format) + "_fma" + to_source(fma_rows),
      std::move(constants),
      threads};
}

Kernel reduce_kernel(
    const AttentionArrays& arrays, bool has_list, int value_dim, int partition_size, int threads) {
  const mx::Dtype type = arrays.q.dtype();
  return {
      "reduce.h",
      "paged_attention_v2_reduce",
      template_arguments(type, value_dim, threads, partition_size),
      "paged_attention_v2_reduce_" + to_source(type) + "_hs" + to_source(value_dim) +
          grid_suffix(threads, partition_size),
      {{kUsePartitioning, true},
       {kUseWorkList, has_list},
       {kUseCuSeqlens, arrays.cu_seqlens_q.has_value()},
       {kUseSinks, arrays.sinks.has_value()}},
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
    const mx::array& lse) {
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
    Kernel candidate =
        attention_kernel(params, arrays, layout, partition_size, tiles.fma_rows, threads);
    candidate.resident = layout.row_tiles == tiles.row_tiles ? tiles.resident : 1;
    candidate.reads_once = int64_t(batch.num_queries) * batch.group <=
                           int64_t(batch.num_sequences) * tile_rows(1, layout.row_tiles);
    return candidate;
  });

  const WorkParams& work = layout.params.work;
  std::optional<mx::array> items;
  std::optional<mx::array> scratch_outputs;
  std::optional<mx::array> scratch_states;
  if (layout.has_list) {
    items = follows_plan ? *arrays.plan_items : queue.scratch(layout.list_shape(), mx::int32);
    if (!follows_plan) {
      fill_plan(
          queue, layout, arrays.context_lens, arrays.cu_seqlens_q, arrays.split_wishes, *items);
    }
  }
  if (work.max_merges > 0) {
    const int rows = batch.num_kv_heads * work.scratch_rows;
    scratch_outputs = queue.scratch({work.max_split_items, rows, params.value_dim}, mx::float32);
    scratch_states = queue.scratch({work.max_split_items, rows, 2}, mx::float32);
  }

  const TiledAttentionParams tiled{params, work};
  queue.launch(
      kernel, tiled,
      Buffers()
          .read(arrays.q)
          .cache(arrays.k_cache, cache_access)
          .cache(arrays.v_cache, cache_access)
          .read(arrays.context_lens)
          .read(arrays.block_tables)
          .read(arrays.cu_seqlens_q)
          .read(arrays.alibi_slopes)
          .read(arrays.sinks)
          .read(arrays.tree_mask)
          .read(items)
          .write(out)
          .write(lse)
          .write(scratch_outputs)
          .write(scratch_states)
          .cache(arrays.k_scales, cache_access)
          .cache(arrays.v_scales, cache_access)
          .read(arrays.cache_indirection),
      int64_t(work.max_items) * batch.num_kv_heads);

  if (work.max_merges > 0) {
    const Kernel reduce = queue.fit(kDefaultThreads, [&](int threads) {
      return reduce_kernel(arrays, layout.has_list, params.value_dim, partition_size, threads);
    });
    queue.launch(
        reduce, tiled,
        Buffers()
            .read(arrays.context_lens)
            .read(items)
            .read(scratch_outputs)
            .read(scratch_states)
            .read(arrays.sinks)
            .write(out)
            .write(lse)
            .read(arrays.cu_seqlens_q),
        int64_t(work.max_merges) * batch.num_kv_heads, std::min(work.scratch_rows, kReduceRows));
  }
}

void merge_states(
    Queue& queue,
    const MergeParams& params,
    const std::vector<mx::array>& states,
    const mx::array& out,
    const mx::array& lse) {
  const Kernel kernel = queue.fit(kDefaultThreads, [&](int threads) {
    return simple_kernel("merge.h", "merge_attention_states", threads, {}, out.dtype());
  });
  queue.launch(
      kernel, params,
      Buffers()
          .read(states[0])
          .read(states[1])
          .read(states.end()[-2])
          .read(states.end()[-1])
          .write(out)
          .write(lse),
      params.num_tokens, params.num_heads);
}

void count_splits(
    Queue& queue,
    const SplitCountParams& params,
    const std::vector<mx::array>& lengths,
    const mx::array& splits) {
  const Kernel kernel = queue.fit(kDefaultThreads, [&](int threads) {
    return simple_kernel("split_counts.h", "prepare_varlen_num_blocks", threads, {});
  });
  Buffers buffers;
  for (const mx::array& length : lengths) {
    buffers.read(length);
  }
  queue.launch(kernel, params, buffers.write(splits), std::min(params.batch_size, 1));
}

} // namespace mlx_paged::gpu
