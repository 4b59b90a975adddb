// Which rows of q are each sequence's.

#pragma once

#include "shared/function_constants.h"
#include "shared/params.h"

struct QueryOffsets {
  const device int* cu_seqlens_q;

  METAL_FUNC int first_query(const constant BatchParams& batch, int s) const thread {
    return use_cu_seqlens ? cu_seqlens_q[int64_t(s) * batch.offsets_stride] : s;
  }

  // The offsets rise from 0 to the number of queries only if this holds for every sequence.
  METAL_FUNC bool are_valid(const constant BatchParams& batch, int s) const thread {
    const int begin = first_query(batch, s);
    const int end = first_query(batch, s + 1);
    return (s == 0 ? begin == 0 : begin >= 0) && begin <= end &&
           (s == batch.num_sequences - 1 ? end == batch.num_queries : end <= batch.num_queries);
  }

  // All lanes of a simdgroup call this.
  METAL_FUNC bool are_all_valid(const constant BatchParams& batch, int lane) const thread {
    bool valid = true;
    NO_UNROLL
    for (int s = lane; use_cu_seqlens && s < batch.num_sequences; s += kSimdSize) {
      valid = are_valid(batch, s) && valid;
    }
    return !simd_any(!valid);
  }

  // The sequence that has row `token` of q, if the offsets are valid. All lanes call this.
  METAL_FUNC int sequence_of(const constant BatchParams& batch, int token, int lane) const thread {
    int ended = 0;
    NO_UNROLL
    for (int s = lane; s < batch.num_sequences; s += kSimdSize) {
      ended += first_query(batch, s + 1) <= token ? 1 : 0;
    }
    return simd_sum(ended);
  }

  METAL_FUNC int num_queries(const constant BatchParams& batch, int s) const thread {
    return first_query(batch, s + 1) - first_query(batch, s);
  }
};
