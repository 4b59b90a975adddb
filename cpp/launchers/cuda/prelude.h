// The part of the Metal Shading Language that the kernels use, for NVRTC.

#define __METAL__ 1
#define device
#define thread
#define threadgroup
#define constant
#define METAL_FUNC __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#ifndef MSL_LAUNCH_BOUNDS
#define MSL_LAUNCH_BOUNDS(threads) __launch_bounds__(threads)
#endif

// Points an argument at its own bits, where the launcher has put the data in the pointer's place.
#ifndef SLOTS_BY_VALUE
#define SLOTS_BY_VALUE 0
#endif
#define MSL_BIND(name, slot)                                \
  alignas(8) char name##_bits[8];                           \
  if constexpr (SLOTS_BY_VALUE >> slot & 1) {               \
    const void* name##_word = name;                         \
    memcpy(name##_bits, &name##_word, 8);                   \
    name = reinterpret_cast<decltype(&*name)>(name##_bits); \
  }

// A kernel's only threadgroup variable. Past 48 KiB CUDA takes none of a fixed size, so then the
// launcher provides the memory.
#ifdef THREADGROUP_BYTES
#define MSL_SOLE_THREADGROUP(name, ...)                    \
  static_assert(sizeof(__VA_ARGS__) <= THREADGROUP_BYTES); \
  extern __shared__ uint4 msl_threadgroup_memory[];        \
  __VA_ARGS__& name = *reinterpret_cast<__VA_ARGS__*>(msl_threadgroup_memory);
#else
#define MSL_SOLE_THREADGROUP(name, ...) __shared__ __VA_ARGS__ name;
#endif

// The launcher asks NVRTC for the instantiation by name.
#define instantiate_kernel(...)

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define FLT_MAX 3.402823466e+38f
#define M_LOG2E_F 1.44269504088896340736f
#define M_LN2_F 0.693147180559945309417f

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned int uint32_t;
typedef long int64_t;

struct half {
  ushort bits;

  half() = default;
  half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct bfloat {
  ushort bits;

  bfloat() = default;
  explicit bfloat(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  operator float() const { return __uint_as_float(uint(bits) << 16); }
};

template <typename To, typename From>
METAL_FUNC To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

namespace msl {

// Lanes are renumbered so that Apple's layout of an 8 x 8 matrix is the tensor cores' own.
METAL_FUNC uint hardware_lane(uint lane) {
  return (lane & 17) | ((lane & 6) << 1) | ((lane & 8) >> 2);
}

METAL_FUNC uint thread_index_in_simdgroup() {
  return (threadIdx.x & 17) | ((threadIdx.x & 12) >> 1) | ((threadIdx.x & 2) << 2);
}

// Threadgroups are one-dimensional. The shuffle tells the compiler that a warp agrees.
METAL_FUNC uint simdgroup_index_in_threadgroup() {
  return __shfl_sync(~0u, threadIdx.x / 32, 0);
}

METAL_FUNC uint thread_index_in_threadgroup() {
  return (threadIdx.x & ~31u) | thread_index_in_simdgroup();
}

METAL_FUNC uint3 thread_position_in_threadgroup() {
  return {thread_index_in_threadgroup(), 0, 0};
}

METAL_FUNC uint3 threadgroup_position_in_grid() {
  return blockIdx;
}

METAL_FUNC uint3 threadgroups_per_grid() {
  return gridDim;
}

template <typename T, typename Value>
METAL_FUNC T builtin(Value value) {
  return T(value);
}

} // namespace msl

namespace metal {

template <typename T, int N>
struct vec;

template <typename T>
struct alignas(2 * sizeof(T)) vec<T, 2> {
  T x, y;

  vec() = default;
  constexpr vec(T both) : x(both), y(both) {}
  constexpr vec(T x, T y) : x(x), y(y) {}
  T& operator[](int i) { return i == 0 ? x : y; }
  T operator[](int i) const { return i == 0 ? x : y; }
};

METAL_FUNC vec<float, 2> operator+(vec<float, 2> a, vec<float, 2> b) {
  return {a.x + b.x, a.y + b.y};
}

METAL_FUNC vec<float, 2> operator*(vec<float, 2> a, vec<float, 2> b) {
  return {a.x * b.x, a.y * b.y};
}

#define half2 metal::vec<half, 2>

#define HALF2_OPERATOR(symbol, instruction)                                                        \
  METAL_FUNC half2 operator symbol(half2 a, half2 b) {                                             \
    uint result;                                                                                   \
    asm(instruction " %0, %1, %2;" : "=r"(result) : "r"(as_type<uint>(a)), "r"(as_type<uint>(b))); \
    return as_type<half2>(result);                                                                 \
  }
HALF2_OPERATOR(-, "sub.f16x2")
HALF2_OPERATOR(*, "mul.f16x2")

namespace precise {
METAL_FUNC float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
METAL_FUNC float max(float a, float b) {
  return fmaxf(a, b);
}
METAL_FUNC float min(float a, float b) {
  return fminf(a, b);
}
METAL_FUNC float cos(float x) {
  return cosf(x);
}
METAL_FUNC float sin(float x) {
  return sinf(x);
}
METAL_FUNC float log(float x) {
  return logf(x);
}
METAL_FUNC float tanh(float x) {
  return tanhf(x);
}
} // namespace precise

METAL_FUNC uint ctz(uint x) {
  return __ffs(x) - 1;
}

enum class mem_flags { mem_none, mem_device, mem_threadgroup };

METAL_FUNC mem_flags operator|(mem_flags a, mem_flags b) {
  return mem_flags(int(a) | int(b));
}

METAL_FUNC void threadgroup_barrier(mem_flags) {
  __syncthreads();
}

METAL_FUNC void simdgroup_barrier(mem_flags flags) {
  if (flags != mem_flags::mem_none) {
    __syncwarp();
  }
}

METAL_FUNC bool simd_any(bool x) {
  return __any_sync(~0u, x);
}

METAL_FUNC float simd_shuffle(float x, ushort lane) {
  return __shfl_sync(~0u, x, msl::hardware_lane(lane));
}

METAL_FUNC vec<float, 2> simd_shuffle(vec<float, 2> x, ushort lane) {
  return {simd_shuffle(x.x, lane), simd_shuffle(x.y, lane)};
}

template <typename T>
METAL_FUNC T simd_shuffle_xor(T x, ushort mask) {
  return __shfl_xor_sync(~0u, x, msl::hardware_lane(mask));
}

template <typename T>
METAL_FUNC T simd_max(T x) {
  UNROLL
  for (ushort mask = 16; mask > 0; mask /= 2) {
    x = max(x, simd_shuffle_xor(x, mask));
  }
  return x;
}

METAL_FUNC float simd_sum(float x) {
  UNROLL
  for (ushort mask = 16; mask > 0; mask /= 2) {
    x += simd_shuffle_xor(x, mask);
  }
  return x;
}

METAL_FUNC int simd_sum(int x) {
  return __reduce_add_sync(~0u, x);
}

template <typename T>
METAL_FUNC T simd_prefix_exclusive_sum(T x) {
  T before = 0;
  UNROLL
  for (ushort mask = 1; mask < 32; mask *= 2) {
    const T other = simd_shuffle_xor(x, mask);
    before += msl::thread_index_in_simdgroup() & mask ? other : 0;
    x += other;
  }
  return before;
}

} // namespace metal

// CUDA's own float2 has neither constructors nor operators.
#define float2 metal::vec<float, 2>
