// From a sequence's token to its place in a cache: paged or dense, cyclic, through beams,
// selected.

#pragma once

#include "kv/selection.h"
#include "shared/function_constants.h"
#include "shared/params.h"
#include "shared/sequence.h"
#include "shared/slots.h"

// `Layout` is that of a cache, or of its scales.
template <typename Layout>
METAL_FUNC int64_t row_offset(const constant Layout& layout, Slot slot, int head) {
  // No id is negative here, and telling the compiler so saves instructions in the 64-bit products.
  return head * layout.head_stride + int64_t(uint(slot.block)) * layout.block_stride +
         int64_t(slot.index) * int64_t(layout.slot_stride);
}

// Where the dims of a row lie. By value, so that callers can put constants in it.
struct DimLayout {
  int pack;
  int64_t pack_stride;
  int64_t dim_stride;

  // Whether `offset(a + b)` is `offset(a) + offset(b)` for each multiple `a` of `period`.
  METAL_FUNC bool is_periodic(int period) const thread { return pack == 0 || period % pack == 0; }

  METAL_FUNC int64_t offset(int dim) const thread {
    return pack == 0 ? dim * dim_stride : dim / pack * pack_stride + dim % pack * dim_stride;
  }
};

// Whether the block table, the masks and the beams' table are wide enough for the sequence.
METAL_FUNC bool fits_arrays(const constant AttentionParams& params, Sequence sequence) {
  return sequence.length >= 0 && sequence.length <= params.batch.capacity &&
         (!use_tree_mask || sequence.num_queries <= params.tree_width) &&
         (mask_type == kNoMask || sequence.length <= params.mask.width) &&
         (!use_beams || params.beams.by_cyclic_index != 0 || sequence.length <= params.beams.width);
}

// Finds the keys of one sequence. BLOCK_SIZE is 0 where it is known only at run time.
template <int BLOCK_SIZE>
struct Addressing {
  const device int* block_tables;
  const device int* cache_indirection;
  int sequence;
  int length;
  Range keys;          // all others may hold anything, and so may their table entries
  bool met_invalid_id; // a block or beam out of range, in whose place the last one was read
  Selection selection;

  // In its sequence. A selected key that is skipped, or is not among `keys`, has kSkipped.
  METAL_FUNC int position_of(const constant AttentionParams& params, int key) const thread {
    if (key_span == 0) {
      return key;
    }
    const int position = selection.position_of(params, nearest(key));
    return key == nearest(key) ? position : kSkipped;
  }

  // Key `offset` of the aligned group of GROUP keys at `first`. Where blocks hold whole groups,
  // all of a group's look-ups are the same load, which the compiler does once.
  template <int GROUP>
  METAL_FUNC Slot locate(const constant AttentionParams& params, int first, int offset) thread {
    return checked(params, look_up<GROUP>(params, first, offset));
  }

  // The same in two halves, so that other work can go on while the table's entry is on its way.
  template <int GROUP>
  METAL_FUNC Slot look_up(const constant AttentionParams& params, int first, int offset) thread {
    const bool in_one_block =
        BLOCK_SIZE > 0 && BLOCK_SIZE % GROUP == 0 && !use_cyclic_window && !use_beams;
    const int key = nearest(first + offset);
    return key_span > 0 ? selected_slot(params, key)
                        : unchecked_slot(params, key, in_one_block ? nearest(first) : key);
  }

  METAL_FUNC Slot checked(const constant AttentionParams& params, Slot slot) thread {
    return Slot{use_block_table ? checked(slot.block, params.num_blocks) : slot.block, slot.index};
  }

  METAL_FUNC Slot slot_of(const constant AttentionParams& params, int key) thread {
    return checked(
        params, key_span > 0 ? selected_slot(params, key) : unchecked_slot(params, key, key));
  }

  // Looks up every `step`th id that `range` depends on, from its `first`.
  METAL_FUNC void check_ids(
      const constant AttentionParams& params, Range range, int first, int step) thread {
    if ((use_block_table || use_beams) && range.begin < range.end) {
      // In a cyclic window, blocks do not begin at multiples of their size.
      const int keys_per_id =
          use_beams || use_cyclic_window || key_span > 0 ? 1 : int(block_size(params));
      NO_UNROLL
      for (int i = range.begin / keys_per_id + first; i <= (range.end - 1) / keys_per_id;
           i += step) {
        slot_of(params, i * keys_per_id);
      }
    }
  }

  METAL_FUNC uint block_size(const constant AttentionParams& params) const thread {
    return uint(BLOCK_SIZE > 0 ? BLOCK_SIZE : params.block_size);
  }

  // Reading the nearest key in place of one out of range needs no branch, and is harmless: its
  // score is masked, and its value is one that the sequence sees anyway.
  METAL_FUNC int nearest(int key) const thread { return min(max(key, keys.begin), keys.end - 1); }

  METAL_FUNC uint index_of(const constant AttentionParams& params, int key) const thread {
    if (!use_cyclic_window) {
      return uint(key);
    }
    // Only the fused step has a cyclic window, and it selects no keys, so `keys` are positions.
    // They span at most one window, so this division leaves the loop over them.
    const int index = key - keys.begin / params.cyclic_window * params.cyclic_window;
    return uint(index < params.cyclic_window ? index : index - params.cyclic_window);
  }

  METAL_FUNC int checked(int id, int count) thread {
    met_invalid_id = uint(id) >= uint(count) || met_invalid_id;
    return int(min(uint(id), uint(count - 1)));
  }

  // The sequence whose blocks hold the key.
  METAL_FUNC int holder_of(const constant AttentionParams& params, int key) thread {
    const constant BeamParams& beams = params.beams;
    if (!use_beams || (beams.owns_last != 0 && key == length - 1)) {
      return sequence;
    }
    const int group = sequence / beams.beams;
    const int64_t column = beams.by_cyclic_index != 0 ? int(index_of(params, key)) : key;
    const int64_t row = group * beams.group_stride + sequence % beams.beams * beams.beam_stride;
    return group * beams.beams +
           checked(cache_indirection[row + column * beams.token_stride], beams.beams);
  }

  // A key that is skipped is read from the cache's first slot. To need no branch it still looks up
  // some visible position, whose id may be invalid without harm.
  METAL_FUNC Slot selected_slot(const constant AttentionParams& params, int key) thread {
    const int position = selection.position_of(params, key);
    const int looked_up = max(position, selection.visible.begin);
    const bool had_met_invalid_id = met_invalid_id;
    const Slot slot = unchecked_slot(params, looked_up, looked_up);
    const bool is_skipped = position == kSkipped;
    met_invalid_id = is_skipped ? had_met_invalid_id : met_invalid_id;
    return Slot{is_skipped ? 0 : slot.block, is_skipped ? 0 : slot.index};
  }

  // `neighbour` is any key of the same block.
  METAL_FUNC Slot
  unchecked_slot(const constant AttentionParams& params, int key, int neighbour) thread {
    const int holder = holder_of(params, key);
    if (!use_block_table) {
      return Slot{holder, int(index_of(params, key))};
    }
    const int64_t column = int(index_of(params, neighbour) / block_size(params));
    const int block = block_tables[holder * params.table_row_stride + column * params.table_stride];
    return Slot{block, int(index_of(params, key) % block_size(params))};
  }
};
