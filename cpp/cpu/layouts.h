// Moves stored elements between a cache of any layout and plain rows. Knows only their size.

#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "metal/shared/params.h"

namespace mlx_paged::cpu {

// The widest move that every processor has, and the size of a pack in vLLM's K cache.
constexpr int kChunkBytes = 16;

template <class T>
constexpr int kChunkElements = kChunkBytes / sizeof(T);

template <class T>
void copy_elements(
    const T* source, int64_t source_stride, T* target, int64_t target_stride, int64_t count) {
  if (source_stride != 1 || target_stride != 1) {
    for (int64_t i = 0; i < count; ++i) {
      std::memmove(target + i * target_stride, source + i * source_stride, sizeof(T));
    }
  } else if (count == kChunkElements<T>) {
    std::memmove(target, source, kChunkBytes); // a known size needs no call
  } else {
    std::memmove(target, source, count * sizeof(T));
  }
}

// Calls visit(first dim, its offset in the slot, dims) for each stretch of evenly spaced dims.
template <class Visit>
void for_each_pack(const CacheLayout& layout, int dims, Visit visit) {
  const int pack = layout.pack > 0 ? layout.pack : dims;
  int64_t offset = 0;
  for (int dim = 0; dim < dims; dim += pack, offset += layout.pack_stride) {
    visit(dim, offset, pack);
  }
}

template <class T>
void read_slot(const CacheLayout& layout, const T* slot, int dims, T* row) {
  for_each_pack(layout, dims, [&](int dim, int64_t offset, int count) {
    copy_elements(slot + offset, layout.dim_stride, row + dim, 1, count);
  });
}

template <class T>
void write_slot(const CacheLayout& layout, T* slot, int dims, const T* row, int64_t dim_stride) {
  for_each_pack(layout, dims, [&](int dim, int64_t offset, int count) {
    copy_elements(row + dim * dim_stride, dim_stride, slot + offset, layout.dim_stride, count);
  });
}

// Transposes a square of Units: log2(side) rounds, each of which interleaves the upper half of the
// lines with the lower half. The strides count Ts.
template <class Unit, class T, int... Lane>
void transpose_square(
    const T* source,
    int64_t source_stride,
    T* target,
    int target_stride,
    std::integer_sequence<int, Lane...>) {
  constexpr int kSide = sizeof...(Lane);
  typedef Unit Line __attribute__((vector_size(kSide * sizeof(Unit))));
  Line lines[kSide];
  (std::memcpy(&lines[Lane], source + Lane * source_stride, sizeof(Line)), ...);
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
    const Line before[] = {lines[Lane]...};
#pragma GCC unroll 8
    for (int i = 0; i < kSide / 2; ++i) {
      const Line a = before[i];
      const Line b = before[i + kSide / 2];
      lines[2 * i] = __builtin_shufflevector(a, b, (Lane / 2 + Lane % 2 * kSide)...);
      lines[2 * i + 1] = __builtin_shufflevector(a, b, ((Lane + kSide) / 2 + Lane % 2 * kSide)...);
    }
  }
  (std::memcpy(target + Lane * target_stride, &lines[Lane], sizeof(Line)), ...);
}

// For slots that are interleaved one Unit at a time, with a slot's Units `unit_stride` apart.
// Copies as many of them to rows as make whole squares, and returns that number.
template <class Unit, int Side = kChunkElements<Unit>, class T>
int transpose_slots(
    const T* slots, int64_t unit_stride, int count, int dims, T* rows, int row_stride) {
  constexpr int kUnitDims = sizeof(Unit) / sizeof(T);
  const int done = dims % (Side * kUnitDims) == 0 ? count - count % Side : 0;
  for (int unit = 0; unit < dims / kUnitDims; unit += Side) {
    for (int i = 0; i < done; i += Side) {
      transpose_square<Unit>(
          slots + unit * unit_stride + i * kUnitDims, unit_stride,
          rows + i * row_stride + unit * kUnitDims, row_stride,
          std::make_integer_sequence<int, Side>());
    }
  }
  if constexpr (Side > 8) { // block and head sizes are often multiples of no more than 8
    return done + transpose_slots<Unit, 8>(
                      slots + done * kUnitDims, unit_stride, count - done, dims,
                      rows + done * row_stride, row_stride);
  }
  return done;
}

// Copies `count` consecutive slots to rows with contiguous dims.
template <class T>
[[gnu::noinline]] void read_slots(
    const CacheLayout layout, const T* slots, int count, int dims, T* rows, int row_stride) {
  const int64_t slot_stride = layout.slot_stride;
  const int pack_bytes = layout.dim_stride == 1 ? layout.pack * sizeof(T) : 0;
  int done = 0;
  if (pack_bytes == kChunkBytes) { // vLLM's K
    for_each_pack(layout, dims, [=](int dim, int64_t offset, int) {
#pragma GCC unroll 4
      for (int i = 0; i < count; ++i) {
        std::memcpy(rows + i * row_stride + dim, slots + offset + i * slot_stride, kChunkBytes);
      }
    });
    done = count;
  } else if (layout.pack == 0 && slot_stride == 1) { // vLLM's V
    done = transpose_slots<T>(slots, layout.dim_stride, count, dims, rows, row_stride);
  } else if constexpr (sizeof(T) == 1) { // Paddle's K
    if (pack_bytes == 4 && slot_stride == 4) {
      done = transpose_slots<uint32_t>(slots, layout.pack_stride, count, dims, rows, row_stride);
    } else if (pack_bytes == 8 && slot_stride == 8) {
      done = transpose_slots<uint64_t>(slots, layout.pack_stride, count, dims, rows, row_stride);
    }
  }
  for (int i = done; i < count; ++i) {
    read_slot(layout, slots + i * slot_stride, dims, rows + i * row_stride);
  }
}

} // namespace mlx_paged::cpu
