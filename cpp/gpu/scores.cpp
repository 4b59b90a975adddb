#include <algorithm>

#include "gpu/features.h"
#include "metal/shared/sequence.h"

namespace mlx_paged::gpu {
namespace {

// With fewer queries a sequence, reading the keys again for each head costs more than it gains.
constexpr int kQueriesPerHeadSplit = 64;
// A prompt's queries are dealt to several threadgroups, each of which reads the keys again.
constexpr int kQueriesPerIndexGroup = 32;
constexpr int kMostIndexGroups = 16;

mx::array check_sequences(
    Queue& queue, const AttentionParams& params, const AttentionArrays& arrays) {
  const int count = params.batch.num_sequences;
  const mx::array sequences = queue.scratch({count, sizeof(Sequence) / sizeof(int)}, mx::int32);
  const Kernel kernel = queue.fit(kDefaultThreads, [&](int threads) {
    return simple_kernel(
        "attention/check_sequences.h", "check_sequences", threads,
        {{constant::use_cu_seqlens, arrays.cu_seqlens_q.has_value()},
         {constant::use_tree_mask, arrays.options.tree_mask.has_value()},
         {constant::use_block_table, arrays.block_tables.has_value()},
         {constant::use_cyclic_window, false},
         {constant::mask_type, int(kNoMask)},
         {constant::key_span, 0},
         {constant::use_beams, arrays.options.cache_indirection.has_value()}});
  });
  queue.launch(
      kernel, params,
      Buffers()
          .read(arrays.context_lens)
          .read(arrays.block_tables)
          .read(arrays.cu_seqlens_q)
          .read(arrays.options.cache_indirection)
          .write(sequences),
      count);
  return sequences;
}

// For a kernel whose simdgroups each keep `steps` steps of keys in their registers.
Kernel key_holding_kernel(
    Queue& queue,
    const char* header,
    const char* function,
    const AttentionParams& params,
    const AttentionArrays& arrays,
    int steps) {
  FunctionConstants constants = attention_features(params, arrays);
  constants.emplace_back(constant::use_value_scales, false);
  return queue.fit(kDefaultThreads, [&](int threads) {
    return simple_kernel(
        header, function, threads, constants, arrays.q.dtype(), params.head_dim, steps,
        params.format);
  });
}

} // namespace

void sum_masses(
    Queue& queue,
    const ScoreParams& params,
    const AttentionArrays& arrays,
    const mx::array& lse,
    Access cache_access,
    Piece piece,
    const mx::array& masses) {
  const AttentionParams& attention = params.attention;
  const BatchParams& batch = attention.batch;
  const mx::array sequences = check_sequences(queue, attention, arrays);

  const int steps = held_key_steps(
      limits_for(queue.device_info().vendor), int(arrays.q.itemsize()), attention.head_dim);
  const Kernel kernel = key_holding_kernel(
      queue, "attention/scores.h", "paged_attention_scores", attention, arrays, steps);
  const int64_t chunks = ceil_div(params.width, kernel.threads / kSimdSize * steps * kKeysPerStep);
  const bool splits_heads = batch.num_queries / batch.num_sequences >= kQueriesPerHeadSplit;
  const int64_t threadgroups = chunks * batch.num_sequences * batch.num_kv_heads;
  ScoreParams own = params;
  own.first_threadgroup = int(piece.begin(threadgroups));
  if (piece.asks_for_commit) {
    queue.ask_for_commit();
  }
  queue.launch(
      kernel, own,
      Buffers()
          .read(arrays.q)
          .cache(arrays.k_cache, cache_access)
          .read(lse)
          .read(sequences)
          .read(arrays.block_tables)
          .read(arrays.options.alibi_slopes)
          .read(arrays.options.tree_mask)
          .cache(arrays.k_scales, cache_access)
          .read(arrays.options.cache_indirection)
          .write(masses),
      piece.end(threadgroups) - own.first_threadgroup, splits_heads ? batch.group : 1);
}

void score_index(
    Queue& queue,
    const IndexParams& params,
    const AttentionArrays& arrays,
    const mx::array& weights,
    Access cache_access,
    Piece piece,
    const mx::array& scores) {
  const AttentionParams& attention = params.attention;
  const BatchParams& batch = attention.batch;
  const mx::array sequences = check_sequences(queue, attention, arrays);

  const int steps = held_key_steps(
      limits_for(queue.device_info().vendor), int(arrays.q.itemsize()), attention.head_dim);
  const Kernel kernel = key_holding_kernel(
      queue, "attention/index_scores.h", "paged_index_scores", attention, arrays, steps);
  const int64_t chunks = ceil_div(params.width, kernel.threads / kSimdSize * steps * kKeysPerStep);
  const int64_t threadgroups = chunks * batch.num_sequences;
  IndexParams own = params;
  own.first_threadgroup = int(piece.begin(threadgroups));
  if (piece.asks_for_commit) {
    queue.ask_for_commit();
  }
  const int query_groups = std::clamp(
      (batch.num_queries - batch.num_sequences) / kQueriesPerIndexGroup, 1, kMostIndexGroups);
  queue.launch(
      kernel, own,
      Buffers()
          .read(arrays.q)
          .cache(arrays.k_cache, cache_access)
          .read(weights)
          .read(sequences)
          .read(arrays.block_tables)
          .cache(arrays.k_scales, cache_access)
          .write(scores),
      piece.end(threadgroups) - own.first_threadgroup, query_groups);
}

} // namespace mlx_paged::gpu
