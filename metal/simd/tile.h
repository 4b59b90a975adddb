// Products of 8 x 8 matrices that are spread over a simdgroup, two elements to a lane (lanes.h).
// This is the only kernel header that differs between GPUs.

#pragma once

#include "simd/lanes.h"

// Unrolled, the loop that decodes a staged row would spill.
#define UNROLL_DECODING NO_UNROLL

// Sixteen bytes of a row that nothing writes until their last use, and whose rest is read soon.
METAL_FUNC uint4 load_from_row(const device uint4* source) {
  return *source;
}

// An address that several such loads start from, at constant distances.
template <typename T>
METAL_FUNC const device T* as_base(const device T* address) {
  return address;
}

METAL_FUNC uint pair_of_halves(Element first, Element second) {
  return bits_of(first, 0xffffu) | (bits_of(second, 0xffffu) << 16);
}

// Two 16-bit numbers: each has the upper byte `upper`, and its element xor `flip` as the lower.
METAL_FUNC uint pair_of_bytes(Element first, Element second, uint flip, uint upper) {
  return (bits_of(first, 0xffu) | (bits_of(second, 0xffu) << 16)) ^
         ((flip | (upper << 8)) * 0x10001u);
}

// The elements are bytes 0 and 2 of the result, whose others may be anything.
METAL_FUNC uint spread_bytes(Element first, Element second) {
  return pair_of_halves(first, second);
}

METAL_FUNC uint masked_or(uint word, uint mask, uint others) {
  return (word & mask) | others;
}

template <typename T>
METAL_FUNC vec<T, 2> rounded(float2 pair) {
  return vec<T, 2>(T(pair.x), T(pair.y));
}

// A lane's place in the order in which neighbours should copy neighbouring bytes.
METAL_FUNC int copy_order(int lane_index) {
  return lane_index;
}

// Copies sixteen, eight or four bytes into threadgroup memory. Other GPUs do it in the background,
// so the thread must close a group of copies and wait for it before it uses them.
template <typename Word>
METAL_FUNC void start_copy(threadgroup Word* target, const device Word* source) {
  *target = *source;
}

METAL_FUNC void close_copy_group() {}

// Until at most the latest PENDING groups are unfinished.
template <int PENDING>
METAL_FUNC void wait_for_copies() {}

// Loads the 16 x 16 matrix at `first + corner`, or its transpose, from rows that lie `pitch` apart.
// Only `first` may vary at run time.
template <typename T, bool TRANSPOSED>
METAL_FUNC RightOperands<T> load_right_operands(
    const threadgroup T* first, int corner, int pitch, Lane) {
  RightOperands<T> operands;
  UNROLL
  for (int i = 0; i < 2; ++i) {
    UNROLL
    for (int j = 0; j < 2; ++j) {
      const int offset = kTileSize * (TRANSPOSED ? j * pitch + i : i * pitch + j);
      simdgroup_matrix<T, 8, 8> matrix;
      simdgroup_load(matrix, first + (corner + offset), ulong(pitch), ulong2(0, 0), TRANSPOSED);
      operands.at[i][j] = reinterpret_cast<thread vec<T, 2>&>(matrix.thread_elements());
    }
  }
  return operands;
}

// Readies a matrix to be the right operand of products. Apple GPUs take it as it is.
template <typename T>
METAL_FUNC vec<T, 2> as_right_operand(vec<T, 2> matrix) {
  return matrix;
}

template <typename T>
METAL_FUNC vec<T, 2> transposed_right_operand(vec<T, 2> matrix, Lane lane) {
  const float2 result = transposed(float2(float(matrix.x), float(matrix.y)), lane);
  return vec<T, 2>(T(result.x), T(result.y));
}

template <typename T>
METAL_FUNC float2 multiply_add_8x8(vec<T, 2> left, vec<T, 2> right, float2 sum) {
  simdgroup_matrix<T, 8, 8> a;
  simdgroup_matrix<T, 8, 8> b;
  simdgroup_matrix<float, 8, 8> c;
  simdgroup_matrix<float, 8, 8> d;
  reinterpret_cast<thread vec<T, 2>&>(a.thread_elements()) = left;
  reinterpret_cast<thread vec<T, 2>&>(b.thread_elements()) = right;
  reinterpret_cast<thread float2&>(c.thread_elements()) = sum;
  simdgroup_multiply_accumulate(d, a, b, c);
  return reinterpret_cast<thread float2&>(d.thread_elements());
}

// [sum0]    [left00 left01] [right0]
// [sum1] += [left10 left11] [right1]
template <typename T>
METAL_FUNC void multiply_add(
    thread float2& sum0,
    thread float2& sum1,
    vec<T, 2> left00,
    vec<T, 2> left01,
    vec<T, 2> left10,
    vec<T, 2> left11,
    vec<T, 2> right0,
    vec<T, 2> right1) {
  sum0 = multiply_add_8x8<T>(left00, right0, sum0);
  sum1 = multiply_add_8x8<T>(left10, right0, sum1);
  sum0 = multiply_add_8x8<T>(left01, right1, sum0);
  sum1 = multiply_add_8x8<T>(left11, right1, sum1);
}
