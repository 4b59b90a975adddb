// The kernels in simd/ are compiled once for each instruction set, each time in its own namespace.
//
// The linker keeps one copy of an inline function that several sources use, so none of those may be
// compiled for more than the baseline. Hence no source gets -m flags. This header includes all that
// simd/ takes from elsewhere, and only then does a source raise its target.

#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <numbers>
#include <optional>
#include <type_traits>
#include <utility>

#include "cpu/addressing.h"
#include "cpu/kernels.h"
#include "cpu/layouts.h"
#include "cpu/plan.h"
#include "cpu/selection.h"
#include "cpu/thread_pool.h"
#include "metal/shared/hadamard.h"
#include "metal/shared/quantise.h"
#include "metal/shared/slots.h"

#if !defined(__x86_64__) && !defined(__aarch64__)
#error "The CPU kernels need an x86-64 or an arm64 processor."
#endif

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
  PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

namespace mlx_paged::cpu {

struct Isa {
  const char* name;
  decltype(cpu::attend)* attend;
  decltype(cpu::sum_masses)* sum_masses;
  decltype(cpu::score_index)* score_index;
  decltype(cpu::merge_states)* merge_states;
  decltype(cpu::store_tokens)* store_tokens;
  decltype(cpu::gather_tokens)* gather_tokens;
  decltype(cpu::write_int8_cache)* write_int8_cache;
};

extern const Isa kNeon, kAvx512, kAvx2, kBaseline;

const Isa& active_isa();

} // namespace mlx_paged::cpu
