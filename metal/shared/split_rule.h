// FlashAttention-3's split counts, for prepare_varlen_num_blocks. Plain C++, shared with the host.

#pragma once

#include "shared/params.h"
#include "shared/sequence.h"

// A sequence's work is `row_tiles` times `key_units`.
struct Workload {
  int row_tiles;
  int key_units;
};

inline int64_t total_units(Workload work) {
  return int64_t(work.row_tiles) * int64_t(work.key_units);
}

// The batch divided evenly among the cores, and a tenth more so that near-even batches fit one
// wave.
inline int units_per_core(float batch_units, int heads, int cores) {
  const float units = batch_units * 1.1f * float(heads) / float(cores);
  if (units >= 2147483648.0f) {
    return 2147483647;
  }
  const int whole = int(units);
  return float(whole) < units || whole < 1 ? whole + 1 : whole;
}

inline int count_parts(Workload work, int units_per_part, int most) {
  const int parts = ceil_div(work.key_units, units_per_part);
  const int allowed = parts < most ? parts : most;
  return allowed > 1 ? allowed : 1;
}

// `Ints` is a pointer, in whatever address space.
template <typename Ints>
inline int64_t length_at(Ints values, int stride, int cumulative, int sequence) {
  const int64_t at = int64_t(sequence) * stride;
  return cumulative != 0 ? int64_t(values[at + stride]) - values[at] : int64_t(values[at]);
}

// Saturates, and counts a negative length as 0.
inline int count_blocks(int64_t length, int block) {
  const int64_t blocks = length <= 0 ? 0 : (length - 1) / block + 1;
  return blocks < 2147483647 ? int(blocks) : 2147483647;
}

template <typename ParamsPointer, typename Ints>
inline Workload varlen_workload(
    ParamsPointer p, Ints q, Ints k, Ints k_new, Ints leftpad, int sequence) {
  const int64_t rows = length_at(q, p->q.stride, p->q.cumulative, sequence) * p->group;
  const int64_t keys = length_at(k, p->k.stride, p->k.cumulative, sequence) +
                       length_at(k_new, p->k_new.stride, p->k_new.cumulative, sequence) -
                       length_at(leftpad, p->leftpad.stride, p->leftpad.cumulative, sequence);
  return Workload{count_blocks(rows, p->block_m), count_blocks(keys, p->block_n)};
}
