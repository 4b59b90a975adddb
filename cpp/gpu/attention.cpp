#include <bit>

#include "gpu/features.h"
#include "gpu/packed_mask.h"
#include "gpu/reduce.h"
#include "metal/shared/scratch.h"
#include "metal/shared/sequence.h"

namespace mlx_paged::gpu {
namespace {

struct PreparedPass {
  Kernel kernel;
  PassLayout layout;
  bool follows_plan;
};

// One call, or one piece of it.
struct AttentionCall {
  Queue& queue;
  const AttentionParams& params;
  const AttentionArrays& arrays;
  Access cache_access;
  Piece piece;
  const mx::array& out;
  const std::optional<mx::array>& lse;
  PlanRequest request;
  Limits limits;
  int cores;
  std::optional<mx::array> mask_bits; // once a pass has needed them

  bool selects() const { return arrays.options.key_indices.has_value(); }

  // Packing takes a launch, which a decode's few rows do not repay. Nor does it help with selected
  // keys, whose bits would not lie side by side.
  bool packs_mask(bool is_staged) const {
    return is_staged && request.has_cu_seqlens && !selects() && can_pack_mask(params);
  }

  AttentionParams params_for(bool packs_mask) const {
    return packs_mask ? with_packed_mask(params) : params;
  }

  int partition_size() const { return request.splitting.in_partitions ? kPartitionSize : 0; }

  // How many sequences each lane plans, where the kernel plans for itself, and otherwise 0. It is
  // rounded up to a power of two, since each value needs a pipeline of its own.
  int sequences_per_lane(const PassLayout& layout) const {
    const bool plans =
        !layout.has_list && !selects() && (request.has_cu_seqlens || layout.work.max_merges > 0);
    return plans ? int(std::bit_ceil<unsigned>(ceil_div(params.batch.num_sequences, kSimdSize)))
                 : 0;
  }

  Kernel kernel_for(const Tiles& tiles, const PassLayout& layout) const {
    const int size = params.block_size;
    const int block_size =
        arrays.block_tables && (size == 8 || size == 16 || size == 32) ? size : 0;
    const int threads = tiles.simdgroups * kSimdSize;
    FunctionConstants constants =
        attention_features(params_for(packs_mask(tiles.staged_keys > 0)), arrays);
    constants.insert(
        constants.end(), {{constant::use_partitioning, layout.work.max_merges > 0},
                          {constant::use_work_list, bool(layout.has_list)},
                          {constant::sequences_per_lane, sequences_per_lane(layout)},
                          {constant::use_query_range, piece.count > 1},
                          {constant::use_sinks, arrays.options.sinks.has_value()},
                          {constant::use_lse, lse.has_value()},
                          {constant::value_load_bytes, load_bytes(arrays.v_cache, params.v)},
                          {constant::use_value_quads, has_value_quads(arrays, params)},
                          {constant::use_value_scales, arrays.v_scales.has_value()},
                          {constant::has_spare_registers, tiles.has_spare_registers}});
    return {
        .header = "attention/attention.h",
        .function = "paged_attention",
        .arguments =
            {arrays.q.dtype(),
             {"hs", params.head_dim},
             {"bs", block_size},
             {"nt", threads},
             {"nsl32_ps", partition_size()},
             {"vs", params.value_dim},
             {"rt", tiles.row_tiles},
             {"kv", params.format},
             {"ds", tiles.slices},
             {"sk", tiles.staged_keys},
             {"sb", tiles.buffers},
             {"fma", tiles.fma_rows},
             {"lt", params.is_latent && tiles.staged_keys > 0}},
        .constants = constants,
        .threads = threads,
        .resident = tiles.resident,
        .most_registers = tiles.staged_keys > 0 ? limits.thread_registers : 0,
        .reads_once = layout.usual_rows <= tiles.row_tiles * 8,
        .staged_bytes = tiles.staged_bytes};
  }

  PassLayout lay_out(Pass pass, const Tiles& tiles) const {
    const int selected_keys = params.selection.count * params.selection.span;
    return selects() ? lay_out_selection(request, selected_keys, tiles, limits, cores)
                     : lay_out_pass(request, pass, tiles, limits, cores);
  }

