// metal/simd/tile.h on NVIDIA's tensor cores, which want the right operand transposed.

#pragma once

#include "simd/lanes.h"

#define UNROLL_DECODING UNROLL

// A row that one warp alone reads bypasses L1, where it would only push out the block table. Loads
// take half a line of each row, so the first asks for all of it; asking for more is a tenth slower.
// Nothing is prefetched: enough warps wait at once to fill the memory's queues, and any prefetch
// into L2 makes a long decode 5% to 50% slower on an H200.
#ifdef READS_ONCE
#define ROW_LOAD "ld.global.nc.L1::no_allocate.L2::128B.v4.u32"
#else
#define ROW_LOAD "ld.global.nc.L2::256B.v4.u32"
#endif

METAL_FUNC uint4 load_from_row(const uint4* source) {
  uint4 words;
  asm(ROW_LOAD " {%0, %1, %2, %3}, [%4];"
      : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
      : "l"(source));
  return words;
}

// Hides how the address was computed. Otherwise the compiler may regroup its terms, and add them up
// again for each load.
template <typename T>
METAL_FUNC const T* as_base(const T* address) {
  asm("" : "+l"(address));
  return address;
}

METAL_FUNC uint pair_of_halves(Element first, Element second) {
  return __byte_perm(first.word, second.word, 0x5410 + first.byte * 0x11 + second.byte * 0x1100);
}

// Both elements, and the two that share their halves of a word: the next pair reuses the result.
METAL_FUNC uint interleave(Element first, Element second) {
  return __byte_perm(
      first.word, second.word, 0x5140 + (first.byte & 2) * 0x0101 + (second.byte & 2) * 0x1010);
}

METAL_FUNC uint pair_of_bytes(Element first, Element second, uint flip, uint upper) {
  const uint bytes = interleave(first, second) ^ (flip * 0x01010101);
  return __byte_perm(bytes, upper, 0x4140 + first.byte % 2 * 0x0002 + second.byte % 2 * 0x0200);
}

METAL_FUNC uint spread_bytes(Element first, Element second) {
  return __byte_perm(first.word, second.word, first.byte + (4 + second.byte) * 0x100);
}

// With two constants, the compiler would take two instructions.
METAL_FUNC uint masked_or(uint word, uint mask, uint others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(others));
  return word;
}

#if __CUDA_ARCH__ >= 890
#define HAS_FP8_CONVERSION
METAL_FUNC half2 decode_fp8(Element first, Element second) {
  const uint bytes = interleave(first, second);
  const uint pair =
      first.byte % 2 == second.byte % 2
          ? bytes >> (first.byte % 2 * 16)
          : __byte_perm(bytes, 0, 0x10 + first.byte % 2 * 0x02 + second.byte % 2 * 0x20);
  uint result;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(ushort(pair)));
  return as_type<half2>(result);
}
#endif

#define HAS_BFLOAT_CONVERSION
// Only bfloat reaches this, but it must compile for every T.
template <typename T>
METAL_FUNC vec<T, 2> sum_of_bfloats(uint first, uint second) {
  vec<T, 2> result;
  if constexpr (sizeof(T) == 2) {
    uint sum;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(first), "r"(0x3f803f80), "r"(second));
    result = as_type<vec<T, 2>>(sum);
  }
  return result;
}

// A bfloat of 128 has room for a byte's seven low bits. Its top bit chooses what to subtract.
template <typename T>
METAL_FUNC vec<T, 2> decode_integers_as(Element first, Element second, bool is_signed) {
  const uint bytes = spread_bytes(first, second);
  uint offset;
  asm("lop3.b32 %0, %1, 0x00800080, %2, 0x6a;"
      : "=r"(offset)
      : "r"(bytes), "r"(is_signed ? 0xc300c300 : 0xc380c380));
  return sum_of_bfloats<T>(masked_or(bytes, 0x007f007f, 0x43004300), offset);
}

