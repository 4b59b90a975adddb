// Copies strided blocks, within an array or to another.

#pragma once

#include "shared/function_constants.h"
#include "shared/params.h"

// The grid's x is the block; the threadgroups along y share its units.
template <int UNIT_BYTES, int NUM_THREADS>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void copy_blocks(
    const constant CopyParams& params [[buffer(0)]],
    const device uchar* source [[buffer(1)]],
    const device int* source_ids [[buffer(2), function_constant(use_block_ids)]],
    const device int* target_ids [[buffer(3), function_constant(use_block_ids)]],
    device uchar* target [[buffer(4)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint3 grid [[threadgroups_per_grid]],
    uint thread_index [[thread_index_in_threadgroup]]) {
  typedef typename Bits<UNIT_BYTES>::type Unit;
  int from = int(position.x);
  int to = from;
  if (use_block_ids) {
    from = source_ids[int64_t(position.x) * params.source_ids_stride];
    to = target_ids[int64_t(position.x) * params.target_ids_stride];
  }
  if (min(from, to) < 0 || max(from, to) >= params.num_blocks) {
    return;
  }

  const int64_t first = int64_t(position.y * NUM_THREADS + thread_index);
  for (int64_t i = first; i < params.block_units; i += int64_t(grid.y * NUM_THREADS)) {
    int64_t source_offset = from * params.source_block_stride;
    int64_t target_offset = to * params.target_block_stride;
    int64_t rest = i;
    for (int axis = params.num_axes - 1; axis > 0; --axis) {
      source_offset += rest % params.shape[axis] * params.source_strides[axis];
      target_offset += rest % params.shape[axis] * params.target_strides[axis];
      rest /= params.shape[axis];
    }
    reinterpret_cast<device Unit*>(target)[target_offset + rest * params.target_strides[0]] =
        reinterpret_cast<const device Unit*>(
            source)[source_offset + rest * params.source_strides[0]];
  }
}