  // `planned` is null without a plan.
  PreparedPass prepare(Pass pass, const PassLayout* planned) const {
    PassLayout layout{};
    bool follows_plan = false;
    Kernel kernel = queue.fit(kMostSimdgroups * kSimdSize, [&](int most_threads) {
      const Tiles tiles = choose_tiles(
          limits, request.head, pass.usual_rows, !request.has_cu_seqlens || selects(),
          most_threads / kSimdSize);
      follows_plan = planned && planned->work.tile_rows == tiles.rows();
      layout = follows_plan ? *planned : lay_out(pass, tiles);
      return kernel_for(tiles, layout);
    });
    return {std::move(kernel), layout, follows_plan};
  }

  // A plan is followed in all passes or in none. Its lists may be from other offsets, and then
  // would not cover the rows that a pass with a fresh list leaves to the others.
  bool run_plan(const PlanLayout& plan) {
    mx::SmallVector<PreparedPass, kMostPasses> passes;
    for (const PassLayout& layout : std::span(plan.passes, plan.num_passes)) {
      passes.push_back(prepare(layout.pass(), &layout));
      if (!passes.back().follows_plan) {
        return false;
      }
    }
    for (const PreparedPass& pass : passes) {
      run(pass);
    }
    return true;
  }

  void run(const PreparedPass& pass) {
    const auto& [kernel, layout, follows_plan] = pass;
    const bool packs = packs_mask(kernel.staged_bytes > 0);
    const BatchParams& batch = params.batch;
    const WorkParams& work = layout.work;
    std::optional<mx::array> items;
    if (layout.has_list) {
      items = follows_plan ? *arrays.plan_items
                           : queue.scratch(list_shape(layout.list_end()), mx::int32);
      if (!follows_plan) {
        fill_plan(
            queue, batch, work, arrays.context_lens, arrays.cu_seqlens_q, arrays.requested_splits,
            *items);
      }
    }
    const TiledAttentionParams tiled{
        params_for(packs), work, int(piece.begin(batch.num_queries)),
        int(piece.end(batch.num_queries))};
    if (packs && !mask_bits) {
      mask_bits = pack_mask(queue, params, *arrays.options.mask, piece);
    }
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
            .read(arrays.options.cache_indirection)
            .read(packs ? mask_bits : arrays.options.mask)
            .read(arrays.options.key_indices),
        int64_t(work.max_items) * batch.num_kv_heads);

    if (scratch) {
      reduce(queue, tiled, layout.usual_parts, partition_size(), items, *scratch, arrays, out, lse);
    }
  }
};

} // namespace

void attend(
    Queue& queue,
    const AttentionParams& params,
    const AttentionArrays& arrays,
    Splitting splitting,
    const std::optional<PlanLayout>& plan,
    Access cache_access,
    Piece piece,
    const mx::array& out,
    const std::optional<mx::array>& lse) {
  const DeviceInfo device = queue.device_info();
  const PlanRequest request{
      .batch = params.batch,
      .has_cu_seqlens = arrays.cu_seqlens_q.has_value(),
      .head =
          {.item_size = int(arrays.q.itemsize()),
           .key_dims = params.head_dim,
           .value_dims = params.value_dim,
           .has_scales = params.format != kPlain,
           .is_latent = params.is_latent != 0,
           .has_int4_values = value_format(params.format) == kInt4},
      .splitting = splitting,
      .longest_context = params.batch.capacity,
      .is_reused = false};
  AttentionCall call{queue,        params,  arrays,
                     cache_access, piece,   out,
                     lse,          request, limits_for(device.vendor),
                     device.cores};
  if (piece.asks_for_commit) {
    queue.ask_for_commit();
  }
  if (call.selects()) {
    call.run(call.prepare({.usual_rows = params.batch.group}, nullptr));
    return;
  }
  if (plan && call.run_plan(*plan)) {
    return;
  }
  for (const Pass pass : choose_passes(
           call.limits, request.head, params.batch, request.has_cu_seqlens, std::nullopt)) {
    call.run(call.prepare(pass, nullptr));
  }
}

} // namespace mlx_paged::gpu
