#include <algorithm>
#include <bit>

#include "gpu/features.h"
#include "gpu/operations.h"
#include "metal/shared/sequence.h"

namespace mlx_paged::gpu {
namespace {

// Enough to fill any GPU; past it, threads loop.
constexpr int64_t kCopyThreadgroups = 4096;
// A threadgroup goes through a whole head, twice.
constexpr int kInt8CacheThreads = 256;

void launch_over_heads(
    Queue& queue,
    const char* function,
    mx::Dtype type,
    const TokenParams& params,
    const TokenArrays& arrays,
    Buffers& buffers) {
  const Kernel kernel = queue.fit(kDefaultThreads, [&](int threads) {
    return simple_kernel(
        "write/tokens.h", function, threads,
        {{constant::use_block_table, arrays.block_tables.has_value()},
         {constant::use_key_scales, arrays.k_scales.has_value()},
         {constant::use_value_scales, arrays.v_scales.has_value()},
         {constant::use_queries, arrays.q.has_value()},
         {constant::use_keys, arrays.k.has_value()},
         {constant::use_values, arrays.v.has_value()},
         {constant::use_places, arrays.places.has_value()},
         {constant::use_rope_freqs, arrays.rope_freqs.has_value()}},
        type, params.format);
  });
  const int heads = params.q.num_heads + params.k.num_heads + params.v.num_heads;
  queue.launch(
      kernel, params, buffers, params.num_tokens, ceil_div(heads, kernel.threads / kSimdSize));
}

void rotate_rows(
    Queue& queue, const TokenParams& params, const mx::array& q, const mx::array& out) {
  const int dims = params.q.head_dim;
  const Kernel kernel = queue.fit(kDefaultThreads, [&](int threads) {
    return simple_kernel(
        "write/rotate_rows.h", "rotate_rows", threads,
        {{constant::query_load_bytes, load_bytes(q, params.q.rows)}}, q.dtype(), dims);
  });
  const int lanes = params.q.num_heads * (dims / rotated_dims_per_lane(dims));
  queue.launch(
      kernel, params, Buffers().read(q).write(out), params.num_tokens,
      ceil_div(lanes, kernel.threads));
}

} // namespace

void store_tokens(
    Queue& queue,
    mx::Dtype type,
    const TokenParams& params,
    const TokenArrays& arrays,
    const std::optional<mx::array>& q_out) {
  // Without keys or values, q is here only to be rotated.
  if (!arrays.k && !arrays.v && std::has_single_bit<unsigned>(params.q.head_dim)) {
    return rotate_rows(queue, params, *arrays.q, *q_out);
  }
  const Access scales = params.finds_scales ? Access::write : Access::read;
  launch_over_heads(
      queue, "store_tokens", type, params, arrays,
      Buffers()
          .read(arrays.q)
          .read(arrays.k)
          .read(arrays.v)
          .read(arrays.places)
          .read(arrays.block_tables)
          .read(arrays.rope_freqs)
          .write(q_out)
          .cache(arrays.k_cache, Access::write)
          .cache(arrays.v_cache, Access::write)
          .cache(arrays.k_scales, scales)
          .cache(arrays.v_scales, scales));
}

void gather_tokens(
    Queue& queue, mx::Dtype type, const TokenParams& params, const TokenArrays& arrays) {
  Buffers buffers;
  buffers.read(arrays.places);
  for (const auto& cache : {arrays.k_cache, arrays.v_cache, arrays.k_scales, arrays.v_scales}) {
    buffers.cache(cache, Access::ordered_read);
  }
  launch_over_heads(
      queue, "gather_tokens", type, params, arrays, buffers.write(arrays.k).write(arrays.v));
}

void write_int8_cache(
    Queue& queue,
    const Int8CacheParams& params,
    const mx::array& k,
    const mx::array& v,
    const std::vector<mx::array>& results) {
  const Kernel kernel = queue.fit(kInt8CacheThreads, [&](int threads) {
    return simple_kernel("write/int8_cache.h", "write_int8_cache_kv", threads, {}, k.dtype());
  });
  queue.launch(
      kernel, params,
      Buffers()
          .read(k)
          .read(v)
          .cache(results[0], Access::write)
          .write(results[1])
          .write(results[2])
          .write(results[3])
          .write(results[4]),
      int64_t(params.num_sequences) * params.num_heads, 2);
}

void copy_blocks(
    Queue& queue,
    int unit_bytes,
    const CopyParams& params,
    const mx::array& source,
    const std::optional<mx::array>& source_ids,
    const std::optional<mx::array>& target_ids,
    const mx::array& target) {
  const Kernel kernel = queue.fit(kDefaultThreads, [&](int threads) {
    return simple_kernel(
        "write/copy.h", "copy_blocks", threads, {{constant::use_block_ids, source_ids.has_value()}},
        unit_bytes);
  });
  const int64_t per_block = std::min(
      (params.block_units + kernel.threads - 1) / kernel.threads,
      kCopyThreadgroups / std::max(params.count, 1) + 1);
  queue.launch(
      kernel, params,
      Buffers()
          .cache(source, Access::read)
          .read(source_ids)
          .read(target_ids)
          .cache(target, Access::write),
      params.count, per_block);
}

} // namespace mlx_paged::gpu
