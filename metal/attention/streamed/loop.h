// Attention for few rows. Each simdgroup loads its keys and values straight into its registers.

#pragma once

#include "attention/streamed/results.h"

template <typename Sizes, int FMA_ROWS>
struct StreamedLoop {
  typedef typename Sizes::Query T;
  typedef Task<T, Sizes::kBlockSize> Work;

  STATIC_CONST int kStepKeys = kKeysPerStep;
  STATIC_CONST int kSlices = Sizes::kSlices;
  STATIC_CONST int kKeyDims = Sizes::kHeadSize / kSlices;
  STATIC_CONST int kValueDims = Sizes::kValueSize / kSlices;

  typedef typename ProductsFor<
      T,
      typename Sizes::CacheFormat,
      kKeyDims,
      kValueDims,
      Sizes::kRowTiles,
      FMA_ROWS>::type Products;
  typedef Accumulator<T, Products> Own;
  typedef typename Own::Values Values;
  typedef Exchange<Sizes::kSimdgroups, kSlices, Sizes::kRowTiles> Memory;
  typedef PartialScores<kSlices, Sizes::kRowTiles, 2> Partial;

  static METAL_FUNC void run(
      const constant TiledAttentionParams& tiled, thread Work& task, threadgroup Memory& memory) {
    const constant AttentionParams& params = tiled.attention;
    const Lane lane = lane_at(task.lane_index);
    const Range keys = task.addressing.keys;
    const Team team = team_of<Sizes::kSimdgroups, kSlices, Sizes::kRowTiles * kTileSize>(
        task.simdgroup, task.tile.count);
    Own own;
    own.start(params, task, team.first_row, team.slice * kKeyDims, lane);

    const int first_step = (keys.begin / kStepKeys + team.member) * kStepKeys;
    // Slices meet at a barrier in each step, so then all simdgroups take equally many steps.
    const int end = keys.end + (kSlices > 1 ? team.member * kStepKeys : 0);
    if (keys.begin < keys.end && (kSlices > 1 || team.first_row < task.tile.count)) {
      int parity = 0;
      for (int step = first_step; step < end; step += team.size * kStepKeys, parity ^= 1) {
        const int group = task.simdgroup & (Sizes::kSimdgroups / kSlices - 1);
        attend(params, task, own, team.slice, step, memory.buffer.scores[parity][group], lane);
      }
    }

    if (simd_any(own.met_non_finite)) {
      NO_UNROLL
      for (int key = keys.begin; key < keys.end; ++key) {
        const int step = key / kStepKeys * kStepKeys;
        if (((step - first_step) & (team.size * kStepKeys - 1)) == 0 &&
            task.is_masked(step, kStepKeys)) {
          own.add_non_finite(params, task, key, team.slice * kValueDims, lane);
        }
      }
    }

    const bool poisoned = task.template is_poisoned<Sizes::kThreads>(params);
    const ResultWriter<T, Own, Sizes::kSimdgroups, kSlices, Sizes::kRowTiles> writer = {
        task.tile, team, task.destination, task.lane_index};
    writer.store(tiled, own, poisoned, memory);
  }

 private:
  // Takes in the 16 keys from `step` on.
  static METAL_FUNC void attend(
      const constant AttentionParams& params,
      thread Work& task,
      thread Own& own,
      int slice,
      int step,
      threadgroup Partial& partial,
      Lane lane) {
    constexpr int kChunk = Values::kChunkTiles;
    typename Own::Keys keys;
    Values values;
    keys.first_dim = slice * kKeyDims;
    values.first_dim = slice * kValueDims;
    keys.seek(params, task.caches, task.addressing, task.tile.kv_head, step, lane);
    values.seek(params, task.caches, task.addressing, task.tile.kv_head, step, lane);

    // Few values wait for memory together with the keys. More take the keys' registers after them,
    // and still all at once: memory is slower to give a row in two halves. To ask for all of K and
    // V at once, or to look a block up a step early, only holds more registers, and is no faster.
    constexpr bool kAreFew = Values::kTiles <= kChunk;
    typename Values::Chunk early[2];
    if (use_early_loads && kAreFew) {
      early[0] = values.load(params, 0, lane);
    }
    typename Own::Scores scores = own.multiply_keys(params, keys, lane);
    if (!use_early_loads || !kAreFew) {
      hold_back_loads();
      early[0] = values.load(params, 0, lane);
    }
    if (use_early_loads) {
      early[1] = values.load(params, kChunk, lane);
    }

    if (kSlices > 1) {
      partial.put(scores, slice, task.lane_index);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      scores = partial.sum(task.lane_index);
    }
    const typename Products::Weights weights = own.weigh(params, keys, scores, step, lane);

    const bool is_masked = task.is_masked(step, kStepKeys);
    own.add_values(early[0], 0, weights, is_masked);
    UNROLL
    for (int first = kChunk; first < Values::kTiles; first += kChunk) {
      hold_back_loads();
      const bool is_loaded = use_early_loads && first == kChunk;
      own.add_values(
          is_loaded ? early[1] : values.load(params, first, lane), first, weights, is_masked);
    }
  }
};
