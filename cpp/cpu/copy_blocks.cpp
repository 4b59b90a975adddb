// Copies whole blocks, with one move for each run of their innermost axis.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>

#include "cpu/kernels.h"
#include "cpu/layouts.h"
#include "cpu/thread_pool.h"

namespace mlx_paged::cpu {
namespace {

template <class Unit>
void copy_block(const CopyParams& params, int axis, const Unit* source, Unit* target) {
  const int64_t source_stride = params.source_strides[axis];
  const int64_t target_stride = params.target_strides[axis];
  if (axis == params.num_axes - 1) {
    return copy_elements(source, source_stride, target, target_stride, params.shape[axis]);
  }
  for (int64_t i = 0; i < params.shape[axis]; ++i) {
    copy_block(params, axis + 1, source + i * source_stride, target + i * target_stride);
  }
}

template <int UnitBytes>
void copy_units(
    const CopyParams& params,
    const void* source,
    const int32_t* source_ids,
    const int32_t* target_ids,
    void* target) {
  using Unit = std::array<std::byte, UnitBytes>;
  parallel_steps(params.count, params.block_units * UnitBytes, [&](int64_t i) {
    const int64_t from = source_ids ? source_ids[i * params.source_ids_stride] : i;
    const int64_t to = target_ids ? target_ids[i * params.target_ids_stride] : i;
    if (std::min(from, to) >= 0 && std::max(from, to) < params.num_blocks) {
      copy_block<Unit>(
          params, 0, static_cast<const Unit*>(source) + from * params.source_block_stride,
          static_cast<Unit*>(target) + to * params.target_block_stride);
    }
  });
}

} // namespace

void copy_blocks(
    int unit_bytes,
    const CopyParams& params,
    const void* source,
    const int32_t* source_ids,
    const int32_t* target_ids,
    void* target) {
  constexpr std::array kByLog2{
      copy_units<1>, copy_units<2>, copy_units<4>, copy_units<8>, copy_units<16>};
  if (params.block_units > 0) {
    kByLog2[std::countr_zero<unsigned>(unit_bytes)](params, source, source_ids, target_ids, target);
  }
}

} // namespace mlx_paged::cpu
