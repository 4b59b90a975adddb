// The steps of a packed mask that a threadgroup holds in its memory. They come with K, and each row
// has one thread that copies its words.

#pragma once

#include "attention/task.h"

template <int ROWS, int KEYS, int STEPS>
struct MaskWords {
  STATIC_CONST int kWords = mask_words(KEYS);
  STATIC_CONST int kCount = STEPS * ROWS * kWords;

  threadgroup uint* memory;

  struct Row {
    uint words[kWords];
  };

  // Plain loads: the heads of a query often share their words, and NVIDIA's copies in the
  // background would fetch those one after another.
  static METAL_FUNC Row load(const device uint* first_word, int step) {
    Row row;
    UNROLL
    for (int i = 0; i < kWords; ++i) {
      row.words[i] = first_word[step / kKeysPerWord + i];
    }
    return row;
  }

  METAL_FUNC void store(Row own, int thread_index, int stage) const thread {
    if (thread_index < ROWS) {
      UNROLL
      for (int i = 0; i < kWords; ++i) {
        at(stage, thread_index)[i] = own.words[i];
      }
    }
  }

  // Whether the step's keys are all seen, or all hidden.
  METAL_FUNC bool is_uniform(bool is_seen, int stage, int row, int step) const thread {
    const uint of_step = KEYS < kKeysPerWord ? 0x0f0f0f0fu << first_bit(step) : ~0u;
    uint differences = 0;
    UNROLL
    for (int i = 0; i < kWords; ++i) {
      differences |= is_seen ? ~at(stage, row)[i] : at(stage, row)[i];
    }
    return (differences & of_step) == 0;
  }

  // Bit i is for key i of those that a lane with that pair holds, in one word of the step.
  METAL_FUNC uint own_bits(int stage, int row, int word, int step, int pair) const thread {
    const threadgroup uchar* bytes = reinterpret_cast<const threadgroup uchar*>(at(stage, row));
    return uint(bytes[4 * word + pair]) >> first_bit(step);
  }

 private:
  METAL_FUNC threadgroup uint* at(int stage, int row) const thread {
    return memory + (stage * ROWS + row) * kWords;
  }

  // A step of 16 keys has half of each byte.
  static METAL_FUNC int first_bit(int step) { return KEYS < kKeysPerWord ? (step & KEYS) / 4 : 0; }
};
