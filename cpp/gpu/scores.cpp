#include <algorithm>

#include "gpu/features.h"
#include "metal/shared/sequence.h"

namespace mlx_paged::gpu {
namespace {

// From this many queries a sequence, each query head gets its own threadgroup. With fewer, reading
// the keys again for each head costs more than it gains.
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

// A kernel whose simdgroups each keep some keys in their registers.
struct KeyHolder {
  Kernel kernel;
  int64_t chunks; // of a threadgroup's keys, in a row of the result
};

KeyHolder key_holder(
    Queue& queue,
    const char* header,
    const char* function,
    const AttentionParams& params,
    const AttentionArrays& arrays,
    int width) {
  const int steps = held_key_steps(
      limits_for(queue.device_info().vendor), int(arrays.q.itemsize()), params.head_dim);
  FunctionConstants constants = attention_features(params, arrays);
  constants.emplace_back(constant::use_value_scales, false);
  const Kernel kernel = queue.fit(kDefaultThreads, [&](int threads) {
    return simple_kernel(
        header, function, threads, constants, arrays.q.dtype(), params.head_dim, steps,
        key_format(params.format));
  });
  return {kernel, ceil_div(width, kernel.threads / kSimdSize * steps * kKeysPerStep)};
}

// Launches the piece's part of a grid of `x` by `y` threadgroups.
void launch_piece(
    Queue& queue,
    const Kernel& kernel,
    auto params,
    Buffers& buffers,
    Piece piece,
    int64_t x,
    int y) {
  params.first_threadgroup = int(piece.begin(x));
  if (piece.asks_for_commit) {
    queue.ask_for_commit();
  }
  queue.launch(kernel, params, buffers, piece.end(x) - params.first_threadgroup, y);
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

  const auto [kernel, chunks] = key_holder(
      queue, "attention/scores.h", "paged_attention_scores", attention, arrays, params.width);
  const bool splits_heads = batch.num_queries / batch.num_sequences >= kQueriesPerHeadSplit;
  const int64_t threadgroups = chunks * batch.num_sequences * batch.num_kv_heads;
  launch_piece(
      queue, kernel, params,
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
      piece, threadgroups, splits_heads ? batch.group : 1);
}

void score_index(
    Queue& queue,
    const ScoreParams& params,
    const AttentionArrays& arrays,
    const mx::array& weights,
    Access cache_access,
    Piece piece,
    const mx::array& scores) {
  const AttentionParams& attention = params.attention;
  const BatchParams& batch = attention.batch;
  const mx::array sequences = check_sequences(queue, attention, arrays);

  const auto [kernel, chunks] = key_holder(
      queue, "attention/index_scores.h", "paged_index_scores", attention, arrays, params.width);
  const int64_t threadgroups = chunks * batch.num_sequences;
  const int query_groups = std::clamp(
      (batch.num_queries - batch.num_sequences) / kQueriesPerIndexGroup, 1, kMostIndexGroups);
  launch_piece(
      queue, kernel, params,
      Buffers()
          .read(arrays.q)
          .cache(arrays.k_cache, cache_access)
          .read(weights)
          .read(sequences)
          .read(arrays.block_tables)
          .cache(arrays.k_scales, cache_access)
          .write(scores),
      piece, threadgroups, query_groups);
}

} // namespace mlx_paged::gpu
