// Prefetching. The processor cannot guess where the next block lies, and stalls if asked for all of
// it at once. So the products request the next tile at the pace at which they use this one.

#pragma once

#include "cpu/simd/vector.h"

namespace mlx_paged::cpu::ISA {

constexpr int kLineBytes = 64;

enum CacheLevel { kFirstLevel = 3, kSecondLevel = 2 }; // as the compiler numbers them

template <CacheLevel Level>
INLINE inline void prefetch(const void* origin, int64_t offset = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(origin) + offset), 0, Level);
  asm volatile(""); // or GCC finds that a loop of these has no effect, and drops it
}

// The cache lines of a tile, as offsets in bytes that hold for any head.
class LineList {
 public:
  static constexpr int kIndexBits = 12;
  static constexpr int kMaxLinesPerStep = 8;

  void clear() { count_ = 0; }

  // A row may start within a line. That line is left out: the head before has brought it in.
  void add_rows(int64_t first, int64_t stride, int count, int row_bytes) {
    const int lines = ceil_div(row_bytes, kLineBytes);
    for (int i = 0; i < count && count_ + lines < 1 << kIndexBits; ++i, count_ += lines) {
      for (int line = 0; line < lines; ++line) {
        offsets_[count_ + line] = first + i * stride + (line + 1) * kLineBytes - 1;
      }
    }
  }

  const int64_t* offsets() const { return offsets_; }
  uint32_t count() const { return count_; }

 private:
  int64_t offsets_[(1 << kIndexBits) + kMaxLinesPerStep] = {};
  int count_;
};

// Walks a list for one head, and reaches its end after `total_work` multiply-adds of vectors.
class Lookahead {
 public:
  Lookahead(const LineList& lines, const void* origin, int total_work)
      : offsets_(lines.offsets()),
        origin_(origin),
        pace_((lines.count() << kFractionBits) / total_work) {}

  // For long products, which would push the lines out of the first cache before their use.
  INLINE void advance(int work) {
    const uint32_t first = line();
    place_ += work * pace_;
    for (uint32_t i = first; i < line(); ++i) {
      prefetch<kSecondLevel>(origin_, offsets_[i]);
    }
  }

  // For a step of an inner loop that reads `Bytes`. To ask for a line twice is cheaper than a
  // branch.
  template <int Bytes>
  INLINE void step(int work) {
    static_assert(Bytes <= LineList::kMaxLinesPerStep * kLineBytes);
    const int64_t* offsets = offsets_ + line();
    place_ += work * pace_;
    UNROLL
    for (int i = 0; i * kLineBytes < Bytes; ++i) {
      prefetch<kFirstLevel>(origin_, offsets[i]);
    }
  }

 private:
  static constexpr int kFractionBits = 32 - LineList::kIndexBits; // so no place is out of bounds

  uint32_t line() const { return place_ >> kFractionBits; }

  const int64_t* offsets_;
  const void* origin_;
  uint32_t pace_;
  uint32_t place_ = 0;
};

} // namespace mlx_paged::cpu::ISA
