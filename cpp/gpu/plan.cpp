#include "gpu/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "metal/shared/sequence.h"

namespace mlx_paged::gpu {
namespace {

// The reduce walks a row's parts in turn, so more would cost what they gain.
constexpr int kMaxSplits = 256;
// Up to this many units of keys, the reduce would take longer than splitting saves.
constexpr int kUnsplitUnits = 4;
// The smallest of the last parts, as a fraction of an even one.
constexpr float kMinTailFraction = 1.0f / 8;
// A thread plans its sequences one by one, so more threads plan a large batch sooner.
constexpr int kPlannerThreads = 256;
// Requested splits are clamped to this much scratch.
constexpr int64_t kMaxRequestedScratchBytes = 64 << 20;
// To start a part, and to write and merge its result, takes about as long as so many keys do.
constexpr int kKeysPerPartOverhead = 512;
// The scratch grows with each wave of parts.
constexpr int kMostWaves = 3;

int64_t max_tiles(const PlanRequest& request, Pass pass, int tile_rows) {
  const BatchParams& batch = request.batch;
  if (!request.has_cu_seqlens) {
    return int64_t(batch.num_sequences) * ceil_div(batch.group, tile_rows);
  }
  const int64_t rows = int64_t(batch.num_queries) * batch.group;
  const int64_t sequences =
      std::min<int64_t>(batch.num_sequences, rows / std::max(pass.min_rows, batch.group));
  // Each of them may end in a tile of a single row.
  return std::min(
      (rows - sequences) / tile_rows + sequences, sequences * ceil_div(pass.max_rows, tile_rows));
}

// A wave is as many items as the device runs at once. The host knows a lone prompt's tiles, and
// arithmetic limits their speed, so a half-empty wave takes as long as a full one. This picks the
// parts whose waves end soonest.
int parts_by_waves(int64_t tiles, int64_t keys, int items_at_once, int64_t most_parts) {
  const auto time_of = [&](int64_t parts) {
    const int64_t waves = (tiles * parts + items_at_once - 1) / items_at_once;
    return waves * (keys / parts + (parts > 1 ? kKeysPerPartOverhead : 0));
  };
  int best = 1;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int parts = int(std::clamp<int64_t>(waves * items_at_once / tiles, 1, most_parts));
    best = time_of(parts) < time_of(best) ? parts : best;
  }
  return best;
}

int64_t affordable_splits(const PlanRequest& request, int64_t num_tiles, int scratch_rows) {
  const int64_t bytes_per_split = num_tiles * request.batch.num_kv_heads * scratch_rows *
                                  request.head.value_dims * sizeof(float);
  return kMaxRequestedScratchBytes / std::max<int64_t>(bytes_per_split, 1);
}

// An item needs a threadgroup for each KV head, so the division rounds down.
int count_items_at_once(const BatchParams& batch, const Tiles& tiles, int cores) {
  return std::max(cores * tiles.resident / batch.num_kv_heads, 1);
}

int64_t most_planned_splits(int64_t units) {
  return units <= kUnsplitUnits ? 1 : std::min<int64_t>(units, kMaxSplits);
}

} // namespace

