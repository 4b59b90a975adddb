// Everything that a compiled kernel calls: the stand-in's runtime.h, and the hooks that clang's
// sanitizers insert. No sanitizer library is involved. All of it runs on a kernel thread's fiber.

#include <bit>
#include <cmath>
#include <cstring>

#include "launchers/simulator/dispatch.h"
#include "launchers/simulator/simd.h"
#include "launchers/simulator/text.h"

#define CALLER __builtin_return_address(0)

namespace mlx_paged::simulator {
namespace {

Dispatch& dispatch() {
  return Dispatch::running();
}

// Turns a Violation into a fault, since no exception may unwind into the kernel.
template <typename Function>
auto guarded(const void* caller, Function function) {
  std::string message;
  try {
    return function(dispatch().memory());
  } catch (const std::exception& error) {
    message = error.what();
  }
  // Outside the handler, which must end on the stack that it began on.
  dispatch().fail(std::move(message), caller);
}

template <typename Operation>
auto collective(typename Operation::Operand operand, msl::Site site, const void* caller) {
  // One simdgroup runs at a time, and takes its results before another can start.
  static typename Operation::Operand operands[kSimdSize];
  static typename Operation::Result results[kSimdSize];
  const unsigned lane = unsigned(dispatch().thread()) % kSimdSize;
  operands[lane] = operand;
  dispatch().wait({
      .kind = Wait::Kind::simd_operation,
      .site = site,
      .compute = [](int lanes) { Operation::run({operands, size_t(lanes)}, results); },
      .caller = caller,
  });
  return results[lane];
}

[[gnu::noinline]] void check_shared(
    const void* address, size_t size, bool is_write, const void* caller) {
  guarded(caller, [&](Memory& memory) {
    memory.check(uintptr_t(address), size, is_write, dispatch().thread());
  });
}

inline void check(const void* address, size_t size, bool is_write, const void* caller) {
  if (!Stacks::is_own(address) && size > 0) {
    check_shared(address, size, is_write, caller);
  }
}

} // namespace
} // namespace mlx_paged::simulator

using namespace mlx_paged::simulator;

unsigned __msl::builtin(Builtin builtin, int axis) {
  return dispatch().builtin(builtin, axis);
}

void __msl::require_max_threads(unsigned threads) {
  if (unsigned(dispatch().threads()) > threads) {
    dispatch().fail(
        text(
            "is one of ", dispatch().threads(), ", but max_total_threads_per_threadgroup is ",
            threads),
        CALLER);
  }
}

void* __msl::buffer(const char* name, int slot, bool enabled, unsigned long size) {
  return guarded(
      CALLER, [&](Memory& memory) { return memory.argument(name, slot, enabled, size); });
}

void* __msl::threadgroup_variable(
    const char* name, int id, unsigned long size, unsigned long alignment) {
  return guarded(CALLER, [&](Memory& memory) {
    return memory.threadgroup_variable(name, id, size, alignment);
  });
}

void __msl::threadgroup_barrier(int fences, Site site) {
  dispatch().wait({Wait::Kind::threadgroup_barrier, site, fences, nullptr, CALLER});
}

void __msl::simdgroup_barrier(int fences, Site site) {
  dispatch().wait({Wait::Kind::simd_operation, site, fences, nullptr, CALLER});
}

unsigned __msl::lane() {
  return dispatch().thread() % kSimdSize;
}

unsigned __msl::shuffle(unsigned bits, unsigned source_lane, Site site) {
  return collective<simd::Shuffle>({bits, source_lane}, site, CALLER);
}

float __msl::reduce(Reduction reduction, float value, Site site) {
  return collective<simd::Reduce<float>>({reduction, value}, site, CALLER);
}

long __msl::reduce(Reduction reduction, long value, Site site) {
  return collective<simd::Reduce<long>>({reduction, value}, site, CALLER);
}

__msl::Pair __msl::multiply_accumulate(Pair a, Pair b, Pair c, Site site) {
  return collective<simd::MultiplyAccumulate>({a, b, c}, site, CALLER);
}

#pragma GCC visibility push(default)
extern "C" {

// Clang rounds to bfloat with this, and the C runtime may lack it. The caller takes the low half of
// the result's register.
float __truncsfbf2(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = std::isnan(value) ? bits | 1 << 22 : bits + 0x7fff + (bits >> 16 & 1);
  return std::bit_cast<float>(rounded >> 16);
}

void __tsan_init() {}

#define ACCESS_HOOKS(prefix, size)               \
  void prefix##read##size(const void* address) { \
    check(address, size, false, CALLER);         \
  }                                              \
  void prefix##write##size(void* address) {      \
    check(address, size, true, CALLER);          \
  }

ACCESS_HOOKS(__tsan_, 1)
ACCESS_HOOKS(__tsan_, 2)
ACCESS_HOOKS(__tsan_, 4)
ACCESS_HOOKS(__tsan_, 8)
ACCESS_HOOKS(__tsan_, 16)
ACCESS_HOOKS(__tsan_unaligned_, 2)
ACCESS_HOOKS(__tsan_unaligned_, 4)
ACCESS_HOOKS(__tsan_unaligned_, 8)
ACCESS_HOOKS(__tsan_unaligned_, 16)

void* __tsan_memmove(void* target, const void* source, size_t size) {
  check(source, size, false, CALLER);
  check(target, size, true, CALLER);
  return std::memmove(target, source, size);
}

[[gnu::alias("__tsan_memmove")]] void* __tsan_memcpy(void*, const void*, size_t);

void* __tsan_memset(void* target, int value, size_t size) {
  check(target, size, true, CALLER);
  return std::memset(target, value, size);
}

// Clang's record of a failed alignment check.
struct TypeMismatch {
  const char* file;
  uint32_t line, column;
  const void* type;
  uint8_t log2_alignment;
};

void __ubsan_handle_type_mismatch_v1_abort(const TypeMismatch* check, uintptr_t address) {
  const std::string place = dispatch().memory().describe(address);
  dispatch().fail(
      text("makes a misaligned access at ", place, ", needing ", 1 << check->log2_alignment),
      CALLER);
}

#define UNDEFINED_BEHAVIOUR_HOOK(name, message) \
  void __ubsan_handle_##name() {                \
    dispatch().fail(message, CALLER);           \
  }

UNDEFINED_BEHAVIOUR_HOOK(add_overflow_abort, "overflows a signed integer in an addition")
UNDEFINED_BEHAVIOUR_HOOK(sub_overflow_abort, "overflows a signed integer in a subtraction")
UNDEFINED_BEHAVIOUR_HOOK(mul_overflow_abort, "overflows a signed integer in a multiplication")
UNDEFINED_BEHAVIOUR_HOOK(negate_overflow_abort, "overflows a signed integer in a negation")
UNDEFINED_BEHAVIOUR_HOOK(divrem_overflow_abort, "divides an integer by zero, or overflows it")
UNDEFINED_BEHAVIOUR_HOOK(shift_out_of_bounds_abort, "shifts by more bits than the type has")
UNDEFINED_BEHAVIOUR_HOOK(out_of_bounds_abort, "indexes an array out of bounds")
UNDEFINED_BEHAVIOUR_HOOK(missing_return, "leaves a function without returning a value")
}
#pragma GCC visibility pop
