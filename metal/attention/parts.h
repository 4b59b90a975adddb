// Merges the results of a row's parts: the splits of a context, or separate attention calls.

#pragma once

#include "shared/function_constants.h"
#include "shared/params.h"
#include "simd/softmax.h"

// A simdgroup merges a chunk of a row's dims. Its lanes form `part_groups` groups, which take
// different parts. Many parts get many groups, so that they still wait for memory only once.
METAL_FUNC int lanes_per_group() {
  return kSimdSize / part_groups;
}

METAL_FUNC int dims_per_simdgroup() {
  return merged_dims_per_simdgroup(part_groups);
}

struct Part {
  Softmax state;
  float output[kDimsPerLane]; // may hold anything while the state is empty
};

METAL_FUNC void rescale(thread Part& part, float reference) {
  const float before = part.state.reference;
  part.state = raised(part.state, reference);
  UNROLL
  for (int d = 0; d < kDimsPerLane; ++d) {
    part.output[d] *= weight_of(before, part.state);
  }
}

METAL_FUNC float sum_over_groups(float x) {
  UNROLL
  for (int mask = kSimdSize / 2; mask > 0; mask /= 2) {
    x += mask >= lanes_per_group() ? simd_shuffle_xor(x, ushort(mask)) : 0.0f;
  }
  return x;
}

METAL_FUNC float max_over_groups(float x) {
  UNROLL
  for (int mask = kSimdSize / 2; mask > 0; mask /= 2) {
    x = mask >= lanes_per_group() ? precise::max(x, simd_shuffle_xor(x, ushort(mask))) : x;
  }
  return x;
}

// A `Parts` has `count` and `load(part, first_dim)`. Returns the same in every group of lanes.
template <typename Parts>
METAL_FUNC Part merge_parts(const thread Parts& parts, int first_dim, int group) {
  Part all = {empty_softmax(), {0.0f, 0.0f, 0.0f, 0.0f}};
  for (int first = group; first < parts.count; first += part_groups * kPartsPerBatch) {
    Part batch[kPartsPerBatch];
    float highest = kNoScore;
    UNROLL
    for (int i = 0; i < kPartsPerBatch; ++i) {
      const int part = first + i * part_groups;
      batch[i] = parts.load(min(part, parts.count - 1), first_dim);
      batch[i].state.sum = part < parts.count ? batch[i].state.sum : 0.0f;
      highest = precise::max(highest, batch[i].state.reference);
    }
    rescale(all, highest);
    UNROLL
    for (int i = 0; i < kPartsPerBatch; ++i) {
      const float weight = weight_of(batch[i].state.reference, all.state);
      const bool counts = batch[i].state.sum != 0.0f;
      all.state.sum += counts ? weight * batch[i].state.sum : 0.0f;
      UNROLL
      for (int d = 0; d < kDimsPerLane; ++d) {
        all.output[d] += counts ? weight * batch[i].output[d] : 0.0f;
      }
    }
  }

  rescale(all, max_over_groups(all.state.reference));
  all.state.sum = sum_over_groups(all.state.sum);
  UNROLL
  for (int d = 0; d < kDimsPerLane; ++d) {
    all.output[d] = sum_over_groups(all.output[d]);
  }
  return all;
}

// Writes one chunk of a row of `dims`, with a sink as `normaliser` takes it. Returns its lse.
template <typename T, typename Parts>
METAL_FUNC float store_merged_chunk(
    const thread Parts& parts, float sink, int dims, int chunk, device T* out, int lane) {
  const int group = lane / lanes_per_group();
  const int first_dim = chunk * dims_per_simdgroup() + lane % lanes_per_group() * kDimsPerLane;
  const Part merged = merge_parts(parts, first_dim, group);
  const Normaliser end = normaliser(merged.state, sink);
  UNROLL
  for (int d = 0; d < kDimsPerLane; ++d) {
    if (group == 0 && first_dim + d < dims) {
      out[first_dim + d] = T(merged.output[d] * end.factor);
    }
  }
  return end.lse;
}
