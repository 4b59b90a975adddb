// What the matrix products share: sums that stay in registers, and blocks that fit there.

#pragma once

#include "cpu/simd/operands.h"

namespace mlx_paged::cpu::ISA {

// Keeps the compiler from splitting an address into terms, each of which would take a register.
template <class T>
INLINE inline T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// sums[m][n] += left(m) * right(n). `right` gives vectors, and `left` vectors or numbers.
template <int M, int N, class Left, class Right>
INLINE inline void add_products(Left left, Right right, Floats (&sums)[M][N]) {
  UNROLL
  for (int m = 0; m < M; ++m) {
    const auto factor = left(m);
    UNROLL
    for (int n = 0; n < N; ++n) {
      multiply_add(factor, right(n), sums[m][n]);
    }
  }
}

// outputs[m] = outputs[m] * rescale[m] + sums[m], for rows that are `stride` floats apart.
// A tile is summed from zero, which keeps rounding errors small.
template <int M, int N>
INLINE inline void update_outputs(
    const Floats (&sums)[M][N], const float* rescale, float* outputs, int64_t stride) {
  UNROLL
  for (int m = 0; m < M; ++m) {
    const float factor = rescale[m];
    UNROLL
    for (int n = 0; n < N; ++n) {
      float* output = outputs + m * stride + n * kLanes;
      store(output, load(output) * factor + sums[m][n]);
    }
  }
}

// Covers [first, end) with blocks of Size, then of half that, down to Least. Calls
// visit(size, first), with the size as a type.
template <int Size, int Least = 1, bool Repeats = true, class Visit>
INLINE inline void for_each_block(int64_t first, int64_t end, Visit visit) {
  while (first + Size <= end) {
    visit(std::integral_constant<int, Size>(), first);
    first += Size;
    if constexpr (!Repeats) {
      break;
    }
  }
  if constexpr (Size > Least) {
    for_each_block<(Size + 1) / 2, Least, false>(first, end, visit);
  }
}

} // namespace mlx_paged::cpu::ISA
