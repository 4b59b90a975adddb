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
      typename Sizes::KeyFormat,
      typename Sizes::ValueFormat,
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
    Team team = team_for(task);
    Own own;
    own.start(params, task, team.first_row, team.slice * kKeyDims, lane);

    task.park(memory.parked);
    // Slices meet at a barrier in each step, so then all simdgroups take equally many steps.
    const int end = keys.end + (kSlices > 1 ? team.member * kStepKeys : 0);
    if (keys.begin < keys.end && (kSlices > 1 || team.first_row < task.tile.count)) {
      Places next = {};
      if (loads_ahead()) {
        next = seek(params, task, team.slice, first_step(keys, team), lane);
        next.loaded_values = next.values.load(params, 0, lane);
      }
      for (int step = first_step(keys, team); step < end; step += team.size * kStepKeys) {
        if (Sizes::KeyFormat::kHasScales && use_cu_seqlens && !has_spare_registers) {
          task.reread_head(memory.parked);
        }
        const int parity = (step & team.size * kStepKeys) != 0 ? 1 : 0;
        const int group = task.simdgroup & (Sizes::kSimdgroups / kSlices - 1);
        attend(params, task, own, team, step, next, memory.buffer.scores[parity][group], lane);
      }
    }

    task.unpark(memory.parked);
    team = team_for(task);
    if (simd_any(own.met_non_finite)) {
      NO_UNROLL
      for (int key = keys.begin; key < keys.end; ++key) {
        const int step = key / kStepKeys * kStepKeys;
        if (((step - first_step(keys, team)) & (team.size * kStepKeys - 1)) == 0 &&
            is_masked(task, step)) {
          own.add_non_finite(params, task, key, team.slice * kValueDims, lane);
        }
      }
    }

    const bool poisoned = task.template is_poisoned<Sizes::kThreads>(params, true);
    const ResultWriter<T, Own, Sizes::kSimdgroups, kSlices, Sizes::kRowTiles> writer = {
        task.tile, team, task.destination, task.lane_index};
    writer.store(tiled, own, poisoned, memory);
  }

 private:
  STATIC_CONST bool kHasFewValues = Values::kTiles <= Values::kChunkTiles;
  // Only pools have values of four bits, and their keys are integers too.
  STATIC_CONST bool kIsPool = Sizes::ValueFormat::kPacking > 1;

  struct Places {
    typename Own::Keys keys;
    Values values;
    typename Values::Chunk loaded_values; // only if it `loads_ahead`
  };

  // A step of four bits is too few bytes to keep memory busy. So as soon as its keys or its values
  // are used, those of the next step are asked for, into the same registers.
  static METAL_FUNC bool loads_ahead() {
    return has_spare_registers && Sizes::KeyFormat::kPacking > 1 &&
           Own::Keys::kTiles <= Own::Keys::kChunkTiles && kHasFewValues;
  }

  static METAL_FUNC Team team_for(const thread Work& task) {
    return team_of<Sizes::kSimdgroups, kSlices, Sizes::kRowTiles * kTileSize>(
        task.simdgroup, task.tile.count);
  }

  static METAL_FUNC bool is_masked(const thread Work& task, int step) {
    return may_hide_any_key() || task.is_masked(step, kStepKeys);
  }

  static METAL_FUNC int first_step(Range keys, Team team) {
    return (keys.begin / kStepKeys + team.member) * kStepKeys;
  }

  static METAL_FUNC void seek_values(
      const constant AttentionParams& params,
      thread Work& task,
      thread Values& values,
      int step,
      Lane lane) {
    values.template seek<(kIsPool ? Sizes::kValueSize : 0)>(
        params, task.caches, task.addressing, task.tile.kv_head, step, lane);
  }

  static METAL_FUNC Places
  seek(const constant AttentionParams& params, thread Work& task, int slice, int step, Lane lane) {
    Places places = {};
    places.keys.first_dim = slice * kKeyDims;
    places.values.first_dim = slice * kValueDims;
    places.keys.template seek<(kIsPool ? Sizes::kHeadSize : 0)>(
        params, task.caches, task.addressing, task.tile.kv_head, step, lane);
    if (loads_ahead()) {
      places.keys.load_ahead(params, lane);
    }
    if (has_spare_registers) {
      seek_values(params, task, places.values, step, lane);
    }
    return places;
  }

  // Takes in the 16 keys from `step` on. If it `loads_ahead`, it takes and leaves `next`.
  static METAL_FUNC void attend(
      const constant AttentionParams& params,
      thread Work& task,
      thread Own& own,
      Team team,
      int step,
      thread Places& next,
      threadgroup Partial& partial,
      Lane lane) {
    constexpr int kChunk = Values::kChunkTiles;
    Places places = loads_ahead() ? next : seek(params, task, team.slice, step, lane);
    const thread typename Own::Keys& keys = places.keys;
    thread Values& values = places.values;

    // A narrow V is loaded together with K. A wider one is loaded after the first product, into the
    // registers of K, but still all at once: memory is slower to give a row in two halves. Loading
    // all of K and V at once, or looking a block up a step early, makes 8-bit and 16-bit caches no
    // faster.
    typename Values::Chunk early[2];
    if (has_spare_registers && kHasFewValues) {
      early[0] = loads_ahead() ? places.loaded_values : values.load(params, 0, lane);
    }
    typename Own::Scores scores = own.multiply_keys(params, keys, lane);
    if (has_spare_registers && !kHasFewValues) {
      early[0] = values.load(params, 0, lane);
      early[1] = values.load(params, kChunk, lane);
    }
    if (loads_ahead()) {
      next = seek(params, task, team.slice, step + team.size * kStepKeys, lane);
    }

    if (kSlices > 1) {
      partial.put(scores, team.slice, task.lane_index);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      scores = partial.sum(task.lane_index);
    }
    const typename Products::Weights weights =
        own.weigh(params, task.addressing, keys, scores, step, lane);

    if (!has_spare_registers) {
      hold_back_loads();
      seek_values(params, task, values, step, lane);
    }
    UNROLL
    for (int i = 0; i * kChunk < Values::kTiles; ++i) {
      hold_back_loads();
      own.add_values(
          has_spare_registers && i < 2 ? early[i % 2] : values.load(params, i * kChunk, lane),
          i * kChunk, weights, is_masked(task, step));
    }
    if (loads_ahead()) {
      next.loaded_values = next.values.load(params, 0, lane);
    }
  }
};
