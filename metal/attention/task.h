// What a threadgroup has to do, however it reads K and V.

#pragma once

#include "attention/destination.h"
#include "kv/rows.h"

// Whether there are registers to spare, as on NVIDIA's GPUs. Then loads run ahead of the products
// that need them, which keeps more of them in flight, and nothing is worked out twice.
constant bool has_spare_registers [[function_constant(47)]];

// Whether an array, and not just their positions, says which keys a row sees.
METAL_FUNC bool may_hide_any_key() {
  return mask_type != kNoMask || key_span > 0;
}

// Whether a mask is read an element for each score, as the caller gave it.
METAL_FUNC bool has_unpacked_mask() {
  return mask_type != kNoMask && mask_type != kBitMask;
}

// The template arguments that both ways of reading have.
template <
    typename T,
    int FORMAT,
    int HEAD_SIZE,
    int VALUE_SIZE,
    int BLOCK_SIZE,
    int THREADS,
    int ROW_TILES,
    int SLICES,
    int LATENT>
struct Sizes {
  typedef T Query;
  // They may differ only in how they decode.
  typedef Format<T, key_format(FORMAT)> KeyFormat;
  typedef Format<T, value_format(FORMAT)> ValueFormat;

  STATIC_CONST int kHeadSize = HEAD_SIZE;
  STATIC_CONST int kValueSize = VALUE_SIZE;
  STATIC_CONST int kBlockSize = BLOCK_SIZE;
  STATIC_CONST int kThreads = THREADS;
  STATIC_CONST int kSimdgroups = THREADS / kSimdSize;
  STATIC_CONST int kRowTiles = ROW_TILES; // of 8 query rows, for each simdgroup
  STATIC_CONST int kSlices = SLICES;
  STATIC_CONST bool kIsLatent = LATENT != 0; // a staged key serves as its value too
};

// What a simdgroup needs again only after its loop over the keys. Meanwhile it waits in
// threadgroup memory, since an Apple GPU would keep it in a dozen of each thread's 128 registers.
struct ParkedTask {
  RowTile tile;
  int length;
  int has_wrong_lengths;
  int simdgroup; // so that nothing which follows from it can be worked out ahead, and kept
};

template <typename T, int BLOCK_SIZE>
struct Task {
  RowTile tile;
  Sequence sequence;
  Range unmasked_keys; // those of the item that all its rows see
  bool has_wrong_lengths;
  Addressing<BLOCK_SIZE> addressing; // its `keys` are the item's
  const device T* q;
  Caches caches;
  RuleArrays rule_arrays;
  Destination<T> destination;
  int simdgroup;
  int lane_index;
  // Whether `simdgroup` is parked too. In a streamed loop with registers to spare it is not, since
  // that makes NVRTC load V only after the products with K, which slows an 8-bit decode by a tenth.
  bool parks_simdgroup;

  METAL_FUNC void park(threadgroup ParkedTask* by_simdgroup) const thread {
    if (lane_index == 0) {
      by_simdgroup[simdgroup] = ParkedTask{
          tile, sequence.length, has_wrong_lengths ? 1 : 0, parks_simdgroup ? simdgroup : 0};
    }
  }

  METAL_FUNC void unpark(const threadgroup ParkedTask* by_simdgroup) thread {
    simdgroup_barrier(mem_flags::mem_threadgroup);
    const ParkedTask parked = by_simdgroup[simdgroup];
    tile = parked.tile;
    sequence = Sequence{tile.item.first_query, tile.item.num_queries, parked.length};
    has_wrong_lengths = parked.has_wrong_lengths != 0;
    simdgroup = parks_simdgroup ? parked.simdgroup : simdgroup;
  }

  // Called in each step, this keeps a compiler from working out the head's offsets in K, V and
  // their scales before the loop, and holding all four in registers.
  METAL_FUNC void reread_head(const threadgroup ParkedTask* by_simdgroup) thread {
    simdgroup_barrier(mem_flags::mem_threadgroup);
    tile.kv_head = by_simdgroup[simdgroup].tile.kv_head;
  }

  // The score rules of a row, which also hide the keys that belong to other items.
  METAL_FUNC ScoreRules rules(const constant AttentionParams& params, int row) const thread {
    ScoreRules rules = score_rules(
        params, sequence, tile.query(params.batch, row), tile.head(params.batch, row), rule_arrays);
    rules.keys = use_cu_seqlens ? overlap(rules.keys, addressing.keys) : addressing.keys;
    return rules;
  }

  // Whether some row does not see one of the `count` keys from `first`, by their positions alone.
  //
  // A hidden key has the weight 0, but 0 times an infinite or NaN value would still be NaN. So in
  // such a step those values are made finite, and afterwards added to just the rows that see them.
  METAL_FUNC bool is_masked(int first, int count) const thread {
    return first < unmasked_keys.begin || first + count > unmasked_keys.end;
  }

  // Whether the rows must be NaN, as far as this simdgroup knows. `has_read_keys` says that its
  // addressing has already checked the ids of the keys that it read.
  template <int THREADS>
  METAL_FUNC bool is_poisoned(const constant AttentionParams& params, bool has_read_keys) thread {
    const constant BatchParams& batch = params.batch;
    const WorkItem item = tile.item;
    const int me = simdgroup * kSimdSize + lane_index;
    const bool has_other_tiles =
        item.num_queries > 1 && tile.count < item.num_queries * batch.group;
    if (use_cu_seqlens && key_span == 0 && has_other_tiles) {
      // An invalid id poisons the whole sequence, also where only its other tiles meet it.
      const Range all_keys =
          visible_keys(sequence, Range{0, item.num_queries}, batch.causal != 0, batch.window);
      addressing.check_ids(params, all_keys, item.part * THREADS + me, item.parts * THREADS);
    } else if (!has_read_keys) {
      addressing.check_ids(params, addressing.keys, me, THREADS);
    }
    return simd_any(addressing.met_invalid_id) || has_wrong_lengths;
  }
};
