// Paged attention, for decode and prefill alike. A threadgroup takes one work item of one KV head.

#pragma once

#include "attention/staged/loop.h"
#include "attention/streamed/loop.h"
#include "plan/own_item.h"
#include "plan/selected_item.h"

// With no STAGED_KEYS, each simdgroup streams K and V into its own registers.
template <typename Sizes, int STAGED_KEYS, int BUFFERS, int FMA_ROWS>
struct LoopFor {
  typedef StagedLoop<Sizes, STAGED_KEYS, BUFFERS> type;
};

template <typename Sizes, int FMA_ROWS>
struct LoopFor<Sizes, 0, 0, FMA_ROWS> {
  typedef StreamedLoop<Sizes, FMA_ROWS> type;
};

template <
    typename T,
    int HEAD_SIZE,
    int BLOCK_SIZE,
    int NUM_THREADS,
    int PARTITION_SIZE,
    int VALUE_SIZE,
    int ROW_TILES,
    int FORMAT,
    int SLICES,
    int STAGED_KEYS,
    int BUFFERS,
    int FMA_ROWS,
    int LATENT>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void paged_attention(
    const constant TiledAttentionParams& tiled [[buffer(0)]],
    const device T* q [[buffer(1)]],
    const device uchar* k_cache [[buffer(2)]],
    const device uchar* v_cache [[buffer(3)]],
    const device int* context_lens [[buffer(4)]],
    const device int* block_tables [[buffer(5), function_constant(use_block_table)]],
    const device int* cu_seqlens_q [[buffer(6), function_constant(use_cu_seqlens)]],
    const device float* alibi_slopes [[buffer(7), function_constant(use_alibi)]],
    const device float* sinks [[buffer(8), function_constant(use_sinks)]],
    const device bool* tree_mask [[buffer(9), function_constant(use_tree_mask)]],
    const device WorkItem* plan [[buffer(10), function_constant(use_work_list)]],
    device T* out [[buffer(11)]],
    device float* lse [[buffer(12), function_constant(use_lse)]],
    device float* scratch [[buffer(13), function_constant(use_partitioning)]],
    const device float* k_scales [[buffer(14), function_constant(use_key_scales)]],
    const device float* v_scales [[buffer(15), function_constant(use_value_scales)]],
    const device int* cache_indirection [[buffer(16), function_constant(use_beams)]],
    const device uchar* mask [[buffer(17), function_constant(use_mask)]],
    const device int* key_indices [[buffer(18), function_constant(use_key_indices)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane_index [[thread_index_in_simdgroup]]) {
  typedef Sizes<
      T, FORMAT, HEAD_SIZE, VALUE_SIZE, BLOCK_SIZE, NUM_THREADS, ROW_TILES, SLICES, LATENT>
      Own;
  typedef typename LoopFor<Own, STAGED_KEYS, BUFFERS, FMA_ROWS>::type Loop;
  constexpr int kKeysPerIteration = Loop::kStepKeys; // for scripts/apple-registers
  typedef typename Loop::Memory Memory;
  threadgroup Memory memory;

  const constant AttentionParams& params = tiled.attention;
  const constant BatchParams& batch = params.batch;
  const int index = int(position.x / uint(batch.num_kv_heads));
  const int kv_head = int(position.x % uint(batch.num_kv_heads));
  const QueryOffsets offsets = {use_cu_seqlens ? cu_seqlens_q : nullptr};
  device WorkItem* merges =
      use_partitioning ? reinterpret_cast<device WorkItem*>(scratch) : nullptr;
  WorkItem item;
  if (key_span > 0) {
    const bool lists_merge = kv_head == 0 && simdgroup == 0 && lane_index == 0;
    item = selected_item(tiled, index, lists_merge ? merges : nullptr);
  } else if (use_work_list) {
    item = plan[tiled.work.list_start + index];
  } else {
    const bool lists_merges = position.x == 0 && simdgroup == 0;
    item = own_item(
        tiled, context_lens, offsets, index, lists_merges ? merges : nullptr, int(lane_index));
  }
  if (item.parts == 0 || !is_in_piece(tiled, item)) {
    return;
  }
  RowTile tile = row_tile(tiled, item, kv_head);
  if (key_span > 0 && use_cu_seqlens) {
    tile = in_own_sequence(batch, tile, offsets, int(lane_index));
    item = tile.item;
  }

  // Wrong contents leave the sequence without keys, and its rows NaN.
  const int64_t s = max(item.sequence, 0);
  const int length = context_lens[s * batch.lens_stride];
  bool poisoned = item.sequence < 0 ||
                  !fits_arrays(params, Sequence{item.first_query, item.num_queries, length});
  if (use_cu_seqlens && use_work_list) {
    // The plan may be from other offsets.
    poisoned = poisoned || cu_seqlens_q[s * batch.offsets_stride] != item.first_query ||
               cu_seqlens_q[(s + 1) * batch.offsets_stride] != item.first_query + item.num_queries;
  }
  const Sequence sequence = Sequence{item.first_query, item.num_queries, poisoned ? 0 : length};

  const Range queries = Range{tile.query(batch, 0), tile.query(batch, tile.count - 1) + 1};
  const Range visible = visible_keys(sequence, queries, batch.causal != 0, batch.window);
  const Selection selection = selection_of(
      params, use_key_indices ? key_indices : nullptr, item.first_query + queries.begin, kv_head,
      visible);
  const Range keys = keys_of_part<PARTITION_SIZE, kKeysPerIteration>(
      key_span > 0 ? selection.keys(params) : visible, item.part, item.parts);
  const Addressing<BLOCK_SIZE> addressing = {
      use_block_table ? block_tables : nullptr,
      use_beams ? cache_indirection : nullptr,
      int(s),
      sequence.length,
      keys,
      false,
      selection};
  const Caches caches = {
      k_cache, v_cache, use_key_scales ? k_scales : nullptr, use_value_scales ? v_scales : nullptr};
  const Destination<T> destination = {
      out, use_lse ? lse : nullptr, use_partitioning ? scratch : nullptr,
      use_sinks ? sinks : nullptr};
  Task<T, BLOCK_SIZE> task = {
      tile,
      sequence,
      use_cu_seqlens && key_span == 0 ? overlap(keys, keys_seen_by_all(batch, sequence, queries))
                                      : keys,
      poisoned,
      addressing,
      q,
      caches,
      RuleArrays{
          use_alibi ? alibi_slopes : nullptr, use_tree_mask ? tree_mask : nullptr,
          use_mask ? mask : nullptr},
      destination,
      int(simdgroup),
      int(lane_index),
      STAGED_KEYS > 0 || !has_spare_registers};
  Loop::run(tiled, task, memory);
}
