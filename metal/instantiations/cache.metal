// The instantiations of the kernels that move cache contents. Formats are those of CacheFormat.

#include "write/copy.h"
#include "write/int8_cache.h"
#include "write/rotate_rows.h"
#include "write/tokens.h"

// clang-format off
#define instantiate_format(T, format)                                                           \
  instantiate_kernel("store_tokens_" #T "_" #format "_nt128", store_tokens, T, format, 128)     \
  instantiate_kernel("gather_tokens_" #T "_" #format "_nt128", gather_tokens, T, format, 128)

#define instantiate_rotation(T, dims)                                                           \
  instantiate_kernel("rotate_rows_" #T "_" #dims "_nt128", rotate_rows, T, dims, 128)

#define instantiate_type(T)                                                                     \
  instantiate_format(T, 0)                                                                      \
  instantiate_format(T, 1)                                                                      \
  instantiate_format(T, 2)                                                                      \
  instantiate_format(T, 3)                                                                      \
  instantiate_format(T, 4)                                                                      \
  instantiate_format(T, 5)                                                                      \
  instantiate_rotation(T, 64)                                                                   \
  instantiate_rotation(T, 128)                                                                  \
  instantiate_rotation(T, 256)                                                                  \
  instantiate_rotation(T, 512)                                                                  \
  instantiate_kernel("write_int8_cache_kv_" #T "_nt256", write_int8_cache_kv, T, 256)

instantiate_type(float)
instantiate_type(half)
instantiate_type(bfloat)

#define instantiate_copy(bytes)                                                                 \
  instantiate_kernel("copy_blocks_" #bytes "_nt128", copy_blocks, bytes, 128)

instantiate_copy(1)
instantiate_copy(2)
instantiate_copy(4)
instantiate_copy(8)
instantiate_copy(16)