// As `levels_at_bit_1` in formats.h, under the exponent of 64.
template <typename T>
METAL_FUNC vec<T, 2> levels_at_bit_1_as(uint codes) {
  return sum_of_bfloats<T>(masked_or(codes, 0x001e001e, 0x42804280), 0xc28fc28f);
}

template <typename T>
constexpr bool kIsHalf = false;
template <>
constexpr bool kIsHalf<half> = true;

template <typename T>
METAL_FUNC vec<T, 2> rounded(float2 pair) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return pair;
  } else {
    uint bits;
    if constexpr (kIsHalf<T>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(pair.y), "f"(pair.x));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(pair.y), "f"(pair.x));
    }
    return as_type<vec<T, 2>>(bits);
  }
}

METAL_FUNC int copy_order(int) {
  return threadIdx.x % 32;
}

METAL_FUNC uint shared_address(const void* pointer) {
  return uint(__cvta_generic_to_shared(pointer));
}

METAL_FUNC void start_copy(uint4* target, const uint4* source) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(target)),
               "l"(source)
               : "memory");
}

METAL_FUNC void start_copy(uint2* target, const uint2* source) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8;" ::"r"(shared_address(target)),
               "l"(source)
               : "memory");
}

METAL_FUNC void start_copy(float* target, const float* source) {
  // An array of one or two scales may have travelled by value, and is then in no global memory.
  if constexpr (SLOTS_BY_VALUE != 0) {
    if (!__isGlobal(source)) {
      *target = *source;
      return;
    }
  }
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source)
               : "memory");
}

METAL_FUNC void close_copy_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING>
METAL_FUNC void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

#define LOAD_MATRICES(modifier, words, address)                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])               \
               : "r"(address)                                                                 \
               : "memory")

template <typename T, bool TRANSPOSED>
METAL_FUNC RightOperands<T> load_right_operands(const T* first, int corner, int pitch, Lane lane) {
  RightOperands<T> operands;
  if constexpr (sizeof(T) == sizeof(float)) {
    const int down = TRANSPOSED ? 1 : pitch;
    const int across = TRANSPOSED ? pitch : 1;
    UNROLL
    for (int n = 0; n < 4; ++n) {
      const T* own =
          first + corner + (n % 2 * 8 + 2 * lane.pair) * down + (n / 2 * 8 + lane.row) * across;
      operands.at[n % 2][n / 2] = vec<T, 2>(own[0], own[down]);
    }
  } else {
    // Each run of eight hardware lanes names the rows of one matrix.
    const int i = threadIdx.x & 8;
    const int j = (threadIdx.x & 16) / 2;
    const int row = threadIdx.x % 8 + (TRANSPOSED ? j : i);
    uint address = shared_address(first) + (row * pitch + (TRANSPOSED ? i : j)) * sizeof(T);
    // Hides how the address was computed, so that each corner becomes a constant in its
    // instruction.
    asm("" : "+r"(address));
    address += corner * sizeof(T);
    uint words[4];
    if constexpr (TRANSPOSED) {
      LOAD_MATRICES("", words, address);
    } else {
      LOAD_MATRICES(".trans", words, address);
    }
    UNROLL
    for (int n = 0; n < 4; ++n) {
      operands.at[n % 2][n / 2] = as_type<vec<T, 2>>(words[n]);
    }
  }
  return operands;
}

