// What a simulated kernel calls. cpp/launchers/simulator defines these functions, and the dynamic
// linker binds them when it loads the kernel.

#pragma once

// Identifies a call in the source, for telling whether threads wait at the same one.
#define __MSL_CALL_SITE \
  __msl::Site site = __msl::Site(__builtin_LINE() << 8 | (__builtin_COLUMN() & 255))

#pragma GCC visibility push(default)

namespace __msl {

enum class Site : unsigned {};

enum class Builtin {
  simdgroup_index_in_threadgroup,
  simdgroups_per_threadgroup,
  thread_index_in_simdgroup,
  thread_index_in_threadgroup,
  thread_position_in_grid,
  thread_position_in_threadgroup,
  threadgroup_position_in_grid,
  threadgroups_per_grid,
  threads_per_grid,
  threads_per_simdgroup,
  threads_per_threadgroup,
};

enum class Reduction { sum, max, min, prefix_exclusive_sum, prefix_inclusive_sum };

// The bits of metal::mem_flags.
enum Fence { kFenceDevice = 1, kFenceThreadgroup = 2 };

// The two elements of an 8 x 8 matrix that a lane holds.
struct Pair {
  float x, y;
};

// A compiled kernel holds one of these for each function constant that its code refers to.
struct FunctionConstant {
  const char* name;
  int index;
  bool is_bool;
  bool bool_value;
  int int_value;
};

// Exported by every compiled kernel as `__msl_module`.
struct Module {
  FunctionConstant* constants_begin;
  FunctionConstant* constants_end;
  const char* image_begin;
  const char* image_end;
};

unsigned builtin(Builtin builtin, int axis);
void require_max_threads(unsigned threads);

// `size` is that of the value for a reference parameter, and 0 for a pointer.
void* buffer(const char* name, int slot, bool enabled, unsigned long size);

// All threads get the same memory for the same `id`.
void* threadgroup_variable(const char* name, int id, unsigned long size, unsigned long alignment);

void threadgroup_barrier(int fences, Site site);
void simdgroup_barrier(int fences, Site site);

unsigned lane();
unsigned shuffle(unsigned bits, unsigned source_lane, Site site);
float reduce(Reduction reduction, float value, Site site);
long reduce(Reduction reduction, long value, Site site);
Pair multiply_accumulate(Pair a, Pair b, Pair c, Site site);

} // namespace __msl

#pragma GCC visibility pop
