#include "gpu/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "metal/shared/sequence.h"

namespace mlx_paged::gpu {
namespace {

// The reduce walks a row's parts in turn, so more would cost what they gain.
constexpr int kMaxSplits = 256;
// Up to this many units of keys, the reduce would take longer than splitting saves.
constexpr int kUnsplitUnits = 4;
// The smallest of the last parts, as a fraction of an even one. Scratch and merging grow with a
// tile's rows, so tiles of many rows are cut less finely.
constexpr float kMinTailFraction = 1.0f / 8;
constexpr float kMinTailFractionOfManyRows = 1.0f / 2;
// A thread plans its sequences one by one, so more threads plan a large batch sooner.
constexpr int kPlannerThreads = 256;
// Requested splits are clamped to this much scratch.
constexpr int64_t kMaxRequestedScratchBytes = 64 << 20;

int64_t max_tiles(const BatchParams& batch, bool has_cu_seqlens, int tile_rows) {
  if (!has_cu_seqlens) {
    return int64_t(batch.num_sequences) * ceil_div(batch.group, tile_rows);
  }
  // Each sequence with a query may end in a tile of a single row.
  const int64_t ragged = std::min(batch.num_sequences, batch.num_queries);
  return (int64_t(batch.num_queries) * batch.group - ragged) / tile_rows + ragged;
}

} // namespace

int PlanLayout::sequences_per_lane() const {
  const bool plans = !has_list && (has_cu_seqlens || params.work.max_merges > 0);
  return plans ? int(std::bit_ceil<unsigned>(ceil_div(params.batch.num_sequences, kSimdSize))) : 0;
}

int64_t expected_rows(
    const BatchParams& batch, bool has_cu_seqlens, std::optional<int> max_query_len) {
  const int spare_queries = std::max(batch.num_queries - batch.num_sequences, 0);
  return int64_t(has_cu_seqlens ? max_query_len.value_or(spare_queries + 1) : 1) * batch.group;
}

PlanLayout lay_out_plan(
    const BatchParams& batch,
    bool has_cu_seqlens,
    Splitting splitting,
    Tiles tiles,
    int cores,
    int value_dim,
    int longest_context,
    bool is_reused) {
  PlanParams params{.batch = batch};
  WorkParams& work = params.work;
  work.tile_rows = tile_rows(tiles.simdgroups, tiles.row_tiles);
  work.scratch_rows =
      std::min(work.tile_rows, (has_cu_seqlens ? batch.num_queries : 1) * batch.group);
  const int64_t num_tiles = max_tiles(batch, has_cu_seqlens, work.tile_rows);

  int64_t longest = std::min(longest_context, batch.capacity);
  if (batch.window > 0) {
    longest = std::min(longest, int64_t(batch.window) + (has_cu_seqlens ? work.tile_rows : 0));
  }
  work.keys_per_unit = splitting.in_partitions ? kPartitionSize : tiles.keys_per_unit;
  int64_t max_splits = ceil_div(int(longest), work.keys_per_unit);
  int64_t max_extra_items = std::numeric_limits<int>::max();
  if (splitting.requested > 0 || splitting.per_sequence) {
    const int64_t bytes_per_split =
        num_tiles * batch.num_kv_heads * work.scratch_rows * value_dim * sizeof(float);
    max_splits = std::min<int64_t>(
        {max_splits,
         splitting.per_sequence ? kMaxSplits : std::min(splitting.requested, kMaxSplits),
         kMaxRequestedScratchBytes / std::max<int64_t>(bytes_per_split, 1)});
  } else if (!splitting.in_partitions) {
    work.items_at_once = float(cores * tiles.resident) / float(batch.num_kv_heads);
    work.min_tail_fraction = batch.num_sequences == 1           ? 1
                             : work.scratch_rows <= kReduceRows ? kMinTailFraction
                                                                : kMinTailFractionOfManyRows;
    // Even parts number at most `items_at_once`. A later part is 1 / items_at_once of the work that
    // is left, so that work shrinks exponentially, and reaches the fraction f of the batch after
    // items_at_once * ln(1 / f) more parts.
    max_extra_items = int64_t(work.items_at_once * (1 - std::log(work.min_tail_fraction)));
    max_splits = max_splits <= kUnsplitUnits
                     ? 1
                     : std::min<int64_t>({max_splits, kMaxSplits, int64_t(work.items_at_once) + 1});
  }
  work.max_splits = int(std::max<int64_t>(max_splits, 1));

  const int64_t extra_items = std::min(num_tiles * (work.max_splits - 1), max_extra_items);
  if (2 * num_tiles + extra_items > std::numeric_limits<int>::max()) {
    throw std::invalid_argument("[mlx_paged] The batch has too many parts to plan.");
  }
  work.max_items = int(num_tiles + extra_items);
  work.max_merges = int(std::min(num_tiles, extra_items));
  work.max_slots = int(work.max_merges + extra_items);
  const bool is_uneven = batch.num_sequences > 1 && (has_cu_seqlens || work.max_splits > 1);
  const bool plans_itself = !is_reused && batch.num_sequences <= tiles.most_unlisted;
  const bool has_list = (is_uneven && !plans_itself) || splitting.per_sequence;
  const int64_t even_parts = int64_t(work.items_at_once) / std::max<int64_t>(num_tiles, 1);
  const int usual_parts = work.items_at_once > 0
                              ? int(std::min<int64_t>(even_parts, work.max_splits))
                              : work.max_splits;
  return {params, tiles.row_tiles, has_cu_seqlens, has_list, usual_parts};
}

void fill_plan(
    Queue& queue,
    const PlanLayout& layout,
    const mx::array& context_lens,
    const std::optional<mx::array>& cu_seqlens_q,
    const std::optional<mx::array>& requested_splits,
    const mx::array& items) {
  PlanParams params = layout.params;
  params.batch.lens_stride = int(context_lens.strides(0));
  params.batch.offsets_stride = cu_seqlens_q ? int(cu_seqlens_q->strides(0)) : 0;
  params.requests_stride = requested_splits ? int(requested_splits->strides(0)) : 0;
  const Kernel kernel = queue.fit(kPlannerThreads, [&](int threads) {
    return simple_kernel(
        "plan/planner.h", "plan_attention", threads,
        {{constant::use_cu_seqlens, cu_seqlens_q.has_value()},
         {constant::use_requested_splits, requested_splits.has_value()}});
  });
  queue.launch(
      kernel, params,
      Buffers().read(context_lens).read(cu_seqlens_q).read(requested_splits).write(items), 1);
}

} // namespace mlx_paged::gpu
