// What attention leaves for the reduce, in one buffer. Plain C++, shared with the host.

#pragma once

#include "shared/params.h"

// In floats. The list of merges comes first; it is unused where the planner has made one.
struct ScratchLayout {
  int64_t outputs; // [rows, value_dim]
  int64_t states;  // [rows, 2]
  int64_t size;
};

template <typename ParamsPointer>
inline ScratchLayout scratch_layout(ParamsPointer p) {
  const int64_t rows =
      int64_t(p->work.max_slots) * (p->attention.batch.num_kv_heads * p->work.scratch_rows);
  const int64_t outputs = p->work.max_merges * int64_t(sizeof(WorkItem) / sizeof(float));
  const int64_t states = outputs + rows * p->attention.value_dim;
  return ScratchLayout{outputs, states, states + 2 * rows};
}
