// The tuned instantiations of attention on Apple GPUs. The library compiles them one at a time, on
// first use, with the same macro and names; this file is what the compile checks build.

#include "attention/attention.h"
#include "attention/merge.h"
#include "attention/reduce.h"
#include "plan/planner.h"
#include "plan/split_counts.h"

// clang-format off
#define instantiate_attention(T, head, block, partition, row_tiles, format, fma_rows)           \
  instantiate_kernel(                                                                           \
      "paged_attention_" #T "_hs" #head "_bs" #block "_nt128_nsl32_ps" #partition               \
      "_vs" #head "_rt" #row_tiles "_kv" #format "_fma" #fma_rows,                              \
      paged_attention, T, head, block, 128, partition, head, row_tiles, format, fma_rows)

#define instantiate_reduce(T, head, partition)                                                  \
  instantiate_kernel(                                                                           \
      "paged_attention_v2_reduce_" #T "_hs" #head "_nt128_nsl32_ps" #partition,                 \
      paged_attention_v2_reduce, T, head, 128, partition)

// Formats are those of CacheFormat.
#define instantiate_formats(T, head, block, row_tiles, fma_rows)                                \
  instantiate_attention(T, head, block, 0, row_tiles, 0, fma_rows)                              \
  instantiate_attention(T, head, block, 0, row_tiles, 1, fma_rows)                              \
  instantiate_attention(T, head, block, 0, row_tiles, 2, fma_rows)                              \
  instantiate_attention(T, head, block, 0, row_tiles, 3, fma_rows)

// Block size 0 serves dense caches and every other block size.
#define instantiate_blocks(T, head, row_tiles, fma_rows)                                        \
  instantiate_formats(T, head, 0, row_tiles, fma_rows)                                          \
  instantiate_formats(T, head, 8, row_tiles, fma_rows)                                          \
  instantiate_formats(T, head, 16, row_tiles, fma_rows)                                         \
  instantiate_formats(T, head, 32, row_tiles, fma_rows)

#define instantiate_decode(T, head, fma_rows)                                                   \
  instantiate_blocks(T, head, 1, fma_rows)                                                      \
  instantiate_attention(T, head, 0, 512, 1, 0, fma_rows)                                        \
  instantiate_attention(T, head, 8, 512, 1, 0, fma_rows)                                        \
  instantiate_attention(T, head, 16, 512, 1, 0, fma_rows)                                       \
  instantiate_attention(T, head, 32, 512, 1, 0, fma_rows)

#define instantiate_head(T, head)                                                               \
  instantiate_decode(T, head, 0)                                                                \
  instantiate_reduce(T, head, 0)                                                                \
  instantiate_reduce(T, head, 512)

#define instantiate_fma(T, head)                                                                \
  instantiate_decode(T, head, 1)                                                                \
  instantiate_decode(T, head, 2)

#define instantiate_type(T)                                                                     \
  instantiate_head(T, 64)                                                                       \
  instantiate_head(T, 80)                                                                       \
  instantiate_head(T, 96)                                                                       \
  instantiate_head(T, 112)                                                                      \
  instantiate_head(T, 128)                                                                      \
  instantiate_head(T, 192)                                                                      \
  instantiate_head(T, 256)                                                                      \
  instantiate_fma(T, 64)                                                                        \
  instantiate_fma(T, 80)                                                                        \
  instantiate_kernel("merge_attention_states_" #T "_nt128", merge_attention_states, T, 128)

// Two row tiles and plain FMA are used only where an Apple GPU has the registers for them.
#define instantiate_16_bit(T)                                                                   \
  instantiate_type(T)                                                                           \
  instantiate_blocks(T, 64, 2, 0)                                                               \
  instantiate_fma(T, 96)                                                                        \
  instantiate_fma(T, 112)                                                                       \
  instantiate_fma(T, 128)                                                                       \
  instantiate_decode(T, 192, 1)                                                                 \
  instantiate_decode(T, 256, 1)

instantiate_16_bit(half)
instantiate_16_bit(bfloat)

instantiate_type(float)
instantiate_decode(float, 96, 1)
instantiate_decode(float, 112, 1)
instantiate_decode(float, 128, 1)

instantiate_kernel("plan_attention_nt256", plan_attention, 256)
instantiate_kernel("prepare_varlen_num_blocks_nt128", prepare_varlen_num_blocks, 128)
