// Where a token is stored. Plain C++, shared by the GPU and the CPU kernels.

#pragma once

#include "shared/params.h"

struct Slot {
  int block;
  int index;
};

// The slot of a token of TokenParams, or block -1 if it has none. `place` is its entry of the slot
// mapping, or its sequence's length; `tables` is null for a dense cache.
template <typename ParamsPointer, typename Ints>
inline Slot slot_of_token(ParamsPointer p, int token, int place, Ints tables) {
  Slot slot = Slot{-1, 0};
  if (p->is_step == 0) {
    if (place >= 0 && p->block_size > 0) {
      slot = Slot{place / p->block_size, place % p->block_size};
    }
  } else if (place > 0 && place <= p->capacity) {
    const int index = p->cyclic_window > 0 ? (place - 1) % p->cyclic_window : place - 1;
    const int64_t column = index / p->block_size;
    slot.block =
        tables == nullptr ? token : tables[token * p->table_row_stride + column * p->table_stride];
    slot.index = index % p->block_size;
  }
  if (slot.block < 0 || slot.block >= p->num_blocks) {
    slot.block = -1;
  }
  return slot;
}