METAL_FUNC uint transpose_halves(uint pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

template <typename T>
METAL_FUNC vec<T, 2> as_right_operand(vec<T, 2> matrix) {
  return as_type<vec<T, 2>>(transpose_halves(as_type<uint>(matrix)));
}

template <>
METAL_FUNC float2 as_right_operand<float>(float2 matrix) {
  constexpr uint kLowHalves = 0x5410;
  constexpr uint kHighHalves = 0x7632;
  const uint x = as_type<uint>(matrix.x);
  const uint y = as_type<uint>(matrix.y);
  const uint low = transpose_halves(__byte_perm(x, y, kLowHalves));
  const uint high = transpose_halves(__byte_perm(x, y, kHighHalves));
  return float2(
      as_type<float>(__byte_perm(low, high, kLowHalves)),
      as_type<float>(__byte_perm(low, high, kHighHalves)));
}

template <typename T>
METAL_FUNC vec<T, 2> transposed_right_operand(vec<T, 2> matrix, Lane) {
  return matrix;
}

#define MMA(shape_and_types, sum0, sum1, a0, a1, a2, a3, b0, b1)                         \
  asm volatile("mma.sync.aligned." shape_and_types                                       \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
               : "+f"(sum0.x), "+f"(sum0.y), "+f"(sum1.x), "+f"(sum1.y)                  \
               : "r"(as_type<uint>(a0)), "r"(as_type<uint>(a1)), "r"(as_type<uint>(a2)), \
                 "r"(as_type<uint>(a3)), "r"(as_type<uint>(b0)), "r"(as_type<uint>(b1)))

METAL_FUNC float2 leading_tf32(float2 pair) {
  constexpr uint kTf32Bits = 0xffffe000;
  return float2(
      as_type<float>(as_type<uint>(pair.x) & kTf32Bits),
      as_type<float>(as_type<uint>(pair.y) & kTf32Bits));
}

METAL_FUNC float2 trailing_tf32(float2 pair) {
  return pair + leading_tf32(pair) * float2(-1.0f);
}

METAL_FUNC void multiply_add_tf32(
    float2& sum0, float2& sum1, float2 left0, float2 left1, float2 right) {
  MMA("m16n8k8.row.col.f32.tf32.tf32.f32", sum0, sum1, left0.x, left1.x, left0.y, left1.y, right.x,
      right.y);
}

METAL_FUNC float2 saturated(float2 pair) {
  return float2(fminf(fmaxf(pair.x, -FLT_MAX), FLT_MAX), fminf(fmaxf(pair.y, -FLT_MAX), FLT_MAX));
}

// Three products of 11-bit halves come within 2^-20 of the float32 one. Only the leading one may
// meet an infinity: the others would turn it into NaN.
METAL_FUNC void multiply_add_float(
    float2& sum0, float2& sum1, float2 left0, float2 left1, float2 right) {
  const float2 a0 = saturated(left0);
  const float2 a1 = saturated(left1);
  const float2 b = saturated(right);
  multiply_add_tf32(sum0, sum1, trailing_tf32(a0), trailing_tf32(a1), leading_tf32(b));
  multiply_add_tf32(sum0, sum1, leading_tf32(a0), leading_tf32(a1), trailing_tf32(b));
  multiply_add_tf32(sum0, sum1, leading_tf32(left0), leading_tf32(left1), leading_tf32(right));
}

template <typename T>
METAL_FUNC void multiply_add(
    float2& sum0,
    float2& sum1,
    vec<T, 2> left00,
    vec<T, 2> left01,
    vec<T, 2> left10,
    vec<T, 2> left11,
    vec<T, 2> right0,
    vec<T, 2> right1) {
  if constexpr (sizeof(T) == sizeof(float)) {
    // Tensor cores truncate as they add, which would bias a long running sum.
    float2 product0 = 0.0f;
    float2 product1 = 0.0f;
    multiply_add_float(product0, product1, left00, left10, right0);
    multiply_add_float(product0, product1, left01, left11, right1);
    sum0 = sum0 + product0;
    sum1 = sum1 + product1;
  } else if constexpr (kIsHalf<T>) {
    MMA("m16n8k16.row.col.f32.f16.f16.f32", sum0, sum1, left00, left10, left01, left11, right0,
        right1);
  } else {
    MMA("m16n8k16.row.col.f32.bf16.bf16.f32", sum0, sum1, left00, left10, left01, left11, right0,
        right1);
  }
}
