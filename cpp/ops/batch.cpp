#include "ops/batch.h"

#include <algorithm>
#include <limits>

namespace mlx_paged {

void check_head_size(const Call& call, const char* name, const mx::array& array, int size) {
  constexpr int kLargest = kMaxHeadSize;
  if (size == 0 || size % 8 != 0 || size > kLargest) {
    call.fail(
        name, " must have a head size that is a multiple of 8 from 8 to ", kLargest, ", but has ",
        size, " in shape ", describe(array.shape()));
  }
}

void check_batch(const Call& call, Batch& batch, std::optional<int> window) {
  auto& [q, k_cache, block_tables, context_lens, cu_seqlens_q] = batch;
  call.expect_rank("q", q, 3, "[T, H, D]");
  call.expect_float("q", q);
  const CacheShape cache = check_key_cache(call, k_cache);
  call.expect_agreement(q.shape(2) == cache.head_dim, "head size", "q", q, "k_cache", k_cache);
  check_head_size(call, "q", q, q.shape(2));
  if (q.shape(1) == 0 || q.shape(1) % cache.heads != 0) {
    call.fail(
        "The heads of q must be a multiple of those of k_cache, but q has ", q.shape(1),
        " and k_cache has ", cache.heads);
  }
  if (int64_t(q.shape(0)) * q.shape(1) > std::numeric_limits<int32_t>::max()) {
    call.fail("q must have fewer than 2^31 rows of all heads, but has shape ", describe(q.shape()));
  }

  context_lens = call.indices("context_lens", context_lens, 1, "[S]");
  const int sequences = context_lens.shape(0);
  if (block_tables) {
    block_tables = call.indices("block_tables", *block_tables, 2, "[S, max_blocks]");
    call.expect_agreement(
        block_tables->shape(0) == sequences, "number of sequences", "block_tables", *block_tables,
        "context_lens", context_lens);
  } else if (cache.blocks < sequences) {
    call.fail(
        "Without block_tables, k_cache needs a block for each of the ", sequences,
        " sequences of context_lens, but has shape ", describe(k_cache.shape()));
  }
  if (cu_seqlens_q) {
    cu_seqlens_q = call.indices("cu_seqlens_q", *cu_seqlens_q, 1, "[S + 1]");
    if (cu_seqlens_q->shape(0) != sequences + 1) {
      call.fail(
          "cu_seqlens_q must have one entry more than the ", sequences,
          " of context_lens, but has shape ", describe(cu_seqlens_q->shape()));
    }
  }
  if (!cu_seqlens_q || sequences == 0) {
    call.expect_agreement(
        q.shape(0) == sequences, "number of sequences", "q", q, "context_lens", context_lens);
  }
  if (window) {
    call.expect_at_least("window", *window, 1);
  }
}

int capacity_of(CacheShape cache, const std::optional<mx::array>& block_tables, int cyclic_window) {
  const int64_t blocks = cache.blocks == 0 ? 0 : (block_tables ? block_tables->shape(1) : 1);
  const int64_t slots = blocks * cache.block_size;
  const bool wraps = cyclic_window > 0 && cyclic_window <= slots;
  return wraps ? kLongestContext : int(std::min<int64_t>(slots, kLongestContext));
}

} // namespace mlx_paged
