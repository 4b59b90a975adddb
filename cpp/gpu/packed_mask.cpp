#include "gpu/packed_mask.h"

#include <algorithm>

#include "gpu/tiles.h"
#include "metal/shared/mask_bits.h"
#include "metal/shared/sequence.h"

namespace mlx_paged::gpu {
namespace {

// Kernels count the words in 32 bits.
constexpr double kMostWords = 1 << 28;
// A tile belongs to the piece in which it begins, and has at most a row for each thread.
constexpr int kMostTileRows = kMostSimdgroups * kSimdSize;

} // namespace

bool can_pack_mask(const AttentionParams& params) {
  const MaskBitsShape shape = mask_bits_shape(&params);
  const double words = double(shape.tokens) * shape.heads * shape.words;
  // The bits of a mask that is broadcast along the keys could take far more than the mask does.
  return params.mask.type == kBoolMask && params.mask.key_stride != 0 && words > 0 &&
         words <= kMostWords;
}

AttentionParams with_packed_mask(AttentionParams params) {
  const MaskBitsShape shape = mask_bits_shape(&params);
  params.mask = {
      .token_stride = shape.tokens > 1 ? shape.heads * shape.words : 0,
      .head_stride = shape.heads > 1 ? shape.words : 0,
      .key_stride = 1,
      .width = params.mask.width,
      .type = kBitMask};
  return params;
}

mx::array pack_mask(
    Queue& queue, const AttentionParams& params, const mx::array& mask, Piece piece) {
  const MaskBitsShape shape = mask_bits_shape(&params);
  const mx::array bits = queue.scratch({shape.tokens, shape.heads, shape.words}, mx::uint32);
  const TiledAttentionParams rows{
      .attention = params,
      .first_query = int(piece.begin(shape.tokens)),
      .end_query = int(std::min<int64_t>(piece.end(shape.tokens) + kMostTileRows, shape.tokens))};
  const Kernel kernel = queue.fit(kDefaultThreads, [&](int threads) {
    return simple_kernel("attention/pack_mask.h", "pack_mask", threads, {});
  });
  const int simdgroups =
      (rows.end_query - rows.first_query) * shape.heads * ceil_div(shape.words, kSimdSize);
  queue.launch(
      kernel, rows, Buffers().read(mask).write(bits),
      ceil_div(simdgroups, kernel.threads / kSimdSize));
  return bits;
}

} // namespace mlx_paged::gpu
