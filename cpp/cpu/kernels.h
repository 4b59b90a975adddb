// The CPU back end. It knows nothing of MLX, so that it can be built and run for other processors.
// No function throws, and each returns once its result is complete. Outputs are row-contiguous.

#pragma once

#include <array>
#include <cstdint>

#include "array_options.h"
#include "metal/shared/params.h"

namespace mlx_paged::cpu {

enum class FloatType { float32, float16, bfloat16 };

template <typename T>
using Pointer = const T*;

struct AttentionArrays {
  const void* q;
  const void* k_cache;
  const void* v_cache;
  const int32_t* context_lens;
  const int32_t* block_tables;     // null: sequence i is block i
  const int32_t* cu_seqlens_q;     // null: one query per sequence
  const float* k_scales;           // null: params.k_scale.value
  const float* v_scales;           // null: params.v_scale.value
  ArrayOptionsOf<Pointer> options; // each may be null
  void* out;
  float* lse;
};

// `type` is that of q and out. If there is no memory for scratch, every result is NaN.
void attend(FloatType type, const AttentionParams& params, const AttentionArrays& arrays);

struct ScoreArrays {
  AttentionArrays attention; // without values, sinks and results
  const float* lse;
  float* masses; // [sequences, heads, width]
};

// Sums exp(score - lse) over each sequence's queries. Without memory for scratch, gives NaN.
void sum_masses(FloatType type, const ScoreParams& params, const ScoreArrays& arrays);

struct IndexArrays {
  AttentionArrays attention; // without values, options and results
  const float* weights;
  float* scores; // [queries, width]
};

// Sums weight * relu(q . k) over the heads. Without memory for scratch, gives NaN.
void score_index(FloatType type, const ScoreParams& params, const IndexArrays& arrays);

// A state whose lse is -inf is left out, whatever its output holds.
void merge_states(
    FloatType type,
    const MergeParams& params,
    const void* outs,
    const float* lses,
    void* out,
    float* lse);

// What store_tokens reads and writes. gather_tokens goes the other way, and has no q.
struct TokenArrays {
  const void* q;
  void* k; // never written by store_tokens
  void* v;
  void* q_out;
  void* k_cache;
  void* v_cache;
  float* k_scales; // null: params.k.scales.value
  float* v_scales;
  const int32_t* places;       // the slot mapping, or context_lens; null if there is only q
  const int32_t* block_tables; // null: sequence i is block i
  const float* rope_freqs;     // may be null
};

// Applies RoPE (rounding to `type`), the Hadamard rotation and the encoding, as far as `params`
// asks. Rows of q go to q_out. Those of k and v go to their slots, unless a slot, length or block
// id is out of range.
void store_tokens(FloatType type, const TokenParams& params, const TokenArrays& arrays);

// Decodes rows and undoes the Hadamard rotation. Gives zeros for slots outside the cache.
void gather_tokens(FloatType type, const TokenParams& params, const TokenArrays& arrays);

// `scales` are four arrays [sequences, heads]: quant of k and of v, then dequant of k and of v.
void write_int8_cache(
    FloatType type,
    const Int8CacheParams& params,
    const void* k,
    const void* v,
    uint8_t* cache,
    std::array<float*, 4> scales);

// Without ids, block i goes to block i. `source` may equal `target`.
void copy_blocks(
    int unit_bytes,
    const CopyParams& params,
    const void* source,
    const int32_t* source_ids,
    const int32_t* target_ids,
    void* target);

// "neon", "avx512", "avx2" or "baseline": the kernels that this process runs.
const char* instruction_set();

int num_threads();

// What is wrong with MLX_PAGED_CPU_ISA or MLX_PAGED_NUM_THREADS, or null. Both are read once, and
// a bad value leaves the default in force. Call this first: reading them allocates.
const char* environment_error();

} // namespace mlx_paged::cpu
