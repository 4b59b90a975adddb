// The steps of a packed mask that a threadgroup holds in its memory. They come with K, and each row
// has one thread that copies its words.

#pragma once

#include "attention/task.h"

template <int ROWS, int KEYS, int STEPS>
struct MaskWords {
  STATIC_CONST int kWords = mask_words(KEYS);

  uint at[STEPS][ROWS][kWords];

  // `row_words` are those of row `thread_index`, in the packed mask.
  METAL_FUNC void start(const device uint* row_words, int thread_index, int step, int stage)
      threadgroup {
    if (thread_index < ROWS) {
      UNROLL
      for (int i = 0; i < kWords; ++i) {
        start_copy(&at[stage][thread_index][i], row_words + step / kKeysPerWord + i);
      }
    }
  }

  // The bits of a row's keys from `step + first` on. `first` is a multiple of a word's keys.
  METAL_FUNC uint bits(int stage, int row, int step, int first) const threadgroup {
    const uint word = at[stage][row][first / kKeysPerWord];
    return KEYS < kKeysPerWord ? word >> (step % kKeysPerWord) & all_bits() : word;
  }

  static METAL_FUNC uint all_bits() {
    return ~0u >> (KEYS < kKeysPerWord ? kKeysPerWord - KEYS : 0);
  }

  // Of ROW_TILES rows that lie a tile apart.
  template <int ROW_TILES>
  METAL_FUNC bool has_any_but(uint pattern, int stage, int first_row, int step) const threadgroup {
    uint differences = 0;
    UNROLL
    for (int t = 0; t < ROW_TILES; ++t) {
      UNROLL
      for (int first = 0; first < KEYS; first += kKeysPerWord) {
        differences |= bits(stage, first_row + t * kTileSize, step, first) ^ pattern;
      }
    }
    return differences != 0;
  }
};