PassLayout lay_out_pass(
    const PlanRequest& request, Pass pass, const Tiles& tiles, const Limits& limits, int cores) {
  const auto& [batch, has_cu_seqlens, head, splitting, longest_context, is_reused] = request;
  WorkParams work{.tile_rows = tiles.rows(), .min_rows = pass.min_rows, .max_rows = pass.max_rows};
  work.scratch_rows = std::min(
      {work.tile_rows, pass.max_rows, (has_cu_seqlens ? batch.num_queries : 1) * batch.group});
  const int64_t num_tiles = max_tiles(request, pass, work.tile_rows);

  int64_t longest = std::min(longest_context, batch.capacity);
  if (batch.window > 0) {
    longest = std::min(longest, int64_t(batch.window) + (has_cu_seqlens ? work.tile_rows : 0));
  }
  work.keys_per_unit = splitting.in_partitions ? kPartitionSize : limits.tuning.keys_per_unit;
  int64_t max_splits = ceil_div(int(longest), work.keys_per_unit);
  int64_t max_extra_items = std::numeric_limits<int>::max();
  if (splitting.requested > 0 || splitting.per_sequence) {
    max_splits = std::min<int64_t>(
        {max_splits,
         splitting.per_sequence ? kMaxSplits : std::min(splitting.requested, kMaxSplits),
         affordable_splits(request, num_tiles, work.scratch_rows)});
  } else if (!splitting.in_partitions) {
    const int items_at_once = count_items_at_once(batch, tiles, cores);
    max_splits = most_planned_splits(max_splits);
    if (batch.num_sequences == 1 && tiles.staged_keys > 0) {
      max_splits = parts_by_waves(num_tiles, longest, items_at_once, max_splits);
    } else {
      work.items_at_once = float(items_at_once);
      work.min_tail_fraction = batch.num_sequences == 1 ? 1 : kMinTailFraction;
      // Even parts number at most `items_at_once`. A later part is 1 / items_at_once of the work
      // that is left, so that work shrinks exponentially, and reaches the fraction f of the batch
      // after items_at_once * ln(1 / f) more parts.
      max_extra_items = int64_t(work.items_at_once * (1 - std::log(work.min_tail_fraction)));
      max_splits = std::min<int64_t>(max_splits, items_at_once);
    }
  }
  work.max_splits = int(std::max<int64_t>(max_splits, 1));

  const int64_t extra_items = std::min(num_tiles * (work.max_splits - 1), max_extra_items);
  if (2 * num_tiles + extra_items >
      std::numeric_limits<int>::max() / (has_cu_seqlens ? kMostPasses : 1)) {
    throw std::invalid_argument("[mlx_paged] The batch has too many parts to plan.");
  }
  work.max_items = int(num_tiles + extra_items);
  work.max_merges = int(std::min(num_tiles, extra_items));
  work.max_slots = int(work.max_merges + extra_items);
  const bool is_uneven = batch.num_sequences > 1 && (has_cu_seqlens || work.max_splits > 1);
  const bool plans_itself = !is_reused && batch.num_sequences <= limits.most_unlisted;
  const bool has_list = (is_uneven && !plans_itself) || splitting.per_sequence;
  const int64_t even_parts = int64_t(work.items_at_once) / std::max<int64_t>(num_tiles, 1);
  const int usual_parts = work.items_at_once > 0
                              ? int(std::min<int64_t>(even_parts, work.max_splits))
                              : work.max_splits;
  return {work, pass.usual_rows, has_list, usual_parts};
}

PassLayout lay_out_selection(
    const PlanRequest& request, int keys, const Tiles& tiles, const Limits& limits, int cores) {
  const BatchParams& batch = request.batch;
  WorkParams work{.tile_rows = tiles.rows(), .scratch_rows = std::min(tiles.rows(), batch.group)};
  const int num_tiles = batch.num_queries * ceil_div(batch.group, work.tile_rows);
  const int units = ceil_div(keys, limits.tuning.keys_per_unit);
  const int requested = request.splitting.requested;
  const int64_t parts = requested > 0
                            ? std::min<int64_t>(
                                  {requested, units, kMaxSplits,
                                   affordable_splits(request, num_tiles, work.scratch_rows)})
                            : parts_by_waves(
                                  num_tiles, keys, count_items_at_once(batch, tiles, cores),
                                  most_planned_splits(units));
  work.max_splits = int(std::max<int64_t>(parts, 1));
  work.max_items = num_tiles * work.max_splits;
  work.max_merges = parts > 1 ? num_tiles : 0;
  work.max_slots = parts > 1 ? work.max_items : 0;
  return {work, batch.group, /*has_list=*/false, work.max_splits};
}

PlanLayout lay_out_plan(
    const PlanRequest& request, std::optional<int> max_query_len, DeviceInfo device) {
  const Limits limits = limits_for(device.vendor);
  PlanLayout plan{request.batch, request.has_cu_seqlens};
  int listed = 0;
  for (const Pass pass :
       choose_passes(limits, request.head, request.batch, request.has_cu_seqlens, max_query_len)) {
    const Tiles tiles =
        choose_tiles(limits, request.head, pass.usual_rows, !request.has_cu_seqlens);
    PassLayout& layout = plan.passes[plan.num_passes++];
    layout = lay_out_pass(request, pass, tiles, limits, device.cores);
    layout.work.list_start = listed;
    listed = layout.list_end();
  }
  return plan;
}

void fill_plan(
    Queue& queue,
    const BatchParams& batch,
    const WorkParams& work,
    const mx::array& context_lens,
    const std::optional<mx::array>& cu_seqlens_q,
    const std::optional<mx::array>& requested_splits,
    const mx::array& items) {
  PlanParams params{batch, work};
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
