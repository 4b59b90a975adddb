#include "cpu/plan.h"

#include <algorithm>
#include <cmath>

#include "cpu/addressing.h"
#include "cpu/thread_pool.h"

namespace mlx_paged::cpu {
namespace {

// With several tasks each, threads make up for slow cores and for errors in `estimate_work`.
constexpr int kTasksPerThread = 8;

int query_offset(const BatchParams& batch, const AttentionArrays& arrays, int64_t index) {
  return arrays.cu_seqlens_q ? arrays.cu_seqlens_q[index * batch.offsets_stride] : index;
}

bool offsets_are_valid(const BatchParams& batch, const AttentionArrays& arrays) {
  for (int i = 0; i < batch.num_sequences; ++i) {
    if (query_offset(batch, arrays, i) > query_offset(batch, arrays, i + 1)) {
      return false;
    }
  }
  return query_offset(batch, arrays, 0) == 0 &&
         query_offset(batch, arrays, batch.num_sequences) == batch.num_queries;
}

Sequence read_sequence(const BatchParams& batch, const AttentionArrays& arrays, int64_t index) {
  const int first = query_offset(batch, arrays, index);
  const int end = query_offset(batch, arrays, index + 1);
  return {first, end - first, arrays.context_lens[index * batch.lens_stride]};
}

bool is_valid(
    const AttentionParams& params, const AttentionArrays& arrays, int index, Sequence sequence) {
  const BatchParams& batch = params.batch;
  if (sequence.length < 0 || sequence.length > batch.capacity ||
      (arrays.options.tree_mask && sequence.num_queries > params.tree_width) ||
      (params.mask.type != kNoMask && sequence.length > params.mask.width)) {
    return false;
  }
  const Range keys = visible_keys(sequence, {0, sequence.num_queries}, batch.causal, batch.window);
  const Addressing addressing(params, arrays, index, sequence.length);
  // The ids of selected keys are checked as they are read, so that the work does not grow with the
  // context.
  return addressing.has_entry_for_each_token() &&
         (has_selection(params) || addressing.stays_in_cache(keys));
}

// Calls visit(index, sequence, whether it is valid) for each sequence that has queries. Returns
// false, and visits none, if the offsets are malformed.
template <class Visit>
bool for_each_sequence(const AttentionParams& params, const AttentionArrays& arrays, Visit visit) {
  if (!offsets_are_valid(params.batch, arrays)) {
    return false;
  }
  for (int index = 0; index < params.batch.num_sequences; ++index) {
    const Sequence sequence = read_sequence(params.batch, arrays, index);
    if (sequence.num_queries > 0) {
      visit(index, sequence, is_valid(params, arrays, index, sequence));
    }
  }
  return true;
}

// In the thread pool's unit. Reading an element takes about as long as using it for four rows, and
// a tile's start and finish as long as a few more keys.
double estimate_work(const AttentionParams& params, const QueryTile& tile, Range keys) {
  const double elements = (keys.end - keys.begin + 16.0) * (params.head_dim + params.value_dim);
  return elements * (1 + tile.num_rows / 4.0);
}

void add_sequence(const AttentionParams& params, int index, Sequence sequence, Plan& plan) {
  const BatchParams& batch = params.batch;
  const int64_t rows = int64_t{sequence.num_queries} * batch.group;
  const SelectionParams& selection = params.selection;
  for (int64_t first_row = 0; first_row < rows;) {
    const int64_t end_row =
        has_selection(params) ? (first_row / batch.group + 1) * batch.group : rows;
    const int num_rows = std::min<int64_t>(kTileRows, end_row - first_row);
    const QueryTile tile{index, sequence, first_row, num_rows, batch.group};
    const Range keys =
        has_selection(params)
            ? Range{0, selection.count * selection.span}
            : visible_keys(sequence, tile.queries({0, num_rows}), batch.causal, batch.window);
    plan.items.push_back({tile, keys, TileWork::kWhole, estimate_work(params, tile, keys)});
    plan.work += plan.items.back().work * batch.num_kv_heads;
    first_row += num_rows;
  }
}

// Heads can share a task only if they read the same tokens.
int most_task_heads(const AttentionParams& params, const QueryTile& tile) {
  const bool can_share = tile.num_rows <= kMaxRowsOfSharedTask && params.selection.head_stride == 0;
  return can_share ? std::min(params.batch.num_kv_heads, kMaxTaskHeads) : 1;
}

// A task above `limit` is split by keys rather than by heads, as long as the parts stay long.
int count_parts(const AttentionParams& params, const TileWork& item, int key_tiles, double limit) {
  const auto parts_for = [&](int heads, int fewest_tiles) -> int {
    return std::min<double>(std::ceil(item.work * heads / limit), key_tiles / fewest_tiles);
  };
  return std::max(parts_for(1, 4), parts_for(most_task_heads(params, item.tile), 16));
}

// Only tasks above `limit` are split, so there are at most 2 * plan.work / limit partial ones.
void split_items(const AttentionParams& params, double limit, Plan& plan) {
  for (size_t i = 0, count = plan.items.size(); i < count; ++i) {
    const TileWork whole = plan.items[i];
    const int64_t key_tiles = ceil_div(whole.keys.end - whole.keys.begin, kTileKeys);
    const int parts = count_parts(params, whole, key_tiles, limit);
    if (parts < 2) {
      continue;
    }
    const auto boundary = [&](int part) -> int {
      return std::min<int64_t>(
          whole.keys.begin + key_tiles * part / parts * kTileKeys, whole.keys.end);
    };
    plan.splits.push_back({whole.tile, plan.num_states, parts});
    for (int part = 0; part < parts; ++part) {
      const Range keys{boundary(part), boundary(part + 1)};
      TileWork& item = part == 0 ? plan.items[i] : plan.items.emplace_back();
      item = {whole.tile, keys, plan.num_states, estimate_work(params, whole.tile, keys)};
      plan.num_states += whole.tile.num_rows;
    }
  }
}

void list_tasks(const AttentionParams& params, double limit, Plan& plan) {
  const int heads = params.batch.num_kv_heads;
  for (int index = 0; index < std::ssize(plan.items); ++index) {
    const TileWork& item = plan.items[index];
    const int fewest = ceil_div(heads, most_task_heads(params, item.tile));
    const int64_t count = std::clamp<double>(std::round(item.work * heads / limit), fewest, heads);
    for (int64_t i = 0; i < count; ++i) {
      plan.tasks.push_back({index, {int(heads * i / count), int(heads * (i + 1) / count)}});
    }
  }
  const auto work = [&](const Task& task) {
    return plan.items[task.item].work * (task.kv_heads.end - task.kv_heads.begin);
  };
  std::stable_sort(plan.tasks.begin(), plan.tasks.end(), [&](const Task& a, const Task& b) {
    return work(a) > work(b);
  });
}

} // namespace

std::vector<std::optional<Sequence>> read_sequences(
    const AttentionParams& params, const AttentionArrays& arrays) {
  std::vector<std::optional<Sequence>> sequences(params.batch.num_sequences, Sequence{});
  const auto record = [&](int index, Sequence sequence, bool valid) {
    sequences[index] = valid ? std::optional(sequence) : std::nullopt;
  };
  if (!for_each_sequence(params, arrays, record)) {
    std::fill(sequences.begin(), sequences.end(), std::nullopt);
  }
  return sequences;
}

std::vector<std::optional<QueryTile>> read_queries(
    const AttentionParams& params, const AttentionArrays& arrays) {
  const int group = params.batch.group;
  std::vector<std::optional<QueryTile>> queries(params.batch.num_queries);
  for_each_sequence(params, arrays, [&](int index, Sequence sequence, bool valid) {
    for (int64_t query = 0; valid && query < sequence.num_queries; ++query) {
      queries[sequence.first_query + query] = {index, sequence, query * group, group, group};
    }
  });
  return queries;
}

Plan make_plan(const AttentionParams& params, const AttentionArrays& arrays, int threads) {
  Plan plan;
  const auto add = [&](int index, Sequence sequence, bool valid) {
    if (valid) {
      add_sequence(params, index, sequence, plan);
    } else {
      plan.invalid_tokens.push_back(
          {sequence.first_query, sequence.first_query + sequence.num_queries});
    }
  };
  if (!for_each_sequence(params, arrays, add)) {
    plan.invalid_tokens.push_back({0, params.batch.num_queries});
  }
  const double limit =
      threads > 1 ? std::max<double>(plan.work / (threads * kTasksPerThread), kWorkPerThread)
                  : plan.work;
  split_items(params, limit, plan);
  list_tasks(params, limit, plan);
  return plan;
}

} // namespace mlx_paged::cpu
