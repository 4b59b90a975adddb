// The tuned instantiations of the attention masses and the index scores on Apple GPUs.

#include "attention/index_scores.h"
#include "attention/scores.h"

// clang-format off
#define instantiate_scores(T, head, steps, format)                                              \
  instantiate_kernel(                                                                           \
      "paged_attention_scores_" #T "_" #head "_" #steps "_" #format "_nt128",                   \
      paged_attention_scores, T, head, steps, format, 128)

// Formats are those of CacheFormat.
#define instantiate_formats(T, head, steps)                                                     \
  instantiate_scores(T, head, steps, 0)                                                         \
  instantiate_scores(T, head, steps, 1)                                                         \
  instantiate_scores(T, head, steps, 2)                                                         \
  instantiate_scores(T, head, steps, 3)                                                         \
  instantiate_scores(T, head, steps, 4)

#define instantiate_index(T, format)                                                            \
  instantiate_kernel(                                                                           \
      "paged_index_scores_" #T "_128_1_" #format "_nt128",                                      \
      paged_index_scores, T, 128, 1, format, 128)

// An Apple GPU has the registers for two steps of keys only where they are smallest.
#define instantiate_type(T, small_steps)                                                        \
  instantiate_formats(T, 64, small_steps)                                                       \
  instantiate_formats(T, 80, small_steps)                                                       \
  instantiate_formats(T, 96, small_steps)                                                       \
  instantiate_formats(T, 112, 1)                                                                \
  instantiate_formats(T, 128, 1)                                                                \
  instantiate_formats(T, 192, 1)                                                                \
  instantiate_formats(T, 256, 1)                                                                \
  instantiate_formats(T, 512, 1)                                                                \
  instantiate_index(T, 0)                                                                       \
  instantiate_index(T, 1)

instantiate_type(float, 1)
instantiate_type(half, 2)
instantiate_type(bfloat, 2)

instantiate_kernel("check_sequences_nt128", check_sequences, 128)
