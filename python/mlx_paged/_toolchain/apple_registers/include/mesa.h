// Precedes a translated kernel for Mesa. It gives the stand-in's runtime in OpenCL's functions.
//
// Types carry no address space. LLVM infers them once everything is inlined into the entry point.

#pragma once
#pragma clang system_header

#define thread
#define device
#define threadgroup
#define constant const

#include "stand_in/language.h"
#include "stand_in/runtime.h"

#undef METAL_FUNC
#define METAL_FUNC inline __attribute__((always_inline))

// OpenCL's functions are known by their mangled names, so the types must be exactly these.
#define __MSL_PURE __attribute__((const))
__MSL_PURE ulong get_global_id(uint), get_global_size(uint), get_group_id(uint),
    get_num_groups(uint);
__MSL_PURE ulong get_local_id(uint), get_local_size(uint), get_local_linear_id();
__MSL_PURE uint get_num_sub_groups(), get_sub_group_id(), get_sub_group_local_id();
__MSL_PURE float native_cos(float), native_exp(float), native_exp2(float), native_log(float);
__MSL_PURE float native_log2(float), native_sin(float), native_sqrt(float);

void barrier(uint), sub_group_barrier(uint);
uint sub_group_shuffle(uint, uint), sub_group_shuffle_xor(uint, uint);
int sub_group_all(int), sub_group_any(int);
#define __MSL_DECLARE_REDUCTIONS(T)                                            \
  T sub_group_reduce_add(T), sub_group_reduce_max(T), sub_group_reduce_min(T); \
  T sub_group_scan_exclusive_add(T), sub_group_scan_inclusive_add(T);
__MSL_DECLARE_REDUCTIONS(int)
__MSL_DECLARE_REDUCTIONS(float)

// The GPU's own instructions, where OpenCL would call long routines.
#define __builtin_cosf native_cos
#define __builtin_expf native_exp
#define __builtin_exp2f native_exp2
#define __builtin_logf native_log
#define __builtin_log2f native_log2
#define __builtin_sinf native_sin
#define __builtin_sqrtf native_sqrt
#define __builtin_tanhf(x) (1 - 2 / (native_exp(2 * (x)) + 1))

namespace __msl {

__MSL_INLINE uint builtin(Builtin which, int axis) {
  switch (which) {
    case Builtin::simdgroup_index_in_threadgroup:
      return get_sub_group_id();
    case Builtin::simdgroups_per_threadgroup:
      return get_num_sub_groups();
    case Builtin::thread_index_in_simdgroup:
      return get_sub_group_local_id();
    case Builtin::thread_index_in_threadgroup:
      return get_local_linear_id();
    case Builtin::thread_position_in_grid:
      return get_global_id(axis);
    case Builtin::thread_position_in_threadgroup:
      return get_local_id(axis);
    case Builtin::threadgroup_position_in_grid:
      return get_group_id(axis);
    case Builtin::threadgroups_per_grid:
      return get_num_groups(axis);
    case Builtin::threads_per_grid:
      return get_global_size(axis);
    case Builtin::threads_per_simdgroup:
      return 32;
    case Builtin::threads_per_threadgroup:
      return get_local_size(axis);
  }
}

template <typename T>
__MSL_INLINE T builtin_as(Builtin which) {
  if constexpr (__is_integral(T)) {
    return T(builtin(which, 0));
  } else {
    T value;
    for (int axis = 0; axis < 3 && axis < sizeof(T) / sizeof(value.x); ++axis) {
      value[axis] = builtin(which, axis);
    }
    return value;
  }
}

// OpenCL's two flags are Metal's, swapped.
__MSL_INLINE uint opencl_fences(int fences) {
  return (fences & kFenceThreadgroup ? 1 : 0) | (fences & kFenceDevice ? 2 : 0);
}

__MSL_INLINE void threadgroup_barrier(int fences, Site) {
  ::barrier(opencl_fences(fences));
}

__MSL_INLINE void simdgroup_barrier(int fences, Site) {
  sub_group_barrier(opencl_fences(fences));
}

__MSL_INLINE uint lane() {
  return get_sub_group_local_id();
}

__MSL_INLINE uint shuffle(uint bits, uint source_lane, Site) {
  return sub_group_shuffle(bits, source_lane);
}

template <typename T>
__MSL_INLINE T reduce_32_bits(Reduction reduction, T value) {
  switch (reduction) {
    case Reduction::sum:
      return sub_group_reduce_add(value);
    case Reduction::max:
      return sub_group_reduce_max(value);
    case Reduction::min:
      return sub_group_reduce_min(value);
    case Reduction::prefix_exclusive_sum:
      return sub_group_scan_exclusive_add(value);
    case Reduction::prefix_inclusive_sum:
      return sub_group_scan_inclusive_add(value);
  }
}

__MSL_INLINE float reduce(Reduction reduction, float value, Site) {
  return reduce_32_bits(reduction, value);
}

__MSL_INLINE long reduce(Reduction reduction, long value, Site) {
  return reduce_32_bits(reduction, int(value));
}

// simd_all and simd_any are votes, which cost less than a reduction.
__MSL_INLINE bool reduce_value(Reduction reduction, bool value, Site) {
  return reduction == Reduction::min ? sub_group_all(value) : sub_group_any(value);
}

// Mesa has no matrix instruction. Three operations in a chain stand in for one: both results
// depend on the whole sum, so all operands are live together, as they are for the real one.
__MSL_INLINE Pair multiply_accumulate(Pair a, Pair b, Pair c, Site) {
  const float first = __builtin_fmaf(a.x, b.x, c.x + c.y);
  return {first, __builtin_fmaf(a.y, b.y, first)};
}

template <typename T>
struct Buffer {
  T value;
  __MSL_INLINE Buffer(void* address) : value(T(address)) {}
};

// Parameters are read at the start, where Mesa moves them to uniform registers, as Apple's
// compiler does with a constant buffer.
template <typename T>
struct Buffer<const T&> {
  T value;
  __MSL_INLINE Buffer(void* address) : value(*static_cast<T*>(address)) {}
};

template <typename T>
struct Buffer<T&> {
  T& value;
  __MSL_INLINE Buffer(void* address) : value(*static_cast<T*>(address)) {}
};

} // namespace __msl

// Leaves a number in the compiled module, where spir.py finds it by its name.
#define __MSL_NOTE(name, ...) static const int __note_##name __attribute__((used)) = __VA_ARGS__;

#define __MSL_MAX_THREADS(...) __MSL_NOTE(threads, __VA_ARGS__)

#define __MSL_BUFFER(name, slot, enabled, ...)                \
  __msl::Buffer<__VA_ARGS__> __bound_##slot(__buffer_##slot); \
  __VA_ARGS__ name = __bound_##slot.value;

#define __MSL_BUILTIN(name, which, ...) \
  __VA_ARGS__ name = __msl::builtin_as<__VA_ARGS__>(__msl::Builtin::which);

// spir.py makes a variable of each call. With a variable from the start, addresses in it would be
// constant expressions, whose address space LLVM does not always infer.
extern "C" __attribute__((malloc, returns_nonnull)) char __attribute__((address_space(3))) *
    __threadgroup_variable(uint bytes);

#define __MSL_THREADGROUP(name, ...)   \
  using __##name##_type = __VA_ARGS__; \
  auto& name = *(__##name##_type*)(char*)__threadgroup_variable(sizeof(__##name##_type));

#include <metal_stdlib>
