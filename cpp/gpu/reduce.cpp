#include "gpu/reduce.h"

#include <algorithm>
#include <bit>

#include "metal/shared/sequence.h"

namespace mlx_paged::gpu {
namespace {

// Most of a reduce's threadgroups find no work, so it gets only as many as start at once.
constexpr int kReducesPerCore = 8;
// Enough for the few parts of most merges.
constexpr int kFewestPartGroups = 4;

// Many rows fill the device by themselves, so there a group takes this many batches of loads.
constexpr int kBatchesWithManyRows = 4;

// Few rows get enough groups of lanes to load all their parts at once, so that they wait for memory
// only once.
int count_part_groups(int parts, int rows) {
  const bool has_many_rows = rows > kMostStreamedRows;
  const int per_group = kPartsPerBatch * (has_many_rows ? kBatchesWithManyRows : 1);
  const int groups = int(std::bit_ceil<unsigned>(ceil_div(parts, per_group)));
  return std::clamp<int>(groups, has_many_rows ? 1 : kFewestPartGroups, kSimdSize);
}

} // namespace

void reduce(
    Queue& queue,
    const TiledAttentionParams& params,
    int usual_parts,
    int partition_size,
    const std::optional<mx::array>& items,
    const mx::array& scratch,
    const AttentionArrays& arrays,
    const mx::array& out,
    const std::optional<mx::array>& lse) {
  const int value_dim = params.attention.value_dim;
  const int groups = count_part_groups(usual_parts, params.work.scratch_rows);
  const Kernel kernel = queue.fit(kDefaultThreads, [&](int threads) {
    return Kernel{
        "attention/reduce.h",
        "paged_attention_v2_reduce",
        {out.dtype(), {"hs", value_dim}, {"nt", threads}, {"nsl32_ps", partition_size}},
        {{constant::use_work_list, items.has_value()},
         {constant::part_groups, groups},
         {constant::use_cu_seqlens, arrays.cu_seqlens_q.has_value()},
         {constant::use_sinks, arrays.options.sinks.has_value()},
         {constant::use_query_range,
          params.end_query - params.first_query < params.attention.batch.num_queries},
         {constant::use_lse, lse.has_value()}},
        threads};
  });
  const int rows = params.attention.batch.num_kv_heads * params.work.scratch_rows;
  const int chunks = ceil_div(value_dim, merged_dims_per_simdgroup(groups));
  const int per_merge = ceil_div(rows * chunks, kernel.threads / kSimdSize);
  const int merges_at_once = std::max(queue.device_info().cores * kReducesPerCore / per_merge, 1);
  queue.launch(
      kernel, params,
      Buffers().read(items).ordered_read(scratch).read(arrays.options.sinks).write(out).write(lse),
      per_merge, std::min(params.work.max_merges, merges_at_once));
}

void merge_states(
    Queue& queue,
    const MergeParams& params,
    bool is_first_rotated,
    const std::vector<mx::array>& states,
    const mx::array& out,
    const mx::array& lse) {
  Buffers buffers;
  for (const mx::array& array : states) {
    buffers.read(array);
  }
  buffers.write(out).write(lse);
  if (states.size() == 2) {
    const Kernel kernel = queue.fit(kDefaultThreads, [&](int threads) {
      return simple_kernel(
          "attention/merge.h", "merge_attention_states", threads,
          {{constant::part_groups, kFewestPartGroups}}, out.dtype());
    });
    return queue.launch(kernel, params, buffers, params.num_tokens, params.num_heads);
  }
  const Kernel kernel = queue.fit(kDefaultThreads, [&](int threads) {
    return simple_kernel(
        "attention/merge.h", "merge_two_results", threads, {}, out.dtype(),
        is_first_rotated ? params.value_dim : 0);
  });
  const int token_bytes = params.num_heads * params.value_dim * int(out.itemsize());
  queue.launch(
      kernel, params, buffers, params.num_tokens,
      ceil_div(token_bytes, kWidestAccess * kernel.threads));
}

} // namespace mlx_paged::gpu
